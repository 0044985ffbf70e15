"""Real models with their real weights, over one to four devices."""

import functools

import pytest
import torch
import transformers
from inference.tiny_models import assert_same, eager, weight_bytes

import potluck
from potluck.models.meta import meta_model, weights_folder

pytestmark = pytest.mark.hub

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    GPT2: "AutoModelForCausalLM",
    SMOLLM2: "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModel",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
}


def load(name):
    return getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32)


def prompts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(["At a potluck, everyone brings", "Paris is"], padding=True, return_tensors="pt"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(keep=2)
def test_outputs_match_and_each_device_holds_its_share(name):
    model = load(name)
    picture = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    inputs = {"pixel_values": picture} if "vit" in name else prompts(name)
    expected = eager(model, **inputs)
    for shares in ([1], [3, 1], [1, 1, 1], [1, 2, 3, 4]):
        with potluck.shard(model, replicas=[["cpu"] * len(shares)], shares=shares) as program:
            assert_same(program(**inputs), expected)
            fractions = [held / weight_bytes(model) for held in program.plan(**inputs).weight_bytes]
        assert fractions == pytest.approx([share / sum(shares) for share in shares], abs=0.05)
        assert sum(fractions) < 1.05


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (GPT2, functools.partial(potluck.schedule, devices="cpu,cpu", memory="300MiB")),
        (SMOLLM2, functools.partial(potluck.shard, replicas=[["cpu", "cpu"]])),
    ],
    ids=["gpt2 in two parts", "smollm2 in two shards"],
)
@pytest.mark.sweep(keep=1)
def test_a_model_read_from_its_file_generates_the_same_tokens(name, layout):
    options = {**prompts(name), "max_new_tokens": 5, "pad_token_id": 0}
    with layout(meta_model(name, torch.float32), weights=weights_folder(name)) as program:
        assert program.generate(**options).tolist() == load(name).generate(**options).tolist()
