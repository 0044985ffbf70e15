"""Host memory that a device copies from and to by itself, for all the schedules that stream to it.

Such memory is pinned. A tensor that is anywhere else is staged: the host copies it through pinned memory.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck import torch_private
from potluck.backends.allocate import Spot, allocate
from potluck.backends.interface import Backend, Region, Temporary
from potluck.compiler.planning.streaming import host_block
from potluck.errors import OutOfMemory
from potluck.ir.graph import Source, Weight
from potluck.system.host import Pages, available_memory
from potluck.weights.mappings import address_of

_SPARE = 0.125  # The part of the host's free memory that copies of frozen weights may take.


class Flight(NamedTuple):
    """One turn's copies, which the device may still be making."""

    turn: int
    wait: Callable[[], None]
    staged: Sequence[tuple[Tensor, Region]]  # Stores that the host then has to take to their tensors.


class HostMemory:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.flights: deque[Flight] = deque()
        self._pages: dict[Any, Pages] = {}  # Of each pinned block.
        self._arena: dict[Hashable, Any] = {}
        self._regions: dict[int, Region] = {}  # Of what `copies` gave, by address.
        self._frozen: dict[Weight, tuple[Tensor, int]] = {}  # Copies, with their originals' versions.
        self._refused = False  # Whether the driver has pinned all that it will.

    def _pin(self, nbytes: int) -> Any:
        if self._refused:
            return None
        pages = _pages(nbytes)
        pages.set_inherited(False)  # Linux would copy all pinned pages for each process that is forked.
        if (block := self._backend.pin(pages.bytes)) is None:
            self._refused = True
        else:
            self._pages[block] = pages
        return block

    def _free(self, block: Any) -> None:
        self._backend.free(block)
        if pages := self._pages.pop(block, None):
            pages.set_inherited(True)

    def region(self, purpose: str, sizes: Sequence[int], spot: Spot) -> Region:
        """In an arena with blocks of these sizes. A block is taken, or grows, when a call first uses it."""
        key, size = (purpose, spot.block), sizes[spot.block]
        if key in self._arena and len(self._arena[key].host) < size:
            self._free(self._arena.pop(key))
        if key not in self._arena:
            self._arena[key] = self._pin(size) or self._backend.allocate_mapped(size)
        return Region(self._arena[key], spot.offset, spot.nbytes)

    def copies(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """A copy of each in pinned memory, with its index, while the driver takes more. They outlast this."""
        lives = [Temporary(tensor.nbytes, 0, 0) for tensor in tensors]
        spots, sizes = allocate(lives, self._backend.alignment, host_block(self._backend))
        for number, size in enumerate(sizes):
            if not size or (block := self._pin(size)) is None:
                return
            for index, (tensor, spot) in enumerate(zip(tensors, spots, strict=True)):
                if spot.block == number and spot.nbytes:
                    copy = view(region := Region(block, spot.offset, spot.nbytes), tensor)
                    self._regions[address_of(copy)] = region
                    yield index, copy.copy_(tensor.detach())

    def region_of(self, tensor: Tensor) -> Region | None:
        """Where a tensor is, if it lies in one of those copies."""
        region = self._regions.get(address_of(tensor)) if tensor.is_cpu and tensor.is_contiguous() else None
        return region if region and region.nbytes == tensor.nbytes else None

    def keep_frozen(self, weights: Collection[Weight], find: Callable[[Weight], Tensor]) -> None:
        """Copy these, so that they need no more staging, if the host has memory to spare."""
        listed = list(weights)
        if not self._refused and sum(weight.nbytes for weight in listed) <= _SPARE * available_memory():
            for index, copy in self.copies([find(weight) for weight in listed]):
                self._frozen[listed[index]] = copy, _version(listed[index])

    def tensor_of(self, weight: Weight, find: Callable[[Weight], Tensor]) -> Tensor:
        """Its copy, as the weight is now, or else its own tensor."""
        if weight not in self._frozen:
            return find(weight).data
        copy, seen = self._frozen[weight]
        if seen != (version := _version(weight)):
            self._frozen[weight] = copy.copy_(find(weight).data), version
        return copy

    def settle(self) -> None:
        """Wait for the copies that a failed call has left."""
        if self.flights:
            self._backend.synchronize()
            self.flights.clear()

    def close(self) -> None:
        for block in {*self._pages, *self._arena.values()}:
            self._free(block)
        for held in self.flights, self._arena, self._regions, self._frozen:
            held.clear()


def view(region: Region, like: Tensor) -> Tensor:
    """A region of host memory, as a tensor with a storage of its own."""
    own = region.block.host[region.offset : region.offset + like.nbytes]
    return torch.from_numpy(own).view(like.dtype).view(like.shape)


def _pages(nbytes: int) -> Pages:
    try:
        pages = Pages(nbytes)
    except OSError as error:
        raise OutOfMemory(
            "The host is out of memory for what is streamed. Close other programs, or raise memory=."
        ) from error
    torch.from_numpy(pages.bytes).zero_()  # torch's threads take the page faults sooner than a driver's one.
    return pages


def _version(weight: Weight) -> int:
    source = weight.source
    if not isinstance(source, Source) or not source.has_version:
        return 0
    return torch_private.version(source.tensor)
