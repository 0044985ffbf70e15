"""Compile a module's call as a training step that pauses between its passes, for one device."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from potluck.compiler.call_stages import SEED, Piece
from potluck.compiler.passes.sections import in_sections
from potluck.compiler.passes.training.pause import with_pause
from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.compiler.planning.streaming import moves
from potluck.compiler.training import step_graph
from potluck.ir.graph import Graph, Weight, is_random
from potluck.ir.ops import Value
from potluck.ir.symbols import Binding


@dataclass(frozen=True, eq=False)
class Passes:
    """One schedule, whose first `pause` runs are the forward pass. Memory is planned across both passes.

    The two graphs only say what goes in and comes out. The forward pass takes the ports `inputs`, and gives
    `outputs` and `carried`. The backward pass takes the same inputs, `carried`, and the piece's tangents.
    """

    piece: Piece
    schedule: Schedule
    pause: int
    forward: Graph
    backward: Graph
    carried: int  # How many values wait on the host between the passes, as those of a fallback may.
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    returned: Sequence[Hashable]  # The ports of `hosted`, then those of what the backward pass gives.
    hosted: Sequence[Weight]  # The gradients that it streams to the host.
    seeded: bool
    revision: int = 0  # For the caller, to tell when what the device streams has changed.

    @cached_property
    def nbytes(self) -> int:
        """What it needs on the device, other than state."""
        memory = self.schedule.memory[0]
        return int(memory.peak - sum(nbytes for weight, nbytes in memory.weights.items() if weight.is_cache))

    @cached_property
    def saves_on_host(self) -> bool:
        """Whether it streams activations."""
        return any(isinstance(move.what, Value) for move in moves(self.schedule))


def compile_call(
    piece: Piece,
    binding: Binding,
    machine: Machine,
    gradients: Sequence[Weight],
    on_host: bool,
    repeated: Mapping[Weight, Weight] | None,
    fuses_attention: bool,
    level: int,
    streams: bool,
) -> Passes:
    """The backward pass adds to `gradients`, and computes activations again as `level` says.

    Gradients `on_host` are overwritten. A `repeated` forward pass changes nothing, and reads the given
    weights in the place of their keys. If it `streams`, the schedule is in sections, for a `Streamer`.
    """
    capture, adding = piece.capture, () if on_host else {*gradients}
    graph = step_graph(
        capture, binding, machine, gradients, adding, capture.signature.halves, fuses_attention, level
    )
    made, tangents = len(piece.results), len(piece.tangents)
    given, seeds = graph.inputs[: len(graph.inputs) - tangents], graph.inputs[len(graph.inputs) - tangents :]
    old = [("old", weight) for weight in piece.remembered]
    inputs, outputs = (
        [*piece.inputs, *old * (repeated is not None)],
        [*piece.results, *old * (repeated is None)],
    )
    if repeated is None:
        made += len(old)
        graph, count = with_pause(graph, tangents, made, piece.changed)
    else:
        graph, count = with_pause(graph, tangents, made, None)
        homes = {weight: value for value, weight in graph.weights.items()}
        given += tuple(homes.get(w) or Value("", w.shape, w.dtype) for w in piece.remembered)
        weights = {v: repeated.get(w, w) for v, w in graph.weights.items() if w not in piece.remembered}
        graph = replace(graph, inputs=(*given, *seeds), weights=weights)
    # Random numbers that are not keyed come from the CPU's generator, whose state a repeated pass restores.
    first, second = (
        fetching_for_the_host(
            replace(graph, ops=ops), lambda op: machine.supports(op, 0) and not is_random(op)
        )
        for ops in (graph.ops[:count], graph.ops[count:])
    )
    first, second = (
        replace(first, outputs=graph.outputs[:made]),
        replace(second, outputs=graph.outputs[made:]),
    )
    cuts: list[int] = []
    if streams:
        (first, cuts), (second, later) = in_sections(first), in_sections(second)
        cuts += [len(first.ops) + cut for cut in later]
    graph = replace(graph, ops=first.ops + second.ops, outputs=first.outputs + second.outputs)
    placement = {op: machine.fallback if is_random(op) else 0 for op in graph.ops}
    schedule = assemble(graph, placement, machine, True, len(first.ops), cuts, trains=streams)
    early = set(first.ops)
    pause = sum(run.split.ops[0] in early for run in schedule.runs)
    late = {value for run in schedule.runs[pause:] for value in run.uploads}
    carried = tuple(value for run in schedule.runs[:pause] for value in run.downloads if value in late)
    uploaded = {value for run in schedule.runs for value in run.uploads}
    return Passes(
        piece,
        schedule,
        pause,
        Graph(given, {}, (), (*graph.outputs[:made], *carried)),
        Graph((*given, *carried, *seeds), {}, (), graph.outputs[made:]),
        len(carried),
        inputs,
        outputs,
        [*piece.stored * on_host, *piece.returned],
        gradients if on_host else (),
        any(port == SEED and value in uploaded for port, value in zip(inputs, given, strict=True)),
    )
