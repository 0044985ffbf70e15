"""A file's keys for its architecture. Each is taken as it is applied, so that none is passed over."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from potluck.errors import Error

REQUIRED: Any = object()
# Keys that change nothing at these values.
_NEUTRAL = {
    "attention.causal": (True,),
    "pooling_type": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
}


class Keys:
    def __init__(self, subject: str, metadata: Mapping[str, Any]) -> None:
        self.subject, self._prefix = subject, f"{metadata['general.architecture']}."
        self._left = {
            key.removeprefix(self._prefix): value
            for key, value in metadata.items()
            if key.startswith(self._prefix)
        }

    def take(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A string, or a number above 0. For a key whose default is None, 0 means that too."""
        if key not in self._left:
            if default is REQUIRED:
                raise Error(f"{self.subject} lacks the key {self._prefix}{key}. Download or make it again.")
            return default
        value: Any = self._left.pop(key)
        if value == 0 and default is None:
            return None
        if type(value) is not kind or not (isinstance(value, str) or 0 < value < math.inf):
            raise self.refusal(key, value)
        return float(str(np.float32(value))) if kind is float else value  # 1e-05, not 9.999999747e-06.

    def expect(self, key: str, value: float) -> None:
        if (found := self.take(key, type(value), value)) != value:
            raise self.refusal(key, found)

    def finish(self) -> None:
        for key, value in self._left.items():
            if value not in _NEUTRAL.get(key, ()):
                raise self.refusal(key, value)

    def refusal(self, key: str, value: Any) -> Error:
        return Error(
            f"{self.subject} has {self._prefix}{key} = {value!r:.60}, which potluck cannot apply. "
            "Use the model's Hugging Face folder or name instead."
        )
