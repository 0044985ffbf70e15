"""A compiled replica on the CPU or on CUDA, for jobs that need the compiler's passes to fit in memory."""

from collections.abc import Iterable

import torch
from torch import nn

from potluck.training.replicas.compiled import CompiledReplica
from potluck.training.replicas.replica import Replica
from potluck.training.settings import Parameters


class CompiledInTorch(CompiledReplica):
    """`parameters` and their gradients are the memory that the graphs use, so nothing crosses in a step.

    Any optimizer and the gradient sync work on them as on an eager replica's. The model is a mirror.
    """

    def _trained(self) -> Parameters:
        own = self._device_model.tensor_of
        return Parameters(self.model, lambda parameter: nn.Parameter(own(parameter)))

    def _steps_on_host(self, asked: bool) -> bool:
        return True  # To the rest of the class, this means that torch runs the optimizer.

    def _take_gradients(self) -> None:
        for index, parameter in enumerate(self.parameters):
            parameter.grad = self._device_model.gradient_of(index)

    def _descend(self, scale: float, max_norm: float | None) -> None:
        self._upload_changes()  # What the workers made of the weights that their forward passes wrote.
        Replica._descend(self, scale, max_norm)

    def _refresh(self) -> None:
        """Other workers and peers write to `parameters` at any time."""
        if self._open:
            self._download([*self._device_model.parameters, *self._device_model.written_buffers])

    def _download(self, tensors: Iterable[torch.Tensor]) -> None:
        self._upload_changes()
        super()._download(tensors)

    def close(self) -> None:
        for parameter in self.parameters:  # Their memory goes with the session.
            parameter.grad, parameter.data = None, parameter.new_empty(0)
        super().close()
