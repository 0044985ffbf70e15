"""Tensors that stay on a device: weights, caches, gradients and the optimizer's state."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from potluck.backends.allocate import allocate
from potluck.backends.interface import Backend, Region, Temporary
from potluck.interrupts import heed
from potluck.ir.ops import Value

_IN_FLIGHT = 64 << 20  # Bytes that the host holds while their copies finish.
_SPAN = 8 << 20  # Bytes of neighbouring tensors in one copy.


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    backend: Backend
    region: Region
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def allocate_tensors(
    backend: Backend, like: Sequence[Any], alignment: int = 0, mapped: bool = False
) -> list[DeviceTensor]:
    """A tensor, of any contents, for each thing with a shape and a dtype. They lie in few blocks."""
    values = [Value("", tuple(each.shape), each.dtype) for each in like]
    lives = [Temporary(backend.size_of(value), 0, 0) for value in values]
    spots, sizes = allocate(lives, alignment or backend.alignment, backend.largest_block)
    blocks: list[Any] = []
    try:
        blocks.extend(
            (backend.allocate_mapped if mapped else backend.allocate)(max(size, 1)) for size in sizes
        )
    except BaseException:
        for block in blocks:
            backend.free(block)
        raise
    return [
        DeviceTensor(backend, Region(blocks[spot.block], spot.offset, spot.nbytes), value.shape, value.dtype)
        for spot, value in zip(spots, values, strict=True)
    ]


def allocate_bytes(backend: Backend, sizes: Sequence[int]) -> list[DeviceTensor]:
    return allocate_tensors(backend, [Value("", (size,), torch.uint8) for size in sizes])


def free_tensors(tensors: Iterable[DeviceTensor]) -> None:
    """Free the blocks that these lie in, with whatever else is there."""
    for tensor in {id(tensor.region.block): tensor for tensor in tensors}.values():
        tensor.backend.free(tensor.region.block)


def send(backend: Backend, region: Region, tensor: Tensor) -> None:
    """A CUDA device takes a tensor from anywhere. The others take theirs through host memory."""
    backend.upload(region, tensor if tensor.is_cpu or backend.torch_device.type != "cpu" else tensor.cpu())


def upload(pairs: Iterable[tuple[DeviceTensor, Tensor]]) -> None:
    """Copy to one device, and wait. The pairs may be made as they are needed."""
    queued, target = 0, None
    for target, tensor in pairs:
        heed()
        send(target.backend, target.region, tensor)
        if (queued := queued + tensor.nbytes) > _IN_FLIGHT:
            target.backend.synchronize()
            queued = 0
        del tensor  # Before the next one is read from its file.
    if target is not None:
        target.backend.synchronize()


def upload_together(pairs: Sequence[tuple[DeviceTensor, Tensor]]) -> None:
    """As `upload`, but neighbours go in one copy. That is faster for many small tensors, as an adapter's."""

    def joined() -> Iterator[tuple[DeviceTensor, Tensor]]:
        for places, span in _spans([target for target, _ in pairs]):
            own = [pairs[place] for place in places]
            whole = span.backend.pinned(Value("", span.shape, span.dtype)) if len(own) > 1 else None
            if whole is None:
                yield from own
            else:
                yield span, torch.cat([tensor.detach().reshape(-1).cpu() for _, tensor in own], out=whole)

    upload(joined())


def download(pairs: Iterable[tuple[DeviceTensor, Tensor]]) -> None:
    """Overwrite each of the host's tensors."""
    listed = list(pairs)
    with torch.no_grad():
        for place, tensor in downloads([source for source, _ in listed]):
            listed[place][1].copy_(tensor)


def downloads(sources: Sequence[DeviceTensor]) -> Iterator[tuple[int, Tensor]]:
    """Each one's place among `sources` and its download, in any order. Neighbours come in one copy."""
    waiting: deque[tuple[list[int], int, Callable[[], Tensor]]] = deque()
    queued = 0

    def collect(leaving: int) -> Iterator[tuple[int, Tensor]]:
        nonlocal queued
        while waiting and queued > leaving:
            places, nbytes, arrive = waiting.popleft()
            queued -= nbytes
            yield from zip(places, _divided(arrive(), [sources[place] for place in places]), strict=True)

    for places, span in _spans(sources):
        value = Value("", span.shape, span.dtype)
        waiting.append((places, value.nbytes, span.backend.download(span.region, value)))
        queued += value.nbytes
        yield from collect(_IN_FLIGHT)
    yield from collect(-1)


def _spans(tensors: Sequence[DeviceTensor]) -> Iterator[tuple[list[int], DeviceTensor]]:
    """The places of tensors of one dtype that lie end to end, each time with one tensor over them all."""
    runs: list[list[int]] = []
    ends: dict[tuple[int, int, torch.dtype], list[int]] = {}  # The runs that may go on, by where they end.
    for place in sorted(range(len(tensors)), key=lambda place: tensors[place].region.offset):
        tensor = tensors[place]
        block, offset, nbytes = id(tensor.region.block), tensor.region.offset, tensor.nbytes
        joins = nbytes > 0 and tensor.backend.joins_copies
        run = ends.pop((block, offset, tensor.dtype), None) if joins else None
        if run is None or offset + nbytes - tensors[run[0]].region.offset > _SPAN:
            runs.append(run := [])
        run.append(place)
        if joins:
            ends[block, offset + nbytes, tensor.dtype] = run
    for run in runs:
        first, nbytes = tensors[run[0]], sum(tensors[place].nbytes for place in run)
        region, shape = replace(first.region, nbytes=nbytes), (nbytes // first.dtype.itemsize,)
        yield run, replace(first, region=region, shape=shape) if len(run) > 1 else first


def _divided(span: Tensor, parts: Sequence[DeviceTensor]) -> list[Tensor]:
    """They are not views, so that each is saved alone, and counts only its own users."""
    if len(parts) == 1:
        return [span]
    memory, start = span.view(torch.uint8).numpy(), parts[0].region.offset
    pieces = (memory[part.region.offset - start :][: part.nbytes] for part in parts)
    return [
        torch.frombuffer(piece, dtype=part.dtype).view(part.shape).data
        for piece, part in zip(pieces, parts, strict=True)
    ]
