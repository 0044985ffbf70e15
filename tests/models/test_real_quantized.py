"""A real model in Q4_K_M on each kind of device. Unlike random weights, its activations have outliers."""

import pytest
import torch
from models.gguf_models import llama_results, logits, text

import potluck
from potluck.models.saving import convert

pytestmark = [pytest.mark.hub, pytest.mark.slow]
DEVICES = [
    "cpu",
    pytest.param("vulkan:0", marks=pytest.mark.sweep),
    pytest.param("cuda:0", marks=pytest.mark.gpu),
]
TOKENS, DECODED = 160, 96


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "smol.gguf"
    convert("HuggingFaceTB/SmolLM2-135M-Instruct", path, "q4_k_m")
    return path


@pytest.fixture(scope="module")
def oracles(path, llama_cpp):
    """A text's ids, and their logits from the unpacked weights in fp32 and from llama.cpp's own kernels."""
    out = path.with_name("logits.gguf")
    # A build with BLAS hands it batches of 32 tokens or more, unpacked, and then rounds nothing.
    ids, theirs = llama_results(llama_cpp, out, "-m", path, "-p", text(TOKENS), "-c", 256, "-ub", 16)
    model = potluck.load(path, torch.float32)[0]
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)
    return ids, logits(model, ids), theirs


def read_and_decoded(program, ids):
    """The logits of the text read at once, and those of its last tokens when each is a step of decoding."""
    decoded = []

    def follow_the_text(so_far, scores):
        decoded.append(scores[0].float().cpu().clone())
        forced = torch.full_like(scores, -torch.inf)
        forced[0, ids[min(so_far.shape[1], len(ids) - 1)]] = 0
        return forced

    prompt = torch.tensor([ids[: 1 - DECODED]])
    program.generate(prompt, max_new_tokens=DECODED, do_sample=False, logits_processor=[follow_the_text])
    return program(torch.tensor([ids]), use_cache=False).logits[0].float().cpu(), torch.stack(decoded)


def divergence(found, expected):
    """Kullback and Leibler's, as a mean over the tokens."""
    p, q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize("device", DEVICES)
def test_explicit_fp32_gives_the_unpacked_models_logits(device, path, oracles):
    ids, expected, _ = oracles
    with potluck.schedule(potluck.load(path, torch.float32)[0], devices=device) as program:
        read, decoded = read_and_decoded(program, ids)
    assert (read - expected).abs().max() < 1e-4 * expected.abs().max()
    assert (decoded - expected[-DECODED:]).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("device", DEVICES)
def test_rounded_activations_cost_no_more_than_in_llama_cpp(device, path, oracles):
    ids, expected, theirs = oracles
    with potluck.schedule(potluck.load(path)[0], devices=device) as program:
        read, decoded = read_and_decoded(program, ids)
    assert divergence(read, expected) <= divergence(theirs, expected)
    assert divergence(decoded, expected[-DECODED:]) <= divergence(theirs[-DECODED:], expected[-DECODED:])
