"""Read and write a range of a tensor's elements in row-major order, whatever its strides."""

from collections.abc import Iterator

import torch
from torch import Tensor


def read_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A flat view of a contiguous tensor, and a flat copy of any other."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    flat = torch.empty(stop - start, dtype=tensor.dtype, device=tensor.device)
    for part, staged in _pair(tensor, start, flat):
        staged.copy_(part)
    return flat


def write_range(tensor: Tensor, start: int, flat: Tensor) -> None:
    """Put back what `read_range` gave."""
    if not tensor.is_contiguous():
        for part, staged in _pair(tensor, start, flat):
            part.copy_(staged)


def _pair(tensor: Tensor, start: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views that tile the range: the end of one row, whole rows, and the start of another."""
    width = tensor.numel() // len(tensor)
    while len(flat):
        row, column = divmod(start, width)
        if column == 0 and len(flat) >= width:
            rows = tensor[row : row + len(flat) // width]
            taken = rows.numel()
            yield rows, flat[:taken].view(rows.shape)
        else:
            taken = min(width - column, len(flat))
            yield from _pair(tensor[row], column, flat[:taken])
        start, flat = start + taken, flat[taken:]
