"""What a compiled step calls each of a model's tensors. Nothing here opens a device or reads a weight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from potluck.compiler.planning.machine import Machine
from potluck.devices.eager import is_eager
from potluck.errors import CaptureError
from potluck.ir.graph import DeviceState, Weight
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.sources import Sources


class ModelWeights:
    """The model gives shapes and modes, and its tensors name those on the machine's first device.

    Trained parameters and buffers are state there. Frozen parameters are read from the model, as in
    inference, and stay in their blocks. With `state_on_host`, trained parameters and their gradients are
    streamed from the host.
    """

    def __init__(self, model: nn.Module, machine: Machine, state_on_host: bool = False) -> None:
        self.machine, self.backend = machine, machine.backends[0]
        self.in_torch = is_eager(machine.ids[0])  # Then state is torch's tensors, and any optimizer can step.
        self.model, self.sources = model, Sources(exact=True)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.weights: dict[int, Weight] = {}  # By the id of the model's tensor.
        self.mirrors: dict[Weight, Tensor] = {}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._check(name, tensor)
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            self._name(tensor, self.sources.of(name, tensor) if frozen else DeviceState(name))
        self.gradients = [
            Weight(DeviceState(f"gradient of {weight.source.name}"), weight.shape, weight.dtype)
            for weight in (self.weights[id(parameter)] for parameter in self.parameters)
        ]
        trained = [self.weights[id(parameter)] for parameter in self.parameters]
        self.on_host = frozenset([*trained, *self.gradients] if state_on_host else ())

    def _check(self, name: str, tensor: Tensor) -> None:
        if not self.backend.holds(tensor.dtype) or tensor.layout != torch.strided:
            kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
            raise CaptureError(
                f"{name} is a {kind} tensor, which {self.backend.id} cannot hold. Make it dense and float32, "
                'as model.float() does, or train on "cpu" or "cuda:N".'
            )

    def _name(self, tensor: Tensor, source: Any) -> Weight:
        weight = self.weights[id(tensor)] = Weight(source, tuple(tensor.shape), tensor.dtype)
        self.mirrors[weight] = tensor
        return weight

    def make_writable(self, weights: Iterable[Weight]) -> list[Weight]:
        """Turn frozen parameters that a graph writes to into state. Earlier graphs are then out of date."""
        state = []
        for weight in weights:
            if isinstance(tensor := self.mirrors.pop(weight), QuantizedTensor):
                raise CaptureError(f"The model writes to {weight.source.name}, which is quantized.")
            state.append(self._name(tensor, DeviceState(weight.source.name)))
        return state
