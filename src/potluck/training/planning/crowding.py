"""Whether whole copies of a model may be too large for a layout's devices. It needs no compiler."""

import torch

from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.limits import gradient_bytes, limit_of, weight_bytes
from potluck.training.task import TrainingTask

_CROWDED = 0.25  # Where weights and gradients take less of a device, dividing them frees little.
_FREE = 0.85  # Of a card's memory, as a guess.


def rough_limits(layout: WorkerLayout) -> list[int]:
    """To ask CUDA what is free would take some of it, in a process that may never use the card."""

    def limit(device: str) -> int:
        if device.startswith("cuda"):
            return int(_FREE * torch.cuda.get_device_properties(device).total_memory)
        return limit_of(device, None)

    pairs = zip(layout.devices, layout.limits, strict=True)
    return [limit(device) // layout.devices.count(device) if own is None else own for device, own in pairs]


def may_not_fit(task: TrainingTask, layout: WorkerLayout) -> bool:
    """False too if there is no choice to make: with one device, or with shares that were given."""
    if len(layout.devices) < 2 or layout.shares:
        return False
    return is_crowded(task, layout)


def is_crowded(task: TrainingTask, layout: WorkerLayout) -> bool:
    return weight_bytes(task.model) + gradient_bytes(task.model) > _CROWDED * min(rough_limits(layout))
