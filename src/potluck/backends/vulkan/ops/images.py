"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from potluck.backends.interface import Value
from potluck.backends.vulkan.matmul import Product
from potluck.backends.vulkan.nodes import Node, arithmetic, compare, coordinate, gather, node, position, reduce, require, resized, where
from potluck.backends.vulkan.ops.reductions import first_largest
from potluck.backends.vulkan.ops.rules import rule
from potluck.backends.vulkan.views import View

Sizes = int | Sequence[int]


def _pair(sizes: Sizes) -> list[int]:
    return [sizes, sizes] if isinstance(sizes, int) else [sizes[0], sizes[-1]]


@rule("convolution")
def convolution(
    out: Value,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Node:
    """A product of the weights with the image's windows. A transposed one spreads the image out first."""
    require(x.rank == weight.rank and x.rank in (3, 4) and x.is_float and x.numel)
    strides, paddings, dilations, spreads, shape = _pair(stride), _pair(padding), _pair(dilation), [1, 1], out.shape
    if x.rank == 3:
        x, weight = (each.reshape(resized(each.shape, 2, 1, each.shape[2])) for each in (x, weight))
        shape, paddings[0] = resized(shape, 2, 1, shape[2]), 0
    batch, channels, taps = x.shape[0], x.shape[1] // groups, weight.shape[2:]
    weight = weight.reshape(resized(weight.shape, 0, groups, weight.shape[0] // groups))
    if transposed:
        weight = weight.swap(1, 2).slice(3, taps[0] - 1, taps[0], -1).slice(4, taps[1] - 1, taps[1], -1)
        paddings = [d * (size - 1) - p for d, size, p in zip(dilations, taps, paddings, strict=True)]
        strides, spreads = spreads, strides
    filters, depth, area = shape[1] // groups, channels * math.prod(taps), shape[2] * shape[3]

    def kernel(weights: View, image: View) -> Product:
        windows = {"WINDOWS": 1, "OUTPUT_WIDTH": shape[3]}
        axes = [image.shape[2:], image.strides[2:], taps, strides, paddings, dilations, spreads]
        for name, (y, x) in zip(["SIZE", "PITCH", "KERNEL", "STRIDE", "PADDING", "DILATION", "SPREAD"], axes, strict=True):
            windows |= {f"Y_{name}": y, f"X_{name}": x}
        image_strides = (image.strides[0], image.strides[1] * channels, 0, image.strides[1])
        patches = View(image.storage, image.dtype, (batch, groups, area, depth), image_strides, image.offset)
        return Product((weights.expand((batch, groups, filters, depth)), patches), windows)

    y = node("kernel", [weight.reshape([groups, filters, depth]), x], shape, out.dtype, kernel)
    return y + bias.reshape([shape[1], 1, 1]) if bias else y


def _windows(out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Node]:
    """The row and column in the image of each element of each window, perhaps outside it."""
    require(x.numel)
    space = (*out.shape, *_pair(size))
    places = []
    for axis, step, pad, gap in zip((-4, -3), _pair(stride or size), _pair(padding), _pair(dilation), strict=True):
        strides = [0] * len(space)
        strides[axis], strides[axis + 2] = step, gap
        places.append(position(space, strides, -pad))
    return places


def _read(x: Node, places: Sequence[Node]) -> tuple[Node, Node]:
    """The nearest pixels, and whether they are the ones asked for."""
    y, z = (arithmetic("MIN", arithmetic("MAX", at, 0), size - 1) for at, size in zip(places, x.shape[-2:], strict=True))
    leading = [coordinate(y.shape, axis) for axis in range(x.rank - 2)]
    return gather(x, [*leading, y, z]), compare("EQ", y, places[0]) & compare("EQ", z, places[1])


@rule("max_pool2d_with_indices")
def max_pool(out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> tuple[Node, Node]:
    require(x.is_float)
    row, column = _windows(out, x, size, stride, padding, dilation)
    pixels, inside = _read(x, [row, column])
    pixels = where(inside, pixels, -math.inf)
    places = where(inside, row * x.shape[-1] + column, (1 << 31) - 1)
    return reduce("MAX", pixels, [-2, -1]), first_largest(pixels, places, [-2, -1])


@rule("avg_pool2d")
def average_pool(
    out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, ceil: bool, count_padding: bool, divisor: int | None
) -> Node:
    require(x.is_float)
    places = _windows(out, x, size, stride, padding, 1)
    pixels, inside = _read(x, places)
    total = reduce("ADD", where(inside, pixels, 0.0), [-2, -1])
    if divisor or (count_padding and not ceil):
        return total / (divisor or math.prod(_pair(size)))
    if count_padding:
        row, column = (at < n + pad for at, n, pad in zip(places, x.shape[-2:], _pair(padding), strict=True))
        inside = row & column
    return total / reduce("ADD", inside, [-2, -1])


@rule("_adaptive_avg_pool2d")
def adaptive_average_pool(out: Value, x: Node, *_: Any) -> Node:
    """Each axis in turn. Output i averages from floor(i * n / m) up to ceil((i + 1) * n / m)."""
    require(x.numel)
    for axis in (x.rank - 1, x.rank - 2):
        n, m = x.shape[axis], out.shape[axis]
        if n % m == 0:
            total = reduce("ADD", x.reshape(resized(x.shape, axis, m, n // m)), [axis + 1]) / (n // m)
        else:
            space = resized(x.shape, axis, m, n // m + 2)
            start = arithmetic("QUOTIENT", coordinate(space, axis) * n, m)
            end = arithmetic("QUOTIENT", coordinate(space, axis) * n + (n + m - 1), m)
            at = start + coordinate(space, axis + 1)
            indices = [coordinate(space, each + (each > axis)) for each in range(x.rank)]
            indices[axis] = arithmetic("MIN", at, n - 1)
            total = reduce("ADD", where(at < end, gather(x, indices) / (end - start), 0.0), [axis + 1])
        x = total.reshape(resized(x.shape, axis, m))
    return x
