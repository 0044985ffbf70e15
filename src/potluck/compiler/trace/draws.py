"""Random numbers as a hash of a seed, a draw and an element, so that a graph can compute them again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from potluck.ir.ops import aten

_WORD = 0xFFFFFFFF
_KEYS = 256
_LIBRARY = torch.library.Library("potluck", "FRAGMENT")
_LIBRARY.define("uniform(Tensor key, SymInt[] size) -> Tensor")


def _uniform(key: Tensor, size: Sequence[int]) -> Tensor:
    """The reference for the shaders' OP_UNIFORM: multiples of 2^-24 in [0, 1)."""
    word = (torch.arange(math.prod(size)) * 0x9E3779B1 + key) & _WORD
    word = ((word ^ word >> 16) * 0x7FEB352D ^ key >> 32) & _WORD
    word = (word ^ word >> 15) * 0x846CA68B & _WORD
    return (((word ^ word >> 16) >> 8) * 2.0**-24).view(size).float()


_LIBRARY.impl("uniform", _uniform, "CPU")
torch.library.register_fake("potluck::uniform", lambda key, size: key.new_empty(size, dtype=torch.float32))
UNIFORM = torch.ops.potluck.uniform.default


@dataclass
class Draws:
    """The state of a graph's generator: how many tensors it has drawn."""

    count: int = 0


def random_substitutes(seed: Tensor, draws: Draws | None = None) -> dict[Any, Callable[..., Any]]:
    """torch's random operations, drawn from an int64 `seed`. Any other falls back to the host's generator."""
    draws = draws or Draws()

    def uniform(size: Sequence[int]) -> Tensor:
        draws.count += 1
        # A key is read from a table. As a constant, it would make each layer's shaders differ.
        page, place = divmod(draws.count, _KEYS)
        keys = torch.arange(page * _KEYS, (page + 1) * _KEYS) * 0x1E3779B97F4A7C15 + seed
        return UNIFORM(keys[place], size)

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
