"""Continuous batching: jobs join and leave the engine's batch at every step."""

from collections.abc import Callable
from itertools import islice

from potluck.errors import OutOfMemory
from potluck.inference.generation.batching import Engine
from potluck.inference.generation.requests import Request
from potluck.inference.serving.choosing import NOT_FINITE, Progress
from potluck.inference.serving.messages import Event, Inbox, Job, JobFailed, Ready, Report
from potluck.inference.serving.sizing import CHUNK_ALONE
from potluck.ir.attention import PAGE

# Most replies end long before their limit, so a job takes pages for only so many tokens at a time.
_AHEAD = 256


class Batcher:
    """The oldest jobs run. One that outgrows its pages when none is free gives them up, and waits."""

    def __init__(self, engine: Engine, inbox: Inbox, model: Ready) -> None:
        self._engine, self._inbox, self._model, self._capacity = engine, inbox, model, model.capacity
        self._batch: dict[int, tuple[Request, Progress]] = {}
        self._steps = 0

    def run(self) -> None:
        """Until the server ends. A GPU works on one step while the host handles the one before."""
        assert self._engine.steps
        queued: Callable[[], None] | None = None
        while True:
            self._inbox.update(wait=not (self._batch or queued))
            self._follow_inbox()
            try:
                started = self._start()
            except OutOfMemory as error:
                started = None
                self._shed(error)
            if not self._engine.steps.keeps_tokens:
                queued, started = started, None
            if queued:
                queued()
            queued = started
            self._report([event for each in self._batch.values() for event in self._events(*each)])

    def _follow_inbox(self) -> None:
        jobs = self._inbox.jobs
        for cancelled in [number for number in self._batch if number not in jobs]:
            self._engine.release(self._batch.pop(cancelled)[0])
        for job in islice(jobs.values(), len(self._batch), self._capacity.batch):
            self._batch[job.id] = self._begin(job)

    def _begin(self, job: Job) -> tuple[Request, Progress]:
        progress = Progress(job, self._model)
        limit = min(len(job.prompt) + job.max_tokens, self._capacity.context)
        request = Request(
            [*job.prompt], limit, job.sampling, wants_scores=progress.wants_scores, ahead=_AHEAD
        )
        request.tokens += job.made
        request.scorer = progress.score_prompt if progress.scores_prompt else None
        return request, progress

    def _start(self) -> Callable[[], None] | None:
        requests = [
            request
            for request, progress in self._batch.values()
            if request.length < request.prompt + progress.job.max_tokens
        ]
        if not requests:
            return None
        chunk, self._steps = self._capacity.chunk, self._steps + 1
        if not any(request.length > request.prompt for request, _ in self._batch.values()):
            chunk = max(chunk, CHUNK_ALONE)
        # In every other step, short prompts go before long ones. None takes the room that an older one needs.
        if self._steps % 2 and not any(request.crowded_out for request in requests):
            requests.sort(key=lambda request: request.unread > chunk)
        return self._engine.step(requests, chunk)

    def _shed(self, error: OutOfMemory) -> None:
        """A step does not fit. The newest job fails, and the others are read again."""
        self._engine.forget()
        message = str(error).partition("\n")[0]
        self._report([Event(max(self._batch), finish="error", error=message)])

    def _events(self, request: Request, progress: Progress) -> list[Event]:
        job = progress.job
        try:
            if request.overflowed:
                raise JobFailed(NOT_FINITE)
            if (scores := request.scores) is not None:
                request.scores, request.overflowed = None, request.drawn < 0
                event = progress.choose(scores, request.drawn)
                request.tokens.append(job.made[-1])
            elif len(request.tokens) > request.prompt + len(job.made):
                event = progress.add(request.tokens[request.prompt + len(job.made)])
            else:
                return []
        except JobFailed as failure:
            return [Event(job.id, finish="error", error=str(failure))]
        request.scorer = None
        return [event._replace(found=request.found) if len(job.made) == 1 else event]

    def _report(self, events: list[Event]) -> None:
        for event in events:
            if event.finish:
                self._engine.release(self._batch.pop(event.id)[0])
        requests = [request for request, _ in self._batch.values()]
        running = sum(request.lease is not None for request in requests)
        unread = sum(request.unread for request in requests if request.length == request.prompt)
        self._inbox.send(Report(events, running, unread, self._engine.pages_in_use * PAGE))
