"""Choices that no table can make for a card that we have never timed: each is timed once, and kept on disk.

No choice here changes what a plan needs of memory, so a plan that was made with the guesses stays good.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from potluck.backends.interface import Split
from potluck.devices.vulkan.adapters import Adapter, Limits
from potluck.ir.ops import Op, Value, aten
from potluck.storage.cache import Cache
from potluck.weights.formats import FORMATS
from potluck.weights.operations import QUANTIZED_LINEAR

_MARGIN = 0.95  # A rival must take less than this part of the guess's time.
_WEIGHT_SIDE, _PRODUCT_SIDE = 8192, 1536  # The weight is larger than most caches, as in decoding.


class Trial(NamedTuple):
    rival: dict[str, Any]  # Fields of `Limits`.
    work: Split


def trials(adapter: Adapter) -> Iterator[Trial]:
    if not adapter.quirks.timed:
        return
    usual, least = adapter.limits.subgroup, adapter.limits.least_subgroup
    if least:
        yield Trial({"matvec_subgroup": least if usual > least else 2 * least}, _decoding(_WEIGHT_SIDE))
    yield Trial({"largest_tile": 64}, _product(_PRODUCT_SIDE))


def stored(adapter: Adapter) -> Limits | None:
    """The limits with the choices that were timed, unless they are yet to be."""
    if not adapter.quirks.timed:
        return adapter.limits
    entry = Cache("tuning").read(_key(adapter))
    return None if entry is None else replace(adapter.limits, **json.loads(entry))


def tune(adapter: Adapter, seconds: Callable[[Split, Limits], float]) -> Limits:
    chosen: dict[str, Any] = {}
    for rival, work in trials(adapter):
        guessed = seconds(work, adapter.limits)
        if seconds(work, replace(adapter.limits, **rival)) < _MARGIN * guessed:
            chosen |= rival
    Cache("tuning").write(_key(adapter), json.dumps(chosen).encode())
    return replace(adapter.limits, **chosen)


def _key(adapter: Adapter) -> bytes:
    return adapter.compiler + repr(adapter.limits).encode()


def _decoding(side: int) -> Split:
    blocks = Value("w", (side, FORMATS["Q4_K"].row_bytes(side)), torch.uint8)
    rows = [Value("x", (1, side), torch.float32) for _ in range(9)]
    ops = (Op(QUANTIZED_LINEAR, (rows[i], blocks, None, "Q4_K", True), {}, (rows[i + 1],)) for i in range(8))
    return Split(tuple(ops), (rows[0], blocks), (rows[-1],))


def _product(side: int) -> Split:
    x, weight, y = (Value(name, (side, side), torch.float16) for name in "xwy")
    return Split((Op(aten.linear.default, (x, weight), {}, (y,)),), (x, weight), (y,))
