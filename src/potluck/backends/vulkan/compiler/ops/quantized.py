"""Quantized weights. Few rows read the blocks themselves. For many, the weight is unpacked into scratch."""

import functools
import math
from collections.abc import Callable

import torch

from potluck.backends.blocks import FEW_ROWS, FEW_ROWS_AN_EXPERT, columns_at_once, outputs_at_once
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.compiler.nodes import Node, arithmetic, constant, node, reduce, require
from potluck.backends.vulkan.compiler.ops.experts import by_tiles, picked_product
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.quantized import (
    RUN,
    QuantizedMatmul,
    QuantizedMatvec,
    UnpackedProduct,
    suits_matrix_units,
    unpack,
)
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import Value
from potluck.ir.sizes import Varying
from potluck.weights.formats import FORMATS


@rule("potluck.dequantize")
def dequantize(out: Value, blocks: Node, format: str, dtype: torch.dtype) -> Node:
    require(dtype.is_floating_point)
    return unpacked(blocks, format, dtype)


def unpacked(blocks: Node, format: str, dtype: torch.dtype) -> Node:
    shape = (*blocks.shape[:-1], FORMATS[format].columns(blocks.shape[-1]))
    return node("dispatch", [blocks], shape, dtype, lambda inputs, *rest: unpack(format, inputs[0], *rest))


@rule("potluck.quantized_linear")
def quantized_linear(
    out: Value, x: Node, blocks: Node, bias: Node | None, format: str, exact: bool, *, limits: Limits
) -> Node:
    require(x.is_float and x.count)
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
    if suits_matrix_units(rows, limits) and x.dtype == out.dtype and not (exact and x.dtype == torch.float32):
        y = _matmul(out, format, x, blocks)
        return y + bias if bias else y
    if rows <= FEW_ROWS:
        y = _matvec(out, format, x.reshape([rows, depth]), blocks)
        return y + bias if bias else y
    x, unit = (x, None) if x.dtype != out.dtype else _for_unpacked(x, exact)  # Or a pass has narrowed it.
    pieces, flat = [], x.reshape([rows, depth])
    for start, y in _in_pieces(flat, blocks, format, _product).items():
        y = y.reshape([*out.shape[:-1], y.shape[-1]])
        y = y * unit if unit else y
        pieces.append((y + bias.slice(0, start, y.shape[-1]) if bias else y).retype(out.dtype))
    return _joined(pieces, out.shape)


@rule("potluck.quantized_linear_backward")
def quantized_linear_backward(out: Value, grad: Node, blocks: Node, format: str) -> Node:
    require(grad.is_float and grad.count)
    grad, unit = (grad, None) if grad.dtype != out.dtype else _for_unpacked(grad, True)
    outputs, blocks, total = blocks.shape[0], _dense(blocks), None
    step = outputs_at_once(outputs, out.shape[1] * grad.dtype.itemsize)

    def kernel(*views: View) -> UnpackedProduct:
        return UnpackedProduct(
            views, format, grad.dtype, lambda x, w, half: _product(x, w.permute((1, 0)), half)
        )

    for start in range(0, outputs, step):
        size = min(step, outputs - start)
        operands = [grad.slice(1, start, size), blocks.slice(0, start, size)]
        part = node("kernel", operands, out.shape, torch.float32, kernel)
        total = part + _dense(total) if total else part
    assert total
    return total * unit if unit else total


@rule("potluck.quantized_expert_linear")
def quantized_expert_linear(
    out: Value, x: Node, blocks: Node, experts: Node, format: str, exact: bool
) -> Node:
    require(x.is_float and x.count)
    if x.shape[0] <= FEW_ROWS_AN_EXPERT * blocks.shape[0]:
        return _matvec(out, format, x, blocks, experts)
    x, unit = (x, None) if x.dtype != out.dtype else _for_unpacked(x, exact)

    def multiply(tiles: Node, owners: Node) -> Node:
        pieces = _in_pieces(tiles, blocks, format, picked_product, owners)
        return _joined(list(pieces.values()), (*tiles.shape[:2], out.shape[1]))

    y = by_tiles(x, experts, blocks.shape[0], multiply)
    return y * unit if unit else y


