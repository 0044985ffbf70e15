"""The tables and dispatches of one AdamW step on a Vulkan device, recorded once and replayed."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from potluck.backends.interface import Region
from potluck.backends.vulkan.handwritten import OUTPUT, TYPES, Launch, VulkanBackend, fitting_threads, record
from potluck.optim.codecs import BLOCK
from potluck.optim.work import RULE, Rule, pack_rules
from potluck.runtime.tensors import allocate_bytes, free_tensors

_ROW = struct.Struct("=4Q6I")  # As in adamw.glsl, and so are the places that follow.
_ROWS, _OWNERS, _RULES, _SUMS, _FACTOR = range(5)
_CLIPPING = struct.Struct("=2f")  # The scale and the largest norm, ahead of the rules.
_THREADS, _NORM_TILE = 64, 16384
# With so few elements, it is quicker for the shader to read the rules from host memory than to upload them.
_FEW = 1 << 17
_DISPATCH_ELEMENTS = 1 << 25  # More tensors go to the next dispatch, so that submissions can be kept short.
_STEP_BYTES = 32  # The traffic of an element in fp32. Narrower formats make up for it in arithmetic.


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
        updates = _divide(stepping, lambda row: (row.dtype, row.codes))
        norms = _divide(counting, lambda row: row.dtype)
        update_tables = [_table(rows, tile[rows[0].dtype]) for rows in updates]
        norm_tables = [_table(rows, _NORM_TILE) for rows in norms]
        tables = [tensor for pair in (*update_tables, *norm_tables) for tensor in pair]
        tiles = sum(len(owners) for _, owners in norm_tables)
        rule_bytes = _CLIPPING.size + RULE.size * len({row.rule for row in stepping})
        self._tensors = allocate_bytes(backend, [rule_bytes, 4, 4 * tiles, *(t.nbytes for t in tables)])
        self._rules, factor, sums, *homes = (tensor.region for tensor in self._tensors)
        if sum(row.size for row in stepping) <= _FEW:
            self._rules = Region(backend.allocate_mapped(rule_bytes), 0, rule_bytes)
            self._tensors.append(replace(self._tensors[0], region=self._rules))
        for region, table in zip(homes, tables, strict=True):
            backend.upload(region, table)

        # Without clipping, the factor is the scale that heads the rules.
        shared = {_RULES: self._rules, _SUMS: sums, _FACTOR: factor if norms else self._rules}
        operands = (shared | {_ROWS: homes[i], _OWNERS: homes[i + 1]} for i in range(0, len(homes), 2))
        updating: list[Launch] = []
        for rows, (_, owners) in zip(updates, update_tables, strict=True):
            dtype, traffic = rows[0].dtype, _STEP_BYTES * sum(row.size for row in rows)
            log = rows[0].codes == "log"
            constants = {"TILE": tile[dtype], "TYPE": TYPES[dtype], "LOG": log, "LANES": lanes[dtype]}
            updating.append(Launch("adamw", threads, constants, next(operands), len(owners), traffic=traffic))
        summing: list[Launch] = []
        offset, threads = sums.offset, fitting_threads(256, limits)
        for rows, (_, owners) in zip(norms, norm_tables, strict=True):
            constants = {"TILE": _NORM_TILE, "TYPE": TYPES[rows[0].dtype]}
            own = next(operands) | {OUTPUT: Region(sums.block, offset, owners.nbytes)}
            traffic = sum(row.grad.nbytes for row in rows)
            summing.append(Launch("gradient_norm", threads, constants, own, len(owners), traffic=traffic))
            offset += owners.nbytes
        last = Launch("gradient_norm", threads, {"LAST": True}, shared | {OUTPUT: factor}, 1, tiles)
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
        free_tensors(self._tensors)


def _divide(rows: Sequence[Row], kind_of: Callable[[Row], Hashable]) -> list[list[Row]]:
    """The rows of each dispatch, which are of one kind."""
    dispatches: list[list[Row]] = []
    for kind in dict.fromkeys(map(kind_of, rows)):
        room = 0
        for row in (row for row in rows if kind_of(row) == kind):
            if row.size > room:
                dispatches.append([])
                room = _DISPATCH_ELEMENTS
            dispatches[-1].append(row)
            room -= row.size
    return dispatches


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
