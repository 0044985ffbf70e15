"""Matrix products and attention."""

import math

import torch

from potluck.backends.vulkan.compiler.dispatch import CODES
from potluck.backends.vulkan.compiler.kernels import Attention
from potluck.backends.vulkan.compiler.matmul import Product, parts_of
from potluck.backends.vulkan.compiler.nodes import Node, constant, node, require
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import View
from potluck.ir.ops import Value
from potluck.ir.sizes import Varying

_MAX_DEPTH = 512  # Of a head: a workgroup of 128 threads covers it, four to a thread.


def product(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """[..., M, K] by [..., N, K], with at most two batch axes, which are alike."""
    require(a.is_float and b.is_float)
    shape = (*a.shape[:-1], b.shape[-2])
    if not a.numel:
        return constant(0, dtype, shape)
    if b.shape[-2] == 1:  # The matrix-vector kernel wants the vector first.
        a, b = b, a
    *batch, m, k = a.shape
    n, parts = b.shape[-2], 1
    if type(k) is Varying and Varying not in (type(m), type(n)) and math.prod(batch) == 1:
        parts = parts_of(m, n, k, a.dtype == b.dtype == torch.float16)

    def kernel(*operands: View) -> Product:
        left, right = (view.expand((1,) * (4 - len(view.shape)) + view.shape) for view in operands)
        return Product((left, right), parts=parts)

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


@rule("scaled_dot_product_attention")
def attention(
    out: Value,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Node:
    require(not dropout and q.numel and k.numel and max(q.shape[-1], v.shape[-1]) <= _MAX_DEPTH)
    *outer, heads, _, _ = (1,) * (4 - len(out.shape)) + out.shape

    def four_axes(x: Node, *last: int) -> Node:
        """Shared heads stay as they are: the kernel finds them by division."""
        return x.expand([*outer, *last]).reshape([math.prod(outer), *last])

    operands = [four_axes(q, heads, *q.shape[-2:])]
    operands += [four_axes(x, *(1, *x.shape)[-3:]) for x in (k, v)]
    if mask:
        operands.append(four_axes(mask, *(1, 1, 1, *mask.shape)[-3:]))
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    return node("kernel", operands, out.shape, out.dtype, lambda *views: Attention(views, factor, causal))
