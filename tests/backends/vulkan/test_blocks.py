"""A split that calls blocks computes what the same operations do when written out."""

import dataclasses
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import assert_matches, execute, rand, record
from torch.utils._pytree import tree_map

from potluck.backends.allocate import allocate
from potluck.backends.interface import Split
from potluck.backends.vulkan.compiler import lowering
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import Block, Op, Value, aten


def block_of(function, *inputs):
    split, _ = record(function, inputs, Limits())
    return Block(split.ops, split.inputs, split.outputs)


def value(*shape, dtype=torch.float32):
    return Value("v", shape, dtype)


def emit(ops, target, *args):
    """Add a call, or an operation whose result is like its first argument."""
    outputs = tuple(map(dataclasses.replace, target.outputs if isinstance(target, Block) else args[:1]))
    ops.append(Op(target, args, {}, outputs))
    return outputs


def inlined(split):
    """A write in place gives a new value, which later operations must read."""
    ops, names = [], {}

    def add(op, scope, outputs):
        def named(x):
            x = scope.get(x, x) if isinstance(x, Value) else x
            while isinstance(x, Value) and x in names:
                x = names[x]
            return x

        args, kwargs = tree_map(named, (op.args, dict(op.kwargs)))
        ops.append(Op(op.target, args, kwargs, outputs))
        if op.target._schema.is_mutable:
            names[args[0]] = outputs[0]

    for call in split.ops:
        if not isinstance(block := call.target, Block):
            add(call, {}, call.outputs)
            continue
        scope = dict(zip((*block.inputs, *block.outputs), (*call.args, *call.outputs), strict=True))
        for op in block.ops:
            add(op, scope, tuple(scope.setdefault(v, dataclasses.replace(v)) for v in op.outputs))
    return Split(tuple(ops), split.inputs, split.outputs)


def assert_equals_inlined(backend, split, inputs):
    called, flat = backend.lower(split), backend.lower(inlined(split))
    for actual, expected in zip(*(execute(backend, each, inputs) for each in (called, flat)), strict=True):
        assert not expected.isnan().any()
        assert_matches(actual, expected)
    return called, flat


def layer(x, weight, cache, position):
    q, k = F.linear(F.rms_norm(x, (16,)), weight).chunk(2, -1)
    keys = cache.index_copy_(0, position, k)[None, None]
    return x + F.scaled_dot_product_attention(q[None, None], keys, keys)[0, 0]


def decoder(depth):
    example = [rand(1, 16), rand(32, 16), rand(8, 16), torch.tensor([3])]
    block, ops = block_of(layer, *example), []
    inputs, tensors = [value(1, 16), value(1, dtype=torch.int64)], [example[0], example[3]]
    (x,) = emit(ops, aten._softmax.default, inputs[0], -1, False)
    for seed in range(depth):
        inputs += [value(32, 16), value(8, 16)]
        tensors += [rand(32, 16, seed=seed), rand(8, 16, seed=seed)]
        (x,) = emit(ops, block, x, *inputs[-2:], inputs[1])
    outputs = emit(ops, aten._softmax.default, x, -1, False)
    return Split(tuple(ops), tuple(inputs), outputs), tensors


def test_layers_with_caches_take_no_more_barriers_or_dispatches_than_inlined(vulkan):
    called, flat = assert_equals_inlined(vulkan, *decoder(6))
    assert len(called.code.levels) <= len(flat.code.levels) and called.steps <= flat.steps
    assert len(called.temporaries) <= 2 * 6 + 1 < len(flat.temporaries)


def test_memory_does_not_grow_with_depth():
    shallow, deep = (lowering.lower(decoder(depth)[0], Limits()) for depth in (3, 30))
    assert allocate(shallow.temporaries, 256, 1 << 30)[1] == allocate(deep.temporaries, 256, 1 << 30)[1]


def test_a_block_is_lowered_once_for_every_split_and_forgotten_with_them():
    split, _ = decoder(4)
    routines = {call.routine for _ in range(2) for call in lowering.lower(split, Limits()).code.calls[1:-1]}
    assert len(routines) == 1
    assert lowering.lower(split, Limits(subgroup=32)).code.calls[1].routine not in routines
    routine = weakref.ref(routines.pop())
    del split
    gc.collect()
    assert routine() is None


@pytest.mark.parametrize(("rows", "together"), [(4, True), (1 << 20, False)])
def test_independent_calls_share_levels_unless_their_scratch_is_large(rows, together):
    x, y = value(rows, 4), value(rows, 4)
    scan = (Op(aten.cumsum.default, (x, 1), {}, (y,)), Op(aten.cumsum.default, (y, 0), {}, (value(rows, 4),)))
    block, ops, given = Block(scan, (x,), scan[1].outputs), [], value(rows, 4)
    outputs = (*emit(ops, block, given), *emit(ops, block, given))
    levels = lowering.lower(Split(tuple(ops), (given,), outputs), Limits()).code.levels
    assert list(map(len, levels)) == ([2, 2] if together else [1] * 4)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_calls_operations_and_writes(vulkan, seed):
    rng, x = random.Random(seed), rand(8, 8)
    reading = block_of(lambda a, b: ((a @ b).softmax(1) @ a, b.T, a.cumsum(0).cumsum(1).tanh()), x, x)
    ignoring = block_of(lambda a, b: a.sin(), x, x)
    writing = block_of(lambda total, a: total.copy_(total + a.softmax(0) @ a).cos(), x, x)
    inputs = tuple(value(8, 8) for _ in range(4))
    ops, made, states = [], [], list(inputs[2:])
    for _ in range(14):
        (a, b), i = rng.choices([*inputs[:2], *made[-5:], *states], k=2), rng.randrange(2)
        kind = rng.choice(["call", "call", "write", "operation", "operation", "copy"])
        if kind == "write" and a is not states[i]:
            made += emit(ops, writing, states[i], a)
        elif kind == "copy" and a is not states[i]:
            (states[i],) = emit(ops, aten.copy_.default, states[i], a)
        elif kind == "call":
            made += emit(ops, rng.choice([reading, ignoring]), a, b)
        else:
            made += emit(ops, aten.add.Tensor, a, b)
    split = Split(tuple(ops), inputs, tuple(made[::3]))
    assert_equals_inlined(vulkan, split, [rand(8, 8, seed=i) / 4 for i in range(4)])
