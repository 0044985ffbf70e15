# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
"""How Triton kernels read and write the vectors of a tensor whose axes are [batch, heads, tokens, depth].

A kernel takes such a tensor as a tuple: its address, and the strides of the first three axes. Triton compiles
again when 16 stops dividing an argument, so the strides are scaled to be multiples of 16 at every length.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def strided(x: Tensor, unit: int | None = None) -> tuple[Any, ...]:
    """The tuple. The tensor is copied if its vectors are scattered, or not aligned to `unit` elements."""
    (batch, heads, tokens, depth), (first, second, third, last) = x.shape, x.stride()
    unit = unit or math.gcd(depth, 16)
    first, second, third = first * (batch > 1), second * (heads > 1), third * (tokens > 1)
    if (depth > 1 and last != 1) or math.gcd(first, second, third) % unit:
        return strided(x.contiguous(), unit)
    return x, first // unit * 16, second // unit * 16, third // unit * 16


@triton.constexpr_function
def padded(size):
    """A product's sides are powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.constexpr_function
def alignment(depth):
    return min(16, depth & -depth)


@triton.jit
def address(x, batch, head, token, DEPTH: tl.constexpr):
    offset = batch.to(tl.int64) * (x[1] // 16) + head.to(tl.int64) * (x[2] // 16)
    return x[0] + (offset + token.to(tl.int64) * (x[3] // 16)) * alignment(DEPTH)


@triton.jit
def load_vectors(rows, wanted, DEPTH: tl.constexpr):
    """The vectors at these addresses, padded with zeros."""
    columns = tl.arange(0, padded(DEPTH))[None, :]
    return tl.load(rows[:, None] + columns, wanted[:, None] & (columns < DEPTH), 0.0)


@triton.jit
def store_vectors(rows, vectors, wanted, DEPTH: tl.constexpr):
    columns = tl.arange(0, padded(DEPTH))[None, :]
    tl.store(rows[:, None] + columns, vectors, wanted[:, None] & (columns < DEPTH))
