"""Regions for tensors that stay on a device: allocate them together, and read them back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.backends.interface import Backend, Region
from potluck.ir.ops import Value

_ALIGNMENT = 512  # So every tensor has room up to a whole block of the optimizer's.
_IN_FLIGHT = 64 << 20


def allocate_regions(backend: Backend, sizes: Sequence[int]) -> list[Region]:
    """A region for each number of bytes, in as few blocks as the device allows."""
    ends, places = [0], []
    for size in sizes:
        padded = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        if ends[-1] and ends[-1] + padded > backend.largest_block:
            ends.append(0)
        places.append((len(ends) - 1, ends[-1], size))
        ends[-1] += padded
    blocks: list[Any] = []
    try:
        blocks.extend(backend.allocate(end) for end in ends if end)
    except BaseException:
        for block in blocks:
            backend.free(block)
        raise
    return [Region(blocks[block], offset, size) for block, offset, size in places]


def free_regions(backend: Backend, regions: Iterable[Region]) -> None:
    for block in {region.block for region in regions}:
        backend.free(block)


def read_into(backend: Backend, pairs: Iterable[tuple[Region, Tensor]]) -> None:
    """Overwrite host tensors, with a bounded amount on its way at a time."""
    waiting: list[tuple[Tensor, Callable[[], Tensor]]] = []
    queued = 0

    def collect() -> None:
        with torch.no_grad():
            while waiting:
                tensor, arrive = waiting.pop()
                tensor.copy_(arrive())

    for region, tensor in pairs:
        waiting.append((tensor, backend.download(region, Value("", tuple(tensor.shape), tensor.dtype))))
        if (queued := queued + tensor.nbytes) > _IN_FLIGHT:
            collect()
            queued = 0
    collect()
