"""All that `potluck doctor` finds: each check on each device, its speeds, and the models that it can hold."""

import contextlib
import functools
import getpass
import os
import platform
import re
import warnings
from dataclasses import dataclass
from importlib import metadata

import torch

from potluck.backends.rates import measure, quantized_bandwidth
from potluck.checks.capacity import Fit, fits
from potluck.checks.cases import CHECKS
from potluck.checks.diagnosis import Finding, diagnose
from potluck.checks.isolation import Isolated
from potluck.checks.trials import Outcome, Trials
from potluck.devices import verdicts
from potluck.devices.listing import Device, in_host_memory
from potluck.devices.verdicts import Verdict
from potluck.devices.vulkan import adapters
from potluck.errors import Error
from potluck.optim.kernels.choice import best_kernel
from potluck.system import host
from potluck.waiting import waiting_for

_PACKAGES = "potluck", "torch", "triton", "transformers", "peft"
_VARIABLES = verdicts.SWITCH, "POTLUCK_VULKAN_QUIRKS", "POTLUCK_VULKAN_COOPERATIVE"
_MOST_FAULTS = 3  # Crashes and hangs, after which a device is left alone.


@dataclass(frozen=True)
class Speeds:
    fp32_flops: float
    fp16_flops: float
    bandwidth: float  # Bytes a second, as are the next two.
    quantized_bandwidth: float  # Of Q4_K weights, as decoding reads them.
    transfer: float


@dataclass(frozen=True)
class Examination:
    device: Device
    findings: list[Finding]
    off: tuple[str, ...]
    usable: bool
    speeds: Speeds | None
    models: list[Fit]
    notes: list[str]


def describe_system() -> dict[str, str]:
    """Nothing here tells one person's machine from another of its kind."""
    facts = {"system": f"{platform.system()} {platform.release()}, {platform.machine()}"}
    facts["python"] = platform.python_version()
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts | {name: impersonal(os.environ[name]) for name in _VARIABLES if name in os.environ}


def missing_vulkan() -> list[str]:
    """Why a GPU may not be among the devices."""
    try:
        return [f"{a.name} lacks {', '.join(a.lacks)}." for a in adapters.instance().adapters if a.lacks]
    except Error as error:
        return [str(error)]


def examine(device: Device) -> Examination:
    """The verdict is stored for every later job, unless the checks could not be finished."""
    checks = [check for check in CHECKS.values() if device.kind in check.kinds]
    findings: list[Finding] = []
    notes: list[str] = []
    faults: list[str] = []
    verdict, speeds = verdicts.verdict_of(device.id), None

    def attempt(name: str, off: tuple[str, ...]) -> Outcome:
        with waiting_for(f"checking {device.id}: {name}"):
            try:
                outcome = isolated.call(_attempt, device.id, name, off)
            except MemoryError:
                raise
            except Error as error:
                faults.append(f"{name}: {error}")
                if len(faults) > _MOST_FAULTS:
                    raise Error("; ".join(faults)) from None
                return Outcome(False, fault=str(error))
        return Outcome(outcome.right, outcome.difference, impersonal(outcome.fault))

    with contextlib.closing(Isolated()) as isolated:
        try:
            verdict, findings = diagnose(checks, device.kind, attempt)
            verdicts.store(device.id, verdict)
            if not verdict.hopeless:
                with waiting_for(f"measuring {device.id}"):
                    speeds, notes = isolated.call(_measure, device.id, verdict)
        except (Error, MemoryError, RuntimeError) as error:
            notes = [f"It could not be examined to the end: {error}"]
    borrowed = 0 if in_host_memory(device.id) else host.available_memory()
    models = fits(device.memory_free, borrowed, speeds.quantized_bandwidth) if speeds else []
    notes = list(map(impersonal, notes))
    return Examination(device, findings, verdict.off, not verdict.hopeless, speeds, models, notes)


def impersonal(text: str) -> str:
    """A message of someone else's, without its paths' folders or the names of the user and the machine.

    >>> impersonal("no file '/home/ann lee/.venv/lib/x.so', nor C:\\\\Users\\\\ann\\\\y.dll")
    "no file 'x.so', nor y.dll"
    """
    text = re.sub(r"""(?<!\w)(?:[A-Za-z]:)?[/\\](?:[^/\\\n'",:]*[/\\])+""", "", text)
    names = [platform.node()]
    with contextlib.suppress(OSError, KeyError):  # A user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "...", text)
    return text


@functools.cache
def _trials(device: str) -> Trials:
    return Trials(device)


def _attempt(device: str, name: str, off: tuple[str, ...]) -> Outcome:
    return _trials(device)(name, off)


def _measure(device: str, verdict: Verdict) -> tuple[Speeds, list[str]]:
    """Also what is missing for the fast paths of a device that torch drives."""
    _trials(device).close()
    verdicts.assume(device, verdict)
    with warnings.catch_warnings(action="ignore"):
        rates, quantized = measure(device), quantized_bandwidth(device)
    missing = (
        None if device.startswith("vulkan") or verdict.off else best_kernel(torch.device(device)).missing
    )
    speeds = Speeds(rates.flops, rates.half_flops, rates.bandwidth, quantized, rates.streaming)
    return speeds, [missing] if missing else []
