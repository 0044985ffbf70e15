"""A replica on a device that torch drives, which runs the loss and autograd operation by operation."""

from typing import Any

import torch

from potluck.training.draws.eager import EagerDraws
from potluck.training.draws.sites import MicroBatch, NewSites
from potluck.training.loss import Loss, compute_loss
from potluck.training.parallel.trial import note_attributes
from potluck.training.replicas.replica import Replica
from potluck.training.samples import to_device


class EagerReplica(Replica):
    _has_trained = False

    def _loss(self, batch: Any, piece: MicroBatch, first_seed: int) -> Loss:
        batch, samples, precision = to_device(batch, self.device), len(piece.places), self.settings.precision
        self._draws = EagerDraws(piece, self.sites, first_seed)
        # Nearly all sites are met in the first pass. Noting the attributes before each would be slow.
        restore = None if self._has_trained else note_attributes(self.model)
        with self._draws:
            loss = compute_loss(self.loss_fn, self.model, batch, samples, self.device, precision)
        if self.sites.new:
            if restore:
                restore()
            raise NewSites
        return loss

    def backward(self, loss: Loss, divisor: float) -> None:
        self._has_trained = True
        with self._draws:  # A checkpointed layer draws again.
            loss.backward(divisor)
        self.sites.give_up_on_new()  # A survey does not see what only a backward pass draws.

    def finish_gradients(self, wait: bool) -> None:
        if wait and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
