"""The few facts that every peer must learn about every other, spread by flooding.

Only what departs from the roster is ever sent, so a run with equal weights and no faults sends none.
"""

from typing import Any, NamedTuple

from potluck.peers.protocol.mesh import Contact, Mesh
from potluck.peers.protocol.wire import BadMessage, Kind, Message


class Facts(NamedTuple):
    """What one peer says of itself. Of two, the greater is the newer."""

    version: int
    samples: int  # 0 unless the run weighs by samples.
    neighbours: tuple[int, ...]  # Its edges at the end of the run.


class News:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.facts = [Facts(0, 0, neighbours) for neighbours in mesh.topology.neighbours]
        self.changes = 0
        self._unsent: dict[Contact, set[int]] = {}
        mesh.handlers[Kind.NEWS] = self._on_news

    def announce(self, samples: int, neighbours: tuple[int, ...] | None = None) -> None:
        """Correct what is known of this peer, which may date from before it restarted."""
        known = self.facts[self._mesh.me]
        facts = Facts(known.version + 1, samples, known.neighbours if neighbours is None else neighbours)
        if facts[1:] != known[1:]:
            self._learn(self._mesh.me, facts, None)

    def advance(self) -> None:
        self._unsent = {contact: peers for contact, peers in self._unsent.items() if contact.open}
        for contact in self._mesh.contacts.values():
            if contact.greeted and contact not in self._unsent:
                self._unsent[contact] = {peer for peer, facts in enumerate(self.facts) if facts.version}
            if peers := self._unsent.get(contact):
                rows = [[peer, *self.facts[peer]] for peer in sorted(peers)]
                self._mesh.send(contact, Message(Kind.NEWS, fields={"facts": rows}))
                peers.clear()

    def _learn(self, peer: int, facts: Facts, teller: Contact | None) -> None:
        self.facts[peer] = facts
        self.changes += 1
        for contact, peers in self._unsent.items():
            if contact is not teller:
                peers.add(peer)

    def _on_news(self, contact: Contact, message: Message) -> None:
        for row in message.get("facts", list):
            if not self._is_valid(row):
                raise BadMessage("its NEWS message is malformed")
            if (facts := Facts(row[1], row[2], tuple(row[3]))) > self.facts[row[0]]:
                self._learn(row[0], facts, contact)

    def _is_valid(self, row: Any) -> bool:
        def below(limit: int, *values: Any) -> bool:
            return all(type(value) is int and 0 <= value < limit for value in values)

        shaped = isinstance(row, list) and len(row) == 4 and isinstance(row[3], list)
        return shaped and below(2**62, row[1], row[2]) and below(len(self.facts), row[0], *row[3])
