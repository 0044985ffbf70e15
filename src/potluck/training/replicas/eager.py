"""A replica on a device that torch drives, which runs the loss and autograd operation by operation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from potluck import torch_private
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.training.draws.eager import EagerDraws
from potluck.training.draws.sites import MicroBatch, NewSites
from potluck.training.loss import Loss, compute_loss
from potluck.training.parallel.trial import note_attributes
from potluck.training.planning.limits import gradient_bytes, weight_bytes
from potluck.training.replicas.replica import Replica
from potluck.training.samples import to_device


class EagerReplica(Replica):
    _has_trained = False
    _held: int | None = None  # Bytes of weights and state.

    def _loss(self, batch: Any, piece: MicroBatch, first_seed: int) -> Loss:
        batch, samples, precision = to_device(batch, self.device), len(piece.places), self.settings.precision
        self._draws = EagerDraws(piece, self.sites, first_seed)
        # Nearly all sites are met in the first pass. Noting the attributes before each would be slow.
        restore = None if self._has_trained else note_attributes(self.model)
        with self._draws, self._within_limit():
            loss = compute_loss(self.loss_fn, self.model, batch, samples, self.device, precision)
        if self.sites.new:
            if restore:
                restore()
            raise NewSites
        return loss

    def _within_limit(self) -> AbstractContextManager[Any]:
        """Under `memory=`, count what autograd keeps. The backward pass may need twice the largest."""
        if self.settings.memory is None:
            return nullcontext()
        from potluck.training.planning.state import optimizer_bytes

        if self._held is None:
            self._held = weight_bytes(self.model) + gradient_bytes(self.model)
            self._held += optimizer_bytes(self.optimizer, self.model, self.settings)
        room, kept = self._limit - self._held, {0: 0}
        own = {_address(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if (address := _address(tensor)) and address not in own:
                kept[address] = tensor.untyped_storage().nbytes()
            if sum(kept.values()) + 2 * max(kept.values()) > room:
                raise OutOfMemory(f"The step needs more than the limit of {format_size(self._limit)}.")
            return tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)

    def backward(self, loss: Loss, divisor: float) -> None:
        self._has_trained = True
        with self._draws:  # A checkpointed layer draws again.
            loss.backward(divisor)
        self.sites.give_up_on_new()  # A survey does not see what only a backward pass draws.

    def finish_gradients(self, wait: bool) -> None:
        if wait and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _address(tensor: torch.Tensor) -> int:
    """Of the memory that it shares with its views. 0 for a quantized or a sparse one."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return torch_private.storage_address(tensor) if plain else 0
