"""A language model is traced once, and that trace is right for other batch sizes and lengths."""

import pytest
import torch
from inference.tiny_models import assert_same, eager, gpt2, llama, text

import potluck
from potluck.compiler import generation


@pytest.mark.parametrize("build", [gpt2, llama])
def test_one_trace_serves_every_batch_size_and_length(build):
    with potluck.schedule(build(), "cpu") as program:
        for batch, length in [(3, 3), (2, 9), (5, 40), (4, 2)]:
            assert_same(program(**text(batch, length)), eager(build(), **text(batch, length)))
        assert program._captures.count == 1


@pytest.mark.parametrize("lengths", [(4, 6, 7, 20), (20, 7, 6, 4, 1)])
def test_a_sliding_window_is_kept_where_it_hides_something(lengths):
    model = llama(kind="mistral", sliding_window=6)
    with potluck.schedule(model, "cpu") as program:
        for length in lengths:
            tokens = text(2, length)["input_ids"]
            assert_same(program(tokens), eager(model, tokens))


@pytest.mark.parametrize("build", [gpt2, lambda: llama(kind="mistral", sliding_window=6)])
def test_one_trace_generates_for_every_batch_size(build, monkeypatch):
    model, captures, capture = build(), [], generation.capture
    monkeypatch.setattr(generation, "capture", lambda *call: (captures.append(1), capture(*call))[1])
    with potluck.schedule(model, "cpu") as program:
        for batch, length in [(1, 3), (3, 40), (2, 1)]:
            expected = model.generate(**text(batch, length), max_new_tokens=4, do_sample=False)
            assert torch.equal(program.generate(**text(batch, length), max_new_tokens=4), expected)
    assert len(captures) == 1