@rule("potluck.quantized_expert_linear_backward")
def quantized_expert_linear_backward(
    out: Value, grad: Node, blocks: Node, experts: Node, format: str
) -> Node:
    """Some columns of all the experts at a time, so that each sum is made whole."""
    require(grad.is_float and grad.count)
    grad, unit = (grad, None) if grad.dtype != out.dtype else _for_unpacked(grad, True)
    (count, outputs, row_bytes), width, form = blocks.shape, out.shape[1], FORMATS[format]
    rows = _dense(blocks.reshape([count * outputs, row_bytes]))
    step = columns_at_once(format, width, count * outputs * grad.dtype.itemsize)

    def product(x: View, weight: View, picks: View, half: bool) -> Product:
        size = weight.shape[1]
        transposes = weight.restride((count, size, outputs), (outputs * size, 1, size))
        return picked_product(x, transposes, picks, half)

    def kernel(*views: View) -> UnpackedProduct:
        return UnpackedProduct(views, format, grad.dtype, product)

    def multiply(tiles: Node, owners: Node) -> Node:
        pieces = []
        for start in range(0, width, step):
            size = min(step, width - start)
            operands = [tiles, rows.slice(1, form.row_bytes(start), form.row_bytes(size)), owners]
            pieces.append(node("kernel", operands, (*tiles.shape[:2], size), torch.float32, kernel))
        return _joined(pieces, (*tiles.shape[:2], width))

    y = by_tiles(grad, experts, count, multiply)
    return y * unit if unit else y


def _product(x: View, weight: View, half: bool) -> Product:
    return Product((x.expand((1, 1, *x.shape)), weight.expand((1, 1, *weight.shape))), half=half)


def _dense(x: Node) -> Node:
    return node("dense", [x], x.shape, x.dtype)


def _matvec(out: Value, format: str, x: Node, *others: Node) -> Node:
    arguments = [x, *map(_dense, others)]
    return node("kernel", arguments, out.shape, out.dtype, lambda *views: QuantizedMatvec(views, format))


def _matmul(out: Value, format: str, x: Node, blocks: Node) -> Node:
    x, unit = _for_unpacked(x, False)
    rows, arguments = math.prod(x.shape[:-1]), [_by_runs(x), _dense(blocks)]
    y = node(
        "kernel", arguments, out.shape, torch.float32, lambda *views: QuantizedMatmul(views, format, rows)
    )
    return y * unit if unit else y


@functools.lru_cache(1)
def _by_runs(x: Node) -> Node:
    """As quantized_matmul.comp reads its input. `Varying` rows are always padded, to share kernels."""
    rows, runs = math.prod(x.shape[:-1]), x.shape[-1] // RUN
    x = x.reshape([rows, runs, RUN]).swap(0, 1)
    if rows % RUN == 0 and type(rows) is not Varying:
        return _dense(x)
    padding = constant(0, x.dtype, (runs, extra := RUN - rows % RUN, RUN))
    return node("concatenate", [x, padding], (runs, rows + extra, RUN), x.dtype, 1)


@functools.lru_cache(1)  # Layers that read the same input follow one another, and so share this work.
def _for_unpacked(x: Node, exact: bool) -> tuple[Node, Node | None]:
    """The input in the dtype to multiply in, and what 1 stands for in each row, if they were scaled."""
    if x.dtype == torch.float16 or (exact and x.dtype == torch.float32):
        return x, None
    unit = arithmetic("MAX", reduce("MAX", arithmetic("ABS", x), [-1]) * 2.0**-15, 2.0**-126)
    return (x / unit).retype(torch.float16), unit


def _in_pieces(
    x: Node, blocks: Node, format: str, product: Callable[..., Product], *rest: Node
) -> dict[int, Node]:
    """The product with as many outputs at a time as the scratch holds, by the first of each."""
    *stack, outputs, _ = blocks.shape
    step = outputs_at_once(outputs, math.prod(stack) * x.shape[-1] * x.dtype.itemsize)
    blocks, pieces = _dense(blocks), {}
    for start in range(0, outputs, step):
        size = min(step, outputs - start)
        pieces[start] = node(
            "kernel",
            [x, blocks.slice(len(stack), start, size), *rest],
            (*x.shape[:-1], size),
            torch.float32,
            lambda *views: UnpackedProduct(views, format, x.dtype, product),
        )
    return pieces


def _joined(pieces: list[Node], shape: tuple[int, ...]) -> Node:
    """Unlike `concatenate`, this has each product write its own part of the result, even if there are two."""
    return node("concatenate", pieces, shape, pieces[0].dtype, len(shape) - 1) if pieces[1:] else pieces[0]
