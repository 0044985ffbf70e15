"""Divide a count in a ratio."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Real


def check_shares(shares: Sequence[float] | str, devices: int, name: str = "shares") -> tuple[float, ...]:
    """Explicit shares, from a list or a comma-separated string, with one for each device."""
    advice = f'Give "auto", or one number for each device, such as {name}=[3, 1].'
    if isinstance(shares, str):
        try:
            shares = [float(share) for share in shares.split(",")]
        except ValueError:
            raise ValueError(f"{name}={shares!r} is not a list of numbers. {advice}") from None
    values = tuple(shares) if isinstance(shares, Iterable) else (None,)
    if not all(isinstance(share, Real) for share in values):
        raise TypeError(f"{name}={shares!r} is not a list of numbers. {advice}")
    numbers = tuple(float(share) for share in shares)
    if len(numbers) != devices:
        raise ValueError(f"{name} has {len(numbers)} entries for {devices} devices. {advice}")
    if not all(0 <= share < math.inf for share in numbers) or not any(numbers):
        raise ValueError(f"{name}={list(numbers)} must be finite, none negative and not all zero.")
    return numbers


def divide(count: int, shares: Sequence[float]) -> list[int]:
    """Whole parts that sum to `count`, each less than one away from its exact share.

    >>> divide(10, [3, 1])
    [8, 2]
    """
    total = sum(map(Fraction, shares))
    exact = [count * Fraction(share) / total for share in shares]
    parts = [math.floor(part) for part in exact]
    by_remainder = sorted(range(len(parts)), key=lambda i: parts[i] - exact[i])
    for i in by_remainder[: count - sum(parts)]:
        parts[i] += 1
    return parts
