"""Compile one stage of a training step, with room for the activations of several micro-batches."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from potluck.backends.allocate import Spot, allocate
from potluck.backends.interface import Backend, Temporary
from potluck.compiler.passes.training.pause import with_pause
from potluck.compiler.passes.training.stages import Part
from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Memory, Schedule, assemble, memory_of
from potluck.compiler.planning.split import Run
from potluck.compiler.trace.capture import Capture
from potluck.compiler.training import step_graph
from potluck.ir.graph import Weight
from potluck.ir.ops import Value
from potluck.ir.symbols import Binding


@dataclass(frozen=True, eq=False)
class StageSchedule:
    """The first `pause` runs are the forward pass. The graph's inputs and outputs stand for the part's."""

    part: Part
    schedule: Schedule
    pause: int
    backends: Sequence[Backend]
    _slots: dict[int, list[Schedule]] = field(default_factory=dict)

    def slots(self, count: int) -> list[Schedule]:
        """A schedule for each micro-batch in flight. Each has its own memory only for what it saves."""
        if count not in self._slots:
            memories = zip(*(self._memories(d, count) for d in range(len(self.backends))), strict=True)
            self._slots[count] = [replace(self.schedule, memory=own) for own in memories]
        return self._slots[count]

    def _memories(self, device: int, count: int) -> list[Memory]:
        schedule, backend = self.schedule, self.backends[device]
        early, late = (
            [v for run in runs if run.device == device for v in (*run.split.inputs, *run.split.outputs)]
            for runs in (schedule.runs[: self.pause], schedule.runs[self.pause :])
        )
        later = schedule.memory[device].spots.keys() & late
        saved = dict.fromkeys(value for value in early if value in later)
        if not saved:
            return [schedule.memory[device]] * count
        runs = {_without(run, saved): run for run in schedule.runs if run.device == device}
        lowerings = {rest: schedule.lowerings[run] for rest, run in runs.items()}
        work = memory_of(schedule.graph, lowerings, defaultdict(list), backend)
        lives = [Temporary(backend.size_of(value), 0, 0) for value in saved]
        spots, sizes = allocate(lives, backend.alignment, backend.largest_block)

        # All shapes share the arena's blocks, so a block's number must tell whose it is.
        def moved(spot: Spot, owner: int) -> Spot:
            return replace(spot, block=spot.block * (count + 1) + owner)

        blocks = [0] * (count + 1) * max(len(work.blocks), len(sizes))
        for owner, own in enumerate([work.blocks, *[sizes] * count]):
            blocks[owner : len(own) * (count + 1) : count + 1] = own
        shared = {value: moved(spot, 0) for value, spot in work.spots.items()}
        scratch = {runs[run]: [moved(spot, 0) for spot in own] for run, own in work.scratch.items()}
        return [
            replace(
                work,
                spots=shared
                | {value: moved(spot, slot + 1) for value, spot in zip(saved, spots, strict=True)},
                scratch=scratch,
                blocks=tuple(blocks),
            )
            for slot in range(count)
        ]


def _without(run: Run, values: Collection[Value]) -> Run:
    inputs, outputs = (
        tuple(v for v in own if v not in values) for own in (run.split.inputs, run.split.outputs)
    )
    return replace(run, split=replace(run.split, inputs=inputs, outputs=outputs))


def compile_stage(
    part: Part,
    capture: Capture,
    binding: Binding,
    machine: Machine,
    gradients: Sequence[Weight],
    changed: Sequence[Weight],
    *,
    halves: bool,
    level: int,
    pauses: bool,
) -> StageSchedule:
    """`capture` has the part's graph, which adds to `gradients`.

    Unless it `pauses`, all runs count as its forward pass, as in the last stage and in evaluation.
    """
    graph = step_graph(capture, binding, machine, gradients, {*gradients}, halves, False, level)
    graph, count = with_pause(graph, part.tangents, len(part.results), changed)
    first, second = (
        fetching_for_the_host(replace(graph, ops=ops), lambda op: machine.supports(op, 0)).ops
        for ops in (graph.ops[:count], graph.ops[count:])
    )
    graph, early = replace(graph, ops=first + second), set(first if pauses else ())
    schedule = assemble(
        graph, dict.fromkeys(graph.ops, 0), machine, parallel=True, pause=len(early), trains=True
    )
    pause = sum(run.split.ops[0] in early or not pauses for run in schedule.runs)
    return StageSchedule(part, schedule, pause, machine.backends)
