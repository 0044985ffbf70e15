"""Compile a module's call as a training step that pauses between its passes, for one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from potluck.compiler.passes.training.pause import with_pause
from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.compiler.trace.call import Signature
from potluck.compiler.trace.capture import Capture
from potluck.compiler.training import step_graph
from potluck.ir.graph import Graph, Weight, is_random
from potluck.ir.ops import Value
from potluck.ir.symbols import Binding


@dataclass(frozen=True, eq=False)
class Passes:
    """One schedule, whose first `pause` runs are the forward pass. Memory is planned across both passes.

    The two graphs only say what goes in and comes out. The forward pass takes the arguments' tensors, a seed,
    and when it is repeated, the old values that the signature calls `remembered`. It gives the results, those
    old values unless it is repeated, and `carried`. The backward pass takes the same inputs, `carried`, and
    the results' gradients.
    """

    signature: Signature
    schedule: Schedule
    pause: int
    forward: Graph
    backward: Graph
    carried: int  # How many values wait on the host between the passes, as those of a fallback may.
    shapes: Sequence[tuple[int, ...]]  # Of each of the signature's results.
    seeded: bool

    @cached_property
    def nbytes(self) -> int:
        """What it needs on the device, other than state."""
        memory = self.schedule.memory[0]
        return int(memory.peak - sum(nbytes for weight, nbytes in memory.weights.items() if weight.is_cache))


def compile_call(
    capture: Capture,
    binding: Binding,
    machine: Machine,
    gradients: Sequence[Weight],
    repeated: Mapping[Weight, Weight] | None,
    fuses_attention: bool,
    level: int,
) -> Passes:
    """The backward pass adds to `gradients`, and computes activations again as `level` says.

    A `repeated` forward pass changes nothing, and reads the given weights in the place of their keys.
    """
    signature: Signature = capture.signature
    graph = step_graph(
        capture, binding, machine, gradients, {*gradients}, signature.halves, fuses_attention, level
    )
    made, tangents = len(signature.made), len(signature.seeded)
    given, seeds = graph.inputs[: len(graph.inputs) - tangents], graph.inputs[len(graph.inputs) - tangents :]
    seed = given[-1]
    if repeated is None:
        made += len(signature.remembered)
        graph, count = with_pause(graph, tangents, made, signature.changed)
    else:
        graph, count = with_pause(graph, tangents, made, None)
        homes = {weight: value for value, weight in graph.weights.items()}
        given += tuple(homes.get(w) or Value("", w.shape, w.dtype) for w in signature.remembered)
        weights = {v: repeated.get(w, w) for v, w in graph.weights.items() if w not in signature.remembered}
        graph = replace(graph, inputs=(*given, *seeds), weights=weights)
    # Random numbers that are not keyed come from the CPU's generator, whose state a repeated pass restores.
    first, second = (
        fetching_for_the_host(
            replace(graph, ops=ops), lambda op: machine.supports(op, 0) and not is_random(op)
        )
        for ops in (graph.ops[:count], graph.ops[count:])
    )
    graph = replace(graph, ops=first.ops + second.ops)
    placement = {op: machine.fallback if is_random(op) else 0 for op in graph.ops}
    schedule = assemble(graph, placement, machine, parallel=True, pause=len(first.ops))
    early = set(first.ops)
    pause = sum(run.split.ops[0] in early for run in schedule.runs)
    late = {value for run in schedule.runs[pause:] for value in run.uploads}
    carried = tuple(value for run in schedule.runs[:pause] for value in run.downloads if value in late)
    return Passes(
        signature,
        schedule,
        pause,
        Graph(given, {}, (), (*graph.outputs[:made], *carried)),
        Graph((*given, *carried, *seeds), {}, (), graph.outputs[made:]),
        len(carried),
        [tuple(map(int, binding(value.shape))) for value in signature.results],
        any(seed in run.uploads for run in schedule.runs),
    )
