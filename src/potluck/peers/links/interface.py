"""What a link does for a peer. Peers are numbered by their place in the topology."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Protocol

from potluck.peers.protocol.wire import Message


class Connection(Protocol):
    """An ordered stream of messages to and from one peer."""

    peer: int

    def send(self, message: Message) -> int:
        """Queue `message` and return its size on the wire. Never blocks or raises: failures are events."""

    def close(self) -> None:
        """Deliver what is queued, as far as the other end takes it, and hang up."""


@dataclass(frozen=True)
class Opened:
    connection: Connection


@dataclass(frozen=True)
class Received:
    connection: Connection
    message: Message


@dataclass(frozen=True)
class Closed:
    connection: Connection
    reason: str | Exception  # A BadMessage, if the other end broke the protocol.


@dataclass(frozen=True)
class Probed:
    """The answer to a probe, which asks a watched peer that has no connection whether it lives."""

    peer: int
    alive: bool
    wants_us: bool = False
    problem: str | Exception = ""  # An Incompatible, if it answered in another version.


Event = Opened | Received | Closed | Probed


class Link(Protocol):
    def seek(self, wanted: Set[int], watched: Set[int]) -> None:
        """From now on connect with the `wanted` peers that want us too, and keep probing the `watched`."""

    def poll(self) -> Event | None:
        """The next event, if one is ready."""

    def now(self) -> float:
        """The clock, in seconds, that deadlines on this link go by."""

    def close(self) -> None:
        """Close every connection, and release every thread and socket."""
