"""torch's random operations as hashes of keys, so that a graph can compute them again on any device.

A draw is one random tensor. Its ordinal is the number of draws before it in the forward pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.ir.ops import aten
from potluck.ir.random import KEYED_UNIFORM

_PAGE = 256  # Ordinals in one table.
# Odd, and irregular in both halves, so that the keys of neighbouring draws and rows differ in both.
_PER_DRAW, _PER_ROW = 0x1E3779B97F4A7C15, 0x5851F42D4C957F2D


class Draws:
    """The random numbers of one forward pass, from an int64 `seed`. `count` is the next draw's ordinal."""

    def __init__(self, seed: Tensor) -> None:
        self.count, self._seed = 0, seed

    def keys(self, size: Sequence[int]) -> Tensor:
        """The next draw's int64 key for each index of the first axis of `size`, for `keyed_uniform`."""
        page, place = divmod(self.count, _PAGE)
        self.count += 1
        # The ordinal is read from a table. As a constant, it would make each layer's shaders differ.
        table = torch.arange(page * _PAGE, (page + 1) * _PAGE) * _PER_DRAW + self._seed
        return torch.arange(size[0]) * _PER_ROW + table[place]

    def uniform(self, size: Sequence[int]) -> Tensor:
        """The next draw, as fp32 numbers in [0, 1)."""
        return KEYED_UNIFORM(self.keys(size), size) if len(size) else self.uniform([1]).view(())


def random_substitutes(draws: Draws) -> dict[Any, Callable[..., Any]]:
    """torch's random operations, made of `draws`. Any other falls back to the host's generator."""
    uniform = draws.uniform

    def normal(size: Sequence[int]) -> Tensor:
        return ((1.0 - uniform(size)).log() * -2.0).sqrt() * (uniform(size) * math.tau).cos()

    def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        p = 0.0 if train is False else p
        kept = uniform(x.shape) >= p
        return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept

    def integers(low: int, high: int, size: Sequence[int], dtype: Any = torch.int64, **_: Any) -> Any:
        if high - low > 1 << 16:  # 24 random bits would favour some values.
            return NotImplemented
        return ((uniform(size) * (high - low)).to(torch.int64) + low).to(dtype)

    def made(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda size, dtype=None, **_: draw(size).to(dtype or torch.get_default_dtype())

    def like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, dtype=None, **_: draw(x.shape).to(dtype or x.dtype)

    def chance(x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
        return (uniform(x.shape) < p).to(x.dtype)

    return {
        aten.native_dropout.default: dropout,
        aten.rand.default: made(uniform),
        aten.randn.default: made(normal),
        aten.rand_like.default: like(uniform),
        aten.randn_like.default: like(normal),
        aten.randint.default: lambda high, size, **options: integers(0, high, size, **options),
        aten.randint.low: integers,
        aten.bernoulli.default: lambda x, **_: chance(x, x),
        aten.bernoulli.p: chance,
        aten.bernoulli_.float: lambda x, *p, **_: x.copy_(chance(x, *p)),
        aten.bernoulli_.Tensor: lambda x, p, **_: x.copy_(chance(x, p)),
        aten.uniform_.default: lambda x, a=0.0, b=1.0, **_: x.copy_(uniform(x.shape) * (b - a) + a),
        aten.normal_.default: lambda x, mean=0.0, std=1.0, **_: x.copy_(normal(x.shape) * std + mean),
    }
