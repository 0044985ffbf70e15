"""`potluck.load`, `potluck.save` and `potluck convert`, by themselves."""

import copy
import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers
from backends.vulkan.harness import needs
from inference.test_commands import command  # noqa: F401
from models.gguf_models import CASES, distance, logits, rewrite, text, tiny, tokenizer

import potluck
from potluck.devices.vulkan.adapters import adapters
from potluck.models import saving
from potluck.weights import gguf
from potluck.weights.quantizers import encode


@pytest.fixture
def saved(tmp_path):
    def save(model, quantize=None, name="a.gguf", **options):
        potluck.save(model, tokenizer(), tmp_path / name, quantize, **options)
        return tmp_path / name

    return save


def in_files(model, path):
    """The share of the weights' bytes that lies in a mapping of the file."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    held = [getattr(each, "blocks", each) for each in model.parameters()]
    mapped = [each for each in held if any(each.data_ptr() in span for span in spans)]
    return sum(each.nbytes for each in mapped) / sum(each.nbytes for each in held)


@pytest.mark.parametrize("case", ["llama", "mixtral", "gemma3", "gpt2"])
def test_a_quantized_model_stays_in_its_file_and_is_written_again_unchanged(case, saved):
    original = tiny(case)
    path = saved(original, "q8_0")
    model, its_tokenizer = potluck.load(path)
    assert type(model) is type(original) and model.dtype == torch.float32 and not model.training
    assert in_files(model, path) > 0.98 and distance(logits(model), logits(original)) < 0.05
    assert model.generation_config.eos_token_id == [its_tokenizer.eos_token_id]
    (keys, tensors), (new_keys, new) = gguf.read(path), gguf.read(saved(model, name="b.gguf"))
    assert new_keys == keys and new.keys() == tensors.keys()
    assert all(torch.equal(new[name].rows(), each.rows()) for name, each in tensors.items())
    assert len(pickle.dumps(model)) < 1.5 * path.stat().st_size
    for dtype, exact in ((None, False), (torch.float32, True), ("bf16", False)):
        assert potluck.load(path, dtype)[0].lm_head.weight.exact == exact


@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("BF16", torch.bfloat16)])
def test_sixteen_bits_are_never_widened(kind, dtype, saved):
    path = saved(original := tiny("qwen3"), kind)
    (narrow, _), (wide, _) = potluck.load(path), potluck.load(path, torch.float32)
    assert (narrow.dtype, wide.dtype) == (dtype, torch.float32)
    assert in_files(narrow, path) > 0.99 < in_files(wide, path)
    assert all(each.requires_grad for each in narrow.parameters())
    for each in original.parameters():
        each.data = each.data.to(dtype).float() if each.ndim > 1 else each.data
    assert distance(logits(wide), logits(original)) < 1e-5 < distance(logits(narrow), logits(original)) < 0.05


def test_gemma_in_f16_computes_in_fp32(saved):
    assert potluck.load(saved(tiny("gemma3"), "f16"))[0].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.filterwarnings("error:generate takes the general path")
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (case, "q4_0")
        for case in CASES
        if case not in ("gemma3, six layers", "llama, long rope", "mistral", "llama", "qwen3")
    ]
    + [(case, "f16") for case in ("llama", "gpt2", "mixtral")],
)
def test_the_engine_generates_what_the_model_does(case, kind, saved):
    model, _ = potluck.load(saved(tiny(case), kind), torch.float32)
    options = {**tokenizer()(text(30), return_tensors="pt"), "max_new_tokens": 5, "pad_token_id": 0}
    with potluck.schedule(model, "cpu") as program:
        assert program.generate(**options).tolist() == model.generate(**options).tolist()
        held = sum(program.plan_generation(1, 64).weight_bytes)
    stored = sum(getattr(each, "blocks", each).nbytes for each in model.parameters())
    assert held == pytest.approx(4 * model.num_parameters() if kind == "f16" else stored, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "vulkan:0"])
@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_sixteen_bits_beside_blocks_stay_narrow_on_a_device(case, device, saved):
    needs(device == "cpu" or adapters(), "a Vulkan driver")
    stored = gguf.read(saved(tiny(case), "f16", "b.gguf"))[1]
    halves = {name: (*each[:2], each.rows()) for name, each in stored.items() if "ffn" not in name}
    rewrite(path := saved(tiny(case), "q4_0"), tensors=halves)
    model, ids = potluck.load(path, torch.float32)[0], tokenizer()(text(40), return_tensors="pt").input_ids
    with potluck.schedule(model, device) as program:
        assert distance(program(ids).logits[0], logits(model)) < 1e-4
        plan = program.plan(ids)
    assert not plan.fallbacks and sum(plan.weight_bytes) < 1.05 * path.stat().st_size


@pytest.mark.parametrize("case", ["llama", "mixtral", "qwen3_moe", "gpt2"])
def test_a_folder_quantizes_as_it_loads_to_what_convert_writes(case, tmp_path, monkeypatch):
    tiny(case).bfloat16().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert potluck.load(tmp_path)[0].dtype == torch.bfloat16
    path = tmp_path / "whole.gguf"
    potluck.save(*potluck.load(tmp_path), path, "q4_0")
    monkeypatch.delattr("potluck.models.contents.load_model")  # It would hold the whole model.
    assert saving.convert(str(tmp_path), tmp_path / "a.gguf", "q4_0").read_bytes() == path.read_bytes()
    assert torch.equal(logits(potluck.load(tmp_path, quantize="Q4_0")[0]), logits(potluck.load(path)[0]))


def test_any_other_architecture_quantizes_as_it_loads_and_saves_to_a_folder(saved):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=320, **sizes)).eval()
    small, _ = potluck.load(saved(model, name="folder"), torch.float32, "q4_0")
    assert torch.equal(logits(small), logits(potluck.quantize(model, "q4_0")))
    with pytest.raises(potluck.Error, match="cannot write a gpt_neox model"):
        saved(model)


@pytest.mark.parametrize("case", ["llama3", "mixtral", "gemma3", "phi3", "gpt2"])
def test_a_file_becomes_a_folder_that_transformers_opens(case, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD", 1 << 19)
    path, folder = saved(tiny(case), "q8_0"), tmp_path / "folder"
    saving.convert(str(path), folder, "bf16")
    assert potluck.load(folder)[0].dtype == torch.bfloat16
    saving.convert(str(path), folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert distance(logits(model, 300), logits(potluck.load(path, torch.float32)[0], 300)) < 1e-5
    assert transformers.AutoTokenizer.from_pretrained(folder)(text(30)) == tokenizer()(text(30))
    assert sorted(tmp_path.iterdir()) == [path, folder]


@pytest.mark.filterwarnings("ignore:.*(tie_word|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["k_proj", "embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
    ],
)
def test_an_adapter_is_merged_into_what_is_written_or_saved_alone(case, options, saved, monkeypatch):
    base = saved(tiny(case), "q4_0", "base.gguf")
    model = peft.get_peft_model(potluck.load(base, torch.float32)[0], peft.LoraConfig(**options)).eval()
    before = logits(model)
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.1 * torch.randn_like(each)
    expected = logits(model)
    assert distance(before, expected) > 0.1
    for path in (saved(model, "f32"), saved(model, name="folder")):
        assert distance(logits(potluck.load(path)[0]), expected) < 1e-4
    with monkeypatch.context() as patch:
        patch.setattr("potluck.models.gguf.writing.unbiased_q8_0", lambda tensor: encode(tensor, "Q8_0"))
        assert distance(logits(potluck.load(saved(model, name="b.gguf"), "fp32")[0]), expected) < 0.03
    # Rounding at random has twice the variance of rounding to the nearest.
    assert distance(logits(potluck.load(saved(model, name="c.gguf"), "fp32")[0]), expected) < 0.03 * 2**0.5
    assert torch.equal(logits(model), expected)
    alone = saved(model, name="adapter", merge=False)
    again = peft.PeftModel.from_pretrained(potluck.load(base, torch.float32)[0], alone)
    assert torch.equal(logits(again), expected)
    assert json.loads((alone / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


_VECTOR = ("F32", (128,), torch.ones(128))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "bert"}, {}, "architecture 'bert'"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.embedding_length": None}, {}, "lacks the key llama.embedding_length"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale = 0.5"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.attention.head_count": 0}, {}, "head_count = 0"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv"),
        ({"llama.attention.value_length": 16}, {}, "value_length"),
        ({"llama.rope.dimension_count": 16}, {}, "dimension_count"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "scaling.type"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor"),
        ({"llama.block_count": 1 << 31}, {}, "lacks their tensors"),
        ({"llama.block_count": 1}, {}, "has a tensor blk.1."),
        ({"llama.feed_forward_length": 1 << 30}, {}, r"ffn_gate.weight in .* is \[128, 128\]"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tokenizer.ggml.tokens": ["a"] * 321}, {}, "321 tokens"),
        ({"llama.attention.key_length": 31}, {}, "key_length = 31"),
        ({}, {"output.bias": _VECTOR}, "has a tensor output.bias"),
        ({"llama.rope.scaling.factor": None}, {"rope_freqs.weight": _VECTOR}, "rope_freqs.weight"),
        ({}, {"output_norm.weight": ("I32", *_VECTOR[1:])}, "type I32"),
    ],
)
def test_a_file_that_cannot_be_applied_whole_is_refused_by_name(keys, tensors, cause, saved):
    rewrite(path := saved(tiny("mistral")), keys, tensors)
    with pytest.raises(potluck.Error, match=cause):
        potluck.load(path)


_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("qwen2", {"rope_parameters": _YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp.gate_proj"),
        ("gemma2", {"query_pre_attn_scalar": 50}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "lm_head"),
        (
            "gemma3, six layers",
            {"layer_types": ["full_attention"] + ["sliding_attention"] * 5},
            "layer_types",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(case, changes, cause, saved, tmp_path):
    with pytest.raises(potluck.Error, match=cause):
        saved(tiny(case, **changes))
    assert not any(tmp_path.iterdir())


def test_gemma_with_vision_is_written_as_its_language_model(saved, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3").config.to_dict(),
        vision_config=sizes | {"image_size": 32},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for each in (model, tokenizer()):
        each.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="language model alone"):
        paths = saved(model), saving.convert(str(tmp_path), tmp_path / "b.gguf")
    assert all(distance(logits(potluck.load(path)[0]), logits(model)) < 1e-5 for path in paths)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixtral", "gemma3", "phi3", "gpt2"])
def test_any_value_of_a_key_gives_an_error_of_ours_or_a_model_that_runs(case, saved):
    path, refused = saved(tiny(case, 64), "q8_0"), 0
    whole, metadata = path.read_bytes(), gguf.read(path)[0]
    for key in (key for key in metadata if not key.startswith("tokenizer.")):
        for value in (0, 3, 1 << 31, -1.5, "x", [1]):
            path.write_bytes(whole)
            if key != "general.architecture":
                rewrite(path, {key: value})
            try:
                logits(potluck.load(path)[0], 2)
            except potluck.Error:
                refused += 1
    assert refused > 20


def test_a_window_that_llama_cpp_lacks_becomes_the_files_context(saved):
    with pytest.warns(UserWarning, match="window's 40 tokens"):
        again, _ = potluck.load(saved(model := tiny("mistral", sliding_window=40)))
    assert again.config.max_position_embeddings == 40 and distance(logits(again), logits(model)) < 1e-5


def test_wrong_arguments_and_failures_leave_what_was_there(saved, tmp_path):
    model, notes = tiny("llama"), tmp_path / "notes.txt"
    notes.write_text("mine")
    for error, cause, arguments in [
        (ValueError, "not a type that potluck makes", {"quantize": "q9"}),
        (ValueError, "ends in .gguf", {"quantize": "q4_0", "name": "folder"}),
        (ValueError, "this model has none", {"merge": False}),
        (potluck.Error, "holds notes.txt", {"name": "."}),
        (potluck.Error, "is a file", {"name": "notes.txt"}),
    ]:
        with pytest.raises(error, match=cause):
            saved(model, **arguments)
    with pytest.raises(TypeError, match="causal language model"):
        saved(model.model)
    with pytest.raises(potluck.Error, match="meta device"):
        saved(copy.deepcopy(model).to("meta"))
    with pytest.raises(potluck.Error, match="There is no file"):
        potluck.load(tmp_path / "absent.gguf")
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 1e6
    for name in ("a.gguf", "folder"):
        with pytest.raises(potluck.Error, match="too large for f16"):
            saved(model, "f16", name)
    assert list(tmp_path.iterdir()) == [notes]


@pytest.mark.slow
def test_the_commands_take_files(command, saved, tmp_path):  # noqa: F811
    folder, path = saved(tiny("llama"), name="folder"), tmp_path / "a.gguf"
    status, said, _ = command("convert", folder, path, "--quantize", "q4_0")
    assert status == 0 and said.startswith(f"Wrote {path}, 0.1 MiB.\nIn llama.cpp:")
    flags = ("--devices", "cpu", "--max-new-tokens", 4, "the cat")
    code, out, _ = command("generate", "--model", path, *flags)
    assert (code, out) == command("generate", "--model", folder, "--quantize", "q4_0", *flags)[:2]
    assert code == 0 and out.strip()
    plan = json.loads(command("plan", "--model", path, "--devices", "cpu", "--json")[1])
    assert sum(plan["weight_bytes"]) < path.stat().st_size
    path.write_bytes(path.read_bytes()[:-1000])
    code, _, error = command("generate", "--model", path, *flags)
    assert code == 2 and "cut short" in error


@pytest.mark.gpu
def test_a_model_on_a_gpu_is_saved(saved):
    model = tiny("llama")
    expected = logits(model)
    assert distance(logits(potluck.load(saved(model.cuda(), "q8_0"))[0]), expected) < 0.05


_FROM_THE_HUB = """
import potluck, sys
for name in sys.argv[1:]:
    try:
        print(potluck.load(name)[0].model.layers[0].mlp.up_proj.weight.format)
    except potluck.Error as error:
        print(error)
    sys.stdout.flush()
    input()
