"""The devices of this machine, and the ways of asking for them."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from potluck.devices.vulkan import adapters, quirks
from potluck.errors import Error

DeviceRequest = str | int | torch.device | Sequence[str | torch.device]


@dataclass(frozen=True)
class Device:
    """One device. Memory is in bytes.

    `type` is "discrete", "integrated", "virtual", "software", "other" or "cpu". A card that both CUDA and
    Vulkan see is listed under each.
    """

    __module__ = "potluck"  # See pickles.py.
    id: str
    kind: str
    name: str
    memory_total: int
    memory_free: int
    type: str = "other"
    driver: str = ""
    features: tuple[str, ...] = ()


def list_devices() -> list[Device]:
    """The devices that potluck can use here: GPUs first, then the CPU.

    >>> list_devices()[-1].id
    'cpu'
    """
    cuda, vulkan = range(torch.cuda.device_count()), range(len(adapters.adapters()))
    return [*map(_cuda, cuda), *map(_vulkan, vulkan), _cpu()]


def resolve_devices(request: DeviceRequest, *, vulkan: bool = False) -> list[str]:
    """The ids of the devices asked for, one for each mention.

    "auto" and a count choose among Vulkan GPUs only with `vulkan=True`. A named one is always accepted.
    """
    if isinstance(request, bool) or not isinstance(request, str | int | torch.device | Sequence):
        raise TypeError(f'devices must be "auto", a count, or ids such as "cuda:0,cpu", not {request!r}.')
    if isinstance(request, str | torch.device):
        text = str(request).strip().lower()
        if text == "auto":
            return _best_gpus(vulkan) or ["cpu"]
        request = int(text) if re.fullmatch(r"-?\d+", text) else text.split(",")
    if isinstance(request, int):
        if request < 1:
            raise ValueError(f"devices={request} asks for no device. Give a count of 1 or more.")
        best = _best_gpus(vulkan) or ["cpu"]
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
    if match[1] == "vulkan":
        adapters.adapter(int(match[2] or 0))
        return device
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in present:
        present += [f"vulkan:{index}" for index in range(len(adapters.adapters()))]
        has = f"{', '.join(present)} and cpu" if present else "only cpu"
        raise Error(
            f'{device} was asked for, but this machine has {has}. Run "potluck devices" to list them.'
        )
    return device


def _best_gpus(vulkan: bool) -> list[str]:
    return _best_cuda() + (_vulkan_only() if vulkan else [])


def _vulkan_only() -> list[str]:
    """The Vulkan GPUs, not software ones, that CUDA does not drive. A card with two drivers counts once."""
    real = [(index, found) for index, found in enumerate(adapters.adapters()) if found.type != "software"]
    if not real:
        return []
    seen = {mark for index in range(torch.cuda.device_count()) for mark in _identities(f"cuda:{index}")}
    # A card that CUDA_VISIBLE_DEVICES hides is someone else's, though Vulkan still sees it.
    hidden = {quirks.NVIDIA} if torch.version.cuda and "CUDA_VISIBLE_DEVICES" in os.environ else set()
    chosen = []
    for index, found in real:
        identities = _identities(f"vulkan:{index}")
        if not identities & seen and found.vendor not in hidden:
            chosen.append(f"vulkan:{index}")
        seen |= identities
    return chosen


def same_card(one: str, other: str) -> bool:
    """Whether two ids name one device, as cuda:0 and vulkan:0 may, or a card's two Vulkan drivers."""
    if one == other or "cpu" in (one, other) or (one.startswith("cuda") and other.startswith("cuda")):
        return one == other
    return bool(_identities(one) & _identities(other))


def _identities(device: str) -> set[object]:
    """A GPU's UUID and its place on the bus, as far as its driver tells them."""
    kind, _, index = device.partition(":")
    if kind == "vulkan":
        found = adapters.adapters()[int(index)]
        return set(filter(None, (found.uuid, found.slot)))
    card: Any = torch.cuda.get_device_properties(int(index))
    return {bytes(card.uuid.bytes), (card.pci_domain_id, card.pci_bus_id, card.pci_device_id)}


def _best_cuda() -> list[str]:
    count = torch.cuda.device_count()
    if count == 1:  # Nothing to rank, so leave CUDA uninitialised.
        return ["cuda:0"]

    def strength(index: int) -> tuple[int, int]:
        properties = torch.cuda.get_device_properties(index)
        return properties.multi_processor_count, properties.total_memory

    return [f"cuda:{index}" for index in sorted(range(count), key=strength, reverse=True)]


def free_bytes(device: str) -> int:
    """What this process could hold on a device. On the host, that includes what it holds already."""
    kind, _, index = device.partition(":")
    if kind == "cuda":  # What torch has cached is free to us.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if kind == "vulkan":
        return adapters.memory(adapters.adapter(int(index)))[1]
    return _cpu().memory_free + 1024 * int((_field("/proc/self/status", "RssAnon") or "0").split()[0])


def _cuda(index: int) -> Device:
    free, total = torch.cuda.mem_get_info(index)
    card = torch.cuda.get_device_properties(index)
    kind = "integrated" if card.is_integrated else "discrete"
    driver = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Device(f"cuda:{index}", "cuda", card.name, total, free, kind, driver, (architecture,))


def _vulkan(index: int) -> Device:
    found = adapters.adapter(index)
    total, free = adapters.memory(found)
    return Device(
        f"vulkan:{index}", "vulkan", found.name, total, free, found.type, found.driver, found.features
    )


def _cpu() -> Device:
    name = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _field("/proc/meminfo", "MemAvailable")
    free = int(available.split()[0]) * 1024 if available else total
    features = (torch.backends.cpu.get_cpu_capability().lower(),)
    return Device("cpu", "cpu", name, total, free, "cpu", f"torch {torch.__version__}", features)


def _field(path: str, key: str) -> str | None:
    """The value of a "key: value" line in one of Linux's /proc files."""
    try:
        match = re.search(rf"^{key}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
