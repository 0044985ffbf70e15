"""Host memory that the device can read and write, for a step's batch and results.

A small step takes the device less time than the calls that would queue its copies.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.backends.allocate import aligned
from potluck.backends.interface import Backend, Region
from potluck.devices.eager import is_eager
from potluck.ir.graph import DeviceState, Graph, Weight, readers
from potluck.ir.ops import Value
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor

_BYTES = 256 << 10


@dataclass(frozen=True)
class Slots:
    """Where one graph's results lie, and those of its inputs that fit. The others are uploaded as usual."""

    results: Weight
    inputs: Mapping[Value, tuple[Weight, Weight]]  # On the host, and where the graph first copies it to.
    outside: Mapping[Weight, int]  # Offsets in the host's memory, and in the device's.
    inside: Mapping[Weight, int]


def slots_of(graph: Graph, backend: Backend) -> Slots:
    """A device that torch drives stages only the results, in its own memory."""
    if is_eager(backend.id):
        results = graph.outputs[0]
        return Slots(Weight(DeviceState("results"), results.shape, results.dtype), {}, {}, {})
    read = {*readers(graph.ops), *graph.outputs}
    places, outside, inside, offset = {}, {}, {}, 0
    for value in (graph.outputs[0], *(value for value in graph.inputs if value in read)):
        if backend.holds(value.dtype) and 0 < value.nbytes <= _BYTES - offset:
            staged, copied = (
                Weight(DeviceState(f"{name} at {offset}"), value.shape, value.dtype)
                for name in ("staged", "copied")
            )
            places[value], outside[staged], inside[copied] = (staged, copied), offset, offset
            offset += aligned(value.nbytes, backend.alignment)
    return Slots(places.pop(graph.outputs[0])[0], places, outside, inside)


class StagingBuffer:
    """For the first device of a session."""

    def __init__(self, session: Session) -> None:
        self._session, self._backend = session, session.machine.backends[0]
        self._results: dict[Weight, Tensor] = {}
        if not is_eager(self._backend.id):
            self._outside, self._inside = (
                self._backend.allocate_mapped(_BYTES),
                self._backend.allocate(_BYTES),
            )

    def views(self, slots: Slots) -> Mapping[Weight, Tensor]:
        """Give the slots their memory. The host's views of it are gone with the session."""
        if is_eager(self._backend.id):
            if (weight := slots.results) not in self._results:
                (held,) = self._session.hold(0, [weight])
                self._results[weight] = self._backend.view(held.region, Value("", weight.shape, weight.dtype))
            return self._results
        for block, offsets in (self._outside, slots.outside), (self._inside, slots.inside):
            for weight, offset in offsets.items():
                region = Region(block, offset, weight.nbytes)
                self._session.adopt(
                    0, {weight: DeviceTensor(self._backend, region, weight.shape, weight.dtype)}
                )
        return {
            weight: torch.from_numpy(self._outside.host[offset : offset + weight.nbytes])
            .view(weight.dtype)
            .view(weight.shape)
            for weight, offset in slots.outside.items()
        }