"""


@pytest.mark.slow
def test_a_type_names_a_file_on_the_hub_or_in_its_cache(llama_cpp, saved, tmp_path):
    """The Hub is the test's own server, on loopback."""
    whole, asked = saved(tiny("llama"), "q4_0"), set()
    llama_cpp("llama-gguf-split", "--split-max-tensors", 20, whole, tmp_path / "m-Q4_0")
    files = {each.name: each.read_bytes() for each in tmp_path.glob("m-*")}
    listed = [*files, "m-Q4_0_8_8.gguf", "m-IQ4_0.gguf", "mmproj-Q4_0.gguf", "m-Q8_0.gguf", "n-Q8_0.gguf"]
    tree = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in listed]).encode()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            asked.update([name] * name.endswith(".gguf"))
            self.body = tree if "/tree/" in self.path else files.get(name, b"")
            self.send_response(200 if self.body else 404)
            tag = hashlib.sha256(self.body).hexdigest()
            for header in (("X-Repo-Commit", "a" * 40), ("ETag", tag), ("Content-Length", len(self.body))):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))}
    names = [f"owner/m:{kind}" for kind in ("q4_0", "Q6_K", "Q8_0", "Q4_0")]
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        own |= {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        try:
            with subprocess.Popen(
                [sys.executable, "-c", _FROM_THE_HUB, *names], env=kept | own, **pipes
            ) as user:
                lines = []
                for _ in names:
                    lines.append(user.stdout.readline().strip())
                    if len(lines) == 3:  # The Hub now answers nothing but "not found".
                        tree, files = b"", {}
                    user.stdin.write("\n")
        finally:
            server.shutdown()
    assert lines[0] == "Q4_0", lines[0]
    assert asked == set(listed[:2])
    assert lines[3] == "Q4_0"
    assert "ends in Q6_K. It has" in lines[1] and "as in owner/m:m-Q8_0" in lines[2]
