"""The kernels that some splits need on a device."""

from collections.abc import Iterable

from potluck.backends.interface import Split
from potluck.backends.vulkan.compiler.dispatch import Kernel, varies
from potluck.backends.vulkan.compiler.lowering import lower
from potluck.devices.vulkan.adapters import Limits

_SIZES = {"N", "K", "MEMBERS", "PART", "STRETCH", "GAP"}  # With those whose names end in _CODE.


def kernels_of(splits: Iterable[Split], limits: Limits) -> list[Kernel]:
    """Also those that other lengths would use."""
    dispatches = (each for split in splits for level in lower(split, limits).code.levels for each in level)
    return list(dict.fromkeys(kernel for each in dispatches for kernel in (each.kernel, *each.alternatives)))


def one_of_each(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Of kernels that differ only in their sizes and fused programs, the one with the longest program."""
    longest: dict[object, Kernel] = {}
    for kernel in sorted(kernels, key=lambda kernel: len(kernel.listing.steps) if kernel.listing else 0):
        shape = [
            (name, value) for name, value in kernel.constants if name not in _SIZES and "_CODE" not in name
        ]
        depth = int(dict(kernel.constants).get("K_CODE", 0))
        longest[kernel.shader, kernel.threads, *shape, varies(depth), depth < 64] = kernel
    return list(longest.values())
