"""Host memory that the device can read and write, for a step's batch and results.

A small step takes the device less time than the calls that would queue its copies.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.backends.allocate import aligned
from potluck.backends.interface import Region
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
    tensors: Mapping[Weight, Tensor]  # The host's views, which are gone with the session.


class StagingBuffer:
    """For the first device of a session. One that torch drives stages only the results, in its own memory."""

    def __init__(self, session: Session) -> None:
        self._session, self._backend = session, session.machine.backends[0]
        self._results: dict[Weight, Tensor] = {}
        if not is_eager(self._backend.id):
            self._outside, self._inside = (
                self._backend.allocate_mapped(_BYTES),
                self._backend.allocate(_BYTES),
            )

    def slots(self, graph: Graph) -> Slots:
        if is_eager(self._backend.id):
            return self._for_results(graph.outputs[0])
        read = {*readers(graph.ops), *graph.outputs}
        tensors: dict[Weight, Tensor] = {}
        places, offset = {}, 0
        for value in (graph.outputs[0], *(value for value in graph.inputs if value in read)):
            if self._backend.holds(value.dtype) and 0 < value.nbytes <= _BYTES - offset:
                places[value] = (
                    self._slot("staged", self._outside, offset, value),
                    self._slot("copied", self._inside, offset, value),
                )
                memory = torch.from_numpy(self._outside.host[offset : offset + value.nbytes])
                tensors[places[value][0]] = memory.view(value.dtype).view(value.shape)
                offset += aligned(value.nbytes, self._backend.alignment)
        return Slots(places.pop(graph.outputs[0])[0], places, tensors)

    def _for_results(self, value: Value) -> Slots:
        if (weight := Weight(DeviceState("results"), value.shape, value.dtype)) not in self._results:
            (held,) = self._session.hold(0, [weight])
            self._results[weight] = self._backend.view(held.region, value)
        return Slots(weight, {}, self._results)

    def _slot(self, name: str, block: object, offset: int, value: Value) -> Weight:
        weight = Weight(DeviceState(f"{name} at {offset}"), value.shape, value.dtype)
        region = Region(block, offset, value.nbytes)
        self._session.adopt(0, {weight: DeviceTensor(self._backend, region, value.shape, value.dtype)})
        return weight
