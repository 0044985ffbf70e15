"""The two ways of spreading a graph over a machine: whole operations, or divided weights and batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from potluck.graph.ir import Graph
from potluck.graph.machine import Machine
from potluck.graph.place import Homes, Problem, place
from potluck.graph.schedule import DoesNotFit, Schedule

BatchAxes = Sequence[int | None]  # For each of a graph's inputs.


class Layout(Protocol):
    def arrange(
        self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes
    ) -> tuple[Schedule, list[str]]:
        """A schedule that fits, and notes for its plan. Weights stay in their homes where they can."""


@dataclass(frozen=True)
class WholeOperations:
    pins: Mapping[str, int]
    parallel: bool

    def arrange(
        self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes
    ) -> tuple[Schedule, list[str]]:
        devices = {module: self._pin(module) for module in {op.module for op in graph.ops}}
        pins = {op: device for op in graph.ops if (device := devices[op.module]) is not None}
        try:
            return place(Problem(graph, machine, pins, homes, self.parallel)), []
        except DoesNotFit:
            if not homes:
                raise
        return place(Problem(graph, machine, pins, {}, self.parallel)), []

    def _pin(self, module: str) -> int | None:
        """The innermost pin decides."""
        while module and module not in self.pins:
            module = module.rpartition(".")[0]
        return self.pins.get(module)
