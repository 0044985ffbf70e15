"""What keeps users' pickles loading when a module moves.

A pickle names each class by its module. So every class that users may store sets `__module__ = "potluck"`,
and the package finds it through `HOMES`. Release 0.1.0 wrote the classes' own modules, and those that have
gone since are put back in `sys.modules`, as stand-ins that hold only the names below.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from potluck.errors import error_class

# Name: (its module now, its module in release 0.1.0 if that is gone).
HOMES = {
    "AdamW4bit": ("optim.adamw", None),
    "Device": ("devices.listing", "hardware.devices"),
    "resolve_devices": ("devices.listing", "hardware.devices"),  # An example of that release imported it.
    **dict.fromkeys(("Result", "StepRecord", "EvalRecord", "DeviceSummary"), ("training.records", None)),
    **dict.fromkeys(("PeerResult", "PeerStep"), ("peers.site.records", "peers.records")),
    "Topology": ("peers.algorithm.topologies", "peers.topologies"),
    "Site": ("peers.roster", None),
    **dict.fromkeys(("PlannedSplit", "Copy", "Fallback"), ("compiler.planning.plan", "graph.plan")),
    "TrainingPlan": ("training.planning.plan", None),
    "restore_error": ("errors", None),
    "restore_quantized": ("weights.quantized", None),
}
# Internal errors of release 0.1.0. Each loads as a potluck.Error that is also of this built-in class.
_ERRORS = {
    "MismatchError": (ValueError, "training.progress"),
    "LinkError": (Exception, "training.team"),
    "OutOfMemory": (MemoryError, "training.resident"),
    "CaptureError": (Exception, "graph.export"),
    "BadIndex": (IndexError, "backends.vulkan.transfers"),
}


def find(module: str, name: str) -> Any:
    """What `module.name` means, where `module` is the package or a stand-in."""
    if name in HOMES:
        return getattr(import_module(f"potluck.{HOMES[name][0]}"), name)
    if name in _ERRORS and module != "potluck":
        return error_class(_ERRORS[name][0])
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def restore_old_modules() -> None:
    gone = {old for _, old in (*HOMES.values(), *_ERRORS.values()) if old}
    for name in (f"potluck.{old}" for old in (*gone, "hardware", "graph")):  # with the packages that went
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = partial(find, name)
