"""The room that a layout's workers have, and whether whole copies may exceed it. It needs no compiler."""

from dataclasses import replace

import torch

from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.limits import gradient_bytes, limit_of, shared_limit, weight_bytes
from potluck.training.task import TrainingTask

_CROWDED = 0.25  # Where weights and gradients take less of a device, dividing them frees little.
_FREE = 0.85  # Of a card's memory, as a guess.


def divides_free_memory(layout: WorkerLayout) -> bool:
    workers = range(len(layout.devices))
    unlimited = any(given is None for worker in workers for _, given in layout.limits_of(worker))
    return unlimited and len(workers) > 1 and not layout.launched


def with_rooms(task: TrainingTask, layout: WorkerLayout, worker: int) -> TrainingTask:
    """The task for a worker that may share a card, or the host's memory. The layout has its limits."""
    if not divides_free_memory(layout):
        return task
    every = [each for other in range(len(layout.devices)) for each in layout.limits_of(other)]
    own = (device for device, given in layout.limits_of(worker) if given is None)
    rooms = {device: shared_limit(device, None, every) for device in own}
    return replace(task, settings=replace(task.settings, rooms=rooms))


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
