"""The host's memory, in bytes."""

import psutil


def total_memory() -> int:
    return psutil.virtual_memory().total


def available_memory() -> int:
    return psutil.virtual_memory().available


def held_memory() -> int:
    """What this process holds that is not counted as available. Linux does count the pages of files."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)
