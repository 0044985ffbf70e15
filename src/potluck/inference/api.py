"""`potluck.schedule` and `potluck.shard`: check the options, and make a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from potluck.graph.machine import Machine
from potluck.graph.sources import Sources
from potluck.hardware.devices import DeviceRequest, resolve_devices
from potluck.inference.engine import Engine
from potluck.inference.layouts import WholeOperations
from potluck.inference.options import Limit, check_dtype, check_model, check_placement, memory_limits
from potluck.inference.program import Program


def schedule(
    model: Callable[..., Any],
    devices: DeviceRequest = "auto",
    *,
    memory: Limit | Sequence[Limit] = None,
    placement: Mapping[str, int | str] | None = None,
    parallel: bool = True,
    dtype: torch.dtype | None = None,
) -> Program:
    """Run a module, or a function of tensors, with its operations spread over devices."""
    check_model(model)
    ids = resolve_devices(devices)
    limits = memory_limits(memory, len(ids))
    layout = WholeOperations(check_placement(placement, model, ids), parallel)
    return Program(model, Engine(Machine(ids, limits), layout, Sources(), check_dtype(dtype)))
