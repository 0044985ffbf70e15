"""The devices of this machine, and the ways of asking for them."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from potluck.errors import Error

DeviceRequest = str | int | torch.device | Sequence[str | torch.device]


@dataclass(frozen=True)
class Device:
    """One device. Memory is in bytes."""

    id: str
    kind: str
    name: str
    memory_total: int
    memory_free: int


def list_devices() -> list[Device]:
    """The devices that potluck can use here: GPUs first, then the CPU.

    >>> list_devices()[-1].id
    'cpu'
    """
    return [*map(_cuda, range(torch.cuda.device_count())), _cpu()]


def resolve_devices(request: DeviceRequest) -> list[str]:
    """The ids of the devices asked for, one for each mention."""
    if isinstance(request, bool) or not isinstance(request, str | int | torch.device | Sequence):
        raise TypeError(f'devices must be "auto", a count, or ids such as "cuda:0,cpu", not {request!r}.')
    if isinstance(request, str | torch.device):
        text = str(request).strip().lower()
        if text == "auto":
            return _best_gpus() or ["cpu"]
        request = int(text) if re.fullmatch(r"-?\d+", text) else text.split(",")
    if isinstance(request, int):
        if request < 1:
            raise ValueError(f"devices={request} asks for no device. Give a count of 1 or more.")
        best = _best_gpus() or ["cpu"]
        return [best[i % len(best)] for i in range(request)]
    if not request:
        raise ValueError('devices is empty. Name at least one, such as "cpu", or give "auto".')
    return [_existing(mention) for mention in request]


def _existing(mention: str | torch.device) -> str:
    if not isinstance(mention, str | torch.device):
        raise TypeError(f'A device is an id such as "cpu" or "cuda:0", not {mention!r}.')
    match = re.fullmatch(r"cpu(?::0)?|(cuda|vulkan)(?::(\d+))?", str(mention).strip().lower())
    if not match:
        raise ValueError(f'{mention!r} is not a device. Name "cpu", "cuda:N" or "vulkan:N".')
    if not match[1]:
        return "cpu"
    device = f"{match[1]}:{int(match[2] or 0)}"
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in present:
        has = f"{', '.join(present)} and cpu" if present else "only cpu"
        raise Error(f'{device} was asked for, but this machine has {has}. Run "potluck devices" to list them.')
    return device


def _best_gpus() -> list[str]:
    count = torch.cuda.device_count()
    if count == 1:  # Nothing to rank, so leave CUDA uninitialised.
        return ["cuda:0"]

    def strength(index: int) -> tuple[int, int]:
        properties = torch.cuda.get_device_properties(index)
        return properties.multi_processor_count, properties.total_memory

    return [f"cuda:{index}" for index in sorted(range(count), key=strength, reverse=True)]


def _cuda(index: int) -> Device:
    free, total = torch.cuda.mem_get_info(index)
    return Device(f"cuda:{index}", "cuda", torch.cuda.get_device_name(index), total, free)


def _cpu() -> Device:
    name = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _field("/proc/meminfo", "MemAvailable")
    free = int(available.split()[0]) * 1024 if available else total
    return Device("cpu", "cpu", name, total, free)


def _field(path: str, key: str) -> str | None:
    try:
        match = re.search(rf"^{key}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
