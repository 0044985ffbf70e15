"""The ways of spreading a graph over a machine. This one places whole operations; `replicas` divides them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from potluck.compiler.planning.lending import streamed_if_faster, streaming_notes
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes, Problem, place, place_at_home
from potluck.compiler.planning.plan import Plan, describe
from potluck.compiler.planning.schedule import DoesNotFit, Schedule
from potluck.compiler.sharding.replicate import Feed
from potluck.ir.graph import Graph

BatchAxes = Sequence[int | None]  # For each of a graph's inputs.


@dataclass(eq=False)
class CompiledGraph:
    """A graph laid out. The schedule's own graph may take its inputs, and give its outputs, in pieces."""

    whole: Graph
    schedule: Schedule
    feeds: Sequence[Feed] | None = None
    joins: Sequence[tuple[int, int]] | None = None  # For each output: its batch axis, and its pieces.
    notes: Sequence[str] = ()

    def describe(self, machine: Machine) -> Plan:
        return describe(self.schedule, self.whole, machine, self.notes)

    def scatter(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The schedule's inputs."""
        pieces = tensors if self.feeds is None else [feed.of(tensors) for feed in self.feeds]
        inputs = zip(pieces, self.schedule.graph.inputs, strict=True)
        return [piece if piece.dtype == value.dtype else piece.to(value.dtype) for piece, value in inputs]

    def gather(self, results: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        pieces = (result.to(device) for result in results)
        if self.joins is None:
            return list(pieces)
        return [
            torch.cat([next(pieces) for _ in range(count)], axis) if count > 1 else next(pieces)
            for axis, count in self.joins
        ]


class Layout(Protocol):
    @property
    def replicas(self) -> int:
        """Among how many a batch is divided."""

    def arrange(self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes) -> CompiledGraph:
        """A layout that fits, or `DoesNotFit`. Weights stay in their homes where they can."""

    def side_by_side(self, graphs: Mapping[int, Graph], machine: Machine, homes: Homes) -> CompiledGraph:
        """As `arrange`, with a graph for each of some replicas. Inputs and outputs go graph by graph."""

    def speeds(self, graph: Callable[[], Graph], machine: Machine) -> Sequence[float]:
        """The ratio in which the replicas should divide work like this graph's."""

    def settled(self) -> "Layout":
        """A layout that keeps weights where the last graph had them, even if another then does not fit."""


@dataclass(frozen=True)
class WholeOperations:
    pins: Mapping[str, int]
    parallel: bool
    moves_weights: bool = True
    replicas = 1

    def arrange(self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes) -> CompiledGraph:
        devices = {module: self._pin(module) for module in {op.module for op in graph.ops}}
        pins = {op: device for op in graph.ops if (device := devices[op.module]) is not None}
        try:
            problem = Problem(graph, machine, pins, homes, self.parallel)
            return self._compiled(problem)
        except DoesNotFit:
            if not (homes and self.moves_weights):
                raise
        return self._compiled(Problem(graph, machine, pins, {}, self.parallel))

    def _compiled(self, problem: Problem) -> CompiledGraph:
        placed = place(problem) if self.moves_weights else place_at_home(problem)
        schedule = streamed_if_faster(placed, problem, self.moves_weights)
        return CompiledGraph(problem.graph, schedule, notes=streaming_notes(schedule, problem.machine))

    def side_by_side(self, graphs: Mapping[int, Graph], machine: Machine, homes: Homes) -> CompiledGraph:
        return self.arrange(graphs[0], None, machine, homes)

    def speeds(self, graph: Callable[[], Graph], machine: Machine) -> Sequence[float]:
        return [1.0]

    def settled(self) -> Layout:
        return replace(self, moves_weights=False)

    def _pin(self, module: str) -> int | None:
        """The innermost pin decides."""
        while module and module not in self.pins:
            module = module.rpartition(".")[0]
        return self.pins.get(module)
