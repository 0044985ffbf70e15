"""Give a schedule's values their places in device memory, and have each backend record its splits."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from potluck.backends.allocate import Spot
from potluck.backends.interface import Region
from potluck.compiler.planning.schedule import Schedule
from potluck.ir.graph import Weight
from potluck.ir.ops import Value
from potluck.runtime.device_memory import DeviceMemory
from potluck.runtime.executor import Route, Task, as_one
from potluck.runtime.streaming import Crossing, Streaming


def bind(schedule: Schedule, memories: Sequence[DeviceMemory]) -> Route:
    """The memories must already hold the schedule's weights, and arenas that are large enough."""

    def region(device: int, spot: Spot) -> Region:
        return Region(memories[device].arena[spot.block], spot.offset, spot.nbytes)

    regions: list[dict[Value, Region]] = [
        {value: region(device, spot) for value, spot in memory.spots.items()}
        | {value: memories[device].tensors[weight].region for value, weight in memory.stored.items()}
        for device, memory in enumerate(schedule.memory)
    ]
    last = {(v, run.device): run for run in schedule.runs for v in (*run.split.inputs, *run.split.outputs)}
    makers = {value: i for i, run in enumerate(schedule.runs) for value in run.downloads}
    by_host = {value for run in schedule.runs for value in run.uploads if (value, run) not in schedule.direct}
    by_host.update(schedule.graph.outputs)
    streaming = {run.device for run in schedule.traffic}
    crossings = {d: Crossing(schedule, memories[d], partial(_on_host, memories)) for d in streaming}
    tasks: list[Task] = []
    try:
        for run in schedule.runs:
            memory, backend = schedule.memory[run.device], memories[run.device].backend
            visiting = schedule.traffic[run].spots if run in schedule.traffic else {}
            own = {
                value: region(run.device, spot)
                if visiting and (spot := visiting.get(memory.streamed.get(value, value)))
                else regions[run.device][value]
                for value in (*run.split.inputs, *run.split.outputs)
            }
            scratch = [region(run.device, spot) for spot in memory.scratch[run]]
            replay = backend.bind(schedule.lowerings[run], own, scratch)
            if run in schedule.traffic:
                replay = Streaming(replay, run, crossings[run.device])
            uploads = [(v, own[v]) for v in run.uploads if (v, run) not in schedule.direct]
            downloads = [(v, regions[run.device][v]) for v in run.downloads if v in by_host]
            pulls = {v: tasks[makers[v]] for v in run.uploads if (v, run) in schedule.direct}
            dead = [own[value] for value in own if value in memory.spots and last[value, run.device] is run]
            sources = {task.backend for task in pulls.values()}
            tasks.append(Task(run.device, backend, uploads, replay, downloads, dead, sources))
            for value, task in pulls.items():
                replay.pull(value, own[value], task.replay, regions[task.device][value])
    except BaseException:
        for task in tasks:
            task.replay.close()
        raise
    return Route(schedule.graph, as_one(tasks) if schedule.joined else tasks, schedule.parallel)


def _on_host(memories: Sequence[DeviceMemory], weight: Weight) -> Tensor:
    """A frozen weight that no CPU worker holds is read from the model, which may map it from a file."""
    for memory in memories:
        if weight in memory.on_host:
            return memory.on_host[weight]
        if memory.backend.id == "cpu" and (held := memory.tensors.get(weight)):
            return memory.backend.view(held.region, Value("", held.shape, held.dtype))
    assert not weight.is_cache, f"{weight.source.name} is streamed, but has no place on the host"
    return weight.load()
