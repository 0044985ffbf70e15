"""From `devices=` and `shares=` to a layout."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from potluck.errors import Error
from potluck.hardware.devices import DeviceRequest, resolve_devices
from potluck.hardware.shares import check_shares
from potluck.training.batchnorm import batch_norms
from potluck.training.layout import Layout, is_vulkan
from potluck.training.models import trainable


def is_auto(request: object) -> bool:
    return isinstance(request, str) and request.strip().lower() == "auto"


def is_count(request: object) -> bool:
    return isinstance(request, int) or (isinstance(request, str) and request.strip().isdigit())


def choose_devices(
    request: DeviceRequest, say: Callable[[str], None], model: nn.Module | None = None, alone: bool = True
) -> list[str]:
    """The workers' devices. `alone` is False where workers elsewhere will join these."""
    devices = resolve_devices(request, vulkan=True)
    if not (is_auto(request) or is_count(request)):
        return devices
    obstacle = model is not None and _obstacle_to_vulkan(model, alone and len(devices) == 1)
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
) -> Layout:
    devices = tuple(choose_devices(request, say, model))
    if model is not None:
        check_norms(model, devices)
    return Layout(devices, None if is_auto(shares) else check_shares(shares, len(devices)), is_auto(request))


def check_norms(model: nn.Module, devices: Sequence[str]) -> None:
    if len(devices) > 1 and any(map(is_vulkan, devices)) and batch_norms(model):
        raise Error(
            f"The model has BatchNorm, whose statistics {next(filter(is_vulkan, devices))} cannot share with "
            "other workers. Train on that device alone or on CUDA and CPU workers, or freeze those layers "
            "with .eval(), or use GroupNorm."
        )


def _obstacle_to_vulkan(model: nn.Module, alone: bool) -> str | None:
    if not alone and batch_norms(model):
        return "it cannot share BatchNorm's statistics with other workers"
    if others := {parameter.dtype for parameter in trainable(model)} - {torch.float32}:
        return f"it trains float32 parameters, and the model has {min(map(str, others))}"
    return None
