"""Run micro-batches through stages, each with a session of its own, as one call of the executor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from potluck.compiler.planning.pipeline import in_flight, turns
from potluck.compiler.stages import StageSchedule
from potluck.ir.graph import Graph
from potluck.ir.ops import Value
from potluck.runtime.executor import Executor, Route, Task
from potluck.runtime.session import Session


@dataclass(frozen=True, eq=False)
class Passage:
    """One micro-batch's way through the stages. `whole` is the graph that they were cut from."""

    whole: Graph
    stages: Sequence[StageSchedule]
    tensors: Sequence[Tensor]  # For its inputs.


def run_pipeline(
    executor: Executor, sessions: Sequence[Session], passages: Sequence[Passage]
) -> list[Tensor]:
    """The first output of each passage's graph. Every device is idle afterwards."""
    bound: list[list[Sequence[Task]]] = []  # By stage and micro-batch.
    for stage, session in enumerate(sessions):
        count = in_flight(stage, len(sessions), len(passages))
        schedules = [each.stages[stage].slots(count)[i % count] for i, each in enumerate(passages)]
        session.refresh()
        session.reserve(*dict.fromkeys(schedules))  # All at once: an arena that grows loses its contents.
        bound.append([route.tasks for route in map(session.route, schedules) if route])
    names = list(map(_Names, passages))
    tasks = []
    for stage, index, backward in turns(len(sessions), len(passages)):
        own, pause, name = bound[stage][index], passages[index].stages[stage].pause, names[index]
        tasks += [
            replace(
                task,
                device=len(sessions) if task.device else stage,  # What falls back to the CPU has one thread.
                uploads=[(name.of(stage, value), region) for value, region in task.uploads],
                downloads=[(name.of(stage, value), region) for value, region in task.downloads],
            )
            for task in (own[pause:] if backward else own[:pause])
        ]
    graph = Graph(tuple(v for name in names for v in name.inputs), {}, (), tuple(n.result for n in names))
    results = executor.start(Route(graph, tasks, True), [t for each in passages for t in each.tensors])()
    for session in sessions:
        session.machine.backends[0].synchronize()
    return results


class _Names:
    """Values of one micro-batch's own, for the tensors that travel. Sender and receiver get the same."""

    def __init__(self, passage: Passage) -> None:
        self._names: dict[tuple[int, Value], Value] = {}
        links: dict[Value, Value] = {}
        for stage, own in enumerate(passage.stages):
            part, graph = own.part, own.schedule.graph
            ends = (*part.graph.inputs, *part.results, *part.returned)
            for link, value in zip(ends, (*graph.inputs, *graph.outputs), strict=True):
                self._names[stage, value] = links.setdefault(link, replace(value))
        self.inputs = [links.get(value) or replace(value) for value in passage.whole.inputs]
        self.result = links[passage.whole.outputs[0]]

    def of(self, stage: int, value: Value) -> Value:
        return self._names.setdefault((stage, value), replace(value))
