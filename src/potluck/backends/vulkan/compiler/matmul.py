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

_ENOUGH_GROUPS = 100  # To occupy a large GPU. Vulkan does not say how many cores a device has.
_LARGEST = 128, 128, 32, 64, 64  # The arguments of `cooperative_tiling` for a large product.


class Tiling(NamedTuple):
    shader: str
    threads: int
    m: int
    n: int
    k: int
    constants: Mapping[str, int]
    shared_bytes: int = 0

    @property
    def specialization(self) -> dict[str, int]:
        return {"TILE_M": self.m, "TILE_N": self.n, "TILE_K": self.k, **self.constants}


def plain_tiling(m: int, n: int, k: int, quads_m: int, quads_n: int) -> Tiling:
    threads = m * n // (16 * quads_m * quads_n)
    return Tiling("matmul", threads, m, n, k, {"QUADS_M": quads_m, "QUADS_N": quads_n}, 8 * k * (m + n + 4))


def cooperative_tiling(m: int, n: int, k: int, own_m: int, own_n: int, limits: Limits) -> Tiling:
    """Each subgroup sums `own_m` by `own_n` of the tile."""
    assert limits.cooperative
    block_m, block_n, block_k = limits.cooperative
    threads = m * n // (own_m * own_n) * limits.subgroup
    shared = 2 * sum(max(rows * (k + 8), k * (rows + 8)) for rows in (m, n))
    shared = max(shared, threads // limits.subgroup * block_m * (4 * own_n + 16))
    constants = {"BLOCKS_M": own_m // block_m, "BLOCKS_N": own_n // block_n}
    constants |= {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    return Tiling("matmul_cooperative", threads, m, n, k, constants, shared)


def parts_of(m: int, n: int, k: int, half: bool) -> int:
    """Into how many parts to cut a sum of `Varying` length, such as a weight's gradient, to fill a large GPU.

    Whether it is cut does not depend on the length, so the kernels do not. Above four, the number does.
    """
    wanted = power_of_two(ceil_div(384 if half else 768, ceil_div(m, 128) * ceil_div(n, 128)))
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
        batch, m, n, k = self.sizes
        tiling, *others = self.tilings(limits)
        constants = {**tiling.specialization, **self.windows}
        sizes = {"N": n, "K": k, "INNER_BATCH": self.operands[0].shape[1], **self.image}
        for side, (name, view) in enumerate(zip("AB", self.operands, strict=True)):
            along_k = self.along_k(side) or (side == 0 and tiling.shader == "matvec")
            constants[f"{name}_TYPE"], constants[f"{name}_ALONG_K"] = TYPES[view.dtype], along_k
            sizes[f"{name}_RUN"] = view.run(3 if along_k else 2)
            for axis, stride in zip(["OUTER", "INNER", "ROW", "DEPTH"], view.strides, strict=True):
                sizes[f"{name}_{axis}"] = stride
        if self.parts > 1:
            sizes |= {"INNER_BATCH": self.parts, "ALL_K": Varying(self.operands[0].shape[3])}
            sizes |= {f"{name}_INNER": k * sizes[f"{name}_DEPTH"] for name in "AB"}
        if tiling.shader == "matmul_cooperative":
            runs, overhangs = (sizes["A_RUN"], sizes["B_RUN"]), (m % tiling.m, n % tiling.n, k % tiling.k)
            aligned = runs == (8, 8) and not (self.windows or tiling.threads % 32)
            fixed = Varying not in map(type, overhangs)
            constants["WHOLE"] = fixed and aligned and not any(overhangs)
            sizes["ALIGNED"] = Varying(aligned) if Varying in map(type, runs) else aligned and not fixed
        singly = tiling.shader == "matvec" and self.along_k(1)
        dispatch = program.launch(
            tiling.shader,
            constants,
            sizes,
            self.operands,
            threads=tiling.threads,
            width=1 if singly else program.width(n, type(n) is Varying),
            groups=self.groups(tiling),
            count=m,
            flops=2 * batch * m * n * k,
        )
        if not others:
            return dispatch
        kernel, given = dispatch.kernel, dict(dispatch.kernel.constants)
        alternatives = [
            kernel._replace(threads=other.threads, constants=tuple((given | other.specialization).items()))
            for other in others
        ]
        return replace(dispatch, alternatives=tuple(alternatives))

    def along_k(self, side: int) -> bool:
        return not (side == 1 and self.windows) and self.operands[side].strides[2] != 1

    def groups(self, tiling: Tiling) -> int:
        batch, m, n, _ = self.sizes
        return batch * ceil_div(m, tiling.m) * ceil_div(n, tiling.n)

    def tilings(self, limits: Limits) -> list[Tiling]:
        """The best tiling, and then on a GPU, any that other `Varying` sizes would choose.

        The best has the largest tiles that still make enough workgroups, and are not mostly empty.
        """
        batch, m, n, _ = self.sizes
        cooperative = limits.cooperative and all(view.dtype == torch.float16 for view in self.operands)
        ahead = not limits.software and Varying in map(type, (batch, m, n))
        if m <= (most := 4 if cooperative else 8) and not self.windows:
            if type(m) is not Varying:
                return [self.vector_tiling(m, limits)]
            own = power_of_two(m)
            others = [rows for rows in (2, 4, 8) if ahead and rows <= most and rows != own]
            return [self.vector_tiling(rows, limits) for rows in (own, *others)]
        offered = self.cooperative_tilings(limits) if cooperative else self.plain_tilings(limits)
        *larger, smallest = (
            t for t in offered if t.threads <= limits.threads and t.shared_bytes <= limits.shared_bytes
        )
        enough = 4 if limits.software else _ENOUGH_GROUPS
        any_m, any_n = (max(size, 128) if type(size) is Varying else size for size in (m, n))
        if limits.software and self.varies:  # Compiling small tiles would cost a CPU more than they save.
            enough, m, n = 0, any_m, any_n
        best = next((t for t in larger if self.groups(t) >= enough and t.m < 2 * m and t.n < 2 * n), smallest)
        possible = [*(t for t in larger if t.m < 2 * any_m and t.n < 2 * any_n), smallest] if ahead else []
        return [best, *(t for t in possible if t is not best)]

    def plain_tilings(self, limits: Limits) -> Iterator[Tiling]:
        # On a CPU, large tiles save loads but take a second to compile, so only large products get them.
        if not limits.software:
            yield plain_tiling(128, 128, 8, 2, 2)
        elif math.prod(self.sizes) >= 1 << 26:
            yield plain_tiling(128, 128, 4, 4, 4)
        elif self.sizes[1] <= 16 and type(self.sizes[1]) is not Varying:
            yield plain_tiling(16, 128, 4, 4, 2)
        yield plain_tiling(64, 64, 16, 2, 1)
        yield plain_tiling(32, 32, 8 if limits.software else 16, 1, 1)

    def cooperative_tilings(self, limits: Limits) -> Iterator[Tiling]:
        """Small tiles wait on memory once for each step along K, so their steps are as long as will fit."""
        batch, m, n, k = self.sizes
        alone = batch * ceil_div(m, 32) * ceil_div(n, 32) <= _ENOUGH_GROUPS * 4 // 3  # A core for each group.
        longest = 128 if type(k) is Varying else min(max(k, 64), 256 if alone and not self.varies else 128)
        steps = [step for step in (256, 128, 64) if step <= longest]
        small = [cooperative_tiling(32, 32, step, 16, 16, limits) for step in steps]
        yield cooperative_tiling(*_LARGEST, limits)
        medium = cooperative_tiling(64, 64, 64, 32, 32, limits)
        few = self.varies or self.groups(medium) < 4 * _ENOUGH_GROUPS
        yield medium if few else cooperative_tiling(64, 64, 32, 32, 32, limits)
        yield next((tiling for tiling in small if tiling.shared_bytes <= limits.shared_bytes), small[-1])

    def vector_tiling(self, m: int, limits: Limits) -> Tiling:
        """For up to `m` rows. A size that varies counts as a usual one."""
        batch, _, n, k = self.sizes
        batch, n, k = (
            usual if type(size) is Varying else size for size, usual in [(batch, 8), (n, 512), (k, 512)]
        )
        if self.along_k(1):
            threads, loads = fitting_threads(128, limits), 2
            runs = [view.run(3) for view in self.operands]
            run = 8 if all(each == 8 and type(each) is not Varying for each in runs) else 4
            # Many short-lived threads keep more loads in flight than a few long-lived ones.
            wanted = 32 if limits.software or m > 1 else max(32, power_of_two(k // run // loads + 1) // 2)
            few = 0 if limits.software else power_of_two(ceil_div(32768, batch * n))
            members = max(min(max(wanted, few), threads, power_of_two(ceil_div(k, run))), power_of_two(m))
            columns = threads // members
        else:
            threads, run, loads = fitting_threads(256, limits), 1, max(1, 4 // power_of_two(m // 2))
            members = threads // (4 if batch * n < 4096 else 16)
            columns = threads // members * 4
        unroll = min(1 if limits.software else loads, ceil_div(k, members * run))
        return Tiling(
            "matvec", threads, m, columns, unroll * members * run, {"MEMBERS": members, "UNROLL": unroll}
        )
