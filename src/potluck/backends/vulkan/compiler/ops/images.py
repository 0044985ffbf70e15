"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from potluck.backends.vulkan.compiler.dispatch import inverse
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.compiler.nodes import (
    Node,
    Operand,
    arithmetic,
    compare,
    coordinate,
    gather,
    node,
    position,
    reduce,
    require,
    resized,
    where,
)
from potluck.backends.vulkan.compiler.ops.reductions import first_largest
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import Shape, View
from potluck.ir.ops import Value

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
    strides, paddings, dilations, spreads, shape = (
        _pair(stride),
        _pair(padding),
        _pair(dilation),
        [1, 1],
        out.shape,
    )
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
    pairs = {"KERNEL": taps, "STRIDE": strides, "PADDING": paddings, "DILATION": dilations, "SPREAD": spreads}

    def kernel(weights: View, image: View) -> Product:
        windows, sizes = {"WINDOWS": 1}, {"OUTPUT_WIDTH": shape[3], "OUTPUT_WIDTH_INVERSE": inverse(shape[3])}
        for axis, name in enumerate("YX"):
            sizes |= {f"{name}_SIZE": image.shape[2 + axis], f"{name}_PITCH": image.strides[2 + axis]}
            windows |= {f"{name}_{key}": pair[axis] for key, pair in pairs.items()}
        image_strides = (image.strides[0], image.strides[1] * channels, 0, image.strides[1])
        patches = View(image.storage, image.dtype, (batch, groups, area, depth), image_strides, image.offset)
        operands = weights.expand((batch, groups, filters, depth)), patches
        return Product(operands, windows, sizes, half=x.dtype.itemsize == 2)

    y = node("kernel", [weight.reshape([groups, filters, depth]), x], shape, out.dtype, kernel)
    return y + bias.reshape([shape[1], 1, 1]) if bias else y


def _windows(out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Node]:
    """The row and column in the image of each element of each window, perhaps outside it."""
    require(x.numel)
    space = (*out.shape, *_pair(size))
    places = []
    for axis, step, pad, gap in zip(
        (-4, -3), _pair(stride or size), _pair(padding), _pair(dilation), strict=True
    ):
        strides = [0] * len(space)
        strides[axis], strides[axis + 2] = step, gap
        places.append(position(space, strides, -pad))
    return places


def _nearest(x: Node, places: Sequence[Node]) -> tuple[list[Node], Node]:
    """The indices of the nearest pixels, and whether they are the ones asked for."""
    y, z = (
        arithmetic("MIN", arithmetic("MAX", at, 0), size - 1)
        for at, size in zip(places, x.shape[-2:], strict=True)
    )
    leading = [coordinate(y.shape, axis) for axis in range(x.rank - 2)]
    return [*leading, y, z], compare("EQ", y, places[0]) & compare("EQ", z, places[1])


def _read(x: Node, places: Sequence[Node]) -> tuple[Node, Node]:
    indices, inside = _nearest(x, places)
    return gather(x, indices), inside


