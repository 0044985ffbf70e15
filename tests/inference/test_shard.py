import copy
import functools
import random

import pytest
import torch
from inference import tiny_models
from inference.tiny_models import assert_same, eager, inputs_for, llama, mlp, text, weight_bytes
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import potluck

ATTENTION = "potluck.attention.default"


def cpus(count):
    return [["cpu"] * count]


def checked(model, inputs, replicas, **options):
    with potluck.shard(model, replicas=replicas, **options) as program:
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        assert_same(program(*args, **kwargs), eager(model, *args, **kwargs))
        return program.plan(*args, **kwargs)


@pytest.mark.parametrize("shares", [[1], [3, 1], [1, 1, 1], [1, 2, 3, 4]], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_outputs_match_and_each_device_holds_its_share(name, shares):
    model = getattr(tiny_models, name)()
    plan = checked(model, inputs_for(model), cpus(len(shares)), shares=shares)
    fractions = [held / weight_bytes(model) for held in plan.weight_bytes]
    assert fractions == pytest.approx([share / sum(shares) for share in shares], abs=0.05)


@pytest.mark.parametrize(
    ("heads", "key_value_heads", "devices"), [(9, 3, 2), (9, 3, 4), (8, 2, 3), (4, 1, 2), (5, 5, 3)]
)
def test_a_block_costs_two_reductions_and_every_device_attends(heads, key_value_heads, devices):
    one, two = (checked(llama(heads, key_value_heads, n), text(), cpus(devices)) for n in (1, 2))
    assert len(two.copies) - len(one.copies) == 2 * devices * (devices - 1)
    for device in range(devices):
        assert sum(split.ops.count(ATTENTION) for split in two.splits if split.device == device) == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2s_fused_projection_is_divided_by_heads(attention):
    model = copy.deepcopy(tiny_models.gpt2())
    model.set_attn_implementation(attention)
    plan = checked(model, text(), cpus(2))
    hidden = [copy for copy in plan.copies if copy.bytes == 2 * 7 * 48 * 4]
    assert (len(hidden), len(plan.copies)) == (2 * 2 * 2 + 2, 13)  # Then positions, and the logits.


def test_more_devices_than_heads_and_a_share_of_nothing():
    plan = checked(llama(2, 1), text(), cpus(4), shares=[0, 1, 1, 1])
    assert plan.weight_bytes[0] == 0
    assert {split.device for split in plan.splits} == {1, 2, 3}


def test_a_tiny_share_still_gets_some_of_each_layer():
    plan = checked(mlp(), (torch.randn(2, 64),), cpus(2), shares=[1000, 1])
    assert sum(split.ops.count("aten.linear.default") for split in plan.splits if split.device == 1) == 4


def test_many_weights_that_cannot_be_divided_are_each_stored_once():
    experts = [torch.randn(4, 128, 128) / 12 for _ in range(60)]
    plan = checked(lambda x: functools.reduce(torch.bmm, experts, x), (torch.randn(4, 1, 128),), cpus(2))
    assert plan.weight_bytes == pytest.approx([30 * experts[0].nbytes] * 2, rel=0.04)


def test_an_id_outside_a_divided_embedding_still_fails():
    with potluck.shard(nn.Embedding(100, 8), replicas=cpus(3)) as program:
        for outside in (-1, 100):
            with pytest.raises(IndexError):
                program(torch.tensor([outside]))


def test_auto_shares_give_way_to_memory_limits():
    model = mlp(256)
    limits = [weight_bytes(model) // 5, None]
    plan = checked(model, (torch.randn(2, 256),), cpus(2), memory=limits)
    assert 0.6 * limits[0] < plan.peak_bytes[0] <= limits[0]
    with pytest.raises(potluck.Error, match="is missing"):
        checked(model, (torch.randn(2, 256),), cpus(2), memory=limits[0])


def test_auto_replicas_are_the_smallest_groups_that_hold_the_model():
    model, x = mlp(256), (torch.randn(8, 256),)
    for fraction, held in ((2, [1] * 5), (0.7, [0.5] * 4), (0.35, [0.25] * 4)):
        plan = checked(model, x, "auto", devices=5 * ["cpu"], memory=int(fraction * weight_bytes(model)))
        assert [size / weight_bytes(model) for size in plan.weight_bytes] == pytest.approx(held, abs=0.01)


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_any_batch_keeps_its_order_and_replicas_exchange_nothing(batch):
    plan = checked(llama(), text(batch), [["cpu", "cpu"], ["cpu"], ["cpu"]], shares=[[3, 1], [1], [1]])
    assert all({copy.source, copy.target} == {0, 1} for copy in plan.copies)
    assert len({split.device for split in plan.splits}) == 1 + min(batch, 3)
    assert not plan.notes


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.softmax(0),
        lambda x: x.flip(0),
        lambda x: x - x.mean(0),
        lambda x: x @ x.T,
        lambda x: x - x[0],
        lambda x: x.cumsum(0),
        lambda x: x[torch.tensor([1, 0, 3, 2])],
        lambda x: torch.cat([x[2:], x[:2]]) + x,
        lambda x: x.reshape(2, 8).sum(1),
        lambda x: x.sum(),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    ],
)
def test_samples_that_interact_run_on_one_replica(model):
    plan = checked(model, (torch.randn(4, 4),), [["cpu"], ["cpu"]])
    assert len(plan.splits) == 1
    assert "One replica" in str(plan)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / len(x),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: (x.T.softmax(0), torch.ones(3)),
        lambda x: x.reshape(-1, 2).sum(1),
    ],
)
def test_what_depends_on_the_batch_size_keeps_its_value(model):
    plan = checked(model, (torch.randn(5, 4),), [["cpu"], ["cpu"]])
    assert {split.device for split in plan.splits} == {0, 1}


