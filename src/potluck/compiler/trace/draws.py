"""torch's random operations as hashes of keys, so that every device and every recomputation draws the same.

A draw is one random tensor. Its ordinal is the number of draws before it in the forward pass. An element's
number depends on the seed of the sample that it belongs to, on the ordinal, and on its coordinates within
that sample. It does not depend on the other samples, or on the lengths of the axes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck.ir.ops import aten
from potluck.ir.random import KEYED_UNIFORM, STEPS

_PAGE = 256  # Ordinals in one table.
# Odd, and irregular in both halves, so that the keys of neighbouring draws and rows differ in both.
PER_DRAW, _PER_ROW = 0x1E3779B97F4A7C15, 0x5851F42D4C957F2D


class BatchAxis(NamedTuple):
    """Where the samples lie in a draw: that axis, split up, is [runs, samples, the rest].

    A plain batch and batch times heads have one run, and a batch joined to itself has two. With -1 there is
    no rest, as in length times batch.
    """

    axis: int
    runs: int = 1


class Draws:
    """The random numbers of one forward pass, all from one int64 `seed`. `count` is the next ordinal.

    A subclass that knows the batch's samples says in `locate` how a draw lies along them.
    """

    def __init__(self, seed: Tensor) -> None:
        self.count, self.seed = 0, seed

    def locate(self, ordinal: int, size: Sequence[int]) -> tuple[Tensor, BatchAxis]:
        """Seeds, and the axis to spread them over."""
        return self.seed.view(1), BatchAxis(0)

    def keys(self, size: Sequence[int]) -> Tensor:
        """The next draw's int64 keys: one for each index of the axes of `size` up to the batch's."""
        seeds, place = self.locate(self.count, size)
        page, line = divmod(self.count, _PAGE)
        self.count += 1
        # The ordinal is read from a table. As a constant, it would make each layer's shaders differ.
        table = torch.arange(page * _PAGE, (page + 1) * _PAGE) * PER_DRAW
        return spread(seeds, place, size or [1]) + table[line]

    def uniform(self, size: Sequence[int], device: Any = None) -> Tensor:
        """The next draw, as fp32 numbers in [0, 1). A trace has only one device."""
        keys = self.keys(size)
        return KEYED_UNIFORM(keys.flatten(), [keys.numel(), *size[keys.dim() :]]).view(size)


def spread(seeds: Tensor, place: BatchAxis, size: Sequence[int]) -> Tensor:
    """A key for each index of the axes of `size` up to the batch's, from its sample's seed."""
    keys, samples, length = seeds, seeds.shape[0], size[place.axis]
    if length != samples:
        rows = torch.arange(length // samples, device=seeds.device) * _PER_ROW
        by_run = rows.view(-1, 1, 1) if place.runs < 0 else rows.view(place.runs, 1, -1)
        keys = (by_run + seeds[:, None]).view(length)
    for axis in reversed(range(place.axis)):
        step = _PER_ROW * STEPS[axis % len(STEPS)] % 2**63
        keys = (torch.arange(size[axis], device=seeds.device) * step).view(-1, *[1] * keys.dim()) + keys
    return keys


def random_substitutes(draws: Any) -> dict[Any, Callable[..., Any]]:
    """torch's random operations, made of `draws.uniform`. Any other is left to torch's generator."""
    uniform = draws.uniform

    def fraction(size: Sequence[int], device: Any, dtype: torch.dtype) -> Tensor:
        numbers = uniform(size, device)  # In 16 bits, the highest would round to 1.
        return numbers.clamp(max=1 - torch.finfo(dtype).eps / 2) if dtype.itemsize < 4 else numbers

    def normal(size: Sequence[int], device: Any, *_: Any) -> Tensor:
        return ((1.0 - uniform(size, device)).log() * -2.0).sqrt() * (uniform(size, device) * math.tau).cos()

    def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        if train is False or not p:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        kept = uniform(x.shape, x.device) >= p
        return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept

    def integers(low: int, high: int, size: Sequence[int], dtype: Any = None, **options: Any) -> Any:
        if not 0 < high - low <= 1 << 16:  # 24 random bits would favour some values.
            return NotImplemented
        numbers = uniform(size, options.get("device"))
        return ((numbers * (high - low)).to(torch.int64) + low).to(dtype or torch.int64)

    def integers_like(x: Tensor, low: int, high: int, dtype: Any = None, **_: Any) -> Any:
        return integers(low, high, x.shape, dtype or x.dtype, device=x.device)

    def made(draw: Callable[..., Tensor]) -> Callable[..., Any]:
        def make(size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Any:
            dtype = dtype or torch.get_default_dtype()
            return draw(size, device, dtype).to(dtype) if dtype.is_floating_point else NotImplemented

        return make

    def like(draw: Callable[..., Tensor]) -> Callable[..., Any]:
        return lambda x, dtype=None, device=None, **_: made(draw)(
            x.shape, dtype or x.dtype, device or x.device
        )

    def filled(draw: Callable[..., Tensor]) -> Callable[..., Any]:
        return lambda x, *rest, **_: NotImplemented if x.is_complex() else x.copy_(draw(x, *rest))

    def chance(x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
        return (uniform(x.shape, x.device) < p).to(x.dtype)

    def between(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        return fraction(x.shape, x.device, x.dtype) * (high - low) + low

    def around(x: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
        return normal(x.shape, x.device) * std + mean

    def gaussian(mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
        x = mean + std
        return around(x, mean, std).detach().to(x.dtype)

    def exponential(x: Tensor, rate: float = 1.0) -> Tensor:
        return uniform(x.shape, x.device).clamp(min=2.0**-25).log() / -rate

    return {
        aten.native_dropout.default: dropout,
        aten.rand.default: made(fraction),
        aten.randn.default: made(normal),
        aten.rand_like.default: like(fraction),
        aten.randn_like.default: like(normal),
        aten.randint.default: lambda high, size, **options: integers(0, high, size, **options),
        aten.randint.low: integers,
        aten.randint_like.default: lambda x, high, **options: integers_like(x, 0, high, **options),
        aten.randint_like.low_dtype: integers_like,
        aten.bernoulli.default: lambda x, **_: chance(x, x),
        aten.bernoulli.p: chance,
        aten.bernoulli_.float: filled(chance),
        aten.bernoulli_.Tensor: filled(chance),
        aten.uniform_.default: filled(between),
        aten.normal_.default: filled(around),
        aten.normal.Tensor_float: gaussian,
        aten.normal.float_Tensor: gaussian,
        aten.normal.Tensor_Tensor: gaussian,
        aten.exponential_.default: filled(exponential),
    }
