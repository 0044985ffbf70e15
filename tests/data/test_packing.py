"""Packed rows hold every example once, with little padding, and give the unpacked loss and gradients."""

import json
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from compiler.test_attention_gradients import counts
from compiler.test_masks import is_square
from training.families import FAMILIES, build

from potluck.data.corpus import open_corpus
from potluck.data.packing import choose_width, collate_rows, pack
from potluck.data.samples import StoreSubset, collate, next_token_loss
from potluck.data.store import tokenize
from potluck.data.tokenizers import ByteTokenizer
from potluck.ir.ops import unrolled
from potluck.models.packing import keeps_examples_apart
from potluck.training.replicas.device_model import DeviceModel

# State-space, recurrent, ALiBi from a mask of padding, and positions of its own.
MIXING = {"mamba", "rwkv", "bloom", "mpt", "bart"}


class Small(ByteTokenizer):
    """For a vocabulary of 64."""

    def __init__(self):
        self.size, self.start, self.end = 64, [], [2]


def examples_of(folder, lengths, held=0):
    choose = random.Random(0)
    texts = ["".join(choose.choices("0123456789", k=length)) for length in lengths]
    records = [{"prompt": text[: len(text) // 2], "completion": text[len(text) // 2 :]} for text in texts]
    (folder / "a.json").write_text(json.dumps(records))
    store = tokenize(open_corpus(folder / "a.json"), Small(), folder / "store", seq_len=max(lengths))
    return StoreSubset(store, held, held_out=False)


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    """The same examples, packed and not."""
    examples = examples_of(tmp_path_factory.mktemp("examples"), [9, 1, 20, 7, 2, 13, 5])
    return collate_rows(list(pack(examples, 37)), width=37, limit=37), collate(list(examples))


@pytest.mark.parametrize("seed", range(5))
def test_each_example_is_in_one_row_whole(tmp_path, seed):
    choose = random.Random(seed)
    examples = examples_of(tmp_path, [choose.randint(1, 50) for _ in range(60)], held=seed)
    width, found = choose.randint(20, 90), []
    for inputs, targets, positions in pack(examples, width):
        starts = np.flatnonzero(positions == 0)[1:]
        assert len(inputs) <= width or not len(starts)
        found += zip(np.split(inputs, starts), np.split(targets, starts), strict=True)
    assert sorted(np.stack(x).tolist() for x in found) == sorted(np.stack(x).tolist() for x in examples)


@pytest.mark.slow
@pytest.mark.parametrize("count", [50, 400])
@pytest.mark.parametrize("limit", [400, 1024, 8192])
def test_chats_of_40_to_400_tokens_fill_one_shape_and_keep_their_steps(tmp_path, count, limit):
    examples = examples_of(tmp_path, np.random.default_rng(0).integers(40, 401, count).tolist())
    rows = pack(examples, width := choose_width(examples.lengths(), 8, limit))
    assert collate_rows(list(rows), width=width, limit=limit)["inputs"].shape == (len(rows), width)
    assert examples.lengths().sum() / (len(rows) * width) > (0.9 if limit > 400 else 0.85)
    assert 0.85 < len(rows) / rows.rows_for(8) / (count / 8) < 1.2


def test_one_long_example_does_not_widen_the_rows_of_the_short_ones(tmp_path):
    examples = examples_of(tmp_path, [20] * 199 + [1000])
    rows = pack(examples, width := choose_width(examples.lengths(), 8, 1000))
    assert rows.rows_for(8) == 1 and len(rows) >= 0.7 * 200 / 8
    assert {collate_rows([row], width=width, limit=1000)["inputs"].shape[1] for row in rows} == {width, 1000}


def test_a_tail_of_longer_examples_leaves_a_step_rows_to_divide():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.7, 5000).astype(int) + 1
    assert 1.5 * choose_width(lengths, 8, 2048) < min(lengths.max(), 8 * lengths.mean())


def gradients(model, batch):
    total, count = next_token_loss(model, batch)
    found = torch.autograd.grad(total, list(model.parameters()), allow_unused=True, materialize_grads=True)
    return total.item(), count.item(), torch.cat([each.flatten() for each in found])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES["CausalLM"].split()),
        *((family, {"attn_implementation": "eager"}) for family in ("llama", "gpt2", "gemma2")),
        ("llama4_text", {"floor_scale": 24, "no_rope_layer_interval": 2, "intermediate_size_mlp": 48}),
    ],
    ids=str,
)
def test_a_model_is_packed_exactly_if_that_keeps_its_loss_and_gradients(batches, family, options):
    model, _ = build(f"CausalLM/{family}", **options)
    (total, count, ours), (expected, tokens, theirs) = (gradients(model.eval(), each) for each in batches)
    same = abs(total - expected) < 1e-6 * expected and bool((ours - theirs).norm() < 1e-5 * theirs.norm())
    assert count == tokens
    assert keeps_examples_apart(model.config, 37) == same
    assert same == (family not in {*MIXING, "llama4_text"})


@pytest.mark.slow
def test_alibi_that_rounds_a_tokens_place_is_not_packed():
    model, _ = build("CausalLM/falcon", alibi=True)
    assert not keeps_examples_apart(model.config, 400)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_compiled_attention_gets_the_examples_bounds_and_no_square_mask(batches, family):
    model, _ = build(f"CausalLM/{family}")
    expected = gradients(model, batches[1])[2]
    with closing(DeviceModel(model.train(), "cpu")) as device:
        device.run(next_token_loss, batches[0], seed=0, gradients=True)
        device.download_gradients()
        (schedule,) = device.session._bound
    ops, found = list(unrolled(schedule.graph.ops)), torch.cat([p.grad.flatten() for p in model.parameters()])
    assert counts(ops) == [2, 2] and not is_square(ops, 37)
    assert (found - expected).norm() < 1e-5 * expected.norm()
