"""From `devices=` and `shares=` to a layout."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.shares import check_shares
from potluck.training.models import trainable
from potluck.training.parallel.layout import Layout, is_vulkan

_VULKAN_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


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
    """The workers' devices. "auto" and a count pass over Vulkan if the model, or `obstacle`, rules it out."""
    devices = resolve_devices(request, vulkan=True)
    if not (is_auto(request) or is_count(request)):
        return devices
    if model is not None and (others := {p.dtype for p in trainable(model)} - _VULKAN_DTYPES):
        obstacle = f"it cannot hold the model's {min(map(str, others))} parameters"
    if obstacle and any(map(is_vulkan, devices)):
        for device in filter(is_vulkan, dict.fromkeys(devices)):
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
) -> Layout:
    devices = tuple(choose_devices(request, say, model, obstacle))
    return Layout(devices, None if is_auto(shares) else check_shares(shares, len(devices)), is_auto(request))
