"""`VulkanAdamW`'s twin for a session's memory on a device that torch drives. `AdamW4bit` itself steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from potluck.backends.interface import Backend
from potluck.ir.ops import Value
from potluck.optim.adamw import AdamW4bit
from potluck.optim.kernels.vulkan import Groups, Places
from potluck.runtime.tensors import DeviceTensor


class TorchAdamW:
    """Parameters are named by their tensors on the host, whose values are never read."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle = torch.empty(
            0, device="cpu"
        )  # Keeps the others' positions, on which their rounding depends.
        self._optimizer = AdamW4bit([self._idle])
        self._twins: dict[Tensor, Tensor] = {}
        self._waiting: dict[Tensor, Mapping[str, Any]] = {}  # The states of parameters that have no twin yet.

    def step(self, groups: Groups, places: Places, scale: float = 1.0) -> None:
        assert scale == 1
        for param in places.keys() - self._twins.keys():
            twin = self._twins[param] = self._view(places[param][0])
            twin.grad = self._view(places[param][1])
            self._optimizer.state[twin].update(self._waiting.pop(param, {}))
        self._optimizer.param_groups = [
            {**group, "params": [self._twins[p] if p in places else self._idle for p in group["params"]]}
            for group in groups
        ]
        self._backend.synchronize()  # The session has a stream of its own.
        self._optimizer.step()
        if (device := self._backend.torch_device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def _view(self, tensor: DeviceTensor) -> Tensor:
        return self._backend.view(tensor.region, Value("", tensor.shape, tensor.dtype)).data

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        states = self._waiting | {param: self._optimizer.state[twin] for param, twin in self._twins.items()}
        return {
            param: {key: x.cpu() if isinstance(x, Tensor) else x for key, x in state.items()}
            for param, state in states.items()
        }

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self.close()
        self._waiting = dict(states)

    def close(self) -> None:
        self._optimizer, self._twins, self._waiting = AdamW4bit([self._idle]), {}, {}
