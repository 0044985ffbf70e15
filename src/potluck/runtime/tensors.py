"""Tensors that stay on a device: weights, caches, gradients and the optimizer's state."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from potluck.backends.allocate import allocate
from potluck.backends.interface import Backend, Region, Temporary
from potluck.interrupts import heed
from potluck.ir.ops import Value

_IN_FLIGHT = 64 << 20  # Bytes that the host holds while their copies finish.


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    backend: Backend
    region: Region
    shape: tuple[int, ...]
    dtype: torch.dtype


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


def download(pairs: Iterable[tuple[DeviceTensor, Tensor]]) -> None:
    """Overwrite each of the host's tensors."""
    waiting: list[tuple[Tensor, Callable[[], Tensor]]] = []
    queued = 0

    def collect() -> None:
        with torch.no_grad():
            while waiting:
                tensor, arrive = waiting.pop()
                tensor.copy_(arrive())

    for source, tensor in pairs:
        waiting.append(
            (tensor, source.backend.download(source.region, Value("", source.shape, source.dtype)))
        )
        if (queued := queued + tensor.nbytes) > _IN_FLIGHT:
            collect()
            queued = 0
    collect()
