"""Sizes in bytes, as people write and read them."""

import re
from typing import Any

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}i"), 1024**_power)


def parse_size(size: int | str) -> int:
    """The bytes in a size such as 4096, "300MiB" or "1.5 GB". As for `dd` and Docker, "8G" is 8 GiB."""
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f'A size is a number of bytes or a string such as "300MiB", not {size!r}.')
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f'{size!r} is not a size. Give bytes, or a number and a unit: "300MiB", "1.5GB".')
    return int(float(match[1]) * _UNITS[match[2]])


def memory_limits(memory: Any, devices: int) -> list[int | None]:
    """One size for all devices, or one for each. None leaves a device's limit at what it has."""
    if isinstance(memory, str) and "," in memory:
        memory = [None if size.strip().lower() in ("", "none") else size for size in memory.split(",")]
    sizes = memory if isinstance(memory, list | tuple) else [memory] * devices
    if len(sizes) != devices:
        raise ValueError(
            f"memory has {len(sizes)} entries for {devices} devices. Give one size, or one for each device, "
            'such as memory=["300MiB", None].'
        )
    return [None if size is None else parse_size(size) for size in sizes]


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
