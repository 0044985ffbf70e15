"""What checking a device's kernels has found: which fast paths give wrong numbers there, and so are off.

`potluck.checks` reaches a verdict. The code that would take a fast path asks here first.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from potluck.devices.listing import cpu_name
from potluck.devices.vulkan.adapters import adapter
from potluck.storage.cache import folder
from potluck.storage.disk import replacing

VERSION = 1
SWITCH = "POTLUCK_CHECKS"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class FastPath(StrEnum):
    BF16_MATRICES = "bf16 matrices"
    MATRICES = "cooperative matrices"
    FP16_ARITHMETIC = "fp16 arithmetic"
    ATTENTION = "attention shaders"
    QUANTIZED = "quantized shaders"
    EXPERTS = "expert shaders"
    CROSS_ENTROPY = "cross-entropy shaders"
    SAMPLING = "sampling shaders"
    OPTIMIZER = "optimizer shaders"
    TRITON = "Triton kernels"
    C_KERNELS = "C kernels"


@dataclass(frozen=True)
class Verdict:
    off: tuple[str, ...] = ()  # Of `FastPath`.
    hopeless: tuple[str, ...] = ()  # The checks that give wrong numbers whatever is off.
    code: str = ""  # A digest of the potluck that was checked. Empty until one has been.


_known: dict[str, Verdict] = {}
_forgetters: list[Callable[[], None]] = []


def are_heeded() -> bool:
    if (switch := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{SWITCH} is {switch!r}. Set it to 0 or 1, or leave it unset.")
    return switch == "1"


def verdict_of(device: str) -> Verdict:
    if device not in _known:
        if not are_heeded():
            return Verdict()
        _known[device] = _read(_path(device))
    return _known[device]


def is_off(path: FastPath, device: str) -> bool:
    return path in verdict_of(device).off


def assume(device: str, verdict: Verdict) -> None:
    """For this process. A backend that is already made keeps to the verdict that it found."""
    _known[device] = verdict
    for forget in _forgetters:
        forget()


def store(device: str, verdict: Verdict) -> None:
    """For later processes too. If the cache cannot be written, each checks for itself."""
    assume(device, verdict)
    path = _path(device)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps({"version": VERSION, "verdict": asdict(verdict)}))


def until_next_verdict(function: _Function) -> _Function:
    """`functools.cache`, for a function whose answer depends on a verdict."""
    cached = functools.cache(function)
    _forgetters.append(cached.cache_clear)
    return cast(_Function, cached)


def _path(device: str) -> Path:
    """Named after all that decides a kernel's numbers, but for potluck itself."""
    kind, _, index = device.partition(":")
    if kind == "vulkan":
        found = adapter(int(index))
        identity: tuple[object, ...] = found.compiler, found.limits
    elif kind == "cuda":  # Each build of torch has its own Triton.
        identity = torch.cuda.get_device_name(int(index)), torch.__version__
    else:
        identity = (cpu_name(),)
    return folder() / "checks" / f"{kind}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"


def _read(path: Path) -> Verdict:
    """A file that is missing, damaged or of another version says that nothing has been checked."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        if stored["version"] == VERSION:
            own = stored["verdict"]
            return Verdict(tuple(own["off"]), tuple(own["hopeless"]), own["code"])
    return Verdict()
