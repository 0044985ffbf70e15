"""Train and run PyTorch models on whatever devices you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from potluck.errors import Error

if TYPE_CHECKING:
    from potluck.devices.listing import Device, list_devices
    from potluck.inference.api import schedule, shard
    from potluck.optim.adamw import AdamW4bit
    from potluck.training.api import train

__version__ = "0.1.0"
__all__ = ["AdamW4bit", "Device", "Error", "list_devices", "schedule", "shard", "train"]

# Loaded on first use, so that `import potluck` and `potluck --help` do not wait for torch.
_HOMES = {
    "AdamW4bit": "potluck.optim.adamw",
    "Device": "potluck.devices.listing",
    "list_devices": "potluck.devices.listing",
    "schedule": "potluck.inference.api",
    "shard": "potluck.inference.api",
    "train": "potluck.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'potluck' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
