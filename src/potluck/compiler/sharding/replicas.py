"""The layout of `potluck.shard`: the batch divided over replicas, and the weights over each one's devices."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from potluck.compiler.passes.decompose import decompose
from potluck.compiler.planning import cost
from potluck.compiler.planning.layouts import BatchAxes, CompiledGraph
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes
from potluck.compiler.planning.schedule import DoesNotFit, Schedule, assemble
from potluck.compiler.sharding.axes import has_rule
from potluck.compiler.sharding.labels import varying
from potluck.compiler.sharding.replicate import Feed, Samples, SamplesInteract, find_samples, replica
from potluck.compiler.sharding.shard import shard
from potluck.devices.shares import divide
from potluck.ir.builder import Builder
from potluck.ir.graph import Graph, substitute, with_own_outputs
from potluck.ir.ops import Op, Value

Shares = Sequence[float]


@dataclass
class Replicas:
    """`None` stands for "auto". What that comes to is kept, so that later shapes use the same weights."""

    groups: Sequence[Sequence[int]]
    shares: Sequence[Shares | None]
    batch_shares: Shares | None
    _chosen: dict[int, Shares] = field(default_factory=dict)

    @property
    def replicas(self) -> int:
        return len(self.groups)

    def arrange(self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes) -> CompiledGraph:
        whole, graph = graph, _divisible(graph, machine)
        speeds = self.speeds(lambda: graph, machine)
        samples, notes = None, []
        try:
            samples = _samples(graph, axes) if len(self.groups) > 1 else None
        except SamplesInteract as reason:
            notes.append(f"One replica runs the whole batch, since {reason}.")
        counts = divide(samples.count if samples else 1, speeds)
        busy = [r for r, count in enumerate(counts) if count]
        if samples is None or len(busy) == 1:
            parts, joins = {busy[0]: (graph, list(map(Feed, range(len(graph.inputs)))))}, None
        else:
            edges = [0, *itertools.accumulate(counts)]
            parts = {r: replica(graph, samples, edges[r], edges[r + 1]) for r in busy}
            labels = [samples.labels.get(value) for value in graph.outputs]
            joins = [(0, 1) if own is None else (varying(own)[0], len(busy)) for own in labels]
        pieces = {r: self._fit(r, part, machine) for r, (part, _) in parts.items()}
        schedule = _together(list(pieces.values()), joins, machine)
        return CompiledGraph(
            whole, schedule, [feed for _, feeds in parts.values() for feed in feeds], joins, notes
        )

    def side_by_side(self, graphs: Mapping[int, Graph], machine: Machine, homes: Homes) -> CompiledGraph:
        pieces = [self._fit(r, _divisible(graph, machine), machine) for r, graph in graphs.items()]
        return CompiledGraph(graphs[min(graphs)], _together(pieces, None, machine))

    def speeds(self, graph: Callable[[], Graph], machine: Machine) -> Shares:
        if self.batch_shares is None:
            kinds = [tuple(machine.ids[device] for device in group) for group in self.groups]
            alike = len(set(kinds)) == 1
            speeds = {} if alike else dict(zip(machine.ids, _speeds(graph(), machine), strict=True))
            self.batch_shares = [sum(speeds.get(device, 1.0) for device in set(kind)) for kind in kinds]
        return self.batch_shares

    def settled(self) -> "Replicas":
        return replace(self, shares=[own or self._chosen.get(r) for r, own in enumerate(self.shares)])

    def _fit(self, r: int, graph: Graph, machine: Machine) -> tuple[Graph, dict[Op, int]]:
        """Shares follow speed, but a device that overflows gives the excess to the others."""
        group = self.groups[r]

        def divided(shares: Shares) -> tuple[Graph, dict[Op, int]]:
            result, places = shard(graph, shares)
            return result, {op: group[place] for op, place in places.items()}

        if len(group) == 1 or self.shares[r]:
            return divided(self.shares[r] or [1])
        alike = len({machine.ids[device] for device in group}) == 1
        speeds = [1.0 if alike else _speeds(graph, machine)[device] for device in group]
        total = max(1, sum(value.nbytes for value in graph.weights))
        ceilings = [machine.limits[device] / total for device in group]
        shares = self._chosen.get(r) or _within(speeds, ceilings)
        for attempt in range(8):
            result = divided(shares)
            excess = assemble(*result, machine, parallel=True).excess(machine)
            if not any(excess[device] for device in group):
                self._chosen[r] = shares
                break
            for i, device in enumerate(group):
                if excess[device]:
                    ceilings[i] = max(
                        0.0, min(ceilings[i], shares[i]) - 1.1 * excess[device] / total - 0.002 * 2**attempt
                    )
            if sum(ceilings) < 1:
                break
            shares = _within(speeds, ceilings)
        return result


def _divisible(graph: Graph, machine: Machine) -> Graph:
    if machine.asked == 1:
        return graph
    return decompose(graph, lambda op: not op.inputs or (has_rule(op) and machine.all_support(op)))


def _speeds(graph: Graph, machine: Machine) -> list[float]:
    return [
        1 / (rates.latency + sum(cost.seconds(op, rates) for op in graph.ops)) for rates in machine.measured
    ]


def _within(speeds: Shares, ceilings: Shares) -> list[float]:
    """Fractions that add up to 1, in the ratio of the speeds, but for those that their ceilings cap."""
    if sum(ceilings) <= 1:
        return [(ceiling + 1e-9) / (sum(ceilings) + 1e-9 * len(ceilings)) for ceiling in ceilings]
    shares, left, pace = [0.0] * len(speeds), 1.0, sum(speeds)
    for i in sorted(range(len(speeds)), key=lambda i: ceilings[i] / speeds[i]):
        shares[i] = min(ceilings[i], left * speeds[i] / pace)
        left, pace = left - shares[i], pace - speeds[i]
    return shares


def _samples(graph: Graph, axes: BatchAxes | None) -> Samples | None:
    """With no axes given, the batch is the first tensor's first axis, and any other's of that size."""
    guesses = [axes]
    if axes is None:
        sizes = [value.shape[0] if value.shape else None for value in graph.inputs]
        first = next((i for i, size in enumerate(sizes) if size is not None), 0)
        guesses = [[0 if size and size == sizes[first] else None for size in sizes]]
        guesses.append([0 if i == first and size else None for i, size in enumerate(sizes)])
    reasons = []
    for guess in filter(None, guesses):
        if all(
            axis is None or value.shape[axis] < 2 for value, axis in zip(graph.inputs, guess, strict=True)
        ):
            return None
        try:
            return find_samples(graph, guess)
        except SamplesInteract as reason:
            reasons.append(reason)
    if reasons:
        raise reasons[0]
    return None


def _together(
    pieces: Sequence[tuple[Graph, dict[Op, int]]], joins: Sequence[tuple[int, int]] | None, machine: Machine
) -> Schedule:
    """One schedule of all the replicas, each with inputs of its own.

    With `joins`, each output's pieces are together. Without, each replica's outputs are.
    """
    builder = Builder()
    inputs: list[Value] = []
    outputs = []
    for graph, places in pieces:
        new = {value: builder.weight(weight) for value, weight in graph.weights.items()}
        new |= {value: Value(value.name, value.shape, value.dtype) for value in graph.inputs}
        inputs += (new[value] for value in graph.inputs)
        for op in graph.ops:
            builder.device, builder.module = places[op], op.module
            args, kwargs = substitute((op.args, dict(op.kwargs)), new.__getitem__)
            results = builder.emit(
                op.target, args, kwargs, [(value.shape, value.dtype) for value in op.outputs]
            )
            new.update(zip(op.outputs, results, strict=True))
        outputs.append([new[value] for value in graph.outputs])
    together = [value for own in outputs for value in own]
    if joins:
        together = [own[i] for i, (_, count) in enumerate(joins) for own in outputs[:count]]
    merged = with_own_outputs(builder.graph(inputs, together))
    first = min(builder.devices.values(), default=0)
    schedule = assemble(
        merged, {op: builder.devices.get(op, first) for op in merged.ops}, machine, parallel=True
    )
    if any(schedule.excess(machine)):
        raise DoesNotFit(schedule, machine)
    return schedule
