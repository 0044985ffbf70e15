"""A user's loss, as the function that a compiled step traces."""

from typing import Any

import torch
from torch import nn

from potluck.training.loss import LossFn, call_loss_fn


def inputs_of(batch: Any, weight: float | None, seeds: torch.Tensor) -> tuple[Any, ...]:
    """An `Objective`'s inputs. `weight` multiplies a loss that is a mean, and `seeds` are the samples'."""
    return batch, None if weight is None else torch.full((), weight, dtype=torch.float32, device="cpu"), seeds


class Objective:
    """What is captured: the total to differentiate, the value that `loss_fn` gave, and any count."""

    def __init__(self, loss_fn: LossFn, model: nn.Module) -> None:
        self._loss_fn = loss_fn
        self._sparse_tables = [
            m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        ]

    def __call__(self, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        batch, weight, _ = inputs  # The last are the samples' seeds.
        try:
            for table in self._sparse_tables:  # The device makes only dense gradients.
                table.sparse = False
            value, count = call_loss_fn(self._loss_fn, model, batch)
        finally:
            for table in self._sparse_tables:
                table.sparse = True
        value = value.reshape(())
        if count is None:
            return value if weight is None else value * weight, value.detach()
        if not isinstance(count, torch.Tensor):
            count = torch.scalar_tensor(count, dtype=torch.float32, device="cpu")
        return value, value.detach(), count.reshape(())
