"""Weights that a forward pass writes, as `Embedding(max_norm=)` does, kept the same on every worker."""

import warnings
from typing import Any

import torch
from torch import nn

from potluck import torch_private
from potluck.distributed.process_group import ProcessGroup
from potluck.training.parallel.data_writes import DataWrites
from potluck.weights.quantized import QuantizedTensor

_SMALL_BYTES = 1 << 20  # A weight up to this size is copied in the first step, in case it is written.


class SharedWrites:
    """Each written element takes the value of the first worker that changed it.

    Telling which elements changed takes a copy from before. A large weight has none until it is known to be
    written, so on that first occasion all of it counts as changed.
    """

    def __init__(self, model: nn.Module, group: ProcessGroup) -> None:
        self._group = group
        self._weights = {
            name: weight
            for name, weight in model.named_parameters()
            if group.size > 1 and not isinstance(weight, QuantizedTensor)
        }
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        renormed = {table.weight for table in tables if table.max_norm is not None}
        self._watched = {name for name, weight in self._weights.items() if weight in renormed}
        self._suspects = {name for name, weight in self._weights.items() if weight.nbytes <= _SMALL_BYTES}
        # It raises versions, by which `SharedBuffers` too finds what was written.
        self._through_data = DataWrites([*self._weights.values(), *model.buffers()] if group.size > 1 else [])
        self._versions: dict[str, int] = {}
        self._before: dict[str, torch.Tensor] = {}
        self._warned = False

    def close(self) -> None:
        self._through_data.close()

    def remember(self) -> None:
        self._through_data.begin()
        self._versions = {name: torch_private.version(weight) for name, weight in self._weights.items()}
        self._before = {name: self._weights[name].detach().clone() for name in self._watched | self._suspects}
        self._suspects = set()

    def resume(self) -> None:
        """Go on watching after `written`, for a step that is repeated."""
        self._through_data.watching = True

    def written(self) -> list[str]:
        """The weights that this worker has written since `remember`."""
        self._through_data.end()
        return [name for name, w in self._weights.items() if torch_private.version(w) != self._versions[name]]

    @torch.no_grad()
    def merge(self) -> None:
        """All workers call this together, if any has `written` something."""
        own = {name: self._changes(name) for name in self.written()}
        everyones = [self._group.share(own, rank) for rank in range(self._group.size)]
        for name in sorted({name for changes in everyones for name in changes}):
            self._watched.add(name)
            weight = self._weights[name]
            writes = [changes[name] for changes in everyones if name in changes]
            flat = weight.flatten().to("cpu", copy=True)
            for changed, values in reversed(writes):
                flat[changed] = values
            weight.copy_(flat.view(weight.shape))
            rounding = max(1e-4, 2 * torch.finfo(flat.dtype).eps) if flat.is_floating_point() else 0
            if not (
                self._warned or all(flat[changed].allclose(values, rounding) for changed, values in writes)
            ):
                self._warned = True
                warnings.warn(
                    f"The forward pass writes to {name}, and the workers wrote different values. The first "
                    "worker's are kept, so the result depends on the layout. One device avoids that.",
                    stacklevel=2,
                )

    def _changes(self, name: str) -> Any:
        weight = self._weights[name]
        before = self._before.get(name, self._through_data.values_at(weight, self._versions[name]))
        now = weight.flatten()
        changed = torch.ones_like(now).bool() if before is None else now != before.flatten()
        return changed.cpu(), now[changed].cpu()
