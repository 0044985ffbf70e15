"""Which tokens a job's grammar allows next, by llguidance."""

import re
from functools import cache
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer

from potluck.inference.serving.messages import Job, JobFailed, Ready

_CALL_START = re.compile(rb'\{\s*"name"\s*:')
_REMEMBERED = 256  # Bytes of free text, in which to find a call's start.


class Constraint:
    """The grammar is of the whole reply. With a `call_marker`, it is of each call after its `"name":`."""

    def __init__(self, job: Job, model: Ready) -> None:
        self._vocabulary = _vocabulary(model.tokenizer, model.vocabulary, model.ends)
        self._matcher = LLMatcher(self._vocabulary, job.grammar or "", log_level=0)
        self._marker = None if job.call_marker is None else job.call_marker.encode()
        self._applies, self._free = self._marker is None, b""
        for token in job.made:
            self.consume(token)

    @property
    def is_complete(self) -> bool:
        return self._applies and self._matcher.is_stopped()

    def masked(self, scores: torch.Tensor) -> torch.Tensor:
        if not self._applies:
            return scores
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        self._check()
        return scores.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)

    def consume(self, token: int) -> None:
        if self._applies:
            self._matcher.consume_token(token)
            self._check()
            self._applies = self._marker is None or not self._matcher.is_stopped()
            return
        self._free = self._free[-_REMEMBERED:] + self._vocabulary.decode_bytes([token])
        if self._marker and self._marker in self._free:
            self._marker, self._free = b"", self._free[self._free.index(self._marker) :]
        if not self._marker and (start := _CALL_START.search(self._free)):
            begun, self._free = self._vocabulary.tokenize_bytes(self._free[start.end() :]), b""
            self._matcher.reset()
            self._applies = self._matcher.try_consume_tokens(begun) == len(begun)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise JobFailed(f"The reply cannot be kept to its schema any further: {reason}")


@cache
def _vocabulary(tokenizer: Any, size: int, ends: frozenset[int]) -> LLTokenizer:
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)), sorted(ends) or None)
    except ValueError as error:
        raise JobFailed(f"This model's tokenizer cannot be kept to a grammar: {error}") from None
