"""Which shader and tiles compute a product of matrices, or a convolution."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from potluck.backends.vulkan.compiler.dispatch import TYPES, Dispatch, ceil_div, power_of_two
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sizes import Varying

_HALVES = torch.float16, torch.bfloat16
_ALWAYS_ALONG_K = {"matvec": "A", "matmul_packed": "AB"}  # Operands that a shader reads so in any layout.


class Tiling(NamedTuple):
    shader: str
    threads: int
    m: int
    n: int
    k: int
    constants: Mapping[str, int]
    shared_bytes: int = 0

    def fits(self, limits: Limits) -> bool:
        return self.threads <= limits.threads and self.shared_bytes <= limits.shared_bytes


def plain_tiling(m: int, n: int, k: int, quads_m: int, quads_n: int) -> Tiling:
    threads = m * n // (16 * quads_m * quads_n)
    return Tiling("matmul", threads, m, n, k, {"QUADS_M": quads_m, "QUADS_N": quads_n}, 8 * k * (m + n + 4))


def packed_tiling(m: int, n: int, quads_m: int, quads_n: int, ahead: bool) -> Tiling:
    """The shader needs a thread for each row of either operand's tile."""
    constants = {"QUADS_M": quads_m, "QUADS_N": quads_n, "AHEAD": ahead}
    return Tiling("matmul_packed", m + n, m, n, 32, constants, (2 * 32 + 4) * (m + n))


