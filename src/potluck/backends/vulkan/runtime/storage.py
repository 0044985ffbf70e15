"""Tensors that stay on a device, and dispatches over them that are written by hand."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.backends.interface import Backend, Lowering, Region, Replay, Split
from potluck.backends.vulkan.compiler.dispatch import Dispatch, Kernel
from potluck.backends.vulkan.compiler.routines import Call, Code, Routine
from potluck.backends.vulkan.compiler.views import Storage, View
from potluck.ir.ops import Value

_ALIGNMENT = 512  # So every tensor has room up to a whole block of the optimizer's.
_IN_FLIGHT = 64 << 20

Launch = tuple[Kernel, Mapping[int, Region], int, int]  # With its regions by place, its groups and its count.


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


def record(backend: Backend, levels: Sequence[Sequence[Launch]]) -> Replay:
    """Each level starts when the one before it has finished."""
    regions = {region for level in levels for launch in level for region in launch[1].values()}
    values = {region: Value("", (region.nbytes,), torch.uint8) for region in regions}
    views = {region: View.dense(Storage(region.nbytes), torch.uint8, (region.nbytes,)) for region in regions}
    dispatches = [
        [
            Dispatch(kernel, {place: views[region] for place, region in operands.items()}, groups, count)
            for kernel, operands, groups, count in level
        ]
        for level in levels
    ]
    places = {view.storage: (slot, 0) for slot, view in enumerate(views.values()) if view.storage}
    code = Code([Call(Routine(dispatches, places), 0, range(len(places)))], list(values.values()))
    lowering = Lowering(Split((), (), ()), sum(map(len, levels)), (), code=code)
    return backend.bind(lowering, {value: region for region, value in values.items()}, ())
