"""Copies of an AdamW4bit's tensors on a Vulkan device, so that the shader can be checked and timed alone."""

from torch import Tensor

from potluck.backends.interface import Backend
from potluck.optim.adamw import AdamW4bit
from potluck.optim.kernels.vulkan import ALIGNMENT, Places, VulkanAdamW
from potluck.runtime.tensors import allocate_tensors, download, free_tensors, upload


class VulkanTwin:
    """From now on the optimizer's `step` sends everything to the device, steps there, and brings it back."""

    def __init__(self, optimizer: AdamW4bit, backend: Backend) -> None:
        self._optimizer, self.shader = optimizer, VulkanAdamW(backend)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self._tensors = held = allocate_tensors(backend, params * 2, ALIGNMENT)
        self._homes = {param: (held[i], held[len(params) + i]) for i, param in enumerate(params)}
        self._places: Places = {}
        vars(optimizer)["_update"] = self._round_trip  # A copy of the optimizer leaves this behind.

    def upload(self) -> None:
        self._places = {param: home for param, home in self._homes.items() if param.grad is not None}
        upload((home, param) for param, (home, _) in self._places.items())
        upload((home, param.grad) for param, (_, home) in self._places.items() if param.grad is not None)
        self.shader.upload_state(self._optimizer.state)

    def step(self, scale: float = 1.0, max_norm: float | None = None) -> None:
        """Only queues the shader, on what was last uploaded."""
        self.shader.step(self._optimizer.param_groups, self._places, scale, max_norm)

    def download(self) -> None:
        download((home, param) for param, (home, _) in self._places.items())
        for param, state in self.shader.download_state().items():
            self._optimizer.state[param] = {
                key: value.to(param.device) if isinstance(value, Tensor) else value
                for key, value in state.items()
            }

    def close(self) -> None:
        del vars(self._optimizer)["_update"]
        self.shader.close()
        free_tensors(self._tensors)

    def _round_trip(self) -> None:
        self.upload()
        self.step()
        self.download()
