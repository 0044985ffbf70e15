"""A worker that runs in the caller's own process, and leaves that process as it found it."""

from contextlib import nullcontext
from typing import Any

import torch

from potluck.devices.eager import torch_device
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.training.parallel.data_parallel import Caller, RunEnding, train_worker
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.randomness import preserved_randomness
from potluck.training.task import TrainingTask


def run_inline(
    task: TrainingTask, layout: WorkerLayout, group: ProcessGroup, start: dict[str, Any], caller: Caller
) -> RunEnding:
    device = torch_device(layout.devices[group.rank])
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        device if torch.get_default_device().type != "cpu" else nullcontext(),  # as in a worker process
        preserved_randomness(device),
    ):
        try:
            return train_worker(task, layout, group, start, caller)
        except Exception as error:
            if not isinstance(error, Error):
                error.add_note(f"Raised while training on {layout.devices[group.rank]}.")
            raise
