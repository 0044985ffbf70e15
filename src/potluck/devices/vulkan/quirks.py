"""What potluck knows of each GPU and driver that Vulkan does not say, or says wrongly.

No other code asks for a device's vendor to choose a kernel. docs/vulkan.md explains the table to users.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
OVERRIDE, _MATRIX_SWITCH = "POTLUCK_VULKAN_QUIRKS", "POTLUCK_VULKAN_COOPERATIVE"


@dataclass(frozen=True)
class Quirks:
    cooperative: bool = True  # Cooperative matrices, if the driver offers them, are worth using.
    subgroup: int = 0  # The size that kernels ask for, if the driver allows it. 0 is the driver's own.
    few_registers: bool = False  # For each thread, so that tiles must be small.
    attention_tile: int = 64  # The most rows that attention loads ahead, or half of those on matrix units.
    cores: int = 132  # That tiles are chosen to fill. This is a large GPU's.
    timed: bool = False  # The choices in backends/vulkan/tuning.py are timed when it is first opened.
    stops_at_reset: bool = False  # Nothing runs after a reset, so only the copies of results need a seal.
    copy_queues: int = 2  # The most that copy what is streamed while the device computes.
    slower_than_cpu: bool = False  # "auto" leaves it out.


_NUMBERS: dict[str, Sequence[int]] = {  # What an override may give. The other quirks are 0 or 1.
    "subgroup": (0, 4, 8, 16, 32, 64, 128),
    "attention_tile": (16, 32, 64),
    "cores": range(1, 1025),
    "copy_queues": (0, 1, 2),
}


class Traits(NamedTuple):
    """What a driver reports that tells one family of GPUs from another."""

    vendor: int
    name: str = ""
    driver: str = ""
    integrated: bool = False
    least_subgroup: int = 0
    compute_units: int = 0  # Only AMD's and NVIDIA's drivers tell.
    mixed_dot_products: bool = False  # In hardware. AMD added them together with matrix units, in RDNA 3.


_SMALL_INTEL = re.compile(r"HD Graphics|\bGT[01]\b|\((RPL-S|ADL-N)\)")  # 32 execution units or fewer.

# Every row that matches applies, in order.
_TABLE: list[tuple[Callable[[Traits], object], dict[str, Any]]] = [
    (lambda gpu: gpu.driver == "NVIDIA", {"stops_at_reset": True}),
    (lambda gpu: gpu.vendor == AMD, {"attention_tile": 16, "timed": True}),  # A longer tile spills registers.
    # AMD's own drivers offer matrices on every card. Mesa's offers only real ones.
    (
        lambda gpu: gpu.vendor == AMD and gpu.driver != "radv" and not gpu.mixed_dot_products,
        {"cooperative": False},
    ),
    (
        lambda gpu: gpu.vendor == AMD and gpu.integrated and 0 < gpu.compute_units <= 4,
        {"slower_than_cpu": True},
    ),
    # Intel's subgroups share a fixed file of registers, so the smallest leaves each thread the most.
    (lambda gpu: gpu.vendor == INTEL, {"few_registers": True, "attention_tile": 16, "subgroup": 16}),
    (lambda gpu: gpu.vendor == INTEL, {"cores": 32, "timed": True}),
    (lambda gpu: gpu.vendor == INTEL and gpu.integrated, {"cores": 8}),
    # Before Xe2, whose least subgroup is 16, matrices are emulated (Iris Xe) or spill registers (Arc A).
    (lambda gpu: gpu.vendor == INTEL and gpu.least_subgroup < 16, {"cooperative": False, "subgroup": 8}),
    (
        lambda gpu: gpu.vendor == INTEL and gpu.integrated and _SMALL_INTEL.search(gpu.name),
        {"slower_than_cpu": True},
    ),
]


def quirks_of(gpu: Traits, given: dict[str, Any]) -> Quirks:
    """The table's answer, with the user's `overrides` over it.

    >>> quirks_of(Traits(INTEL, least_subgroup=8), {"subgroup": 16}).cooperative
    False
    """
    known = {name: value for matches, row in _TABLE if matches(gpu) for name, value in row.items()}
    if gpu.compute_units:
        known["cores"] = gpu.compute_units
    return Quirks(**known | given)


def overrides() -> dict[str, Any]:
    """What the environment says of every device, as in POTLUCK_VULKAN_QUIRKS="cooperative=1,subgroup=16"."""
    given: dict[str, Any] = {}
    if switch := os.environ.get(_MATRIX_SWITCH):
        if switch not in ("0", "1"):
            raise ValueError(f"{_MATRIX_SWITCH} is {switch!r}. Set it to 0 or 1, or leave it unset.")
        given["cooperative"] = switch == "1"
    kinds = {name: type(default) for name, default in asdict(Quirks()).items()}
    for entry in filter(str.strip, os.environ.get(OVERRIDE, "").split(",")):
        name, _, value = map(str.strip, entry.lower().partition("="))
        if name not in kinds:
            raise ValueError(f"{OVERRIDE} has {entry!r}. Give name=number, for any of {', '.join(kinds)}.")
        allowed = _NUMBERS.get(name, (0, 1))
        if not (value.isdecimal() and int(value) in allowed):
            listed = ", ".join(map(str, allowed)) if len(allowed) < 9 else f"{allowed[0]} to {allowed[-1]}"
            raise ValueError(f"{OVERRIDE} has {entry!r}. Set {name} to one of {listed}.")
        given[name] = kinds[name](int(value))
    return given
