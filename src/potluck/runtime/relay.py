"""Carry a pipeline's values between its stages, when each is in a process of its own.

Every process lists the same messages in the same order, and a message's tag is its place in that list.
A process waits only for what comes earlier in the order of turns, so no two wait for each other.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from potluck.compiler.planning.pipeline import Turn
from potluck.ir.ops import Value


class Wire(Protocol):
    """The processes of one pipeline. A stage's number is its rank."""

    rank: int
    size: int

    def post(self, verb: str, tensor: Tensor, rank: int, tag: int) -> Any:
        """Start to "send" or "recv" a contiguous tensor on the host."""

    def wait(self, transfers: Iterable[Any]) -> None: ...


@dataclass(frozen=True, eq=False)
class Message:
    """`link` is a value of the whole graph, and `like` has its sizes."""

    link: Value
    like: Value
    source: int
    reader: Turn


class Relay:
    """One process's side of one call."""

    def __init__(self, wire: Wire, messages: Sequence[Message], order: Sequence[Turn]) -> None:
        self._wire, self._tags = wire, {message: tag for tag, message in enumerate(messages)}
        self._order = {turn: i for i, turn in enumerate(order)}
        self.turns = [turn for turn in self._order if turn.stage == wire.rank]
        self._unposted = dict.fromkeys(m for m in messages if wire.rank in (m.source, m.reader.stage))
        self._posted: dict[Message, tuple[Tensor, Any]] = {}
        self.incoming: dict[Turn, list[Message]] = {turn: [] for turn in self.turns}
        self.outgoing: dict[tuple[int, Value], list[Message]] = {}  # By micro-batch and link.
        for message in self._unposted:
            if message.source == wire.rank:
                self.outgoing.setdefault((message.reader.micro_batch, message.link), []).append(message)
            else:
                self.incoming[message.reader].append(message)

    def receive(self, turn: Turn) -> list[Tensor]:
        """A turn's `incoming`. Those of the next turn arrive while this one runs."""
        at = self.turns.index(turn)
        for message in (message for each in self.turns[at : at + 2] for message in self.incoming[each]):
            if message in self._unposted:
                self._post(message, _tensor(torch.empty, message.like))
        before = self._order[self.turns[max(at - 1, 0)]]
        self._wait([message for message in self._posted if self._order[message.reader] < before])
        return self._wait(self.incoming[turn])

    def send(self, message: Message, tensor: Tensor) -> None:
        assert tensor.nbytes == message.like.nbytes, "gloo would end the receiver's process"
        self._post(message, tensor.detach().cpu().contiguous())

    def finish(self) -> None:
        """If the call has failed here, zeros go in place of the rest, so that the others reach its end."""
        for message in list(self._unposted):
            self._post(message, _tensor(torch.zeros, message.like))
        self._wait(list(self._posted))

    def _post(self, message: Message, tensor: Tensor) -> None:
        sends = message.source == self._wire.rank
        verb, other = ("send", message.reader.stage) if sends else ("recv", message.source)
        del self._unposted[message]
        self._posted[message] = tensor, self._wire.post(verb, tensor, other, self._tags[message])

    def _wait(self, messages: Sequence[Message]) -> list[Tensor]:
        posted = [self._posted.pop(message) for message in messages]
        self._wire.wait(transfer for _, transfer in posted)
        return [tensor for tensor, _ in posted]


def _tensor(make: Callable[..., Tensor], like: Value) -> Tensor:
    return make(tuple(map(int, like.shape)), dtype=like.dtype, device="cpu")
