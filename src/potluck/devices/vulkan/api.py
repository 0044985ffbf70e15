"""Vulkan's C interface through ctypes, built from the layouts in `registry.json`.

`vk.VkSomeStructure(field=...)` builds a structure with its `sType` set, `vk.VK_SOME_CONSTANT` is a number,
and a `Commands` object calls `vkSomeCommand` and raises where it fails.
"""

import ctypes
import itertools
import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from potluck.errors import DeviceLost, Error, OutOfMemory
from potluck.system.remedies import vulkan_loader

_REGISTRY = json.loads(Path(__file__).with_name("registry.json").read_text())
_LOADER = vulkan_loader()
_EXHAUSTED = {
    "VK_ERROR_OUT_OF_DEVICE_MEMORY": "is out of memory",
    "VK_ERROR_OUT_OF_HOST_MEMORY": "ran out of host memory",
    "VK_ERROR_MEMORY_MAP_FAILED": "ran out of memory that the host can map",
    "VK_ERROR_TOO_MANY_OBJECTS": "is out of memory: its driver allows no more allocations",
}


class Structure(ctypes.Structure):
    """A pointer field takes the ctypes object itself, which the structure then keeps alive."""

    _tag: int | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        if self._tag is not None:
            self.sType = self._tag
        self._kept = list(fields.values())
        pointers = _pointer_fields(type(self))
        for name, value in fields.items():
            getattr(type(self), name)  # ctypes would accept a misspelt field in silence.
            by_address = name in pointers and not isinstance(value, int | None)
            setattr(self, name, ctypes.addressof(value) if by_address else value)


@cache
def _pointer_fields(structure: Any) -> frozenset[str]:
    return frozenset(name for name, kind in structure._fields_ if kind is ctypes.c_void_p)


class _Names:
    def __getattr__(self, name: str) -> Any:
        if name in _REGISTRY["constants"]:
            value = _REGISTRY["constants"][name]
        elif entry := _REGISTRY["structures"].get(name):
            fields = [_field(*field.split()) for field in entry["fields"].split(", ")]
            value = type(name, (Structure,), {"_fields_": fields, "_tag": entry["tag"]})
        else:
            raise AttributeError(f"{name} is not in registry.json. Run tools/vulkan_bindings.py.")
        return self.__dict__.setdefault(name, value)


vk: Any = _Names()


def _ctype(name: str) -> Any:
    return getattr(vk, name) if name.startswith("Vk") else getattr(ctypes, f"c_{name}")


def _field(name: str, kind: str, length: str | None = None) -> tuple[str, Any]:
    return name, _ctype(kind) * int(length) if length else _ctype(kind)


class Commands:
    """The commands of one instance, or with none, those that make one. Errors name `subject`."""

    def __init__(self, instance: int | None, subject: str) -> None:
        self._instance, self._subject = instance, subject
        self._lookup = ctypes.CDLL(_LOADER)["vkGetInstanceProcAddr"]
        self._lookup.argtypes, self._lookup.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _REGISTRY["commands"]:
            raise AttributeError(f"{name} is not in registry.json. Run tools/vulkan_bindings.py.")
        result, *parameters = _REGISTRY["commands"][name].split()
        address = self._lookup(self._instance, name.encode())
        if not address:
            raise Error(f"The Vulkan loader has no {name}. Update the loader and the driver.")
        returns = None if result == "void" else _ctype("int32" if result == "VkResult" else result)
        command = ctypes.CFUNCTYPE(returns, *map(_ctype, parameters))(address)
        if result == "VkResult":
            subject = self._subject
            command.errcheck = lambda code, *_: check(code, name, subject)  # type: ignore[assignment]
        setattr(self, name, command)
        return command


def check(code: int, command: str, subject: str) -> int:
    if code >= 0:
        return code
    name = _REGISTRY["errors"].get(str(code), f"error {code}")
    cause = f"({command} returned {name}.)"
    if name in _EXHAUSTED:
        remedy = "Give a lower memory= limit, a smaller batch, or more devices."
        raise OutOfMemory(f"{subject} {_EXHAUSTED[name]}. {remedy} {cause}")
    if name == "VK_ERROR_DEVICE_LOST":
        raise lost(subject, cause)
    raise Error(f"{subject} failed in its driver. Try a newer driver, or another device. {cause}")


def lost(subject: str, cause: str) -> Error:
    remedy = "Close the program and make another."
    return DeviceLost(f"{subject} was lost: its driver crashed, or reset it. {remedy} {cause}")


def create(command: Callable[..., Any], *arguments: Any) -> int:
    """Call a command whose last parameter receives a handle."""
    handle = ctypes.c_uint64()
    command(*(ctypes.byref(a) if isinstance(a, Structure) else a for a in arguments), ctypes.byref(handle))
    return handle.value


def enumerate_all(command: Callable[..., Any], element: Any, *arguments: Any) -> list[Any]:
    """Call a command that takes a count and an array, once for each."""
    count = ctypes.c_uint32()
    command(*arguments, ctypes.byref(count), None)
    items = (element * count.value)(*(element() for _ in range(count.value)))
    command(*arguments, ctypes.byref(count), items)
    return list(items[: count.value])


def chain(*structures: Any) -> Any:
    """Link structures through `pNext`, and return the first."""
    for first, second in itertools.pairwise(structures):
        first.pNext = ctypes.addressof(second)
        first._kept.append(second)
    return structures[0]


def strings(names: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(names))(*(name.encode() for name in names))