def parts_of(m: int, n: int, k: int, half: bool) -> int:
    """Into how many parts to cut a sum of `Varying` length, such as a weight's gradient, to fill a large GPU.

    Whether it is cut does not depend on the length, so the kernels do not. Above four, the number does.
    """
    wanted = power_of_two(ceil_div(256 if half else 768, ceil_div(m, 128) * ceil_div(n, 128)))
    return wanted if wanted <= 4 else Varying(max(2, min(wanted, k // 512)))


@dataclass(frozen=True)
class Product:
    """C[i, j, m, n] is the sum over k of A[i, j, m, k] * B[i, j, n, k].

    With `windows`, B stands for the windows of an image: its k stride is a channel's, and the rest is there.
    """

    operands: tuple[View, View]
    windows: Mapping[str, int] = field(default_factory=dict)  # A convolution's constants in matrices.glsl.
    image: Mapping[str, int] = field(default_factory=dict)  # A convolution's sizes there.
    parts: int = 1  # Above 1, K is `Varying` and there is no batch: C[part, m, n] sums one part of K.
    # A 16-bit product was asked for. Operands that are only stored in 16 bits keep fp32's precision.
    half: bool = False
    picks: View | None = None  # For each i, which of B's i it takes. Past the last, C[i] is not written.
    # An int32: how many of C's rows are needed, or else how many terms of K are not 0. The rest are skipped.
    needed: View | None = None
    needed_of_k: bool = False

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, M, N and K."""
        a, b = self.operands
        if self.parts > 1:
            return self.parts, a.shape[2], b.shape[2], ceil_div(Varying(a.shape[3]), 32 * self.parts) * 32
        return a.shape[0] * a.shape[1], a.shape[2], b.shape[2], a.shape[3]

    @property
    def varies(self) -> bool:
        return Varying in map(type, self.sizes)

    def launch(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        best, *others = (self.dispatch(program, tiling) for tiling in self.tilings(limits))
        return replace(best, alternatives=tuple(other.kernel for other in others))

    def dispatch(self, program: ShaderProgram, tiling: Tiling) -> Dispatch:
        batch, m, n, k = self.sizes
        constants = {"TILE_M": tiling.m, "TILE_N": tiling.n, "TILE_K": tiling.k}
        constants |= {**tiling.constants, **self.windows}
        sizes = {"N": n, "K": k, "INNER_BATCH": self.operands[0].shape[1], **self.image}
        for side, (name, view) in enumerate(zip("AB", self.operands, strict=True)):
            along_k = self.along_k(side) or name in _ALWAYS_ALONG_K.get(tiling.shader, "")
            constants[f"{name}_TYPE"], constants[f"{name}_ALONG_K"] = TYPES[view.dtype], along_k
            sizes[f"{name}_RUN"] = view.run(3 if along_k else 2)
            for axis, stride in zip(["OUTER", "INNER", "ROW", "DEPTH"], view.strides, strict=True):
                sizes[f"{name}_{axis}"] = stride
        if picks := self.picks:
            constants |= {"PICKED_FROM": self.operands[1].shape[0], "PICK_TYPE": TYPES[picks.dtype]}
            constants["PICK_STRIDE"] = picks.strides[0]
        if self.needed and not (self.needed_of_k and type(k) is not Varying):
            constants["NEEDED"] = 1 + self.needed_of_k
        if self.parts > 1:
            sizes |= {"INNER_BATCH": self.parts, "ALL_K": Varying(self.operands[0].shape[3])}
            sizes |= {f"{name}_INNER": k * sizes[f"{name}_DEPTH"] for name in "AB"}
        singly = tiling.shader == "matvec" and tiling.n < 4 * tiling.threads // tiling.constants["MEMBERS"]
        return program.launch(
            tiling.shader,
            constants,
            sizes,
            (*self.operands, third) if (third := picks or self.needed) else self.operands,
            threads=tiling.threads,
            width=1 if singly else program.width(n, type(n) is Varying),
            groups=self.groups(tiling),
            count=m,
            flops=2 * batch * m * n * k,
        )

    def along_k(self, side: int) -> bool:
        return not (side == 1 and self.windows) and self.operands[side].strides[2] != 1

    def groups(self, tiling: Tiling) -> int:
        batch, m, n, _ = self.sizes
        return batch * ceil_div(m, tiling.m) * ceil_div(n, tiling.n)

    def cooperative_shader(self, limits: Limits) -> str | None:
        """The shader for the device's matrix units, if they can take these operands."""
        a, b = (view.dtype for view in self.operands)
        if not limits.cooperative or a != b or a not in _HALVES:
            return None
        if a == torch.bfloat16 and limits.cooperative_bf16:
            return "matmul_cooperative_bf16"
        return "matmul_cooperative" if a == torch.float16 or self.half else None

    def tilings(self, limits: Limits) -> list[Tiling]:
        """The best tiling, and then on a GPU, any that other `Varying` sizes would choose.

        The best has the largest tiles that still make enough workgroups, and are not mostly empty.
        """
        batch, m, n, _ = self.sizes
        cooperative = self.cooperative_shader(limits)
        ahead = not limits.software and Varying in map(type, (batch, m, n))
        if m <= (16 if cooperative else 8) and not self.windows:
            if type(m) is not Varying:
                return [self.few_rows_tiling(m, limits)]
            others = [rows for rows in (2, 4, 8) if ahead]
            best, *rest = (self.few_rows_tiling(rows, limits) for rows in (power_of_two(m), *others))
            return [best, *(tiling for tiling in rest if tiling != best)]
        offered = self.cooperative_tilings(limits) if cooperative else self.arithmetic_tilings(limits)
        *larger, smallest = (t for t in offered if t.fits(limits) and t.m <= limits.largest_tile)
        # On matrix units, small tiles are so much slower that large ones win with half the cores idle.
        enough = 4 if limits.software else limits.cores // 2 + 1 if cooperative else limits.cores * 3 // 4
        any_m, any_n = (max(size, 128) if type(size) is Varying else size for size in (m, n))
        if limits.software and self.varies:  # Compiling small tiles would cost a CPU more than they save.
            enough, m, n = 0, any_m, any_n
        best = next((t for t in larger if self.groups(t) >= enough and t.m < 2 * m and t.n < 2 * n), smallest)
        possible = [*(t for t in larger if t.m < 2 * any_m and t.n < 2 * any_n), smallest] if ahead else []
        return [best, *(t for t in possible if t is not best)]

    def few_rows_tiling(self, m: int, limits: Limits) -> Tiling:
        if m > 4 and self.cooperative_shader(limits):
            return self.long_tiling(16, 512, limits)
        return self.vector_tiling(m, limits)

    def arithmetic_tilings(self, limits: Limits) -> Iterator[Tiling]:
        """Without matrix units, from the largest tiles down."""
        a, b = self.operands
        roomy = not (limits.software or limits.few_registers)
        halves = roomy and self.half and a.dtype == b.dtype in _HALVES and not self.windows
        if halves and limits.fp16_arithmetic:
            # Loading ahead takes too many registers for single elements, or large tiles on wide subgroups.
            yield packed_tiling(128, 128, 2, 2, ahead=self.in_words and limits.subgroup <= 32)
            yield packed_tiling(64, 64, 2, 1, ahead=self.in_words)
        else:
            # On a CPU, large tiles save loads but take a second to compile, so only large products get them.
            if limits.few_registers and not limits.software:
                yield plain_tiling(128, 64, 16, 2, 1)
            elif not limits.software:
                yield plain_tiling(128, 128, 8, 2, 2)
            elif math.prod(self.sizes) >= 1 << 26:
                yield plain_tiling(128, 128, 4, 4, 4)
            elif self.sizes[1] <= 16 and type(self.sizes[1]) is not Varying:
                yield plain_tiling(16, 128, 4, 4, 2)
            yield plain_tiling(64, 64, 16, 2, 1)
        k = self.sizes[3]
        if halves and self.in_words and type(k) is not Varying and k >= 512:
            yield self.vector_tiling(8, limits)  # Its threads divide K too, so few rows still fill a GPU.
        else:
            yield plain_tiling(32, 32, 8 if limits.software else 16, 1, 1)

    def cooperative_tilings(self, limits: Limits) -> Iterator[Tiling]:
        """On matrix units, from the largest tiles down."""
        k = self.sizes[3]
        long = type(k) is Varying or k >= 512

        def tiling(side: int, step: int, doubled: bool) -> Tiling:
            """A doubled step has twice the subgroups too, so that one workgroup keeps a core busy."""
            double = self.cooperative_tiling(side, 2 * step, side // 2, 2, limits)
            if doubled and double.fits(limits):
                return double
            return self.cooperative_tiling(side, step, side // 2, 1, limits)

        # Along K, 32 elements are only half a line of the cache. Across K, the shorter step is the faster.
        yield tiling(128, 32, doubled=long and self.along_k(0) and self.along_k(1))
        yield tiling(64, 64, doubled=long)
        yield self.long_tiling(32, 256, limits)

    def long_tiling(self, side: int, longest: int, limits: Limits) -> Tiling:
        """A small tile waits on memory once for each step along K, so its steps are as long as will fit.

        Where there are more tiles than cores, shorter steps leave room for a second workgroup on each.
        """
        _, _, n, k = self.sizes
        longest //= 2 if type(n) is Varying or n > side * limits.cores else 1
        wanted = 128 if type(k) is Varying else max(k, 64)
        tilings = [
            self.cooperative_tiling(side, step, side, step * side // 1024, limits)
            for step in (512, 256, 128, 64)
            if step <= min(longest, wanted)
        ]
        return next((tiling for tiling in tilings if tiling.fits(limits)), tilings[-1])

    def cooperative_tiling(self, side: int, k: int, own: int, slices: int, limits: Limits) -> Tiling:
        """Tiles are square. A subgroup sums `own` by `own` of one, over one of so many `slices` of its K."""
        shader = self.cooperative_shader(limits)
        assert shader and limits.cooperative
        block_m, block_n, block_k = limits.cooperative
        subgroups = (side // own) ** 2 * slices
        tiles = sum(2 * side * k + 16 * (side if self.along_k(operand) else k) for operand in (0, 1))
        spills, scales = subgroups * block_m * (4 * own + 16), 16 * side + 4
        constants = {"BLOCKS_M": own // block_m, "BLOCKS_N": own // block_n, "SLICES": slices}
        constants |= {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
        threads = subgroups * limits.subgroup
        return Tiling(shader, threads, side, side, k, constants, max(tiles, spills) + scales)

    @property
    def in_words(self) -> bool:
        """Whether both operands can be read eight elements at a time along K, at any of their sizes."""
        runs = [view.run(3) for view in self.operands]
        return all(run == 8 and type(run) is not Varying for run in runs)

    def vector_tiling(self, m: int, limits: Limits) -> Tiling:
        """For `m` rows at a time. A size that varies counts as a usual one."""
        batch, _, n, k = self.sizes
        batch, n, k = (
            usual if type(size) is Varying else size for size, usual in [(batch, 8), (n, 512), (k, 512)]
        )
        if self.along_k(1):
            threads, run = fitting_threads(128, limits), 8 if self.in_words else 4
            if limits.software:
                columns, loads, wanted = 1, 1, 32
            elif m > 1 and limits.few_registers:
                columns, loads, wanted = 1, 2, ceil_div(1 << 15, batch * n)
            elif m == 1:  # Many short-lived threads keep more loads in flight than a few long-lived ones.
                columns, loads = 1, 2
                wanted = max(power_of_two(k // run // loads + 1) // 2, ceil_div(1 << 15, batch * n))
            else:  # Each member costs a share in summing every result, so more rows take fewer.
                columns, loads = 4, 1
                wanted = max(k // (16 * power_of_two(m)), (1 << 19) // (power_of_two(m) * batch * n))
            members = min(power_of_two(max(wanted, 32)), threads, power_of_two(ceil_div(k, run)))
            members = max(members, power_of_two(m))
        else:
            threads, run, loads = fitting_threads(256, limits), 1, max(1, 4 // power_of_two(m // 2))
            columns, members = 4, threads // (4 if batch * n < 4096 else 16)
        unroll = min(1 if limits.software else loads, ceil_div(k, members * run))
        constants = {"MEMBERS": members, "UNROLL": unroll}
        return Tiling("matvec", threads, m, threads // members * columns, unroll * members * run, constants)
