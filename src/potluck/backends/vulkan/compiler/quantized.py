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


_TILES = {1: Tile(32, 2), 2: Tile(32, 4), 4: Tile(16, 4), 8: Tile(16, 4)}  # By the input's rows.
_SMALL_TILE = Tile(16, 2)  # Where registers are few, or compiling is slow.
_THREADS = 128  # In a workgroup.
_BUSY_THREADS = 1 << 16  # That fill a large GPU. Teams grow until there are so many.
_UNPACKING_WORDS = 2  # A run of fp16 is then one store.

# For quantized_matmul.comp.
RUN = 16  # Elements.
_FEWEST_ROWS = 5  # Fewer gain nothing from matrix units.
_MOST_TILES = 4  # Of rows. Each unpacks the weight again, so more pay for unpacking it into scratch.
# By a tile's rows of the input: the most subgroups in a workgroup, which are also enough to keep a core busy.
_SLICES = {16: 16, 32: 16, 64: 8}
_SLICE_BYTES = 2304 + 64  # Of shared memory, with room for the table of levels.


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


def suits_matrix_units(rows: int, limits: Limits) -> bool:
    """Whether `QuantizedMatmul` is the way for so many rows. It keeps several blocks of sums in registers."""
    roomy = limits.subgroup <= 64 and (limits.software or not limits.few_registers)
    return bool(limits.cooperative) and roomy and _FEWEST_ROWS <= rows <= _MOST_TILES * _heights(limits)[-1]


def _heights(limits: Limits) -> list[int]:
    """Of its tiles. AMD's wide subgroups would spill with the highest."""
    return list(_SLICES)[: 1 if limits.software else 2 if limits.subgroup > 32 else 3]


@dataclass(frozen=True)
class QuantizedMatmul:
    """x [K / RUN, `rows` and some padding, RUN] in fp16, by dense blocks [N, row bytes]."""

    operands: tuple[View, ...]
    format: str
    rows: int

    def launch(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        heights = _heights(limits)
        best = next((each for each in heights if each >= self.rows), heights[-1])
        others = [each for each in heights if each != best and type(self.rows) is Varying]
        alternatives = tuple(self.dispatch(program, each, limits).kernel for each in others)
        return replace(self.dispatch(program, best, limits), alternatives=alternatives)

    def dispatch(self, program: ShaderProgram, tile_m: int, limits: Limits) -> Dispatch:
        assert limits.cooperative
        (runs, padded, _), n = self.operands[0].shape, self.operands[1].shape[0]
        stacked, most = layout_of(self.format).stacked, 2 if limits.software else _SLICES[tile_m]
        tile_n = 16 if limits.software or stacked > 2 or n <= 16 * limits.cores else 32
        fitting = min(limits.threads // limits.subgroup, limits.shared_bytes // _SLICE_BYTES)
        wanted = min(most, max(most * limits.cores * tile_n // n, 2), runs // (4 * stacked), fitting)
        slices = power_of_two(max(wanted, 1) + 1) // 2
        constants = _block_constants(self.format, self.operands[1], RUN // 4)
        constants |= {
            "N": n,
            "K": runs * RUN,
            "TILE_M": tile_m,
            "TILE_N": tile_n,
            "SUBGROUP": limits.subgroup,
        }
        constants |= dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), limits.cooperative, strict=True))
        return program.launch(
            "quantized_matmul",
            constants,
            {"PADDED_M": padded},
            self.operands,
            threads=slices * limits.subgroup,
            width=program.width(n, False),
            groups=ceil_div(self.rows, tile_m) * ceil_div(n, tile_n),
            count=self.rows,
            flops=2 * padded * n * runs * RUN,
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
