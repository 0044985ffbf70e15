"""Copies of an AdamW4bit's tensors on a Vulkan device, so that the shader can be checked and timed alone."""

from torch import Tensor

from potluck.backends.interface import Region
from potluck.backends.regions import allocate_regions, free_regions, read_into
from potluck.backends.vulkan.handwritten import VulkanBackend
from potluck.optim.adamw import AdamW4bit
from potluck.optim.kernels.vulkan import VulkanAdamW


class VulkanTwin:
    """From now on the optimizer's `step` sends everything to the device, steps there, and brings it back."""

    def __init__(self, optimizer: AdamW4bit, backend: VulkanBackend) -> None:
        self._optimizer, self._backend, self.shader = optimizer, backend, VulkanAdamW(backend)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self._regions = allocate_regions(backend, [param.nbytes for param in params for _ in "pg"])
        self._homes = dict(
            zip(params, zip(self._regions[::2], self._regions[1::2], strict=True), strict=True)
        )
        self._places: dict[Tensor, tuple[Region, Region]] = {}
        vars(optimizer)["_update"] = self._round_trip  # A copy of the optimizer leaves this behind.

    def upload(self) -> None:
        self._places = {param: home for param, home in self._homes.items() if param.grad is not None}
        for param, regions in self._places.items():
            for region, tensor in zip(regions, (param, param.grad), strict=True):
                assert tensor is not None
                self._backend.upload(region, tensor.cpu())
        self.shader.upload_state(self._optimizer.state)

    def step(self, scale: float = 1.0, max_norm: float | None = None) -> None:
        """Only queues the shader, on what was last uploaded."""
        self.shader.step(self._optimizer.param_groups, self._places, scale, max_norm)

    def download(self) -> None:
        read_into(self._backend, ((regions[0], param) for param, regions in self._places.items()))
        for param, state in self.shader.download_state().items():
            self._optimizer.state[param] = {
                key: value.to(param.device) if isinstance(value, Tensor) else value
                for key, value in state.items()
            }

    def close(self) -> None:
        del vars(self._optimizer)["_update"]
        self.shader.close()
        free_regions(self._backend, self._regions)

    def _round_trip(self) -> None:
        self.upload()
        self.step()
        self.download()
