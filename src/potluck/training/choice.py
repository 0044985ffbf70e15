"""From `devices=` and `shares=` to a layout."""

from collections.abc import Callable, Sequence

from potluck.hardware.devices import DeviceRequest, resolve_devices
from potluck.hardware.shares import check_shares
from potluck.training.layout import Layout
from potluck.training.replica import can_train_on, check_trainable_on


def is_auto(request: object) -> bool:
    return isinstance(request, str) and request.strip().lower() == "auto"


def is_count(request: object) -> bool:
    return isinstance(request, int) or (isinstance(request, str) and request.strip().isdigit())


def choose_devices(request: DeviceRequest, say: Callable[[str], None]) -> list[str]:
    devices = resolve_devices(request)
    if not (is_auto(request) or is_count(request)):
        for device in devices:
            check_trainable_on(device)
        return devices
    for device in dict.fromkeys(devices):
        if not can_train_on(device):
            say(f"Leaving out {device}: it can run models, but cannot train them.")
    usable = [device for device in devices if can_train_on(device)] or ["cpu"]
    if is_count(request):
        return [usable[index % len(usable)] for index in range(len(devices))]
    if "cpu" not in usable:
        say("Leaving out cpu: every gradient would cross to the host for it. Name it to use it.")
    return usable


def choose_layout(
    request: DeviceRequest, shares: Sequence[float] | str, say: Callable[[str], None]
) -> Layout:
    devices = tuple(choose_devices(request, say))
    return Layout(devices, None if is_auto(shares) else check_shares(shares, len(devices)), is_auto(request))
