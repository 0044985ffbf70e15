"""A worker that runs in the caller's own process, and leaves that process as it found it."""

from contextlib import nullcontext
from typing import Any

import torch

from potluck.devices.eager import torch_device
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.training.models import way_home
from potluck.training.parallel.data_parallel import Caller, RunEnding, train_worker
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.randomness import working_on
from potluck.training.task import TrainingTask


def run_inline(
    task: TrainingTask, layout: WorkerLayout, group: ProcessGroup, start: dict[str, Any], caller: Caller
) -> RunEnding:
    device = layout.devices[layout.worker_of(group.rank)]
    # If the caller has set a default device, the worker's own becomes the default, as in a worker process.
    default = torch_device(device) if torch.get_default_device().type != "cpu" else nullcontext()
    bring_home = way_home(task.model)
    with working_on(device), default:
        try:
            ending = train_worker(task, layout, group, start, caller)
        except Exception as error:
            _note(error, device)
            raise
    bring_home()
    _note(ending.error, device)
    return ending


def _note(error: BaseException | None, device: str) -> None:
    if isinstance(error, Exception) and not isinstance(error, Error):
        error.add_note(f"Raised while training on {device}.")
