"""Run a bound schedule: one thread feeds the GPUs' queues, and each CPU worker has a thread of its own.

The threads meet only at `SimpleQueue`s. Python's conditions and futures are written in Python, so a Ctrl-C
can leave their locks held.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import torch

from potluck import torch_private
from potluck.backends.interface import Backend, InTurn, Region, Replay
from potluck.interrupts import heed, shielded
from potluck.ir.graph import Graph
from potluck.ir.ops import Value
from potluck.runtime.tensors import send

_Outcome = SimpleQueue[BaseException | None]  # Gets one item, when a job has ended.


@dataclass(frozen=True, eq=False)
class Task:
    """One split on its device, with the copies before and after it."""

    device: int
    backend: Backend
    uploads: Sequence[tuple[Value, Region]]
    replay: Replay
    downloads: Sequence[tuple[Value, Region]]
    dead: Sequence[Region]  # What nothing reads afterwards.
    pulls_from: Collection[Backend] = ()


def as_one(tasks: Sequence[Task]) -> list[Task]:
    """Every upload, then one replay for all of the tasks, then every download."""
    idle, first = InTurn(()), tasks[0]
    return [
        *(Task(s.device, s.backend, s.uploads, idle, (), ()) for s in tasks if s.uploads),
        Task(first.device, first.backend, (), first.backend.join([task.replay for task in tasks]), (), ()),
        *(Task(s.device, s.backend, (), idle, s.downloads, ()) for s in tasks if s.downloads),
    ]


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Without the caller's autograd, autocast or inference mode, which our tensors must outlive."""
    with torch_private.inference_mode(False), torch_private.without_autocast():
        torch.set_grad_enabled(False)
        yield


class _Abandoned(Exception):
    """Another thread of this call failed."""


class _Exchange:
    """The tensors that travel in one call. Each is dropped when its last reader has taken it."""

    def __init__(self, readers: dict[Value, int]) -> None:
        self._readers = dict(readers)
        # A reader takes the tensor out, and puts it back for the next. None says that the call has failed.
        self._boxes: dict[Value, SimpleQueue[Callable[[], torch.Tensor] | torch.Tensor | None]] = {
            value: SimpleQueue() for value in readers
        }
        self._abandoned = False

    def post(self, value: Value, tensor: Callable[[], torch.Tensor] | torch.Tensor) -> None:
        if value in self._boxes:
            self._boxes[value].put(tensor)

    def take(self, value: Value) -> torch.Tensor:
        box = self._boxes[value]
        if (tensor := box.get()) is None or self._abandoned:
            box.put(None)
            raise _Abandoned
        if callable(tensor):  # A download arrives once, so other readers wait for this one.
            tensor = tensor()
        self._readers[value] -= 1
        if self._readers[value]:
            box.put(tensor)
        return tensor

    def abandon(self) -> None:
        self._abandoned = True
        for box in self._boxes.values():
            box.put(None)


class _Worker:
    """A thread that runs one CPU worker's tasks, on its share of the cores."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._jobs: SimpleQueue[tuple[Callable[[], object], _Outcome] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="potluck-cpu", daemon=True)
        self._thread.start()
        # torch keeps a number of compute threads for each thread. A thread takes the process's number when
        # it first asks, so the worker asks before it sets its own. Setting also changes the process's number,
        # so that is put back.
        callers = torch.get_num_threads()
        self.submit(torch.get_num_threads)
        self.submit(partial(torch.set_num_threads, cores)).get()
        torch.set_num_threads(callers)

    def submit(self, job: Callable[[], object]) -> _Outcome:
        outcome: _Outcome = SimpleQueue()
        self._jobs.put((job, outcome))
        return outcome

    def _serve(self) -> None:
        torch.set_grad_enabled(False)
        while item := self._jobs.get():
            try:
                item[0]()
                item[1].put(None)
            except BaseException as error:
                item[1].put(error)
            del item

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()


class Route:
    """Which thread runs which tasks, and how many read each tensor that travels."""

    def __init__(self, graph: Graph, tasks: Sequence[Task], parallel: bool) -> None:
        self.graph, self.tasks, self.parallel = graph, tasks, parallel
        self.readers: dict[Value, int] = {}
        for value in (*dict.fromkeys(graph.outputs), *(value for task in tasks for value, _ in task.uploads)):
            self.readers[value] = self.readers.get(value, 0) + 1
        posted = {*graph.inputs, *(value for task in tasks for value, _ in task.downloads)}
        assert posted.issuperset(self.readers), "a call would wait for a tensor that nothing makes"
        self.lenders = {(source, task.backend) for task in tasks for source in task.pulls_from}
        self.own: list[Task] = []
        self.lanes: dict[int, list[Task]] = {}
        apart = parallel and any(map(_independent, tasks, tasks[1:]))
        for task in tasks:
            (self.lanes.setdefault(task.device, []) if apart and task.backend.blocking else self.own).append(
                task
            )


def _independent(earlier: Task, later: Task) -> bool:
    return earlier.device != later.device and dict(earlier.downloads).keys().isdisjoint(dict(later.uploads))


class Executor:
    """Runs one call at a time."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._running: _Exchange | None = None

    def start(self, route: Route, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Queue a call. The function returned waits for its outputs; later calls may start before that."""
        exchange = _Exchange(route.readers)
        for value, tensor in zip(route.graph.inputs, tensors, strict=True):
            exchange.post(value, tensor)
        try:
            self._running = exchange
            outcomes = []
            for device, tasks in route.lanes.items():
                cores = max(1, torch.get_num_threads() // len(route.lanes))
                if device not in self._workers or self._workers[device].cores != cores:
                    shielded(self._replace_worker, device, cores)
                outcomes.append(self._workers[device].submit(partial(_run_tasks, tasks, exchange, True)))
            with contextlib.suppress(_Abandoned):
                _run_tasks(route.own, exchange, route.parallel)
            for outcome in outcomes:
                if (error := outcome.get()) and not isinstance(error, _Abandoned):
                    raise error
            self._running = None
        except BaseException:
            self.settle()
            raise
        finally:
            for lender, reader in route.lenders:  # The next call reuses the memory that this one pulls from.
                lender.follow(reader)
        results: dict[Value, torch.Tensor] = {}
        return lambda: [
            results[value].clone() if value in results else results.setdefault(value, exchange.take(value))
            for value in route.graph.outputs
        ]

    def settle(self) -> None:
        """Stop what is left of a call that failed. If this is interrupted too, call it again."""
        if self._running:
            self._running.abandon()
            for worker in self._workers.values():
                worker.submit(lambda: None).get()
            self._running = None

    def _replace_worker(self, device: int, cores: int) -> None:
        if device in self._workers:
            self._workers.pop(device).close()
        self._workers[device] = _Worker(cores)

    def close(self) -> None:
        if self._running:
            self._running.abandon()
        while self._workers:
            self._workers.popitem()[1].close()


def _run_tasks(tasks: Sequence[Task], exchange: _Exchange, parallel: bool) -> None:
    try:
        for task in tasks:
            heed()
            backend = task.backend
            for value, region in task.uploads:
                send(backend, region, exchange.take(value))
            task.replay()
            for value, region in task.downloads:
                exchange.post(value, backend.download(region, value))
            for region in task.dead:
                backend.discard(region)
            if not parallel:
                backend.synchronize()
    except BaseException:
        exchange.abandon()
        raise
