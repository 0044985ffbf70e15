"""Operations that make tensors from nothing, or only rearrange them."""

from typing import Any

import torch

from potluck.backends.vulkan.compiler.nodes import (
    Node,
    concatenate,
    constant,
    coordinate,
    node,
    position,
    require,
    resized,
    scatter,
    where,
)
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.ir.ops import Value
from potluck.ir.sizes import Varying, VaryingFloat


@rule("view")
def reshape(out: Value, x: Node, *_: Any) -> Node:
    return x.reshape(out.shape)


@rule("expand clone")
def same(out: Value, x: Node, *_: Any) -> Node:
    return x


@rule("permute")
def permute(out: Value, x: Node, order: list[int]) -> Node:
    return x.permute([axis % x.rank for axis in order])


@rule("slice.Tensor")
def take_slice(out: Value, x: Node, axis: int, start: int | None, end: int | None, step: int) -> Node:
    return x.slice(axis, range(x.shape[axis])[start:end:step].start, out.shape[axis], step)


@rule("select.int")
def select(out: Value, x: Node, axis: int, index: int) -> Node:
    return x.slice(axis, index % x.shape[axis], 1)


@rule("flip")
def flip(out: Value, x: Node, axes: list[int]) -> Node:
    for axis in axes if x.shape else ():
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rule("repeat")
def repeat(out: Value, x: Node, times: list[int]) -> Node:
    sizes = (1,) * (len(times) - x.rank) + x.shape
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return spaced.expand([n for pair in zip(times, sizes, strict=True) for n in pair])


@rule("cat")
def cat(out: Value, pieces: list[Node], axis: int) -> Node:
    return concatenate([piece.to(out.dtype, rounded=False) for piece in pieces], axis % len(out.shape))


@rule("constant_pad_nd")
def pad(out: Value, x: Node, padding: list[int], value: float) -> Node:
    for axis, before, after in zip(reversed(range(x.rank)), padding[::2], padding[1::2], strict=False):
        size = x.shape[axis] + min(before, 0) + min(after, 0)
        require(size > 0 and x.numel)
        edges = [constant(value, x.dtype, resized(x.shape, axis, max(n, 0))) for n in (before, after)]
        x = concatenate([edges[0], x.slice(axis, max(-before, 0), size), edges[1]], axis)
    return x


@rule("slice_scatter")
def slice_scatter(
    out: Value, x: Node, values: Node, axis: int, start: int | None, end: int | None, step: int
) -> Node:
    indices = [coordinate(values.shape, each) for each in range(x.rank)]
    strides = resized((0,) * x.rank, axis, step)
    indices[axis] = position(values.shape, strides, range(x.shape[axis])[start:end:step].start)
    return scatter(x, indices, values)


@rule("select_scatter")
def select_scatter(out: Value, x: Node, values: Node, axis: int, index: int) -> Node:
    index %= x.shape[axis]
    return slice_scatter(out, x, values.reshape(resized(x.shape, axis, 1)), axis, index, index + 1, 1)


@rule("tril")
def lower_triangle(out: Value, x: Node, diagonal: int) -> Node:
    return where(position(x.shape[-2:], (-1, 1)) > diagonal, 0, x)


@rule("triu")
def upper_triangle(out: Value, x: Node, diagonal: int) -> Node:
    return where(position(x.shape[-2:], (-1, 1)) < diagonal, 0, x)


@rule("copy_")
def overwrite(out: Value, base: Node, values: Node, *_: Any) -> Node:
    return node("overwrite", [base, values.to(out.dtype).expand(out.shape)], out.shape, out.dtype)


def _filled(out: Value, value: float) -> Node:
    if out.dtype.is_floating_point and value not in (0, 1):
        rounded = torch.tensor(value, dtype=torch.float64, device="cpu").to(out.dtype).item()
        value = VaryingFloat(rounded) if type(value) in (Varying, VaryingFloat) else rounded
    return constant(value, out.dtype, out.shape)


rule("full fill.Scalar")(lambda out, _, value, *options: _filled(out, value))
rule("scalar_tensor")(lambda out, value, *options: _filled(out, value))


@rule("arange.start_step")
def arange(out: Value, start: float, end: float, step: float, *_: Any) -> Node:
    if isinstance(start, int) and isinstance(step, int) and max(abs(start), abs(end), abs(step)) < 1 << 31:
        return position(out.shape, (step,), start)
    require(out.dtype.is_floating_point or isinstance(start + step, int))
    return position(out.shape) * step + start
