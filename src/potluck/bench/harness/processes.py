"""Child processes that report to a benchmark, and never outlive it."""

import multiprocessing
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from potluck import torch_private
from potluck.bench.harness.timing import Call
from potluck.errors import Error
from potluck.system.processes import FORKS

Report = Callable[[Any], None]
T = TypeVar("T")


class Child:
    """A process that runs `work(report, *arguments)`, and whose reports are read here.

    A `fresh` one is a new interpreter. The others have one thread each, and are forked from a process that
    has imported torch, which saves seconds.
    """

    def __init__(self, work: Callable[..., None], *arguments: Any, fresh: bool = False) -> None:
        context: Any = multiprocessing.get_context("spawn" if fresh or not FORKS else "forkserver")
        context.set_forkserver_preload([torch_private.DYNAMO, "potluck.peers"])
        self._reports, far = context.Pipe(duplex=False)
        self.process = context.Process(target=_run, args=(far, work, arguments, fresh), daemon=True)
        self.process.start()
        far.close()

    def read(self, patience: float | None = 200) -> Any:
        try:
            if self._reports.poll(patience):
                return self._reports.recv()
        except EOFError:
            raise Error("A child process ended before it reported. Its own message is above.") from None
        raise Error(f"A child process reported nothing in {patience:g} s.")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._reports.close()


def _run(pipe: Connection, work: Callable[..., None], arguments: tuple[Any, ...], fresh: bool) -> None:
    if not fresh:
        torch.set_num_threads(1)
    work(pipe.send, *arguments)


@contextmanager
def children() -> Iterator[Callable[..., Child]]:
    """A function that starts a Child. None outlives the block."""
    with ExitStack() as stack:

        def start(work: Callable[..., None], *arguments: Any, fresh: bool = False) -> Child:
            child = Child(work, *arguments, fresh=fresh)
            stack.callback(child.kill)
            return child

        yield start


def run_fresh(
    jobs: Sequence[tuple[Callable[[], T], Mapping[str, str]]],
    prepare: Call | Sequence[Call],
    meanwhile: Call = lambda: None,
) -> Iterator[T]:
    """Each job's result, from a new interpreter with those environment variables.

    All start and `prepare` at once, to save time, while this process calls `meanwhile`. Then each runs alone,
    once the one before it has exited. `prepare` is one function, or one for each job.
    """
    preparations = [prepare] * len(jobs) if callable(prepare) else prepare
    turns = [multiprocessing.get_context("spawn").Event() for _ in jobs]
    with children() as start:
        waiting = [
            start(_run_in_turn, *job, preparation, turn, fresh=True)
            for job, preparation, turn in zip(jobs, preparations, turns, strict=True)
        ]
        meanwhile()
        for child in waiting:
            child.read(patience=None)
        for child, turn in zip(waiting, turns, strict=True):
            turn.set()
            result = child.read(patience=None)
            child.process.join(60)  # A driver may write its cache as the process exits.
            yield result


def _run_in_turn(
    report: Report, job: Callable[[], object], variables: Mapping[str, str], prepare: Callable, turn: Any
) -> None:
    os.environ.update(variables)
    prepare()
    report("ready")
    turn.wait()
    report(job())


def run_interleaved(jobs: Sequence[Callable[[Call], T]]) -> list[T]:
    """Each job's result, from a new interpreter. Each runs alone, until it calls its argument."""
    turns = [multiprocessing.get_context("spawn").Semaphore(0) for _ in jobs]
    results: dict[int, T] = {}
    with children() as start:
        running = {i: start(_run_giving_way, job, turns[i], fresh=True) for i, job in enumerate(jobs)}
        while running:
            for i in list(running):
                turns[i].release()
                if ended := running[i].read(patience=None):
                    (results[i],) = ended
                    running.pop(i).process.join(60)
    return [results[i] for i in range(len(jobs))]


def _run_giving_way(report: Report, job: Callable[[Call], object], turn: Any) -> None:
    def give_way() -> None:
        report(())
        turn.acquire()

    turn.acquire()
    report((job(give_way),))


def run_program(
    command: Sequence[str], variables: Mapping[str, str], failure: str, cwd: Path | None = None
) -> str:
    """Run a rival's own program, and return the end of its output. If it fails, raise with `failure`."""
    ended = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    output = (ended.stdout + ended.stderr)[-4000:]
    if ended.returncode:
        raise Error(f"{failure} It ended with:\n{output}")
    return output


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]