def test_batch_dims_name_the_axes_and_batch_shares_divide_them():
    def model(x, table):
        return table @ x

    inputs = (torch.randn(1, 3, 8).transpose(0, 2), torch.randn(8, 3))
    plan = checked(model, inputs, [["cpu"], ["cpu"]], batch_dims=(0, None), batch_shares=[3, 1])
    assert [peak - 96 for peak in plan.peak_bytes] == [6 * (12 + 32), 2 * (12 + 32)]
    plan = checked(torch.tanh, (torch.randn(1, 6),), [["cpu"], ["cpu"]], batch_dims=-1)
    assert plan.peak_bytes == [24, 24]
    with pytest.raises(ValueError, match="axis 3 of an argument"):
        checked(model, inputs, [["cpu"], ["cpu"]], batch_dims=(3, None))


class Block(nn.Module):
    """One of the ways in which people use a linear layer's columns, some of which cannot stay divided."""

    def __init__(self, width, rng):
        super().__init__()
        self.heads = rng.choice([1, 2, 3, 6])
        self.kind = rng.randrange(12)
        self.up = nn.Linear(width, 72, bias=rng.random() < 0.5)
        self.down, self.square = nn.Linear(24, width), nn.Linear(24, 24)
        self.scale = nn.Parameter(torch.randn(24))
        self.encoder = nn.TransformerEncoderLayer(24, self.heads, 32, batch_first=rng.random() < 0.7)
        self.convolution = nn.Conv1d(24, 24, 3, padding=1, groups=rng.choice([1, 24]))

    def forward(self, x):
        up = self.up(x)
        a, b, c = up.chunk(3, -1)
        q, k, v = up.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = [
            lambda: F.silu(a) * b + c * self.scale,
            lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2),
            lambda: ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2),
            lambda: F.layer_norm(a, [24]) + b,
            lambda: up[..., ::3] * up[..., 1::3],
            lambda: up[..., 1:25] + up[..., :24],
            lambda: torch.cat([a[..., 5:], c[..., :5]], -1).relu(),
            lambda: self.square(self.square(a).tanh()),
            lambda: self.encoder(a),
            lambda: self.convolution(a.mT).mT + b.amax(-1, keepdim=True),
            lambda: F.rms_norm(q, q.shape[-1:]).transpose(1, 2).flatten(2) + up[..., 7, None],
            lambda: a.flip(-1) + (b @ self.square.weight) + c.roll(1, 1),
        ][self.kind]()
        return x + self.down(y)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_random_architectures_match_on_random_layouts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.choice([5, 16, 33])
    model = nn.Sequential(*(Block(width, rng) for _ in range(3))).eval()
    model[0].kind = seed % 12
    replicas = [["cpu"] * rng.randint(2, 4) for _ in range(rng.randint(1, 2))]
    shares = [[rng.randint(1, 5) for _ in group] for group in replicas]
    checked(model, (torch.randn(rng.randint(1, 4), rng.randint(1, 5), width),), replicas, shares=shares)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_a_meta_model_loads_from_safetensors(name, tmp_path):
    model = getattr(tiny_models, name)()
    model.save_pretrained(tmp_path, max_shard_size="100KB" if name == "llama" else "1GB")
    with torch.device("meta"):
        empty = type(model)(model.config)
    inputs = inputs_for(model)
    with potluck.shard(empty, replicas=cpus(2), weights=tmp_path) as program:
        assert_same(program(**inputs), eager(model, **inputs))
    assert all(tensor.is_meta for tensor in (*empty.parameters(), *empty.buffers()))


def test_the_wrong_weights_are_refused_at_once(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file({"weight": torch.ones(4, 4)}, path)
    with pytest.raises(potluck.Error, match=r"lacks 1 of .* bias"):
        potluck.shard(nn.Linear(4, 4, device="meta"), replicas=cpus(2), weights=path)
    with pytest.raises(potluck.Error, match=r"weight is \[5, 4\] in the model, but \[4, 4\]"):
        potluck.shard(nn.Linear(4, 5, device="meta"), replicas=cpus(2), weights=path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"replicas": []}, ValueError, "no device"),
        ({"replicas": [["cpu"], []]}, ValueError, "no device"),
        ({"replicas": 2}, TypeError, "list of lists"),
        ({"shares": [1, 2, 3]}, ValueError, "3 entries for 2"),
        ({"shares": [[1, 2], [1, 2]]}, ValueError, "2 lists for 1 replicas"),
        ({"batch_shares": [1, 1]}, ValueError, "batch_shares has 2"),
        ({"batch_dims": "first"}, ValueError, "batch_dims must be"),
        ({"devices": "cpu"}, ValueError, "either devices or replicas"),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        potluck.shard(mlp(), **{"replicas": cpus(2), **options})
