"""A model's weights, gradients and optimizer state, on a device that runs compiled graphs."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.compiler.planning.machine import Machine
from potluck.ir.graph import Weight
from potluck.ir.ops import Value
from potluck.optim.kernels.vulkan import ALIGNMENT, Places, VulkanAdamW
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor, download, upload, upload_together
from potluck.training.replicas.model_weights import ModelWeights

_SHAPES = 128  # How many of the latest shapes stay ready. They share one arena.


class DeviceWeights(ModelWeights):
    """The model on the host is a mirror. State crosses only when that is asked for.

    The session loads frozen parameters when a graph needs them, and again if they change. State that is
    kept on the host is the mirror itself, and its optimizer runs there.
    """

    def __init__(
        self, model: nn.Module, device: str, limit: int | None = None, state_on_host: bool = False
    ) -> None:
        self.session = Session(Machine([device], [limit]), _SHAPES)
        self.holding: frozenset[int] = frozenset()  # Which of `parameters` have a gradient.
        self._on_device: dict[int, DeviceTensor] = {}  # By the mirror's id.
        self._places: dict[frozenset[int], Places] = {}
        self._optimizer = None
        try:
            super().__init__(model, self.session.machine, state_on_host)
            self._optimizer = None if self.in_torch else VulkanAdamW(self.backend)
            self._hold([weight for weight in self.mirrors if weight.is_cache and weight not in self.on_host])
            self._gradients_on_device = self.session.hold(
                0, [] if self.on_host else self.gradients, ALIGNMENT
            )
            self.session.memories[0].on_host |= {
                w: self.mirrors[w] if w in self.mirrors else torch.empty(w.shape, dtype=w.dtype, device="cpu")
                for w in self.on_host
            }
            if self.in_torch:
                for gradient in self._gradients_on_device:
                    self._view(gradient)  # The CPU makes a tensor when it is first viewed.
        except BaseException:
            self.close()
            raise

    def _hold(self, weights: list[Weight]) -> None:
        mirrors, held = [self.mirrors[weight] for weight in weights], self.session.hold(0, weights, ALIGNMENT)
        self._on_device |= zip(map(id, mirrors), held, strict=True)
        upload(zip(held, (tensor.data for tensor in mirrors), strict=True))  # The CPU shares their memory.

    def pin_state(self, parameters: bool) -> None:
        """Move the host's gradients, and perhaps its parameters, to where they need no staging."""
        memory = self.session.memories[0]
        weights = [*self.gradients, *(self.weights[id(p)] for p in self.parameters if parameters)]
        kept = [memory.on_host[weight] for weight in weights if weight in self.on_host]
        moving = [tensor for tensor in kept if tensor.is_contiguous() and not memory.host.region_of(tensor)]
        for index, copy in memory.host.copies(moving):
            moving[index].data = copy
        if not all(memory.host.region_of(tensor) for tensor in moving if tensor.numel()):
            warnings.warn(
                f"The driver of {self.backend.id} does not pin all the weights and gradients that the host "
                "keeps, so the host copies those once more, which is slower. A newer driver may.",
                stacklevel=2,
            )

    def make_writable(self, weights: Iterable[Weight]) -> list[Weight]:
        self._hold(state := super().make_writable(weights))
        return state

    def is_state(self, tensor: Tensor) -> bool:
        return id(tensor) in self._on_device

    def tensor_of(self, mirror: Tensor) -> Tensor:
        """If `in_torch`: the device's own memory of a parameter or a buffer, valid until `close`."""
        return self._view(self._on_device[id(mirror)])

    def gradient_of(self, index: int) -> Tensor | None:
        """Likewise of the gradient of one of `parameters`. The next run writes to it."""
        return self._view(self._gradients_on_device[index]) if index in self.holding else None

    def _view(self, tensor: DeviceTensor) -> Tensor:
        return self.backend.view(tensor.region, Value("", tensor.shape, tensor.dtype))

    @property
    def has_gradients(self) -> bool:
        return bool(self.holding)

    def clear_gradients(self) -> None:
        """Free: the next run overwrites them."""
        self.holding = frozenset()

    def download_gradients(self) -> None:
        """Set each parameter's `grad` to a new tensor, or to None if no run has reached it.

        A gradient that is kept on the host is given as it is, and the next run writes to it.
        """
        if self.on_host:
            for index, parameter in enumerate(self.parameters):
                parameter.grad = self.gradient_on_host(index) if index in self.holding else None
            return
        for index, parameter in enumerate(self.parameters):
            parameter.grad = torch.empty_like(parameter) if index in self.holding else None
        pairs = zip(self._gradients_on_device, self.parameters, strict=True)
        self._fetch((tensor, p.grad) for tensor, p in pairs if p.grad is not None)

    def gradient_on_host(self, index: int) -> Tensor:
        return self.session.memories[0].on_host[self.gradients[index]]

    def upload_gradients(self) -> None:
        given = {i: p.grad.to(p.dtype) for i, p in enumerate(self.parameters) if p.grad is not None}
        self._send((self._gradients_on_device[index], gradient) for index, gradient in given.items())
        self.holding = frozenset(given)

    def download(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these parameters and buffers of the mirror. A frozen one is current already."""
        self._fetch((self._on_device[id(tensor)], tensor) for tensor in tensors if self.is_state(tensor))

    def upload(self, tensors: Iterable[Tensor]) -> None:
        self._send((self._on_device[id(tensor)], tensor) for tensor in tensors if self.is_state(tensor))

    # Where torch drives the device, these copy on the caller's stream, as an optimizer's step does.
    def _fetch(self, pairs: Iterable[tuple[DeviceTensor, Tensor]]) -> None:
        if not self.in_torch:
            return download(pairs)
        for held, tensor in pairs:
            tensor.detach().copy_(self._view(held).detach())

    def _send(self, pairs: Iterable[tuple[DeviceTensor, Tensor]]) -> None:
        if not self.in_torch:
            return upload_together(list(pairs))
        for held, tensor in pairs:
            self._view(held).copy_(tensor.detach())

    def wait_for_torch(self) -> None:
        """Before a run, which has a stream of its own."""
        if self.backend.torch_device.type == "cuda":
            torch.cuda.current_stream(self.backend.torch_device).synchronize()

    def step(self, optimizer: Optimizer, scale: float = 1.0, max_norm: float | None = None) -> None:
        """Unless `in_torch`: queue an `AdamW4bit`'s step, with its groups' options and the device's state."""
        if self.holding not in self._places:
            self._places[self.holding] = {
                self.parameters[i]: (self._on_device[id(self.parameters[i])], self._gradients_on_device[i])
                for i in sorted(self.holding)
            }
        self._shader.step(optimizer.param_groups, self._places[self.holding], scale, max_norm)

    @property
    def _shader(self) -> VulkanAdamW:
        assert self._optimizer is not None, "torch's own optimizers step the tensors of `tensor_of`"
        return self._optimizer

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        return self._shader.download_state()

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self._shader.upload_state(states)

    def state_bytes(self) -> int:
        return self._optimizer.state_bytes() if self._optimizer else 0

    def device_bytes(self) -> int:
        """Weights, gradients, optimizer state and the activations of the largest step."""
        memory = self.session.memories[0]
        return sum(weight.nbytes for weight in memory.tensors) + self.state_bytes() + sum(memory.arena_sizes)

    def synchronize(self) -> None:
        self.backend.synchronize()

    def close(self) -> None:
        with contextlib.closing(self.session):
            self.wait_for_torch()
            if self._optimizer:
                self._optimizer.close()
