"""The operations that potluck adds to ATen's. Each is defined by a plain function of torch calls.

That function is the reference that tests hold every kernel to. It also gives the results' shapes while a
model is traced, and it is what runs on a device that has no kernel for the operation.
"""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("potluck", "FRAGMENT")
REFERENCES: dict[Any, Callable[..., Any]] = {}


def define(
    schema: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    cpu: Callable[..., Any] | None = None,
) -> Any:
    """The operation `potluck::NAME`, named as its reference is. `fake` finds its results' shapes sooner.

    `cpu` runs in the reference's place on the CPU.
    """
    name = reference.__name__
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, reference, "CompositeExplicitAutograd")
    if cpu:
        _LIBRARY.impl(name, cpu, "CPU")
    torch.library.register_fake(f"potluck::{name}", fake or reference, lib=_LIBRARY)
    target = getattr(torch.ops.potluck, name).default
    REFERENCES[target] = reference
    return target


def implement(op: Any, dispatch_key: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel` in the reference's place on one kind of device, such as "CUDA"."""
    _LIBRARY.impl(op, kernel, dispatch_key)
