"""From `devices=` and `shares=` to a layout."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from potluck.devices.eager import is_eager
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.shares import check_shares
from potluck.training.models import trainable
from potluck.training.parallel.layout import WorkerLayout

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
