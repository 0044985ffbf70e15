"""The kernels that read quantized weights, and their tiles."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from potluck.backends.blocks import layout_of
from potluck.backends.vulkan.compiler.dispatch import (
    OPERANDS,
    OUTPUT,
    TYPES,
    Dispatch,
    Kernel,
    ceil_div,
    power_of_two,
)
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.views import Storage, View, count_of
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sizes import Varying
from potluck.weights.formats import FORMATS


class Tile(NamedTuple):
    """What one thread of the matrix-vector kernel takes at a time."""

    elements: int  # Of each of the weight's rows, at most.
    columns: int  # Rows of the weight.


_TILES = {1: Tile(32, 4), 2: Tile(32, 4), 4: Tile(16, 4), 8: Tile(16, 4)}  # By the input's rows.
_SMALL_TILE = Tile(16, 2)  # Where registers are few, or compiling is slow.
_THREADS = 128  # In a workgroup.
_BUSY_THREADS = 1 << 16  # That fill a large GPU. Teams grow until there are so many.
_UNPACKING_WORDS = 2  # A run of fp16 is then one store.


@cache
def _format_constants(format: str) -> dict[str, int]:
    def flat(prefix: str, fields: dict[str, Any]) -> Iterator[tuple[str, int]]:
        for name, value in fields.items():
            own = f"{prefix}_{name.upper()}"
            yield from flat(own, value) if isinstance(value, dict) else [(own, value)]

    return dict(flat("BLOCK", asdict(layout_of(format))))


def _block_constants(format: str, blocks: View, words: int) -> dict[str, int]:
    """All of those in blocks.glsl."""
    alignment = math.gcd(16, FORMATS[format].nbytes, blocks.offset)
    return _format_constants(format) | {"ALIGNMENT": alignment, "WORDS": words}


def unpack(format: str, blocks: View, target: View, limits: Limits) -> Dispatch:
    """`blocks` is dense, but for gaps along its first axis."""
    threads = fitting_threads(256, limits)
    strips = count_of(target.shape) // (4 * _UNPACKING_WORDS * layout_of(format).stacked)
    constants = _block_constants(format, blocks, _UNPACKING_WORDS) | {"TYPE": TYPES[target.dtype]}
    if not blocks.is_dense:
        constants |= {"STRETCH": strips // blocks.shape[0], "GAP": blocks.strides[0]}
    kernel = Kernel("dequantize", threads, tuple(constants.items()))
    return Dispatch(kernel, {OPERANDS: blocks, OUTPUT: target}, ceil_div(strips, threads), strips)


@dataclass(frozen=True)
class QuantizedMatvec:
    """x [M, K] by dense blocks [N, row bytes], or by [experts, N, row bytes] and then each row's expert."""

    operands: tuple[View, ...]
    format: str

    def launch(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        m = self.operands[0].shape[0]
        if len(self.operands) > 2 or (m == 1 and type(m) is not Varying):
            return self.dispatch(
                program, 1, replace(limits, subgroup=limits.matvec_subgroup or limits.subgroup)
            )
        if limits.software:  # One kernel for every length.
            return self.dispatch(program, 2, limits)
        rows = min(power_of_two(m), max(_TILES))
        others = [each for each in _TILES if type(m) is Varying and each not in (1, rows)]
        alternatives = tuple(self.dispatch(program, each, limits).kernel for each in others)
        return replace(self.dispatch(program, rows, limits), alternatives=alternatives)

    def dispatch(self, program: ShaderProgram, rows: int, limits: Limits) -> Dispatch:
        x, blocks, *experts = self.operands
        (m, k), n, stacked = x.shape, blocks.shape[-2], layout_of(self.format).stacked
        elements, columns = _SMALL_TILE if limits.software or limits.few_registers else _TILES[rows]
        words, threads = min(4, elements // (4 * stacked)), fitting_threads(_THREADS, limits)
        wanted = 8 if limits.software else max(32, _BUSY_THREADS * columns // n)
        members = min(power_of_two(max(4, min(wanted, k // (4 * words * stacked)))), threads)
        constants = _block_constants(self.format, blocks, words)
        constants |= {"N": n, "K": k, "TILE_M": rows, "COLUMNS": columns, "MEMBERS": members}
        constants |= {"A_TYPE": TYPES[x.dtype], "SUBGROUP": limits.subgroup}
        if experts:
            constants |= {"EXPERTS": blocks.shape[0], "EXPERT_TYPE": TYPES[experts[0].dtype]}
        return program.launch(
            "quantized_matvec",
            constants,
            {"A_ROW": x.strides[0], "A_DEPTH": x.strides[1], "A_RUN": x.run(1)},
            self.operands,
            threads=threads,
            width=1,
            groups=ceil_div(m, rows) * ceil_div(n, threads // members * columns),
            count=m,
            flops=2 * (m + 2) * n * k,  # Unpacking costs about as much as two more rows.
        )


@dataclass(frozen=True)
class UnpackedProduct:
    """An ordinary product, whose second operand is blocks to unpack just before it."""

    operands: tuple[View, ...]
    format: str
    dtype: torch.dtype
    product: Callable[..., Product]  # From the operands, the weight unpacked, and whether it is of 16 bits.

    def prepare(self, scratch: Storage, limits: Limits) -> tuple[Dispatch, Product]:
        """The scratch grows to hold the weight."""
        x, blocks, *rest = self.operands
        shape = (*blocks.shape[:-1], FORMATS[self.format].columns(blocks.shape[-1]))
        scratch.nbytes = max(scratch.nbytes, count_of(shape) * self.dtype.itemsize)
        weight = View.dense(scratch, self.dtype, shape)
        return unpack(self.format, blocks, weight, limits), self.product(
            x, weight, *rest, self.dtype.itemsize == 2
        )
