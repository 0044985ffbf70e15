"""A replica on a device that torch drives, which runs the loss and autograd operation by operation."""

from typing import Any

import torch

from potluck.training.loss import Loss, compute_loss
from potluck.training.randomness import reseed
from potluck.training.replicas.replica import Replica
from potluck.training.samples import to_device


class EagerReplica(Replica):
    def loss(self, batch: Any, samples: int, key: tuple[int | str, ...]) -> Loss:
        batch = to_device(batch, self.device)
        reseed(*key, device=self.device)
        return compute_loss(self.loss_fn, self.model, batch, samples, self.device, self.settings.precision)

    def backward(self, loss: Loss, divisor: float) -> None:
        loss.backward(divisor)

    def finish_gradients(self, wait: bool) -> None:
        if wait and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
