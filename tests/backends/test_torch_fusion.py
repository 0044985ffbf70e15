"""The Triton kernels beside the operations that they replace: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from backends.test_torch_code import split_of
from torch.nn import functional as F
from triton_offline import compile_only

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.backends.torch.fusion import fuse, with_fewer_calls
from potluck.backends.torch.in_place import accumulations
from potluck.backends.torch.memory import is_view, peak_bytes
from potluck.ir.ops import Block, Op, Value


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def block(x, scale, a, b, c, bias, down):
    h = F.rms_norm(x, scale.shape, scale, 1e-5)
    return x + F.linear(F.silu(F.linear(h, a)) * F.linear(h, b, bias), down), F.linear(h, c)


def siblings(x, a, b, c, d, bias):
    return F.linear(x, a), F.linear(x, b, bias), F.linear(x, c), F.linear(x, d)


def shared(x, a, b):
    """The product is an output too, so the sum cannot take it over."""
    return (y := F.linear(x, a)), y + b


def cached(q, k, v, cos, sin, keys, values, slots):
    q, k = (rotate(x.transpose(1, 2), cos, sin) for x in (q, k))
    return q, keys.index_copy(2, slots, k), values.index_copy(2, slots, v.transpose(1, 2))


def cached_and_read(q, k, *rest):
    """The rotated keys are an output too, so they are written by a second launch."""
    return *cached(q, k, *rest), rotate(k.transpose(1, 2), *rest[1:3])


def writing(split):
    """With each `index_copy` in place, as the generation engine has them."""
    aten = torch.ops.aten
    ops = [
        replace(op, target=aten.index_copy_.default) if op.target is aten.index_copy.default else op
        for op in split.ops
    ]
    return replace(split, ops=tuple(ops))


CACHED = [
    (2, 5, 4, 12),
    (2, 5, 2, 12),
    (2, 5, 2, 7),
    (5, 12),
    (5, 12),
    (2, 2, 9, 12),
    (2, 2, 9, 7),
    [8, 0, 3, 4, 1],
]


# A function, its arguments' shapes (a list is a tensor of indices), and the kernels that it should come to.
CASES = {
    "gated block": (block, [(1, 1, 70), (70,), (37, 70), (37, 70), (5, 70), (37,), (70, 37)], 3),
    "siblings": (siblings, [(1, 2100), (3, 2100), (9, 2100), (1, 2100), (4, 2100), (9,)], 2),
    "strided": (lambda x, w: (F.linear(x[::2], w.T) + x[:5],), [(16,), (8, 5)], 1),
    "shared": (shared, [(1, 8), (4, 8), (1, 4)], 2),
    "gate of many rows": (lambda x: (F.silu(x[..., :2100]) * x[..., 2100:],), [(2, 3, 4200)], 1),
    "caches": (cached, CACHED, 1),
    "caches, keys read": (cached_and_read, CACHED, 2),
    "rotary": (
        lambda x, c, s: (rotate(x.transpose(1, 2), c, s),),
        [(2, 7, 3, 12), (2, 1, 7, 12), (7, 12)],
        1,
    ),
}


def arguments(shapes, device, dtype):
    return [
        torch.tensor(shape, device=device)
        if isinstance(shape, list)
        else (torch.randn(shape) / shape[-1] ** 0.25).to(device, dtype)
        for shape in shapes
    ]


def check(name, device, dtype):
    function, shapes, kernels = CASES[name]
    torch.manual_seed(0)
    tensors = arguments(shapes, device, dtype)
    expected = function(*(x.double() if x.is_floating_point() else x for x in tensors))
    fused = fuse(writing(split_of(function, *tensors)))
    assert sum(not is_view(op) for op in fused.ops) == kernels
    into = {value: torch.empty(value.shape, dtype=dtype, device=device) for value in written_in_place(fused)}
    found = compile_split(fused, torch.device(device), into)(*tensors)
    for ours, exact in zip(found, expected, strict=True):
        tolerance = (
            1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        ) * exact.abs().max().item()
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_give_what_they_replace(name, dtype):
    check(name, "cuda:0", dtype)


@pytest.mark.slow
def test_the_kernels_give_what_they_replace_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 8), (4, 8)]),
        (lambda x, w: F.linear(x.double(), w.double()), [(1, 8), (4, 8)]),
        (rotate, [(1, 2, 3, 5), (5,), (5,)]),
        (rotate, [(1, 1, 3, 4), (2, 1, 4), (2, 1, 4)]),
        (lambda x, c: rotate(x.half(), c, c), [(1, 2, 3, 4), (4,)]),
    ],
    ids=["two rows", "fp64", "odd width", "broadcast heads", "mixed dtypes"],
)
def test_what_the_kernels_do_not_cover_is_left_alone(function, shapes):
    split = split_of(function, *map(torch.randn, shapes))
    assert fuse(split) is split


def test_a_block_that_only_writes_to_caches_still_runs():
    split = writing(split_of(cached, *arguments(CACHED, "cpu", torch.float32)))
    call = Op(
        Block(split.ops, split.inputs, split.outputs[:1]), split.inputs, {}, (replace(split.outputs[0]),)
    )
    other = Op(
        torch.ops.aten.index_copy_.default,
        (replace(split.inputs[6]), 2, split.inputs[7], replace(split.inputs[2])),
        {},
        (replace(split.inputs[6]),),
    )
    fused = fuse(Split((call, other), split.inputs, ()))
    assert fused.ops[0].written == split.inputs[5:7]


@pytest.mark.slow
def test_other_lengths_compile_nothing_more(monkeypatch):
    built = compile_only(monkeypatch, ("cuda", 90, 32))
    for tokens, slots in ((1, 16), (5, 9), (16, 64)):
        shapes = (
            [(1, tokens, 2, 12)] * 3 + [(tokens, 12)] * 2 + [(1, 2, slots, 12)] * 2 + [list(range(tokens))]
        )
        tensors = arguments(shapes, "cpu", torch.bfloat16)
        split = split_of(lambda q, k, *rest: (*cached(q, k, *rest), F.silu(q) * k), *tensors)
        compile_split(fuse(writing(split)), torch.device("cpu"))(*tensors)
    assert (len(built), len({kernel.hash for kernel in built})) == (6, 2)


@pytest.mark.parametrize(("length", "calls"), [(1, 3), (5, 5)])
def test_fewer_calls_on_the_cpu_give_the_same(length, calls):
    def model(x, cos, sin):
        return (rotate(x.unflatten(-1, (3, 8)).transpose(1, 2), cos, sin).transpose(1, 2).flatten(2),)

    tensors = torch.randn(2, length, 24), *torch.randn(2, length, 8)
    split = with_fewer_calls(split_of(model, *tensors))
    assert len(split.ops) == calls
    torch.testing.assert_close(compile_split(split, torch.device("cpu"))(*tensors), model(*tensors))


@pytest.mark.parametrize("case", ["alone", "the sum is read", "the term is a view of it"])
def test_the_cpu_adds_to_a_stored_tensor_in_place_where_that_is_the_same(case):
    home, other, turned, total, stored = (Value(name, (3, 3), torch.float32) for name in "abcde")
    ops = (
        Op(torch.ops.aten.permute.default, (home if "view" in case else other, [1, 0]), {}, (turned,)),
        Op(torch.ops.aten.add.Tensor, (home, turned), {"alpha": 2}, (total,)),
        Op(torch.ops.aten.copy_.default, (home, total), {}, (stored,)),
    )
    split, tensors = Split(ops, (home, other), (total,) * ("read" in case)), torch.randn(2, 3, 3)
    call = replace(split, ops=(Op(Block(ops, split.inputs, split.outputs), split.inputs, {}, split.outputs),))
    expected, *outcomes = (
        (compile_split(each, torch.device("cpu"))(*(given := tensors.clone())), given)
        for each in (split, with_fewer_calls(split), with_fewer_calls(call))
    )
    torch.testing.assert_close(outcomes, [expected] * 2)
    assert len(with_fewer_calls(split).ops) == 3 - (case == "alone")
    assert peak_bytes(split, lambda op: 0, in_place=accumulations) == total.nbytes * (case != "alone")


if __name__ == "__main__":
    for name in CASES:
        for dtype in (torch.float32, torch.float16):
            check(name, "cpu", dtype)
