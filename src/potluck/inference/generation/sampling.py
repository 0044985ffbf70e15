"""How a request's tokens are chosen, and the numbers by which `penalize` and `sample` are told of that."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np

from potluck.ir.penalties import IN_PROMPT


@dataclass(frozen=True)
class Sampling:
    """The bias applies first, then the penalties, the temperature and the three filters."""

    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0  # Before so many, none of `ends` is chosen.
    ends: frozenset[int] = frozenset()
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            if not (isinstance(value := getattr(self, name), Real) and math.isfinite(value)):
                raise ValueError(f"{name} must be a number, such as 0.5, not {value!r}.")

    @property
    def settings(self) -> tuple[float, ...]:
        return self.temperature, self.top_k, self.top_p, self.min_p

    @property
    def penalties(self) -> tuple[float, ...]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    def seed_for(self, made: int) -> int:
        """Of the draw that follows `made` new tokens."""
        return mixed_seed(f"{self.seed}/{made}".encode())


def mixed_seed(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little", signed=True)


def check_seed(seed: object) -> None:
    if seed is not None and not isinstance(seed, Integral):
        raise TypeError(f"seed must be an integer, not {seed!r}.")


def check_logit_bias(bias: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias must be a dict from token ids to numbers, not a {type(bias).__name__}.")
    for token, amount in bias.items():
        if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary):
            raise ValueError(
                f"logit_bias has the key {token!r}. Use the ids of the model's {vocabulary} tokens."
            )
        if not (isinstance(amount, Real) and amount < math.inf):
            raise ValueError(
                f"logit_bias has {amount!r} for token {token}. Use a number, or -inf to forbid it."
            )
    return {int(token): float(amount) for token, amount in bias.items()}


class PenaltyTable:
    """One request's row of `penalize`'s tokens and amounts, kept up to date as its tokens come."""

    def __init__(self, sampling: Sampling, prompt: int, limit: int) -> None:
        self._sampling, self._prompt = sampling, prompt
        self._counts_tokens = sampling.penalties != Sampling().penalties
        barred = sampling.ends if sampling.min_new_tokens > 0 else ()
        self._columns = {token: i for i, token in enumerate({*barred, *sampling.logit_bias})}
        self._barred = [self._columns[token] for token in barred]
        self.capacity = len(self._columns) + limit * self._counts_tokens  # 0 if no score ever changes.
        self._tokens = np.zeros(self.capacity, np.int64)
        self._amounts = np.zeros((2, self.capacity), np.float32)
        self._tokens[: len(self._columns)] = list(self._columns)
        self._amounts[1, : len(self._columns)] = [
            sampling.logit_bias.get(token, 0) for token in self._columns
        ]
        self._fixed, self._counted = len(self._columns), 0

    def size(self, length: int) -> int:
        """The most tokens that the row has while the request has up to `length`."""
        return min(self.capacity, self._fixed + length)

    def row(self, tokens: Sequence[int], length: int) -> tuple[tuple[float, ...], np.ndarray, np.ndarray]:
        """The penalties, tokens and amounts after `length` tokens, of which the last need not be known."""
        for i in range(self._counted, (length - 1) * self._counts_tokens):
            column = self._columns.setdefault(tokens[i], len(self._columns))
            self._tokens[column], self._counted = tokens[i], i + 1
            self._amounts[0, column] = self._amounts[0, column] + 1 if i >= self._prompt else IN_PROMPT
        used = len(self._columns)
        amounts = self._amounts[:, :used].copy()
        if length - self._prompt < self._sampling.min_new_tokens:
            amounts[1, self._barred] = -math.inf
        latest = 1.0 if length > self._prompt else IN_PROMPT
        return (*self._sampling.penalties, latest), self._tokens[:used], amounts
