"""One peer's connections: whom it wants, who is down, and which part of the protocol gets each message.

Peers that are down leave a "gap" in the topology. A "bridge" is a link around one, to a peer that is no
neighbour.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from potluck.peers.algorithm.gossip import Edge
from potluck.peers.algorithm.repair import plan_repair
from potluck.peers.algorithm.topologies import Topology
from potluck.peers.links.interface import Closed, Connection, Link, Opened, Probed, Received
from potluck.peers.protocol.wire import BadMessage, Incompatible, Kind, Message
from potluck.training.task import MismatchError

log = logging.getLogger("potluck.peers")

_SETTLE = 5.0  # The longest pause, in seconds, for links to form around a gap before going on without them.
_SHUN = 5.0  # How long a peer that broke the protocol is first kept out. Each repeat doubles it.


@dataclass(eq=False)
class Contact:
    """One connection, from its opening to its loss."""

    connection: Connection
    peer: int
    greeted: bool = False  # Its HELLO has come, and fits ours.
    edge: Edge | None = None
    open: bool = True


class Mesh:
    """`patient` peers are started one by one, so the rest can wait while a wrong one is mended."""

    def __init__(self, link: Link, topology: Topology, names: Sequence[str], me: int, patient: bool) -> None:
        self.link, self.topology, self.names, self.me, self._patient = link, topology, names, me, patient
        self.neighbours = frozenset(topology.neighbours[me])
        self.contacts: dict[int, Contact] = {}
        self.handlers: dict[Kind, Callable[[Contact, Message], None]] = {Kind.BYE: self._on_bye}
        self.on_open: Callable[[Contact], None] = lambda contact: None
        self.running = False  # Past the start, at which every neighbour is waited for.
        self.bytes_sent = 0
        self.down: set[int] = set()
        self.problems: dict[int, str] = {}
        self.mismatches: dict[int, str] = {}  # How each peer that was refused at the start differs.
        self._suspects: set[int] = set()  # Peers just lost, and not yet probed for whether they live.
        self._called = False  # A peer that is no neighbour asks for a link, which it does only in mid-run.
        self._sealed = False  # See `seal`.
        self._shunned: dict[int, tuple[float, float]] = {}  # Until when each is kept out, and how long.
        self._settle_by = float("-inf")
        self._planned: object = None
        self._wanted: frozenset[int] = frozenset()
        self._replan()

    @property
    def linked(self) -> list[Contact]:
        """The contacts with an edge, in the order that makes sums repeat exactly."""
        return [contact for _, contact in sorted(self.contacts.items()) if contact.edge]

    @property
    def edges(self) -> list[Edge]:
        return [contact.edge for contact in self.linked if contact.edge]

    @property
    def backed(self) -> bool:
        """Whether another peer has the same model and settings as this one."""
        return any(contact.greeted for contact in self.contacts.values())

    @property
    def settled(self) -> bool:
        """False after a loss until the bridges are up, so that this peer does not step far ahead of them."""
        if self.link.now() >= self._settle_by:
            return True
        return not self._suspects and self._wanted - self.down <= {contact.peer for contact in self.linked}

    def pump(self) -> None:
        """Handle every event that is ready."""
        while event := self.link.poll():
            if isinstance(event, Probed):
                self._on_probed(event)
            elif isinstance(event, Opened):
                self._on_opened(event.connection)
            elif (
                contact := self.contacts.get(event.connection.peer)
            ) and contact.connection is event.connection:
                if isinstance(event, Received):
                    self._on_message(contact, event.message)
                elif isinstance(event, Closed):
                    self._lose(contact, event.reason)
        self._replan()

    def send(self, contact: Contact, message: Message) -> None:
        self.bytes_sent += contact.connection.send(message)

    def release(self, contact: Contact) -> None:
        """Hang up on a peer that is in good health."""
        self.send(contact, Message(Kind.BYE, fields={"leaving": False}))
        self._forget(contact)

    def leave(self) -> None:
        for contact in list(self.contacts.values()):
            self.send(contact, Message(Kind.BYE, fields={"leaving": True}))
            self._forget(contact)

    def seal(self) -> None:
        """The run is over: make no new links, and take no loss as a fault."""
        self._sealed = True
        self.link.seek(frozenset(self.contacts), frozenset())

    def weight_for(self, peer: int) -> float:
        """The mixing weight that this end can afford on an edge to `peer`."""
        if peer in self.neighbours:
            return float(self.topology.weights[self.me, peer])
        return min(1 / 3, max(self._spare_weight() / 2, 1e-6))

    def _spare_weight(self) -> float:
        bridges = [c.edge.weight for c in self.linked if c.edge and c.peer not in self.neighbours]
        return 1 - sum(map(self.weight_for, self.neighbours - self.down)) - sum(bridges)

    def _on_opened(self, connection: Connection) -> None:
        if older := self.contacts.get(connection.peer):
            self._forget(older)
        if self._sealed:
            connection.close()
            return
        self.contacts[connection.peer] = contact = Contact(connection, connection.peer)
        self.down.discard(contact.peer)
        self._suspects.discard(contact.peer)
        self.on_open(contact)

    def _on_message(self, contact: Contact, message: Message) -> None:
        try:
            if contact.greeted == (message.kind is Kind.HELLO):
                raise BadMessage(f"it sent {message.kind.name} out of turn")
            self.handlers[message.kind](contact, message)
        except BadMessage as error:
            self._lose(contact, error)

    def _on_bye(self, contact: Contact, message: Message) -> None:
        if message.get("leaving", bool):
            self._lose(contact, "it left")
        else:
            self._forget(contact)
            self._settle_by = self.link.now() + _SETTLE

    def _on_probed(self, answer: Probed) -> None:
        peer = answer.peer
        if peer in self.contacts:
            return
        if isinstance(answer.problem, Incompatible) and not self._is_shunned(peer):
            self._refuse(peer, answer.problem)
        self.problems[peer] = str(answer.problem)
        self._suspects.discard(peer)
        self._called |= answer.wants_us and peer not in self.neighbours
        if answer.wants_us if peer in self.neighbours else answer.alive:
            self.down.discard(peer)
        else:
            self.down.add(peer)

    def _lose(self, contact: Contact, reason: str | Exception) -> None:
        self._forget(contact)
        if self._sealed:
            return
        self.down.add(contact.peer)
        self._suspects.add(contact.peer)
        self._settle_by = self.link.now() + _SETTLE
        if isinstance(reason, BadMessage):
            self._refuse(contact.peer, reason)
        elif contact.greeted:
            log.warning("%s lost %s: %s.", self.names[self.me], self.names[contact.peer], reason)

    def _refuse(self, peer: int, error: BadMessage) -> None:
        seconds = _SHUN
        if isinstance(error, Incompatible) and not self.running:
            self._note_mismatch(peer, error)
        else:
            log.warning("%s dropped the link to %s: %s.", self.names[self.me], self.names[peer], error)
            seconds = min(2 * self._shunned[peer][1], 300) if peer in self._shunned else _SHUN
        self._shunned[peer] = self.link.now() + seconds, seconds

    def _note_mismatch(self, peer: int, error: Incompatible) -> None:
        """Give up if this peer is the odd one out, or no third could tell which is. Otherwise wait on."""
        text = f"{self.names[peer]} cannot train with {self.names[self.me]}: {error}."
        known, self.mismatches[peer] = self.mismatches.get(peer), str(error)
        outnumbered = not self.backed and (error.backed or len(self.mismatches) > 1)
        if outnumbered or len(self.names) == 2 or not self._patient:
            raise MismatchError(f"{text} Give every peer the same model, options and release of potluck.")
        if known != str(error):
            log.warning("%s %s goes on waiting.", text, self.names[self.me])

    def _is_shunned(self, peer: int) -> bool:
        return peer in self._shunned and self.link.now() < self._shunned[peer][0]

    def _forget(self, contact: Contact) -> None:
        contact.open, contact.edge = False, None
        contact.connection.close()
        if self.contacts.get(contact.peer) is contact:
            del self.contacts[contact.peer]

    def _replan(self) -> None:
        shunned = set(filter(self._is_shunned, self._shunned))
        self.down |= shunned
        inputs = frozenset(self.down), shunned, self.running or self._called, set(self.contacts)
        if self._sealed or inputs == self._planned:
            return
        self._planned = inputs
        repair = plan_repair(self.topology.neighbours, self.me, self.down)
        bridges = repair.bridges if self.running or self._called else frozenset()
        self._wanted = (self.neighbours | bridges) - shunned
        self.link.seek(self._wanted, repair.watched)
        for contact in list(self.contacts.values()):
            # Mixing weights must sum to at most 1, so a returning neighbour can displace any bridge.
            overdrawn = contact.peer in bridges and self._spare_weight() < -1e-3
            if contact.peer not in self._wanted or overdrawn:
                self.release(contact)
