"""From `devices=` or `replicas=`, and `shares=`, to a layout."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from potluck.devices.eager import is_eager
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.replicas import by_replica, is_nested, replica_devices
from potluck.devices.shares import check_shares
from potluck.devices.sizes import memory_limits
from potluck.training.models import trainable
from potluck.training.parallel.layout import Stages, WorkerLayout

_COMPILED_DTYPES = {torch.float32, torch.bfloat16, torch.float16}  # what a compiled replica can train


def is_auto(request: object) -> bool:
    return isinstance(request, str) and request.strip().lower() == "auto"


def is_count(request: object) -> bool:
    return isinstance(request, int) or (isinstance(request, str) and request.strip().isdigit())


def choose_devices(
    request: DeviceRequest,
    say: Callable[[str], None],
    model: nn.Module | None = None,
    obstacle: str | None = None,
) -> list[str]:
    """The workers' devices.

    "auto" and a count keep to eager devices if the model's dtype, or the reason `obstacle`, rules out
    compiling it. A device that was named is always kept.
    """
    devices = resolve_devices(request, vulkan=True)
    if not (is_auto(request) or is_count(request)):
        return devices
    if model is not None and (others := {p.dtype for p in trainable(model)} - _COMPILED_DTYPES):
        obstacle = f"it cannot hold the model's {min(map(str, others))} parameters"
    if obstacle and (compiled := [device for device in dict.fromkeys(devices) if not is_eager(device)]):
        for device in compiled:
            say(f"Leaving out {device}: {obstacle}.")
        devices = resolve_devices(request)
    if is_auto(request) and "cpu" not in devices:
        say("Leaving out cpu: every gradient would cross to the host for it. Name it to use it.")
    return devices


def choose_layout(
    request: DeviceRequest,
    shares: Sequence[float] | str,
    say: Callable[[str], None],
    model: nn.Module | None = None,
    obstacle: str | None = None,
) -> WorkerLayout:
    devices = tuple(choose_devices(request, say, model, obstacle))
    return WorkerLayout(
        devices, None if is_auto(shares) else check_shares(shares, len(devices)), is_auto(request)
    )


def names_replicas(replicas: Any, devices: DeviceRequest) -> bool:
    if replicas is None or is_auto(replicas):
        return False
    if not is_auto(devices):
        raise ValueError("replicas names the devices itself. Give either devices or replicas.")
    return True


def replica_layout(replicas: Any, shares: Any, memory: Any, here: bool = True) -> WorkerLayout:
    """A worker for each replica. Nested `shares` are the stages' speeds, and a replica's share is their sum.

    >>> layout = replica_layout("cpu+cpu,cpu", [[3, 1], [2]], "1KiB,2KiB,3KiB")
    >>> layout.devices, layout.shares, layout.limits, layout.stages[0].limits
    (('cpu+cpu', 'cpu'), (4.0, 2.0), (None, 3072), (1024, 2048))
    """
    groups = replica_devices(replicas, here)
    speeds: list[tuple[float, ...] | None] = [None] * len(groups)
    if len(groups) == 1 and not is_auto(shares) and not is_nested(shares):
        shares = [shares]
    if is_nested(shares):
        pairs = zip(by_replica(shares, groups, "shares"), groups, strict=True)
        given = [check_shares(own, len(group)) for own, group in pairs]
        if not all(map(all, given)):
            raise ValueError(f"shares={shares!r} gives a stage nothing to do. Leave its device out.")
        speeds, shares = [*given], list(map(sum, given))
    limits = _replica_limits(memory, groups)
    return grouped_layout(
        groups, limits, None if is_auto(shares) else check_shares(shares, len(groups)), speeds
    )


def grouped_layout(
    groups: Sequence[Sequence[str]],
    limits: Sequence[Sequence[int | None]],
    shares: tuple[float, ...] | None,
    speeds: Sequence[tuple[float, ...] | None],
) -> WorkerLayout:
    stages = [
        Stages((*own,), (*sizes,), rates) for own, sizes, rates in zip(groups, limits, speeds, strict=True)
    ]
    return WorkerLayout(
        tuple(each.id for each in stages),
        shares,
        limits=tuple(None if len(each.devices) > 1 else each.limits[0] for each in stages),
        stages=tuple(each if len(each.devices) > 1 else None for each in stages),
    )


def _replica_limits(memory: Any, groups: Sequence[Sequence[str]]) -> list[list[int | None]]:
    """A flat list has an entry for each device of all the replicas, or else of each."""
    entries, total = memory.split(",") if isinstance(memory, str) else memory, sum(map(len, groups))
    if isinstance(entries, list | tuple) and len(entries) == total and not is_nested(entries):
        limits = iter(memory_limits(memory, total))
        return [list(islice(limits, len(group))) for group in groups]
    pairs = zip(by_replica(memory, groups, "memory"), groups, strict=True)
    return [memory_limits(own, len(group)) for own, group in pairs]
