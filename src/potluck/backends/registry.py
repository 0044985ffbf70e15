"""From a device's id to its backend."""

from importlib import import_module

from potluck.backends.interface import Backend


def open_backend(device: str) -> Backend:
    """A new worker on "cpu", "cuda:N" or "vulkan:N". Each kind's code loads on first use."""
    kind, _, index = device.partition(":")
    if kind == "vulkan":
        return import_module("potluck.backends.vulkan.backend").VulkanBackend(int(index))
    if kind == "cuda":
        return import_module("potluck.backends.torch.cuda").CudaBackend(int(index))
    return import_module("potluck.backends.torch.cpu").CpuBackend()
