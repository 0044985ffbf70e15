"""Random numbers as a hash of a key and an element's coordinates, so that every device draws the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.ir.library import define

_WORD = 0xFFFFFFFF
# What a coordinate is multiplied by, from the last axis backwards.
STEPS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1, 0xD3A2646D, 0xFD7046C5, 0xB55A4F09)


def keyed_uniform(keys: Tensor, size: Sequence[int]) -> Tensor:
    """Multiples of 2^-24 in [0, 1). `keys` are int64, one for each index of the first axis of `size`.

    A number depends on its key and on its coordinates along the other axes, but not on their lengths. So
    padding at the end changes nothing, and neither does the rest of the batch.
    """
    key = keys.view(-1, *[1] * (len(size) - 1))
    word = key & _WORD
    for step, (axis, length) in zip(STEPS, reversed(list(enumerate(size))[1:]), strict=False):
        coordinates = torch.arange(length, device=keys.device)
        word = word + (coordinates * step).view(-1, *[1] * (len(size) - 1 - axis))
    word = word & _WORD
    word = ((word ^ word >> 16) * 0x7FEB352D ^ key >> 32) & _WORD
    word = (word ^ word >> 15) * 0x846CA68B & _WORD
    return ((word ^ word >> 16) >> 8).float() * 2.0**-24


KEYED_UNIFORM = define("(Tensor keys, SymInt[] size) -> Tensor", keyed_uniform)
