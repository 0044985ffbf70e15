"""Host memory that the device can read and write, for a step's batch and results.

A small step takes the device less time than the calls that would queue its copies.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.backends.allocate import aligned
from potluck.backends.interface import Region
from potluck.backends.vulkan.handwritten import TYPES, VulkanBackend
from potluck.ir.graph import Graph, Weight, readers
from potluck.ir.ops import Value

_BYTES = 256 << 10


@dataclass(frozen=True)
class Slots:
    """Where one graph's results lie, and those of its inputs that fit. The others are uploaded as usual."""

    results: Weight
    inputs: Mapping[Value, tuple[Weight, Weight]]  # In the mailbox, and where the graph first copies it to.
    regions: Mapping[Weight, Region]
    tensors: Mapping[Weight, Tensor]  # The host's views, which are gone with the backend.


class StagingBuffer:
    def __init__(self, backend: VulkanBackend) -> None:
        self._alignment = backend.alignment
        self._outside, self._inside = (
            backend.allocate_mapped(_BYTES),
            backend.allocate(_BYTES),
        )

    def slots(self, graph: Graph) -> Slots:
        read = {*readers(graph.ops), *graph.outputs}
        regions: dict[Weight, Region] = {}
        tensors: dict[Weight, Tensor] = {}
        places, offset = {}, 0
        for value in (graph.outputs[0], *(value for value in graph.inputs if value in read)):
            if value.dtype not in TYPES or not 0 < value.nbytes <= _BYTES - offset:
                continue
            outside, inside = (
                Weight(f"{box} at {offset}", value.shape, value.dtype) for box in ("mail", "copy")
            )
            regions[outside] = Region(self._outside, offset, value.nbytes)
            regions[inside] = Region(self._inside, offset, value.nbytes)
            memory = torch.from_numpy(self._outside.host[offset : offset + value.nbytes])
            tensors[outside] = memory.view(value.dtype).view(value.shape)
            places[value] = outside, inside
            offset += aligned(value.nbytes, self._alignment)
        return Slots(places.pop(graph.outputs[0])[0], places, regions, tensors)
