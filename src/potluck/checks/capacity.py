"""Roughly which sizes of language model a device can run and tune, in Q4_K_M."""

from dataclasses import dataclass
from typing import NamedTuple

_BYTES_A_WEIGHT = 4.95 / 8  # Q4_K_M keeps some tensors in 6 bits.
_CONTEXT, _SAMPLE, _RANK = 4096, 2048, 16  # Tokens to run with, tokens in a sample to tune on, and LoRA's.
_SCRATCH = 512 << 20
YES, WITH_HOST, NO = "yes", "with the host", "no"


class Shape(NamedTuple):
    parameters: float
    layers: int
    width: int
    inner: int  # The width inside the feed-forward block.
    keys: int  # The width of all key heads together.

    @property
    def weight_bytes(self) -> int:
        return int(self.parameters * _BYTES_A_WEIGHT)

    @property
    def bytes_to_run(self) -> int:
        return self.weight_bytes + 4 * _CONTEXT * self.layers * self.keys + _SCRATCH

    @property
    def bytes_to_tune(self) -> int:
        """Each layer's input is kept, and one layer's activations are computed again at a time."""
        adapter = _RANK * self.layers * (9 * self.width + 3 * self.inner + 2 * self.keys)
        activations = 2 * _SAMPLE * (self.layers * self.width + 16 * self.inner)
        return self.weight_bytes + 9 * adapter + activations + _SCRATCH


SHAPES = {  # Llama 3's and Qwen 2.5's.
    "1B": Shape(1.24e9, 16, 2048, 8192, 512),
    "3B": Shape(3.21e9, 28, 3072, 8192, 1024),
    "8B": Shape(8.03e9, 32, 4096, 14336, 1024),
    "14B": Shape(14.8e9, 48, 5120, 13824, 1024),
    "32B": Shape(32.8e9, 64, 5120, 27648, 1024),
    "70B": Shape(70.6e9, 80, 8192, 28672, 1024),
}


@dataclass(frozen=True)
class Fit:
    size: str
    runs: str
    tunes: str
    tokens_per_second: float | None  # At most, where it runs on the device alone.


def fits(free: int, host: int, weights_per_second: float | None) -> list[Fit]:
    """`host` is the memory that the device could borrow, and the speed is in bytes.

    >>> [(fit.size, fit.runs, fit.tunes) for fit in fits(8 << 30, 13 << 30, None)][2:5]
    [('8B', 'yes', 'yes'), ('14B', 'with the host', 'with the host'), ('32B', 'with the host', 'no')]
    """

    def answer(needed: int, staying: int) -> str:
        return YES if needed <= free else WITH_HOST if staying <= free and needed <= free + host else NO

    def fit(size: str, shape: Shape) -> Fit:
        runs = answer(shape.bytes_to_run, _SCRATCH)
        speed = weights_per_second / shape.weight_bytes if weights_per_second and runs == YES else None
        return Fit(size, runs, answer(shape.bytes_to_tune, shape.bytes_to_tune - shape.weight_bytes), speed)

    return [fit(*each) for each in SHAPES.items()]
