"""Held-out samples, batches, and the next-token loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from potluck.data.lengths import rounded_length
from potluck.data.store import IGNORED, TokenStore


@dataclass(frozen=True)
class StoreSubset:
    """A store's `held` evenly spaced samples, at most half of it, if `held_out`; or else all the others."""

    store: TokenStore
    held: int
    held_out: bool

    def __len__(self) -> int:
        return self.held if self.held_out else len(self.store) - self.held

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        return self.store[int(self._in_store(index))]

    def lengths(self) -> np.ndarray:
        """Each sample's number of tokens."""
        return self.store.lengths()[self._in_store(np.arange(len(self)))]

    def _in_store(self, index: Any) -> Any:
        """For one index, or an array of them."""
        if not self.held:
            return index
        period = len(self.store) // self.held  # The last sample of each period is held out.
        if self.held_out:
            return index * period + period - 1
        return index + np.minimum(index // (period - 1), self.held)


def collate(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], *, round_up_to: int | None = None, width: int = 0
) -> dict[str, Tensor]:
    """Pad on the right, where a causal model never looks, so the batch needs no attention mask.

    With `round_up_to`, the length is rounded up to one of a few, none of them above that number.
    It is at least `width`.
    """
    longest = max(width, *(len(inputs) for inputs, _ in samples))
    shape = len(samples), rounded_length(longest, round_up_to) if round_up_to else longest
    all_inputs, all_targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, (inputs, targets) in enumerate(samples):
        all_inputs[row, : len(inputs)] = inputs
        all_targets[row, : len(targets)] = targets
    return {"inputs": torch.from_numpy(all_inputs), "targets": torch.from_numpy(all_targets)}


def next_token_logits(model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
    """(batch, length, vocabulary), from a transformers model or one that returns them bare.

    `positions` are those of packed rows: they start again at 0 with each example.
    """
    packed = {} if positions is None else {"position_ids": positions}
    if hasattr(model, "save_pretrained"):
        return model(input_ids=inputs, use_cache=False, return_dict=True, **packed).logits
    return model(inputs, **packed)


def next_token_loss(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The total loss and the count of trained tokens, so that any division of a batch gives one gradient."""
    logits = next_token_logits(model, batch["inputs"], batch.get("positions"))
    targets = batch["targets"].flatten()
    total = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
    return total, (targets != IGNORED).sum()
