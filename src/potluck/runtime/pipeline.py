"""Run micro-batches through stages, each with a session of its own, as one call of the executor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from potluck.backends.interface import Backend, Region, Replay
from potluck.compiler.passes.training.stages import Part
from potluck.compiler.planning.pipeline import Turn, in_flight, turns
from potluck.compiler.stages import StageSchedule
from potluck.ir.graph import Graph
from potluck.ir.ops import Value
from potluck.ir.symbols import Binding
from potluck.runtime.executor import Executor, Route, Task
from potluck.runtime.relay import Message, Relay, Wire
from potluck.runtime.session import Session


@dataclass(frozen=True, eq=False)
class Passage:
    """One micro-batch's way through the stages. `whole` is the graph that all `parts` were cut from."""

    whole: Graph
    binding: Binding
    parts: Sequence[Part]
    stages: Mapping[int, StageSchedule]  # Those of this process.
    tensors: Sequence[Tensor]  # For its inputs.


def run_pipeline(
    executor: Executor, sessions: Mapping[int, Session], passages: Sequence[Passage], lead: int
) -> list[Tensor]:
    """The first output of each passage's graph. Every device is idle afterwards."""
    names = list(map(_Names, passages))
    tasks = _tasks(sessions, passages, names, lead)
    return _run(executor, sessions, passages, names, [task for own in tasks.values() for task in own])


def run_stage(
    executor: Executor, session: Session, passages: Sequence[Passage], lead: int, wire: Wire
) -> list[Tensor]:
    """Likewise for one stage, while other processes run the rest. Only one of them has the outputs.

    All stages take the batch from the first, so that they see the same even if reading it is random.
    """
    relay = Relay(wire, list(_messages(passages)), turns(wire.size, len(passages), lead))
    sessions = {wire.rank: session}
    try:
        names, host = list(map(_Names, passages)), session.machine.backends[session.machine.fallback]
        tasks, sent = [], {}
        for (index, link), messages in relay.outgoing.items():
            if link in (inputs := passages[index].whole.inputs):
                for message in messages:
                    relay.send(message, passages[index].tensors[inputs.index(link)])
            else:
                sent[names[index].links[link]] = messages
        for turn, own in _tasks(sessions, passages, names, lead).items():
            arriving = [names[turn.micro_batch].links[message.link] for message in relay.incoming[turn]]
            tasks.append(_on_host(host, [], partial(relay.receive, turn), arriving))
            for task in own:
                tasks.append(replace(task, device=0))
                for value in (value for value, _ in task.downloads if value in sent):
                    tasks.append(_on_host(host, [value], partial(_send, relay, sent[value]), []))
        results = _run(executor, sessions, passages, names, tasks)
    except Exception:
        relay.finish()
        raise
    relay.finish()
    return results


class _Names:
    """Values of one micro-batch's own, for the tensors that travel. Sender and receiver get the same."""

    def __init__(self, passage: Passage) -> None:
        self._names: dict[tuple[int, Value], Value] = {}
        self.links: dict[Value, Value] = {}  # By the whole graph's value.
        for stage, own in passage.stages.items():
            part, graph = own.part, own.schedule.graph
            ends = (*part.graph.inputs, *part.results, *part.returned)
            for link, value in zip(ends, (*graph.inputs, *graph.outputs), strict=True):
                self._names[stage, value] = self.links.setdefault(link, replace(value))
        given = self.links if 0 in passage.stages else {}
        self.inputs = [given.get(value) or replace(value) for value in passage.whole.inputs]
        self.results = [self.links[value] for value in passage.whole.outputs[:1] if value in self.links]

    def of(self, stage: int, value: Value) -> Value:
        return self._names.setdefault((stage, value), replace(value))


def _tasks(
    sessions: Mapping[int, Session], passages: Sequence[Passage], names: Sequence[_Names], lead: int
) -> dict[Turn, list[Task]]:
    """For the turns of these sessions, in their order."""
    stages = len(passages[0].parts)
    bound: dict[int, list[Sequence[Task]]] = {}  # By stage and micro-batch.
    for stage, session in sessions.items():
        count = in_flight(stage, stages, len(passages), lead)
        schedules = [each.stages[stage].slots(count)[i % count] for i, each in enumerate(passages)]
        session.refresh()
        session.reserve(*dict.fromkeys(schedules))  # All at once: an arena that grows loses its contents.
        bound[stage] = [route.tasks for route in map(session.route, schedules) if route]

    def tasks(stage: int, index: int, backward: bool) -> list[Task]:
        own, pause, name = bound[stage][index], passages[index].stages[stage].pause, names[index]
        return [
            replace(
                task,
                device=stages if task.device else stage,  # What falls back to the CPU has one thread.
                uploads=[(name.of(stage, value), region) for value, region in task.uploads],
                downloads=[(name.of(stage, value), region) for value, region in task.downloads],
            )
            for task in (own[pause:] if backward else own[:pause])
        ]

    return {turn: tasks(*turn) for turn in turns(stages, len(passages), lead) if turn.stage in sessions}


def _run(
    executor: Executor,
    sessions: Mapping[int, Session],
    passages: Sequence[Passage],
    names: Sequence[_Names],
    tasks: Sequence[Task],
) -> list[Tensor]:
    inputs, outputs = [v for name in names for v in name.inputs], [v for name in names for v in name.results]
    route = Route(Graph((*inputs,), {}, (), (*outputs,)), tasks, True)
    results = executor.start(route, [tensor for each in passages for tensor in each.tensors])()
    for session in sessions.values():
        session.machine.backends[0].synchronize()
    return results


def _messages(passages: Sequence[Passage]) -> Iterator[Message]:
    for index, passage in enumerate(passages):
        makers = {v: i for i, part in enumerate(passage.parts) for v in (*part.results, *part.returned)}
        for stage, part in enumerate(passage.parts):
            for link in part.graph.inputs:
                if (source := makers.get(link, 0)) != stage:
                    yield Message(
                        link, passage.binding.value(link), source, Turn(stage, index, source > stage)
                    )


def _send(relay: Relay, messages: Sequence[Message], tensor: Tensor) -> list[Tensor]:
    for message in messages:
        relay.send(message, tensor)
    return []


def _on_host(
    host: Backend, inputs: Sequence[Value], function: Callable[..., list[Tensor]], outputs: Sequence[Value]
) -> Task:
    """A task of the CPU's that calls a function."""
    given, made = ([(v, Region(host.allocate(1), 0, v.nbytes)) for v in own] for own in (inputs, outputs))
    call = _HostCall(host, given, function, made)
    return Task(0, host, given, call, made, [region for _, region in (*given, *made)])


@dataclass
class _HostCall(Replay):
    host: Backend
    given: Sequence[tuple[Value, Region]]
    function: Callable[..., list[Tensor]]
    made: Sequence[tuple[Value, Region]]

    def __call__(self) -> None:
        results = self.function(*(self.host.view(region, value) for value, region in self.given))
        for (_, region), tensor in zip(self.made, results, strict=True):
            self.host.upload(region, tensor)

    def close(self) -> None:
        """It holds no memory of its own."""
