"""Choices that no table can make for a card that we have never timed: each is timed once, and kept on disk.

No choice here changes what a plan needs of memory, so a plan that was made with the guesses stays good.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from potluck.backends.interface import Split
from potluck.backends.rates import decoding, product
from potluck.devices.vulkan.adapters import Adapter, Limits
from potluck.storage.cache import Cache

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
        yield Trial({"matvec_subgroup": least if usual > least else 2 * least}, decoding(_WEIGHT_SIDE, 8, 1))
    yield Trial({"largest_tile": 64}, product(_PRODUCT_SIDE, torch.float16))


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
