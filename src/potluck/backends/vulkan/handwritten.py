"""Run a shipped shader on regions of memory, without the compiler, as the optimizer does.

This is all of the Vulkan backend that other packages may import.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from potluck.backends.interface import Lowering, Region, Replay, Split
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.compiler.dispatch import OUTPUT, TYPES, Dispatch, Kernel
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.routines import Call, Code, Routine
from potluck.backends.vulkan.compiler.views import Storage, View

__all__ = ["OUTPUT", "TYPES", "Launch", "VulkanBackend", "fitting_threads", "record"]


@dataclass(frozen=True)
class Launch:
    shader: str
    threads: int
    constants: Mapping[str, int]  # Specialization constants, by their names in the shader.
    regions: Mapping[int, Region]  # By place in the shader's addresses.
    groups: int
    count: int = 0
    traffic: int = 0  # The bytes that it reads and writes, from which its time is estimated.


def record(backend: VulkanBackend, levels: Sequence[Sequence[Launch]]) -> Replay:
    """Each level starts when the one before it has finished."""
    regions = [region for level in levels for launch in level for region in launch.regions.values()]
    storages = {region: Storage(region.nbytes) for region in regions}
    traffic: dict[Dispatch, int] = {}

    def dispatch(launch: Launch) -> Dispatch:
        kernel = Kernel(launch.shader, launch.threads, tuple(launch.constants.items()))
        views = {i: View.dense(storages[r], torch.uint8, (r.nbytes,)) for i, r in launch.regions.items()}
        result = Dispatch(kernel, views, launch.groups, launch.count)
        traffic[result] = launch.traffic
        return result

    places = {storage: (slot, 0) for slot, storage in enumerate(storages.values())}
    routine = Routine([list(map(dispatch, level)) for level in levels], places, traffic)
    code = Code([Call(routine, 0, range(len(places)))], ())
    return backend.bind(Lowering(Split((), (), ()), len(traffic), (), code=code), {}, list(storages))
