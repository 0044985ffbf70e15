"""Whether torch drives a device itself, which is all that training needs to know of its kind."""

import torch


def is_eager(device: str) -> bool:
    """Whether torch runs operations on the device one by one. Any other device runs only compiled graphs."""
    return device.partition(":")[0] in ("cpu", "cuda")


def torch_device(device: str) -> torch.device:
    """Where torch keeps the tensors of work on the device: there if it is eager, or else on the host."""
    return torch.device(device if is_eager(device) else "cpu")
