"""The options that peers add to those of `potluck.train`."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from potluck.training.settings import real_number, whole_number

_ALGORITHMS = ("tracking", "dgd", "consensus")


@dataclass(frozen=True, kw_only=True)
class Options:
    algorithm: str = "tracking"
    bits: int | None = 4
    local_steps: int = 1
    weighting: str = "equal"
    adapt_first: bool | None = None
    eval_samples: int | None = None
    timeout: float = 20.0
    wait: float = 1800.0
    must_match: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.algorithm not in _ALGORITHMS:
            raise ValueError(
                f"algorithm={self.algorithm!r} is unknown. Choose from {', '.join(_ALGORITHMS)}."
            )
        if self.bits is not None:
            object.__setattr__(self, "bits", whole_number("bits", self.bits, least=None))
        if self.bits not in (4, 8, None):
            raise ValueError(f"bits must be 4, 8, or None for the parameters' own dtype, not {self.bits!r}.")
        object.__setattr__(self, "local_steps", whole_number("local_steps", self.local_steps))
        if self.eval_samples is not None:
            object.__setattr__(self, "eval_samples", whole_number("eval_samples", self.eval_samples))
        if self.weighting not in ("equal", "samples"):
            raise ValueError(f'weighting must be "equal" or "samples", not {self.weighting!r}.')
        if self.weighting == "samples" and not self.descends:
            raise ValueError('weighting="samples" weighs gradients, and consensus has none. Leave it out.')
        if not isinstance(self.adapt_first, bool | None):
            raise TypeError(f"adapt_first must be True, False or None, not {self.adapt_first!r}.")
        if self.adapt_first is None:
            object.__setattr__(self, "adapt_first", self.bits is not None or self.local_steps > 1)
        if not 0 < real_number("timeout", self.timeout) < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds above 0, not {self.timeout}.")
        if not real_number("wait", self.wait) > 0:
            raise ValueError(f"wait must be a number of seconds above 0, not {self.wait}.")
        self.digests()

    def digests(self) -> dict[str, str]:
        """What the handshake compares of `must_match`."""
        try:
            texts = {
                name: json.dumps(value, sort_keys=True) for name, value in (self.must_match or {}).items()
            }
        except (AttributeError, TypeError):
            raise TypeError(
                'must_match is a dict of what JSON can hold, such as {"tokenizer": tokenizer.get_vocab()}.'
            ) from None
        return {str(name): hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}

    @property
    def descends(self) -> bool:
        """Whether the optimizer steps. Every algorithm mixes the weights."""
        return self.algorithm != "consensus"

    @property
    def tracks(self) -> bool:
        """Whether edges hold corrections, and the tracked gradient is sent beside the weights."""
        return self.algorithm == "tracking"

    def exchange_from(self, step: int, steps: int) -> int:
        """The first step from `step` on after which peers exchange. Past `steps` there is none."""
        return step if step > steps else min(steps, -(-step // self.local_steps) * self.local_steps)
