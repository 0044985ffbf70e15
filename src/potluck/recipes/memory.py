"""A job's memory: its plan, and what the flags can do about one that does not fit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from potluck.devices.sizes import memory_limits, parse_size
from potluck.errors import OutOfMemory
from potluck.recipes.options import RECOMPUTE, JobOptions, flag
from potluck.training.planning.host import check_host, may_stream
from potluck.training.planning.limits import check_state, gradient_bytes, limit_of

_ARGUMENT = re.compile(r'\b(memory|recompute|micro_batch_size|precision|shares)=("\w+"|\w*)')


def limits(options: JobOptions, devices: list[str]) -> list[int | None]:
    """--memory, for each device."""
    sizes = [] if options.memory is None else options.memory.split(",")
    if len(sizes) not in (0, 1, len(devices)):
        raise ValueError(
            f"--memory has {len(sizes)} sizes, but the devices are {', '.join(devices)}. "
            "Give one for all of them, or one for each."
        )
    try:
        given = [None if size.strip().lower() in ("", "none") else parse_size(size) for size in sizes]
    except ValueError as error:
        raise ValueError(f"--memory: {error}") from None
    return memory_limits(given if given[1:] else next(iter(given), None), len(devices))


def check_all_weights_fit(model: nn.Module, options: JobOptions, devices: list[str]) -> None:
    """From the shapes of a model on the meta device, before its weights are read and widened."""
    with remedies_as_flags():
        rooms, both = [], 2 * gradient_bytes(model)
        for device, limit in zip(devices, limits(options, devices), strict=True):
            if limit is None and device.startswith("cuda"):  # To ask what is free would take some of it.
                limit = torch.cuda.get_device_properties(device).total_memory
            rooms.append(limit_of(device, limit))
        if both <= sum(rooms):  # Stages may hold it, which only a plan can tell.
            return
        for device, limit in zip(devices, rooms, strict=True):
            if both > limit and may_stream(device, RECOMPUTE[options.recompute]):
                check_host(device, both, trains_there=True)
            else:
                check_state(model, device, limit)


@contextmanager
def remedies_as_flags() -> Iterator[None]:
    """A job that runs out of memory says which flags would help, and not which arguments of `train`."""
    try:
        yield
    except OutOfMemory as error:
        remedies: dict[str, Any] = dict(getattr(error, "remedies", {}))
        message = as_flags(str(error))
        if remedies:
            values = remedies | {"memory": f"{-(-remedies['memory'] // 2**20)}MiB, on a device that has it"}
            advice = "; or with ".join(f"{flag(name)} {value}" for name, value in values.items())
            message = f"{vars(error)['reason']} It would fit with {advice}."
        error.args = (message,)
        raise


def as_flags(text: str) -> str:
    """A message of `potluck.train`'s, with flags in place of its arguments.

    >>> as_flags('Raise memory=, or give recompute=True or precision="bf16".')
    'Raise --memory, or give --recompute always or --precision bf16.'
    """
    words = {str(value): word for word, value in RECOMPUTE.items()}

    def spelled(match: re.Match[str]) -> str:
        value = match[2].strip('"')
        return f"{flag(match[1])} {words.get(value, value)}".strip()

    return _ARGUMENT.sub(spelled, text)
