import json
import os

import pytest
import torch
from models.tiny_models import byte_pair_tokenizer, save_gpt2, sentence_piece_tokenizer
from safetensors.torch import load_file, save_file

from potluck import Error
from potluck.data.records import Chat
from potluck.data.tokenizers import ByteTokenizer
from potluck.models.pretrained import (
    PretrainedTokenizer,
    context_length,
    load_model,
    load_tokenizer,
    save_model,
)
from potluck.models.small_model import Shape, SmallTransformer


@pytest.fixture
def folder(tmp_path):
    return save_gpt2(tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_transformers_opens_the_small_model_and_computes_the_same(tmp_path):
    model, text = (
        SmallTransformer(Shape(257, context=64, width=32, hidden=48, layers=2)),
        "Naïve <0x41> 猫\n<|end|>x",
    )
    model.save(tmp_path, end_token=256)
    ByteTokenizer().save(tmp_path, chat=False)
    opened, tokenizer = load_model(str(tmp_path)), load_tokenizer(str(tmp_path))
    tokens = tokenizer(text, return_tensors="pt")["input_ids"]
    assert tokens.tolist() == ByteTokenizer().encode([text])
    assert tokenizer.decode(tokens[0]) == text
    assert context_length(opened.config) == 64
    torch.testing.assert_close(opened(tokens).logits, model(tokens))


@pytest.mark.parametrize("build", [None, byte_pair_tokenizer, sentence_piece_tokenizer])
@pytest.mark.parametrize("invite", [False, True])
def test_the_saved_chat_template_writes_what_was_trained(tmp_path, build, invite):
    tokenizer = PretrainedTokenizer(build()) if build else ByteTokenizer()
    messages = [{"role": role, "content": f" {role}\n"} for role in ("system", "user", "assistant", "user")]
    tokenizer.save(tmp_path, chat=True)
    saved = load_tokenizer(str(tmp_path)).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=invite
    )
    assert saved == tokenizer.render(Chat(messages), invite_reply=invite)


def test_code_that_comes_with_a_model_never_runs(folder, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(code)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    edit(
        folder / "config.json",
        auto_map=classes,
        attn_implementation="./own",
        _attn_implementation_internal="./own",
    )
    assert load_model(str(folder)).config._attn_implementation == "sdpa"
    assert load_tokenizer(str(folder)).eos_token == "</s>"
    edit(folder / "config.json", model_type="own")
    with pytest.raises(Error, match="never runs a model's code"):
        load_model(str(folder))
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_cannot_call_a_function(folder, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Call()}, folder / "pytorch_model.bin")
    with pytest.raises(Error, match="never runs a model's code"):
        load_model(str(folder))
    assert not (tmp_path / "ran").exists()


def test_what_is_not_a_whole_language_model_is_refused_with_the_cause(folder, tmp_path):
    def refused(name, cause, load=load_model):
        with pytest.raises(Error, match=cause):
            load(str(name))

    refused(tmp_path / "absent", "There is no folder")
    refused(tmp_path, "has no config.json")
    refused(folder / "config.json", "is a file")
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.wpe.weight"]
    save_file(weights, tmp_path / "fewer")
    os.replace(tmp_path / "fewer", folder / "model.safetensors")
    refused(folder, "lacks 1 of the weights.*wpe")
    (folder / "model.safetensors").write_bytes(b"cut short")
    refused(folder, "Could not open the model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    refused(folder, "tokenizer", load_tokenizer)
    edit(folder / "config.json", quantization_config={"quant_method": "gptq"})
    refused(folder, "quantized")
    (folder / "config.json").write_text('{"model_type": "t5"}')
    refused(folder, "not a causal language model")


def test_a_model_with_inconsistent_sampling_settings_still_saves(folder, tmp_path):
    edit(folder / "generation_config.json", do_sample=False, temperature=0.6)
    save_model(load_model(str(folder)), tmp_path / "saved")
    assert load_model(str(tmp_path / "saved")).generation_config.eos_token_id == 0
