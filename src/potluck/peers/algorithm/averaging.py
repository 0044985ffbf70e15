"""The end of a run: the peers that are still connected agree on one model, to the bit.

Means flow up a spanning tree of the last edges, and the root's result spreads back. If a peer is lost on the
way, its neighbours announce their new edges, and the means flow again along the new tree.
The result spreads by request: a peer that holds it says HAVE, and answers a neighbour's WANT with AVERAGE.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from potluck.peers.algorithm.flat import SharedState
from potluck.peers.algorithm.topologies import spanning_tree
from potluck.peers.protocol.mesh import Contact, Mesh
from potluck.peers.protocol.news import News
from potluck.peers.protocol.wire import BadMessage, Kind, Message


@dataclass(frozen=True)
class Place:
    """One peer's place in the tree. A label names the exact set of peers in a subtree."""

    parent: int | None
    label: str
    children: dict[int, str]
    absent: list[int]


def place_in_tree(neighbours: Sequence[Sequence[int]], me: int) -> Place | None:
    """None while two peers disagree on whether they are linked, since more news is then on its way."""
    graph = dict(enumerate(neighbours))
    members = spanning_tree(graph, me).keys()
    if any(peer not in graph[other] for peer in members for other in graph[peer]):
        return None
    parents = spanning_tree(graph, root := min(members))
    subtrees = {peer: {peer} for peer in parents}
    for peer in reversed(parents):
        subtrees[parents[peer]] |= subtrees[peer]

    def label(peer: int) -> str:
        return hashlib.sha256(str(sorted(subtrees[peer])).encode()).hexdigest()[:16]

    children = {peer: label(peer) for peer in sorted(parents) if parents[peer] == me != peer}
    return Place(None if me == root else parents[me], label(me), children, sorted(graph.keys() - members))


class Averaging:
    def __init__(self, mesh: Mesh, news: News, state: SharedState, samples: int) -> None:
        self._mesh, self._news, self._state, self._samples = mesh, news, state, samples
        self._sums: dict[Contact, tuple[str, float, Tensor]] = {}
        self._sent: tuple[Contact, str] | None = None
        self._holders: list[Contact] = []  # Those that have said HAVE.
        self._asked: Contact | None = None
        self._told: set[Contact] = set()
        self._place: tuple[int, Place | None] = (-1, None)
        self._average: Tensor | None = None  # As a payload.
        self.absent: list[int] = []
        mesh.handlers |= {
            Kind.SUM: self._on_sum,
            Kind.HAVE: self._on_have,
            Kind.WANT: self._on_want,
            Kind.AVERAGE: self._on_average,
        }

    @property
    def reached(self) -> bool:
        """Whether the model holds the average."""
        return self._average is not None

    def advance(self) -> bool:
        """Do what can be done now. True once this peer and its neighbours all hold the average."""
        if not self.reached:
            self._seek_average()
        if not self.reached:
            return False
        for contact in self._mesh.linked:
            if contact not in self._told:
                self._told.add(contact)
                self._mesh.send(contact, Message(Kind.HAVE))
        return all(contact in self._holders for contact in self._mesh.linked)

    def _seek_average(self) -> None:
        contacts = {contact.peer: contact for contact in self._mesh.linked}
        self._news.announce(self._samples, tuple(contacts))
        self._news.advance()  # First, so that a peer knows the tree by the time that a sum reaches it.
        if self._place[0] != self._news.changes:
            self._place = (
                self._news.changes,
                place_in_tree([f.neighbours for f in self._news.facts], self._mesh.me),
            )
        place = self._place[1]
        # Without faults only the parent is asked, so that every run sends the same bytes.
        whole = place is not None and not place.absent and contacts.keys() == self._mesh.neighbours
        for holder in self._holders:
            usable = not whole or (place and (holder.peer == place.parent or holder.peer in place.children))
            if holder.open and usable and not (self._asked and self._asked.open):
                self._asked = holder
                self._mesh.send(holder, Message(Kind.WANT))
        if place is None or (self._asked and self._asked.open):
            return
        if place.parent is not None and self._sent == (contacts[place.parent], place.label):
            return
        sums = [self._sums.get(contacts[child], ("",)) for child in place.children]
        if [part[0] for part in sums] != list(place.children.values()):
            return
        mean, total = self._state.read(), float(self._samples or 1)
        for child in place.children:
            _, weight, payload = self._sums[contacts[child]]
            total += weight
            mean.lerp_(self._state.codec.apply(payload), weight / total)
        payload = self._state.codec.encode(mean)
        if place.parent is None:
            self._take(payload, place.absent)
        else:
            self._sent = contacts[place.parent], place.label
            self._mesh.send(
                self._sent[0], Message(Kind.SUM, 0, {"label": place.label, "weight": total}, payload)
            )

    def _take(self, payload: Tensor, absent: list[int]) -> None:
        self._state.write(self._state.codec.apply(payload))
        self._average, self.absent = payload, absent
        self._sums.clear()
        self._mesh.seal()

    def _on_sum(self, contact: Contact, message: Message) -> None:
        self._state.codec.check(message.payload)
        if not 1 <= message.get("weight", float) < math.inf:
            raise BadMessage("it sent a SUM with an impossible weight")
        self._sums = {other: part for other, part in self._sums.items() if other.open}
        self._sums[contact] = message.get("label", str), message.get("weight", float), message.payload

    def _on_have(self, contact: Contact, message: Message) -> None:
        if contact in self._holders:
            raise BadMessage("it repeated a HAVE message")
        self._holders.append(contact)

    def _on_want(self, contact: Contact, message: Message) -> None:
        if self._average is None:
            raise BadMessage("it sent WANT out of turn")
        self._mesh.send(contact, Message(Kind.AVERAGE, 0, {"absent": self.absent}, self._average))

    def _on_average(self, contact: Contact, message: Message) -> None:
        absent = message.get("absent", list)
        if contact is not self._asked or self.reached:
            raise BadMessage("it sent AVERAGE out of turn")
        if not all(type(peer) is int and 0 <= peer < len(self._mesh.names) for peer in absent):
            raise BadMessage("its AVERAGE message is malformed")
        self._state.codec.check(message.payload)
        self._take(message.payload, absent)