@rule("max_pool2d_with_indices")
def max_pool(
    out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[Node, Node]:
    require(x.is_float)
    row, column = _windows(out, x, size, stride, padding, dilation)
    pixels, inside = _read(x, [row, column])
    pixels = where(inside, pixels, -math.inf)
    places = where(inside, row * x.shape[-1] + column, (1 << 31) - 1)
    return reduce("MAX", pixels, [-2, -1]), first_largest(pixels, places, [-2, -1])


def _covering(
    out: Value, grad: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> tuple[list[Node], Node]:
    """For each pixel, the rows and columns of the few windows that may hold it, and which of those span it.

    Gradients are gathered from these, since a scatter would add them in no fixed order.
    """
    require(grad.numel)
    steps = _pair(stride or size)
    spans = [gap * (taps - 1) + 1 for taps, gap in zip(_pair(size), _pair(dilation), strict=True)]
    space = (*out.shape, *(-(-span // step) for span, step in zip(spans, steps, strict=True)))
    windows, spanned = [], []
    for axis, step, pad, span in zip((-4, -3), steps, _pair(padding), spans, strict=True):
        pixel = coordinate(space, axis) + pad
        windows.append(arithmetic("QUOTIENT", pixel, step) - coordinate(space, axis + 2))
        spanned.append(pixel - windows[-1] * step < span)
    return windows, spanned[0] & spanned[1]


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(
    out: Value,
    grad: Node,
    x: Node,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil: bool,
    chosen: Node,
) -> Node:
    windows, _ = _covering(out, grad, size, stride, padding, dilation)
    places, inside = _nearest(grad, windows)
    space = inside.shape
    pixel = position(space, [*[0] * (x.rank - 2), x.shape[-1], 1, 0, 0])
    won = inside & compare("EQ", gather(chosen, places), pixel)
    return reduce("ADD", where(won, gather(grad, places), 0.0), [-2, -1])


def _divisor(
    shape: Shape,
    x: Node,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Operand:
    """What the sum of each window is divided by, in a result of this shape."""
    if divisor or (count_padding and not ceil):
        return divisor or math.prod(_pair(size))
    lengths = []
    for axis, taps, step, pad in zip(
        (-2, -1), _pair(size), _pair(stride or size), _pair(padding), strict=True
    ):
        start, beyond = coordinate(shape[-2:], axis) * step - pad, pad * count_padding
        lengths.append(
            arithmetic("MIN", start + taps, x.shape[axis] + beyond) - arithmetic("MAX", start, -beyond)
        )
    return lengths[0] * lengths[1]


@rule("avg_pool2d")
def average_pool(out: Value, x: Node, size: Sizes, stride: Sizes, padding: Sizes, *counting: Any) -> Node:
    require(x.is_float)
    pixels, inside = _read(x, _windows(out, x, size, stride, padding, 1))
    total = reduce("ADD", where(inside, pixels, 0.0), [-2, -1]).reshape(out.shape)
    return total / _divisor(out.shape, x, size, stride, padding, *counting)


@rule("avg_pool2d_backward")
def average_pool_backward(
    out: Value, grad: Node, x: Node, size: Sizes, stride: Sizes, padding: Sizes, *counting: Any
) -> Node:
    windows, spanned = _covering(out, grad, size, stride, padding, 1)
    shares, inside = _read(grad / _divisor(grad.shape, x, size, stride, padding, *counting), windows)
    return reduce("ADD", where(inside & spanned, shares, 0.0), [-2, -1])


@rule("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(out: Value, grad: Node, x: Node) -> Node:
    """Each axis in turn. Input j lies in a few outputs' windows, from number floor(j * m / n) on."""
    require(grad.numel)
    for axis in (x.rank - 1, x.rank - 2):
        n, m = x.shape[axis], grad.shape[axis]
        space = resized(grad.shape, axis, n, m // n + 2)
        window = arithmetic("QUOTIENT", coordinate(space, axis) * m, n) + coordinate(space, axis + 1)
        start, end = (
            arithmetic("QUOTIENT", window * n, m),
            arithmetic("QUOTIENT", window * n + (n + m - 1), m),
        )
        indices = [coordinate(space, each + (each > axis)) for each in range(x.rank)]
        indices[axis] = arithmetic("MIN", window, m - 1)
        holds = compare("LE", start, coordinate(space, axis))
        total = reduce("ADD", where(holds, gather(grad, indices) / (end - start), 0.0), [axis + 1])
        grad = total.reshape(resized(grad.shape, axis, n))
    return grad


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
            total = reduce("ADD", where(at < end, gather(x, indices), 0.0), [axis + 1])
            total /= (end - start).slice(axis + 1, 0, 1)
        x = total.reshape(resized(x.shape, axis, m))
    return x
