"""Each device of this machine, with the kernels that it will use."""

from dataclasses import dataclass

import torch

from potluck.devices.listing import Device, list_devices
from potluck.optim.kernels.choice import best_kernel

SHADER = "Vulkan shader"


@dataclass(frozen=True)
class Kernels:
    optimizer: str
    inference: str
    note: str | None = None  # why a tuned kernel is missing, and the remedy


def survey() -> list[tuple[Device, Kernels]]:
    return [(device, _kernels(device)) for device in list_devices()]


def _kernels(device: Device) -> Kernels:
    if device.kind == "vulkan":
        return Kernels(SHADER, "Vulkan shaders")
    kernel = best_kernel(torch.device(device.id))
    return Kernels(kernel.name, "torch, in CUDA graphs" if device.kind == "cuda" else "torch", kernel.missing)
