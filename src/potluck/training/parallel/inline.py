"""A worker that runs in the caller's own process, and leaves that process as it found it."""

from contextlib import nullcontext
from typing import Any

import torch

from potluck.devices.eager import torch_device
from potluck.distributed.process_group import Team
from potluck.errors import Error
from potluck.training.loop import Job, Loop, Monitor, Outcome
from potluck.training.parallel.layout import Layout
from potluck.training.randomness import preserved_randomness


def run_inline(job: Job, layout: Layout, team: Team, start: dict[str, Any], monitor: Monitor) -> Outcome:
    device = torch_device(layout.devices[team.rank])
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        device if torch.get_default_device().type != "cpu" else nullcontext(),  # as in a worker process
        preserved_randomness(device),
    ):
        try:
            return Loop(job, layout, team, start).run(monitor)
        except Exception as error:
            if not isinstance(error, Error):
                error.add_note(f"Raised while training on {layout.devices[team.rank]}.")
            raise
