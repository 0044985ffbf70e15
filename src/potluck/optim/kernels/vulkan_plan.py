"""The tables and dispatches of one AdamW step on a Vulkan device, recorded once and replayed."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from potluck.backends.interface import Region
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.compiler.dispatch import CODES, TYPES, Kernel
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.runtime.storage import Launch, allocate_regions, free_regions, record
from potluck.optim.codecs import BLOCK
from potluck.optim.work import RULE, Rule, pack_rules

_ROW = struct.Struct("=4Q6I")  # As in adamw.glsl, and so are the places that follow.
_ROWS, _OWNERS, _RULES, _SUMS, _FACTOR = range(5)
_CLIPPING = struct.Struct("=2f")  # The scale and the largest norm, ahead of the rules.
_THREADS, _NORM_TILE = 64, 16384
_FEW = (
    1 << 17
)  # Elements. The shader of so small a model reads its rules from the host, sooner than they upload.


class Row(NamedTuple):
    """One tensor. For the norm, only the first three matter."""

    dtype: torch.dtype
    size: int
    grad: Region
    param: Region | None = None
    first: Region | None = None
    second: Region | None = None
    form: str = "fp32"
    codes: str = "log"  # Its group's. Tensors with fp32 moments share that format's dispatch.
    salt: int = 0
    rule: int = 0


class VulkanPlan:
    """Updates `stepping`, with gradients clipped by the norm of `counting` if there are any."""

    def __init__(self, backend: VulkanBackend, stepping: Sequence[Row], counting: Sequence[Row]) -> None:
        self._backend = backend
        limits = backend.limits
        threads = fitting_threads(_THREADS, limits)
        # A thread takes 32 bytes of each tensor: 8 or 16 elements.
        lanes = {row.dtype: min(BLOCK * row.dtype.itemsize // 32, limits.subgroup) for row in stepping}
        tile = {dtype: threads // each * BLOCK for dtype, each in lanes.items()}
        updates = {
            kind: _table([row for row in stepping if (row.dtype, row.codes) == kind], tile[kind[0]])
            for kind in dict.fromkeys((row.dtype, row.codes) for row in stepping)
        }
        norms = {
            dtype: _table([row for row in counting if row.dtype == dtype], _NORM_TILE)
            for dtype in dict.fromkeys(row.dtype for row in counting)
        }
        tables = [tensor for pair in (*updates.values(), *norms.values()) for tensor in pair]
        tiles = sum(len(owners) for _, owners in norms.values())
        rule_bytes = _CLIPPING.size + RULE.size * len({row.rule for row in stepping})
        self._regions = allocate_regions(backend, [rule_bytes, 4, 4 * tiles, *(t.nbytes for t in tables)])
        self._rules, factor, sums, *homes = self._regions
        if sum(row.size for row in stepping) <= _FEW:
            self._rules = Region(backend.allocate_mapped(rule_bytes), 0, rule_bytes)
            self._regions.append(self._rules)
        for region, table in zip(homes, tables, strict=True):
            backend.upload(region, table)

        # Without clipping, the factor is the scale that heads the rules.
        shared = {_RULES: self._rules, _SUMS: sums, _FACTOR: factor if norms else self._rules}
        operands = (shared | {_ROWS: homes[i], _OWNERS: homes[i + 1]} for i in range(0, len(homes), 2))
        updating: list[Launch] = []
        for (dtype, codes), (_, owners) in updates.items():
            kernel = _kernel(
                "adamw", threads, TILE=tile[dtype], TYPE=TYPES[dtype], LOG=codes == "log", LANES=lanes[dtype]
            )
            updating.append((kernel, next(operands), len(owners), 0))
        summing: list[Launch] = []
        offset, threads = sums.offset, fitting_threads(256, limits)
        for dtype, (_, owners) in norms.items():
            kernel = _kernel("gradient_norm", threads, TILE=_NORM_TILE, TYPE=TYPES[dtype])
            own = Region(sums.block, offset, owners.nbytes)
            summing.append((kernel, next(operands) | {CODES["OUTPUT"]: own}, len(owners), 0))
            offset += own.nbytes
        last = (_kernel("gradient_norm", threads, LAST=True), shared | {CODES["OUTPUT"]: factor}, 1, tiles)
        self._replay = record(backend, [summing, [last], updating] if norms else [updating])

    def run(self, rules: Sequence[Rule], scale: float, max_norm: float | None) -> None:
        packed = _CLIPPING.pack(scale, max_norm or 0) + pack_rules(rules)
        if (host := self._rules.block.host) is None:
            self._backend.upload(self._rules, torch.frombuffer(bytearray(packed), dtype=torch.uint8))
        else:
            self._backend.synchronize()  # The last step may still be reading.
            host.data[:] = packed
        self._replay()

    def close(self) -> None:
        self._replay.close()
        free_regions(self._backend, self._regions)


def _kernel(shader: str, threads: int, **constants: int) -> Kernel:
    return Kernel(shader, threads, tuple(constants.items()))


def _table(rows: Sequence[Row], tile: int) -> tuple[Tensor, Tensor]:
    """The shader's rows, and the row that each tile belongs to."""
    packed, tiles, total = bytearray(), [], 0
    for row in rows:
        regions = (row.param, row.grad, row.first, row.second)
        addresses = (region.block.address + region.offset if region else 0 for region in regions)
        packed += _ROW.pack(*addresses, row.size, total, row.salt, row.rule, row.form == "fp32", 0)
        tiles.append(-(-row.size // tile))
        total += tiles[-1]
    owners = np.repeat(np.arange(len(rows), dtype=np.int32), tiles)
    return torch.frombuffer(packed, dtype=torch.uint8), torch.from_numpy(owners)
