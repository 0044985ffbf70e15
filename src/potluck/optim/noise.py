"""The random bits behind stochastic rounding: a hash of step, parameter position and element.

Nothing else goes in, so every kernel, worker and resumed run draws the same bits.
"""

import torch

STRIDE = 0x9E3779B1
MIXER = 0x7FEB352D
_WORD = 0xFFFFFFFF


def _avalanche(word: int) -> int:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        word = (word ^ word >> 16) * multiplier & _WORD
    return word ^ word >> 16


def step_key(step: int) -> int:
    return _avalanche(2 * step & _WORD)


def salt(position: int, start: int = 0) -> int:
    """What a parameter adds to the step's key, for a run of its elements that begins at `start`."""
    return (_avalanche(2 * position + 1) + start * STRIDE) & _WORD


def random_words(seed: int, count: int, device: torch.device) -> torch.Tensor:
    """An int32 for each of `count` elements, where `seed` is a step's key plus a salt.

    One round is enough: it is a bijection of a key that is mixed well, so each element sees
    uniform and independent words from step to step.
    """
    words = (torch.arange(count, device=device) * STRIDE + seed) & _WORD
    return ((words ^ words >> 16) * MIXER).to(torch.int32)
