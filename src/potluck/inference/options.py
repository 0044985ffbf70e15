"""Checks of the options that `schedule`, `shard` and the `torch.compile` backend share."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from potluck.devices.capacities import capacities
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.replicas import by_replica, replica_devices
from potluck.devices.shares import check_shares
from potluck.devices.sizes import memory_limits
from potluck.weights.formats import FORMATS
from potluck.weights.quantized import QuantizedTensor

Limit = int | str | None
_HEADROOM = 0.8  # With replicas="auto", the part of a device's memory that weights may take.
_LARGEST_GROUP = 62  # Owners are bits of an int64.


def check_model(model: Any, max_batch: Any, max_length: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be an nn.Module or a function of tensors, not {model!r:.80}.")
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("A TorchScript model cannot be captured. Give the module that it was made from.")
    check_counts(max_batch=max_batch, max_length=max_length)


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and type(count) is not int:
            raise TypeError(f"{name} must be a whole number, not {count!r}.")
        if count is not None and count < 1:
            raise ValueError(f"{name} must be 1 or more, not {count}.")


def check_placement(placement: Any, model: Any, devices: Sequence[str]) -> dict[str, int]:
    """From submodules' names to positions among the devices. An id stands for its first mention."""
    if placement is None:
        return {}
    if not isinstance(placement, Mapping) or not all(isinstance(name, str) for name in placement):
        raise TypeError(f'placement must be a dict such as {{"transformer.h.0": 1}}, not {placement!r}.')
    owner = getattr(model, "__self__", model)
    modules = (
        dict(owner.named_modules(remove_duplicate=False))
        if isinstance(owner, torch.nn.Module)
        else {"": model}
    )
    pins = {}
    for name, device in placement.items():
        if name not in modules:
            close = difflib.get_close_matches(name, modules, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "Use a name from model.named_modules()."
            raise ValueError(f"placement names {name!r}, which is not a submodule of the model. {advice}")
        pins[name] = devices.index(device) if device in devices else device
        if type(pins[name]) is not int or not 0 <= pins[name] < len(devices):
            raise (ValueError if type(device) in (int, str) else TypeError)(
                f"placement puts {name!r} on {device!r}, but the devices are {', '.join(devices)}. Give a "
                f"position among them, from 0 to {len(devices) - 1}."
            )
    return pins


def stored_bytes(model: Any, dtype: torch.dtype | None) -> int:
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []

    def size(t: torch.Tensor) -> int:
        if isinstance(t, QuantizedTensor) and t.format in FORMATS:
            return t.blocks.nbytes
        return t.numel() * (dtype if dtype and t.is_floating_point() else t.dtype).itemsize

    return sum(map(size, tensors))


def replica_groups(
    replicas: Any, devices: DeviceRequest, memory: Any, weight_bytes: int
) -> tuple[list[list[str]], list[int | None]]:
    """Each replica's devices, and the memory limits of them all."""
    if isinstance(replicas, str) and replicas.strip().lower() == "auto":
        ids = resolve_devices(devices, vulkan=True)
        limits = memory_limits(memory, len(ids))
        room = capacities(ids, limits)
        chosen = smallest_groups(room, weight_bytes)
        if not chosen and sum(room) < weight_bytes and devices == "auto" and "cpu" not in ids:
            return [["cpu"]], [None]
        chosen = chosen or [list(range(len(ids)))]
        return [[ids[i] for i in group] for group in chosen], [limits[i] for group in chosen for i in group]
    if not (isinstance(devices, str) and devices == "auto"):
        raise ValueError('devices is for replicas="auto" to choose from. Give either devices or replicas.')
    groups = replica_devices(replicas)
    if max(map(len, groups)) > _LARGEST_GROUP:
        raise ValueError(f"A replica can have at most {_LARGEST_GROUP} devices.")
    sizes = zip(by_replica(memory, groups, "memory"), groups, strict=True)
    return groups, [limit for own, group in sizes for limit in memory_limits(own, len(group))]


def smallest_groups(limits: Sequence[int], weight_bytes: int) -> list[list[int]]:
    """As many groups as hold the weights, each as small as it can be, from the roomiest device down.

    >>> smallest_groups([100, 40, 40, 40], 60)
    [[0], [1, 2]]
    """
    groups: list[list[int]] = [[]]
    for device in sorted(range(len(limits)), key=lambda device: -limits[device]):
        groups[-1].append(device)
        if _HEADROOM * sum(limits[member] for member in groups[-1]) >= weight_bytes:
            groups.append([])
    return [sorted(group) for group in groups[:-1]]


def shares_or_auto(shares: Any, count: int, name: str = "shares") -> tuple[float, ...] | None:
    return (
        None
        if shares is None or (isinstance(shares, str) and shares == "auto")
        else check_shares(shares, count, name)
    )
