"""The replicas' processes, as the server sees them: jobs go to one, and move on if it is lost."""

import asyncio
import multiprocessing
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing.connection import wait
from typing import Any

import torch

from potluck.errors import Error
from potluck.inference.pretrained import Setup
from potluck.inference.serving import replica as worker
from potluck.inference.serving.messages import Capacity, Event, Job, Ready, Report, Sizes
from potluck.models.pretrained import import_transformers
from potluck.server.refusal import Refusal
from potluck.server.routing import Load, page_hashes

_MOVES = 2  # A job that has outlived so many replicas may be what ended them.


@dataclass(eq=False)
class _Ticket:
    job: Job
    events: asyncio.Queue[Event]
    moves: int = 0


class Replica:
    def __init__(self, devices: Sequence[str], setup: Setup, sizes: Sizes, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = "+".join(devices)
        self.pipe, far = context.Pipe()
        self.process = context.Process(target=worker.run, args=(far, setup, sizes, threads))
        self.process.start()
        far.close()
        self.tickets: dict[int, _Ticket] = {}
        self.load, self.latest, self.lost = Load(Capacity(0, 0)), Report([]), False
        self.silent = 0  # Seconds for which it has had jobs since it last reported.

    def read(self) -> Any:
        """`Ready` first, and then each `Report`."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            message = Error(f"The process of {self.name} ended, with status {self.process.exitcode}.")
        if isinstance(message, Exception):
            raise message
        return message

    def send(self, messages: Sequence[Job | int]) -> None:
        with suppress(OSError):  # Its reader finds that it is lost.
            self.pipe.send(messages)

    def add(self, ticket: _Ticket) -> None:
        self.tickets[ticket.job.id] = ticket
        self._count(ticket.job, 1)

    def remove(self, number: int) -> _Ticket:
        self._count((ticket := self.tickets.pop(number)).job, -1)
        return ticket

    def _count(self, job: Job, sign: int) -> None:
        self.load.jobs += sign
        self.load.tokens += sign * len(job.prompt)
        self.load.unread += sign * len(job.prompt) * (not job.made)


@contextmanager
def started(setup: Setup, sizes: Sizes) -> Iterator[tuple[list[Replica], Ready]]:
    """The replicas once all are ready, and what they serve. None outlives the block."""
    groups, replicas = setup.by_replica(), list[Replica]()
    threads = max(1, torch.get_num_threads() // max(1, sum("cpu" in devices for devices, _ in groups)))
    try:
        replicas.extend(Replica(devices, own, sizes, threads) for devices, own in groups)
        _ = import_transformers().PreTrainedTokenizerFast  # Meanwhile. Unpickling the tokenizer needs it.
        starting, readies = {each.pipe: each for each in replicas}, {}
        while starting:
            for pipe in wait(list(starting)):
                replica = starting.pop(pipe)  # type: ignore[call-overload]
                readies[replica] = replica.read()
        for replica, ready in readies.items():
            # Replicas that are alike differ in speed only by chance.
            alike = [each.capacity for other, each in readies.items() if other.name == replica.name]
            fastest = {
                key: min(getattr(each, key) for each in alike) for key in ("step_seconds", "prompt_seconds")
            }
            replica.load = Load(replace(ready.capacity, **fastest))
        yield replicas, max(readies.values(), key=lambda ready: ready.capacity.context)
    finally:
        for replica in replicas:  # They write nothing that could be left half done.
            replica.process.kill()
            replica.process.join()


class Pool:
    """All but `listen`'s threads run on the event loop. `on_loss` is told why a replica has ended."""

    def __init__(
        self, replicas: Sequence[Replica], max_queue: int, timeout: int, on_loss: Callable[[str], None]
    ) -> None:
        self.replicas, self.max_queue, self._timeout, self._on_loss = replicas, max_queue, timeout, on_loss

    @property
    def alive(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.lost]

    def listen(self) -> None:
        loop = asyncio.get_running_loop()

        def read(replica: Replica) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                try:
                    while True:
                        loop.call_soon_threadsafe(self._deliver, replica, replica.read())
                except Error as error:
                    loop.call_soon_threadsafe(self._lose, replica, error)

        def watch(replica: Replica) -> None:
            """It counts its own sleeps, so that a machine that is suspended loses no replica."""
            while replica.silent <= self._timeout:
                time.sleep(1)
                replica.silent += bool(replica.tickets)
            error = Error(f"It had jobs and made no progress for {self._timeout} s (--replica-timeout).")
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._lose, replica, error)
            replica.process.kill()  # The loop may be waiting for room in its pipe.

        for replica, target in product(self.replicas, (read, watch)):
            threading.Thread(target=target, args=(replica,), daemon=True).start()

    def check_room(self, count: int) -> None:
        if not (alive := self.alive):
            raise Refusal("Every replica has been lost.", status=503)
        most = sum(replica.load.capacity.batch for replica in alive) + self.max_queue
        if count > most:
            raise Refusal(
                f"This asks for {count} texts, but the batch and --max-queue hold {most}. Ask for fewer."
            )
        if sum(len(replica.tickets) for replica in alive) + count > most:
            message = (
                f"The queue is full, at this server's --max-queue of {self.max_queue}. Try again shortly."
            )
            raise Refusal(message, status=429, code="queue_full")

    @contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[AsyncIterator[list[Event]]]:
        """Their events, as many at a time as have come. The block's end cancels the unfinished."""
        self.check_room(len(jobs))
        queue: asyncio.Queue[Event] = asyncio.Queue()

        async def events() -> AsyncIterator[list[Event]]:
            while True:
                yield [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

        try:
            self._assign([_Ticket(job, queue) for job in jobs])
            yield events()
        finally:
            self.cancel([job.id for job in jobs])

    def cancel(self, numbers: Sequence[int]) -> None:
        for replica in self.alive:
            if own := [replica.remove(number).job.id for number in numbers if number in replica.tickets]:
                replica.send(own)

    def _assign(self, tickets: Sequence[_Ticket]) -> None:
        parcels: dict[Replica, list[Job]] = {}
        for ticket in tickets:
            job = ticket.job
            fitting = [
                each for each in self.alive if len(job.prompt) + len(job.made) <= each.load.capacity.context
            ]
            if not fitting or ticket.moves >= _MOVES:
                message = "The replica that served this was lost, and no other can take it."
                ticket.events.put_nowait(Event(job.id, finish="error", error=message))
                continue
            replica = fitting[0] if len(fitting) == 1 else _soonest(fitting, job)
            job.max_tokens = min(
                job.max_tokens, max(len(job.made) + 1, replica.load.capacity.context - len(job.prompt))
            )
            replica.add(ticket)
            parcels.setdefault(replica, []).append(job)
        for replica, jobs in parcels.items():
            replica.send(jobs)

    def _deliver(self, replica: Replica, report: Report) -> None:
        replica.latest, replica.silent = report, 0
        for event in report.events:
            if ticket := replica.tickets.get(event.id):  # Or it was cancelled.
                if event.finish:
                    replica.remove(event.id)
                elif event.token is not None:
                    replica.load.unread -= len(ticket.job.prompt) * (not ticket.job.made)
                    ticket.job.made.append(event.token)
                ticket.events.put_nowait(event)

    def _lose(self, replica: Replica, error: Error) -> None:
        if replica.lost:
            return
        replica.lost, replica.latest = True, Report([])
        replica.process.kill()
        tickets = [replica.remove(number) for number in list(replica.tickets)]
        self._assign([replace(ticket, moves=ticket.moves + 1) for ticket in tickets])
        self._on_loss(f"A replica on {replica.name} is lost, and {len(self.alive)} remain. {error}")


def _soonest(replicas: Sequence[Replica], job: Job) -> Replica:
    """Among those with room for the whole reply, or else the roomiest."""
    hashes, length = page_hashes(job.prompt), len(job.prompt)

    def cost(replica: Replica) -> tuple[int, float]:
        lacking = max(0, length + job.max_tokens - replica.load.capacity.context)
        return lacking, replica.load.seconds(hashes, length, job.max_tokens)

    (best := min(replicas, key=cost)).load.remember(hashes)
    return best
