"""Real llama.cpp runs what we write, and we run what it writes, with the same results."""

import struct

import pytest
import torch
import transformers
from models.gguf_models import CASES, CONTEXT, distance, llama_results, logits, rewrite, text, tiny, tokenizer

import potluck
from potluck.models.saving import convert
from potluck.weights import gguf
from potluck.weights.quantized import QuantizedTensor

PRECISE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


@pytest.fixture
def their_logits(llama_cpp, tmp_path):
    def run(path, prompt, context=CONTEXT):
        out = tmp_path / "logits.gguf"
        return llama_results(llama_cpp, out, "-m", path, "-p", prompt, "-c", context, *PRECISE)

    return run


@pytest.fixture
def their_greedy(llama_cpp, tmp_path):
    def run(path, prompt, count):
        """The tokens, from its saved session: it may exit before it has printed all of the text."""
        session = tmp_path / "session"
        flags = ("-n", count + 1, "-c", 256, "--temp", 0, "-no-cnv", "--no-warmup", "--ignore-eos", *PRECISE)
        llama_cpp(
            "llama-completion",
            "-m",
            path,
            "-p",
            prompt,
            "--prompt-cache",
            session,
            "--prompt-cache-all",
            *flags,
        )
        _, _, length = struct.unpack_from("<3I", saved := session.read_bytes())
        return list(struct.unpack_from(f"<{length}i", saved, 12))

    return run


def greedy(model, tokenizer, prompt, count):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    return model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)[
        0
    ].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_f32_file_means_the_same_to_both_at_every_position(case, their_logits, their_greedy, tmp_path):
    model, path = tiny(case), tmp_path / "a.gguf"
    potluck.save(model, tokenizer(), path)
    again, its_tokenizer = potluck.load(path)
    ids, theirs = their_logits(path, text(500))
    assert ids == its_tokenizer(text(500)).input_ids
    ours = logits(model, ids)
    # llama.cpp looks GELU up in a table of fp16.
    tolerance = 3e-3 if case.startswith(("gemma", "gpt2")) else 1e-4
    assert (theirs - ours).abs().max() < tolerance * ours.abs().max()
    assert (logits(again, ids) - ours).abs().max() < 1e-4 * ours.abs().max()
    assert their_greedy(path, text(30), 12) == greedy(model, tokenizer(), text(30), 12)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "," not in case])
def test_llama_quantizes_files_mean_the_same_to_both(case, llama_cpp, their_logits, tmp_path):
    plain, small, unpacked, ours = (tmp_path / f"{name}.gguf" for name in "abcd")
    potluck.save(tiny(case, 256), tokenizer(), plain)
    llama_cpp("llama-quantize", plain, small, "q4_k_m", 1)
    # Its products with blocks round their inputs, so it is exact only once it has unpacked them.
    llama_cpp("llama-quantize", "--allow-requantize", small, unpacked, "f32", 1)
    model, _ = potluck.load(small, torch.float32)
    assert any(isinstance(each, QuantizedTensor) and each.format == "Q4_K" for each in model.parameters())
    ids, theirs = their_logits(unpacked, text(300))
    tolerance = 2e-3 if case.startswith(("gemma", "gpt2")) else 1e-4
    assert distance(logits(model, ids), theirs) < tolerance

    convert(str(plain), ours, "q4_k_m")
    kinds = [{name: each[:2] for name, each in gguf.read(path)[1].items()} for path in (ours, small)]
    assert kinds[0] == kinds[1]
    llama_cpp("llama-quantize", "--allow-requantize", ours, unpacked, "f32", 1)
    ids, theirs = their_logits(unpacked, text(20), 256)
    assert distance(logits(potluck.load(ours, torch.float32)[0], ids), theirs) < tolerance
    # Both now round their activations, which may send a token whose router is undecided to another expert.
    ids, theirs = their_logits(ours, text(20), 256)
    distances = sorted(map(distance, logits(potluck.load(ours)[0], ids), theirs))
    assert distances[len(distances) // 2] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes", "keys"),
    [
        ("mistral", {}, {"llama.rope.scaling.type": "none"}),
        (
            "mistral",
            {},
            {
                "llama.rope.scaling.type": None,
                "llama.rope.scaling.factor": None,
                "llama.rope.scale_linear": 2.0,
            },
        ),
        ("mistral", {}, {"llama.attention.sliding_window": 8, "llama.rope.freq_base": None}),
        ("phi3", {}, {"phi3.attention.sliding_window": 8, "phi3.rope.scaling.type": None}),
        (
            "gemma3, six layers",
            {},
            {"gemma3.attention.sliding_window": None, "gemma3.final_logit_softcapping": 3.0},
        ),
        ("gemma3", {}, {"gemma3.rope.freq_base_swa": None}),
        ("gemma2", {}, {"gemma2.attn_logit_softcapping": None, "gemma2.final_logit_softcapping": None}),
        ("gemma2", {"width": 64, "num_hidden_layers": 46, "query_pre_attn_scalar": 32}, {}),
        ("gemma3, six layers", {"width": 64, "num_hidden_layers": 62, "query_pre_attn_scalar": 32}, {}),
    ],
)
def test_keys_of_other_converters_mean_the_same_to_both(case, changes, keys, their_logits, tmp_path):
    potluck.save(tiny(case, **changes), tokenizer(), path := tmp_path / "a.gguf")
    rewrite(path, keys)
    ids, theirs = their_logits(path, text(40 if changes else 300))
    assert distance(logits(potluck.load(path)[0], ids), theirs) < (1e-2 if "gemma" in case else 1e-4)


@pytest.mark.slow
def test_a_type_without_kernels_opens_in_one_of_ours_with_a_note(llama_cpp, tmp_path, recwarn):
    plain, small, unpacked = (tmp_path / f"{name}.gguf" for name in "abc")
    potluck.save(tiny("mixtral", 256, num_hidden_layers=1, num_local_experts=2), tokenizer(), plain)
    llama_cpp(
        "llama-quantize",
        "--tensor-type",
        "attn_q=tq2_0",
        "--tensor-type",
        "ffn_up=q5_0",
        plain,
        small,
        "iq3_s",
        1,
    )
    llama_cpp("llama-quantize", "--allow-requantize", small, unpacked, "f32", 1)
    model, expected = potluck.load(small)[0], potluck.load(unpacked)[0]
    notes = " ".join(str(each.message) for each in recwarn)
    assert "no kernels for TQ2_0" in notes and "no kernels for IQ3_S" in notes
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert distance(ours + 0, theirs) < 0.025
    assert model.model.layers[0].self_attn.q_proj.weight.format != "Q8_0"


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_both_ways(llama_cpp, their_logits, their_greedy, tmp_path):
    name, plain, small = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "a.gguf", tmp_path / "b.gguf"
    convert(name, plain, "f32")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, its_tokenizer = potluck.load(plain)
    chat = [{"role": "user", "content": "What is a potluck? Answer in 12 words."}]
    prompt = its_tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids, theirs = their_logits(plain, prompt.replace("<|", "<"))
    assert distance(theirs, logits(original, ids)) < 1e-4 > distance(theirs, logits(model, ids))
    assert their_greedy(plain, prompt, 10) == greedy(original, its_tokenizer, prompt, 10)

    llama_cpp("llama-quantize", plain, small, "q4_k_m", 1)
    llama_cpp("llama-quantize", "--allow-requantize", small, plain, "f32", 1)
    ids, theirs = their_logits(plain, "A potluck is a meal to which each guest brings a dish.")
    assert distance(logits(potluck.load(small, torch.float32)[0], ids), theirs) < 1e-4
