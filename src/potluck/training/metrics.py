"""What `metrics=` gives. As a loss is, each is a total and a count, so its parts add up on any layout."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import torch

from potluck.errors import CaptureError

MetricsFn = Callable[[Any, Any], Mapping[str, Any]]
Sums = dict[str, tuple[float, float]]  # a total and a count, by name


def read_metrics(returned: Any) -> dict[str, tuple[Any, ...]]:
    """Each as (mean,) or as (total, count), of numbers or of tensors with one element."""
    advice = 'It must return a dict such as {"accuracy": mean}, or {"accuracy": (total, count)}.'
    if not (isinstance(returned, Mapping) and all(isinstance(name, str) for name in returned)):
        raise TypeError(f"metrics returned a {type(returned).__name__} without names for keys. {advice}")
    found = {
        name: tuple(value) if isinstance(value, tuple | list) and len(value) == 2 else (value,)
        for name, value in returned.items()
    }
    for name, parts in found.items():
        for part in parts:
            if isinstance(part, torch.Tensor) and part.numel() != 1:
                raise ValueError(f"metrics returned {name!r} with the shape {tuple(part.shape)}. {advice}")
            if not isinstance(part, torch.Tensor | Real | torch.SymInt | torch.SymFloat):
                raise TypeError(f"metrics returned {name!r} as a {type(part).__name__}. {advice}")
    return found


def as_sums(metrics: Mapping[str, tuple[Any, ...]], samples: int) -> Sums:
    sums = {}
    for name, parts in metrics.items():
        total, count = map(float, parts) if len(parts) == 2 else (float(parts[0]) * samples, samples)
        if not 0 <= count < math.inf:
            raise ValueError(f"metrics returned {name!r} with a count of {count}. Counts are 0 or more.")
        sums[name] = total if count or not math.isnan(total) else 0.0, count
    return sums


def added(parts: Iterable[Sums]) -> Sums:
    sums: Sums = {}
    for part in parts:
        for name, (total, count) in part.items():
            before = sums.get(name, (0.0, 0.0))
            sums[name] = before[0] + total, before[1] + count
    return sums


class CapturedMetrics:
    """`metrics=` as a compiled replica captures it: it returns scalars, and keeps their names apart."""

    def __init__(self, function: MetricsFn) -> None:
        self._function = function
        self._sizes: dict[str, int] | None = None

    def __call__(self, model: Any, inputs: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        metrics = read_metrics(self._function(model, inputs[0]))
        sizes = {name: len(parts) for name, parts in metrics.items()}
        if not sizes or list((self._sizes or sizes).items()) != list(sizes.items()):
            raise CaptureError("Its names differ from batch to batch.")
        self._sizes = sizes
        return tuple(
            part.float().reshape(())
            if isinstance(part, torch.Tensor)
            else torch.scalar_tensor(part, dtype=torch.float32, device="cpu")
            for parts in metrics.values()
            for part in parts
        )

    def named(self, scalars: Iterable[float]) -> dict[str, tuple[float, ...]]:
        left = iter(scalars)
        return {name: tuple(islice(left, size)) for name, size in (self._sizes or {}).items()}
