"""Train and run PyTorch models on whatever devices you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from potluck import pickles
from potluck.errors import Error

if TYPE_CHECKING:
    from potluck.devices.listing import Device, list_devices
    from potluck.inference.api import schedule, shard
    from potluck.models.loading import load
    from potluck.models.saving import save
    from potluck.optim.adamw import AdamW4bit
    from potluck.training.api import train
    from potluck.training.planning.api import plan_training
    from potluck.weights.api import quantize
    from potluck.wrapping.api import unwrap, wrap

__version__ = "0.1.0"
__all__ = [
    "AdamW4bit",
    "Device",
    "Error",
    "list_devices",
    "load",
    "plan_training",
    "quantize",
    "save",
    "schedule",
    "shard",
    "train",
    "unwrap",
    "wrap",
]

# Loaded on first use, so that `import potluck` and `potluck --help` do not wait for torch.
_HOMES = {
    "list_devices": "potluck.devices.listing",
    "load": "potluck.models.loading",
    "plan_training": "potluck.training.planning.api",
    "quantize": "potluck.weights.api",
    "save": "potluck.models.saving",
    "schedule": "potluck.inference.api",
    "shard": "potluck.inference.api",
    "train": "potluck.training.api",
    "unwrap": "potluck.wrapping.api",
    "wrap": "potluck.wrapping.api",
}


def __getattr__(name: str) -> Any:
    if name in ("load", "quantize", "restore_quantized"):  # Quantized weights come from these.
        import_module("potluck.backends.torch.eager_quantized")
    if name not in _HOMES:
        return pickles.find(__name__, name)  # AdamW4bit, Device, and the classes of what potluck returns
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


pickles.restore_old_modules()
