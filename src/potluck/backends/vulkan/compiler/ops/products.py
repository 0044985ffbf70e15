"""Matrix products."""

import math

import torch

from potluck.backends.vulkan.compiler.dispatch import CODES
from potluck.backends.vulkan.compiler.matmul import Product, parts_of
from potluck.backends.vulkan.compiler.nodes import Node, constant, node, require
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import View
from potluck.ir.ops import Value
from potluck.ir.sizes import Varying


def product(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """[..., M, K] by [..., N, K], with at most two batch axes, which are alike."""
    require(a.is_float and b.is_float)
    shape = (*a.shape[:-1], b.shape[-2])
    if not a.numel:
        return constant(0, dtype, shape)
    if b.shape[-2] == 1:  # The matrix-vector kernel wants the vector first.
        a, b = b, a
    *batch, m, k = a.shape
    n, parts, half = b.shape[-2], 1, a.dtype.itemsize == b.dtype.itemsize == 2
    if type(k) is Varying and Varying not in (type(m), type(n)) and math.prod(batch) == 1:
        parts = parts_of(m, n, k, half)

    def kernel(*operands: View) -> Product:
        left, right = (view.expand((1,) * (4 - len(view.shape)) + view.shape) for view in operands)
        return Product((left, right), parts=parts, half=half)

    if parts == 1:
        return node("kernel", [a, b], shape, dtype, kernel)
    pieces = node("kernel", [a, b], (parts, m, n), torch.float32, kernel)
    if type(parts) is Varying:
        total = node("reduce", [pieces], (1, m, n), torch.float32, (CODES["OP_ADD"], (0,)))
    else:
        total = sum((pieces.slice(0, part, 1) for part in range(1, parts)), pieces.slice(0, 0, 1))
    return total.reshape(shape).retype(dtype)


@rule("mm bmm")
def matmul(out: Value, a: Node, b: Node) -> Node:
    return product(a, b.swap(-1, -2), out.dtype)


@rule("addmm baddbmm")
def add_matmul(out: Value, base: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    scaled = matmul(out, a, b) * alpha
    return scaled + base * beta if beta else scaled


@rule("linear")
def linear(out: Value, x: Node, weight: Node, bias: Node | None) -> Node:
    require(weight.rank == 2)
    y = product(x.reshape([math.prod(x.shape[:-1]), x.shape[-1]]), weight, out.dtype).reshape(out.shape)
    return y + bias if bias else y
