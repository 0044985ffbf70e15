"""Timing work on devices that queue it, and letting the sides of a comparison take turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from potluck import list_devices

Call = Callable[[], object]
Timer = Callable[[], float]  # Measures once, when called.
T = TypeVar("T")


def rival_device(device: str) -> str | None:
    """The id under which torch drives the same hardware, if it does."""
    if not device.startswith("vulkan"):
        return device
    present = list_devices()
    name = next(found.name for found in present if found.id == device)
    return next((found.id for found in present if found.kind == "cuda" and name.startswith(found.name)), None)


def best_torch_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def waiter(device: str) -> Call:
    """A function that waits for all that torch has queued on a device."""
    return partial(torch.cuda.synchronize, device) if device.startswith("cuda") else lambda: None


def timer(work: Call, wait: Call = lambda: None, calls: int = 1) -> Timer:
    """Seconds a call of `work`, over `calls` in a row, from an idle device to an idle device."""

    def measure() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    return measure


def warm_up(work: Call, seconds: float) -> None:
    """Run `work` at least once, and for so long. An idle GPU's clock is low, and takes a second to rise."""
    end = time.perf_counter() + seconds
    work()
    while time.perf_counter() < end:
        work()


def take_turns(*sides: Callable[[], T], rounds: int) -> list[list[T]]:
    """What each side measured in each round. The order alternates, so that a drift harms all alike."""
    results: list[list[T]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in list(zip(sides, results, strict=True))[:: -1 if number % 2 else 1]:
            own.append(side())
    return results


def medians(*sides: Timer, rounds: int) -> list[float]:
    """Each side's median, after one round that does not count."""
    return [statistics.median(own[1:]) for own in take_turns(*sides, rounds=rounds + 1)]
