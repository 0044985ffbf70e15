"""Checks of the options that `schedule`, `shard` and the `torch.compile` backend share."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from potluck.hardware.sizes import parse_size

Limit = int | str | None
DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
}
DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def check_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be an nn.Module or a function of tensors, not {model!r:.80}.")


def check_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype in list(DTYPES.values()):
        return dtype
    if isinstance(dtype, str) and dtype in DTYPES:
        return DTYPES[dtype]
    raise (ValueError if isinstance(dtype, str | torch.dtype) else TypeError)(
        f"dtype must be float32, float16, bfloat16 or float64, not {dtype!r}."
    )


def check_count(count: Any, name: str) -> int | None:
    if count is not None and type(count) is not int:
        raise TypeError(f"{name} must be a whole number, not {count!r}.")
    if count is not None and count < 1:
        raise ValueError(f"{name} must be 1 or more, not {count}.")
    return count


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
