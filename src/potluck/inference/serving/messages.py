"""What the server and a replica's process say to each other."""

from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from potluck.errors import Error
from potluck.inference.generation.sampling import Sampling


@dataclass(frozen=True)
class Sizes:
    """The flags that size a replica. None leaves one to be chosen."""

    batch: int
    context: int | None = None
    cache_tokens: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Capacity:
    """What a replica takes, and how fast."""

    context: int  # Tokens of a prompt and its reply.
    batch: int
    cache_tokens: int = 0
    chunk: int = 0
    step_seconds: float = 0.02  # For a new token, alone.
    prompt_seconds: float = 0.001  # For each token of a prompt.


@dataclass(frozen=True)
class Ready:
    """A replica's first message, unless that is the exception that stopped it."""

    capacity: Capacity
    tokenizer: Any
    vocabulary: int
    ends: frozenset[int] = frozenset()
    embeds: bool = False
    has_encoder: bool = False
    note: str = ""


@dataclass(eq=False)
class Job:
    """One text to continue, or to embed. The server cancels it by sending its `id` alone."""

    id: int
    prompt: list[int]
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    alternatives: int | None = None  # Unless None, tokens come with a `Chance` that has so many.
    scores_prompt: bool = False  # Whether the prompt's tokens do too.
    grammar: str | None = None
    call_marker: str | None = None  # If given, the grammar applies only to the tool calls after this text.
    made: list[int] = field(
        default_factory=list
    )  # The tokens so far, for the next replica if this one is lost.


class Chance(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place with theirs."""

    logprob: float
    likeliest: list[tuple[int, float]]


class Event(NamedTuple):
    """A job's next token, its vector, or its failure."""

    id: int
    token: int | None = None
    chance: Chance | None = None
    finish: str | None = None  # "stop", "length" or "error". No event follows it.
    found: int = 0  # With the first token: those of the prompt that were in the cache,
    prompt_chances: list[Chance] | None = None  # and the chances of all but the prompt's first.
    vector: bytes = b""  # Of float32.
    error: str = ""


class Report(NamedTuple):
    """What a step has made, and the replica's state after it."""

    events: list[Event]
    running: int = 0
    unread: int = 0  # Tokens of prompts.
    cache_tokens: int = 0  # In pages that jobs hold.


class JobFailed(Error):
    """One job cannot go on. The others can."""


class Closed(Exception):
    """The server has ended."""


class Inbox:
    """The unfinished jobs, in order. A thread empties the pipe, so that the server never waits on it."""

    def __init__(self, pipe: Connection) -> None:
        self.jobs: dict[int, Job] = {}
        self._pipe = pipe
        self._messages: SimpleQueue[Job | int | None] = SimpleQueue()
        Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            while True:
                for message in self._pipe.recv():
                    self._messages.put(message)
        except (EOFError, OSError):
            self._messages.put(None)

    def update(self, wait: bool) -> None:
        """Add the new jobs, and remove the cancelled ones. With `wait`, until there is a job."""
        while (wait and not self.jobs) or not self._messages.empty():
            if (message := self._messages.get()) is None:
                raise Closed
            if isinstance(message, Job):
                self.jobs[message.id] = message
            else:
                self.jobs.pop(message, None)

    def send(self, message: Ready | Report | Exception) -> None:
        for event in message.events if isinstance(message, Report) else ():
            if event.finish:
                self.jobs.pop(event.id, None)
        try:
            self._pipe.send(message)
        except OSError:
            raise Closed from None
