"""The devices of this machine, and the ways of asking for them."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from potluck.devices.auto import architecture, best_gpus, identities, is_integrated
from potluck.devices.vulkan import adapters
from potluck.errors import Error
from potluck.system import host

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


def resolve_devices(request: DeviceRequest, *, vulkan: bool = False, here: bool = True) -> list[str]:
    """The ids of the devices asked for, one for each mention.

    "auto" and a count choose among Vulkan GPUs only with `vulkan=True`. A named one is always accepted.
    Unless they are all `here`, named ones need not exist on this machine.
    """
    if isinstance(request, bool) or not isinstance(request, str | int | torch.device | Sequence):
        raise TypeError(f'devices must be "auto", a count, or ids such as "cuda:0,cpu", not {request!r}.')
    if isinstance(request, str | torch.device):
        text = str(request).strip().lower()
        if text == "auto":
            return best_gpus(vulkan) or ["cpu"]
        request = int(text) if re.fullmatch(r"-?\d+", text) else text.split(",")
    if isinstance(request, int):
        if request < 1:
            raise ValueError(f"devices={request} asks for no device. Give a count of 1 or more.")
        best = best_gpus(vulkan) or ["cpu"]
        return [best[i % len(best)] for i in range(request)]
    if not request:
        raise ValueError('devices is empty. Name at least one, such as "cpu", or give "auto".')
    return list(map(_existing if here else device_id, request))


def device_id(mention: str | torch.device) -> str:
    """In its one spelling. The device may be another machine's."""
    if not isinstance(mention, str | torch.device):
        raise TypeError(f'A device is an id such as "cpu" or "cuda:0", not {mention!r}.')
    match = re.fullmatch(r"cpu(?::0)?|(cuda|vulkan)(?::(\d+))?", str(mention).strip().lower())
    if not match:
        raise ValueError(f'{mention!r} is not a device. Name "cpu", "cuda:N" or "vulkan:N".')
    return f"{match[1]}:{int(match[2] or 0)}" if match[1] else "cpu"


def _existing(mention: str | torch.device) -> str:
    kind, _, index = (device := device_id(mention)).partition(":")
    if kind == "vulkan":
        adapters.adapter(int(index))
    if kind != "cuda":
        return device
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in present:
        present += [f"vulkan:{index}" for index in range(len(adapters.adapters()))]
        has = f"{', '.join(present)} and cpu" if present else "only cpu"
        raise Error(
            f'{device} was asked for, but this machine has {has}. Run "potluck devices" to list them.'
        )
    return device


def same_card(one: str, other: str) -> bool:
    """Whether two ids name one device, as cuda:0 and vulkan:0 may, or a card's two Vulkan drivers."""
    if one == other or "cpu" in (one, other) or (one.startswith("cuda") and other.startswith("cuda")):
        return one == other
    return bool(identities(one) & identities(other))


def in_host_memory(device: str) -> bool:
    """Whether what a device holds is taken from the host's memory, but for what is `set_aside`."""
    kind, _, index = device.partition(":")
    software = kind == "vulkan" and adapters.adapter(int(index)).type == "software"
    return kind == "cpu" or software or is_integrated(device)


def set_aside(device: str) -> int:
    """The least that the firmware keeps for an integrated GPU alone: what it has beyond all of the host's."""
    kind, _, index = device.partition(":")
    if not is_integrated(device):
        return 0
    if kind == "vulkan":
        total = adapters.memory(adapters.adapter(int(index)))[0]
    else:
        total = torch.cuda.get_device_properties(int(index)).total_memory
    return max(0, total - _cpu().memory_total)


def free_bytes(device: str) -> int:
    """What this process could hold on a device. On the host, that includes what it holds already."""
    kind, _, index = device.partition(":")
    if kind == "cuda":  # What torch has cached is free to us.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _cuda(int(index or 0)).memory_free + cached
    if kind == "vulkan":
        return _vulkan(int(index)).memory_free
    return _cpu().memory_free + host.held_memory()


def _cuda(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    try:
        free, total = torch.cuda.mem_get_info(index)
    except torch.AcceleratorError as error:  # Asking takes a context, for which a full card has no room.
        if "out of memory" not in str(error):
            raise
        free, total = 0, card.total_memory
    kind = "integrated" if card.is_integrated else "discrete"
    driver = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Device(f"cuda:{index}", "cuda", card.name, total, free, kind, driver, (architecture(card),))


def _vulkan(index: int) -> Device:
    found = adapters.adapter(index)
    total, free = adapters.memory(found)
    if found.type == "integrated":  # Its driver's budget may count memory that programs on the host hold.
        free = min(free, set_aside(f"vulkan:{index}") + _cpu().memory_free)
    return Device(
        f"vulkan:{index}", "vulkan", found.name, total, free, found.type, found.driver, found.features
    )


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def _cpu() -> Device:
    total, free = host.total_memory(), host.available_memory()
    features = (torch.backends.cpu.get_cpu_capability().lower(),)
    return Device("cpu", "cpu", cpu_name(), total, free, "cpu", f"torch {torch.__version__}", features)


def _field(path: str, key: str) -> str | None:
    """The value of a "key: value" line in one of Linux's /proc files."""
    try:
        match = re.search(rf"^{key}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
