"""An adapter's folder knows its base, and its GGUF file means the same to llama.cpp."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from models.gguf_models import CASES, CONTEXT, distance, llama_results, logits, rewrite, text, tiny, tokenizer
from models.test_gguf_llama_cpp import PRECISE

import potluck
from potluck.models.adapters.lora import layers_named, with_lora
from potluck.models.loading import find_source
from potluck.models.saving import convert
from potluck.weights import gguf

STORED = Path(__file__).with_name("adapter_v1")

pytestmark = pytest.mark.slow


def tuned(model, **settings):
    """Under an adapter that changes its results."""
    if settings:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    else:
        model = with_lora(model, layers_named(model, None), rank=4, alpha=6, dropout=0, seed=0)
    torch.manual_seed(0)
    for each in model.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each, std=0.05)
    return model


@pytest.fixture
def home(tmp_path):
    """Holds models/base.gguf, and runs/tuned over it."""
    base = tmp_path / "home/models/base.gguf"
    potluck.save(tiny("llama", 64, num_hidden_layers=1), tokenizer(), base, "q4_0")
    model, its_tokenizer = potluck.load(base)
    its_tokenizer.chat_template = "{{ messages[0].content }} =>"
    potluck.save(tuned(model), its_tokenizer, tmp_path / "home/runs/tuned", merge=False)
    return tmp_path / "home"


def results(source, **more):
    return logits(potluck.load(source, "fp32", **more)[0])


def test_a_base_that_has_moved_is_found_by_its_content_or_else_named(home, tmp_path):
    expected = results(home / "runs/tuned")
    home = home.rename(tmp_path / "elsewhere")
    adapter = home / "runs/tuned"
    with pytest.warns(UserWarning, match="has moved from .*home/models/base.gguf to .*elsewhere/models"):
        assert torch.equal(results(adapter), expected)
    base = (home / "models/base.gguf").rename(tmp_path / "renamed.gguf")
    with pytest.raises(potluck.Error, match=r"has moved or is gone.*base_model_name_or_path"):
        potluck.load(adapter)
    assert torch.equal(results(adapter, base=base), expected)
    config = json.loads((adapter / "adapter_config.json").read_text()) | {
        "base_model_name_or_path": str(base)
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")  # As Notepad saves it.
    assert torch.equal(results(adapter), expected)


def test_one_changed_bit_of_the_weights_is_noticed_and_edited_metadata_is_not(home):
    adapter, base = home / "runs/tuned", home / "models/base.gguf"
    rewrite(base, {"general.name": "Another name"})
    potluck.load(adapter)
    with base.open("r+b") as file:
        file.seek(gguf.read(base)[1]["blk.0.ffn_up.weight"].start + 1001)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(potluck.Error, match=r"has changed.*--base"):
        potluck.load(adapter)
    with pytest.warns(UserWarning, match="has other weights"):
        convert(find_source(str(adapter), base=str(base)), home / "rebased", merge=False)
    potluck.load(home / "rebased")


def test_a_merged_file_has_the_adapters_template_and_never_replaces_the_base(home):
    adapter, base = str(home / "runs/tuned"), home / "models/base.gguf"
    merged = convert(adapter, home / "merged.gguf")
    before, after = gguf.read(base)[0], gguf.read(merged)[0]
    assert after.pop("tokenizer.chat_template") == "{{ messages[0].content }} =>"
    assert all(before[key] == after[key] for key in before if key.startswith("tokenizer."))
    assert (
        distance(results(merged), results(adapter)) < 0.02 < 0.06 < distance(results(base), results(adapter))
    )
    assert distance(results(convert(adapter, home / "folder")), results(adapter)) < 1e-5
    for merge in (True, False):
        with pytest.raises(potluck.Error, match="is the adapter's base"):
            convert(adapter, base, merge=merge)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("adapter_base.json", '{"format": "potluck-adapter", "version": 2}', "version 2.*Upgrade"),
        ("adapter_base.json", '{"format": "potluck-adapter", "version": 1, "sha256": 5}', "is damaged"),
        ("adapter_config.json", r'{"base_model_name_or_path": "C:\models"}', "must be doubled"),
        ("adapter_model.safetensors", "", "Could not open the adapter"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_with_the_cause(home, file, content, message):
    (home / "runs/tuned" / file).write_text(content)
    with pytest.raises(potluck.Error, match=message):
        potluck.load(home / "runs/tuned")


@pytest.mark.filterwarnings("ignore:.*has other weights", "ignore:Found missing adapter keys")
@pytest.mark.parametrize(("width", "layers"), [(128, 1), (64, 2)])
def test_a_base_of_another_shape_is_refused(home, width, layers):
    potluck.save(tiny("llama", width, num_hidden_layers=layers), tokenizer(), home / "other.gguf")
    with pytest.raises(potluck.Error, match=r"does not fit .*other.gguf: they differ in .*layers"):
        potluck.load(home / "runs/tuned", base=home / "other.gguf")


def test_an_adapter_that_peft_saved_opens_over_the_base_that_it_names(tmp_path):
    potluck.save(tiny("qwen2", 64), tokenizer(), tmp_path / "base")
    model = tuned(potluck.load(tmp_path / "base")[0], target_modules=["v_proj"], use_dora=True)
    model.save_pretrained(tmp_path / "theirs")
    assert torch.equal(results(tmp_path / "theirs"), logits(model))
    with pytest.raises(potluck.Error, match=r"--lora cannot take this adapter: .*magnitude"):
        convert(str(tmp_path / "theirs"), tmp_path / "a.gguf", merge=False)


def test_a_folder_of_version_1_opens(tmp_path):
    adapter = shutil.copytree(STORED, tmp_path / "adapter")
    model, _ = potluck.load(adapter, "fp32")
    expected = json.loads((adapter / "logits.json").read_text())
    assert logits(model, [5, 6, 7])[-1, :4].tolist() == pytest.approx(expected, abs=1e-5)


_UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}}


@pytest.mark.parametrize(
    ("case", "settings"),
    [(case, {}) for case in CASES if "," not in case and case not in ("llama3", "mistral")]
    + [("mistral", {"target_modules": ["embed_tokens", "lm_head", "q_proj", "k_proj"], **_UNEVEN})],
)
def test_llama_cpp_computes_the_same_with_the_adapters_file(case, settings, llama_cpp, tmp_path):
    base, adapter, out = (tmp_path / f"{name}.gguf" for name in ("base", "adapter", "logits"))
    potluck.save(tiny(case), tokenizer(), base)
    model = tuned(potluck.load(base)[0], **settings)
    potluck.save(model, tokenizer(), adapter, merge=False)
    flags = "-m", base, "--lora", adapter, "-p", text(300), "-c", CONTEXT, *PRECISE
    ids, theirs = llama_results(llama_cpp, out, *flags)
    ours = logits(model, ids)
    assert distance(theirs, ours) < (2e-3 if case.startswith(("gemma", "gpt2")) else 1e-4)
    with model.disable_adapter():
        assert distance(theirs, logits(model, ids)) > 0.05


def test_an_adapter_is_saved_even_if_its_base_is_gone(home):
    model, its_tokenizer = potluck.load(home / "models/base.gguf")
    (home / "models/base.gguf").rename(home / "renamed.gguf")
    with pytest.warns(UserWarning, match="by name alone"):
        potluck.save(model := tuned(model), its_tokenizer, home / "saved", merge=False)
    assert distance(results(home / "saved", base=home / "renamed.gguf"), logits(model)) < 0.02


def test_the_default_merge_keeps_a_change_far_smaller_than_its_step(home):
    model, its_tokenizer = potluck.load(home / "models/base.gguf")
    layer = (model := tuned(model)).get_decoder().layers[0].mlp.up_proj
    layer.scaling["default"] /= 30
    potluck.save(model, its_tokenizer, home / "merged.gguf")
    written = potluck.load(home / "merged.gguf")[0].model.layers[0].mlp.up_proj.weight
    change = layer.get_delta_weight("default").detach()
    kept = ((written.dequantize() - layer.weight.dequantize()) * change).sum() / change.square().sum()
    assert written.format == "Q8_0" and kept == pytest.approx(1, abs=0.1)
