"""From an open connection to an edge: the handshake, catching up, and agreeing on a first step.

Both ends send HELLO. A peer with nothing of its own to keep then fetches the other's step and weights.
Last, each offers the first step that it has not yet exchanged, and exchanges nothing until it has the other's
offer. The edge starts at the later of the two, so both ends count the same rounds.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from potluck.errors import Error
from potluck.peers.algorithm.flat import SharedState
from potluck.peers.algorithm.gossip import Edge
from potluck.peers.algorithm.topologies import spanning_tree
from potluck.peers.protocol.mesh import Contact, Mesh, log
from potluck.peers.protocol.wire import BadMessage, Incompatible, Kind, Message
from potluck.peers.site.options import Options
from potluck.training.task import differences

LAYER_SETTINGS = "layers' settings"  # A key of the terms.


@dataclass(frozen=True)
class Standing:
    """How far a peer has come, as its HELLO says."""

    step: int
    running: bool  # Past the start.
    linked: bool  # Training with others.


def follows(mine: Standing, theirs: Standing, slack: int) -> bool:
    """Whether to take over the other's step and weights. A peer that trains with others never does."""
    if mine.linked or not theirs.running:
        return False
    return theirs.linked or theirs.step > mine.step + slack or (mine.step == 0 and not mine.running)


def _disagreements(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """A layer's setting that only one end has is none: the two may run different releases of torch."""
    if isinstance(settings := theirs.get(LAYER_SETTINGS), dict):
        theirs = theirs | {LAYER_SETTINGS: {k: settings.get(k, v) for k, v in ours[LAYER_SETTINGS].items()}}
    return differences(theirs, ours)


@dataclass
class _Talks:
    """The state of the handshake with one contact. An offer is a first step and a mixing weight."""

    standing: Standing | None = None
    fetch: str | None = None  # The digest of its weights, while it waits for ours.
    led_us: bool = False  # We took its weights while it trained with others, so we are part of its group.
    our_offer: tuple[int, float] | None = None
    their_offer: tuple[int, float] | None = None


class Joining:
    """`step` reads this peer's step, and `jump` moves it there after its weights were replaced."""

    def __init__(
        self,
        mesh: Mesh,
        state: SharedState,
        terms: dict[str, Any],
        options: Options,
        steps: int,
        step: Callable[[], int],
        jump: Callable[[int], None],
    ) -> None:
        self._mesh, self._state, self._terms, self._options = mesh, state, terms, options
        self._steps, self._step, self._jump = steps, step, jump
        self.exchanged = step()  # The last step whose update has gone out.
        self.deadline = mesh.link.now() + options.wait
        self.joined_late = False
        self._talks: dict[Contact, _Talks] = {}
        self._source: Contact | None = None  # The one whose step and weights we are fetching.
        # Starting weights spread from the first peer, in this order.
        self._rank = list(spanning_tree(dict(enumerate(mesh.topology.neighbours)), 0)).index
        mesh.on_open = self._greet
        mesh.handlers |= {
            Kind.HELLO: self._on_hello,
            Kind.FETCH: self._on_fetch,
            Kind.STATE: self._on_state,
            Kind.OFFER: self._on_offer,
        }

    @property
    def holding(self) -> bool:
        """Whether this peer must not exchange yet."""
        unanswered = any(talks.our_offer and not talks.their_offer for talks in self._talks.values())
        return unanswered or self._source is not None or not self._mesh.running

    def advance(self) -> None:
        self._talks = {contact: talks for contact, talks in self._talks.items() if contact.open}
        if self._source not in self._talks:
            self._source = self._choose_source()
            if self._source:
                self._mesh.send(self._source, Message(Kind.FETCH, fields={"digest": self._state.digest()}))
        if not self._mesh.running:
            return
        for contact, talks in self._talks.items():
            if talks.fetch is not None:
                self._serve(contact, talks)
            if contact.greeted and not talks.our_offer and not self._source:
                talks.our_offer = start, weight = self.exchanged + 1, self._mesh.weight_for(contact.peer)
                self._mesh.send(contact, Message(Kind.OFFER, start, {"weight": weight}))
                self._agree(contact, talks)

    def _standing(self) -> Standing:
        linked = any(
            c.open and (t.led_us or (c.edge and c.edge.theirs.vector is not None))
            for c, t in self._talks.items()
        )
        return Standing(self._step(), self._mesh.running, linked)

    def _choose_source(self) -> Contact | None:
        """The peer to fetch from now, if any. Ends the start once there is nothing more to wait for."""
        mesh = self._mesh
        others = {c: t.standing for c, t in self._talks.items() if t.standing and not t.our_offer}
        if mesh.running and not others:
            return None
        mine, slack = self._standing(), 2 * self._options.local_steps
        if mesh.running or any(theirs.running for theirs in others.values()):
            self.joined_late = True
            leaders = [c for c, theirs in others.items() if follows(mine, theirs, slack)]
        elif missing := mesh.neighbours - {contact.peer for contact in others}:
            if mesh.link.now() < self.deadline:
                return None
            self._give_up_on(missing, alone=not others)
            leaders = self._first_sources(mine, others, slack)
        else:
            leaders = self._first_sources(mine, others, slack)
        if not self._options.descends:  # Consensus averages the weights that each peer brings.
            leaders = [contact for contact in leaders if others[contact].step > 0]
        mesh.running |= not leaders
        return min(
            leaders, key=lambda c: (-others[c].linked, -others[c].step, self._rank(c.peer)), default=None
        )

    def _first_sources(self, mine: Standing, others: dict[Contact, Standing], slack: int) -> list[Contact]:
        """Whom to fetch from if all start now: those with a much later checkpoint, or nearer peer 0."""
        if mine.step:
            return [contact for contact, theirs in others.items() if theirs.step > mine.step + slack]
        return [
            c for c, theirs in others.items() if theirs.step or self._rank(c.peer) < self._rank(self._mesh.me)
        ]

    def _give_up_on(self, missing: frozenset[int], alone: bool) -> None:
        text = f"after {self._options.wait:g} s without {self.describe(missing)}"
        if alone:
            raise Error(
                f"{self._mesh.names[self._mesh.me]} has no neighbour {text}. "
                'Start them, test the links with "potluck peers check", or give a longer wait=.'
            )
        log.warning("%s starts %s.", self._mesh.names[self._mesh.me], text)

    def describe(self, peers: frozenset[int]) -> str:
        problems = self._mesh.problems | self._mesh.mismatches
        return ", ".join(
            self._mesh.names[peer] + (f" ({problems[peer]})" if problems.get(peer) else "")
            for peer in sorted(peers)
        )

    def _greet(self, contact: Contact) -> None:
        self._talks[contact] = _Talks()
        fields = {"name": self._mesh.names[self._mesh.me], "terms": self._terms, **asdict(self._standing())}
        fields["backed"] = int(self._mesh.backed)  # One digit, so that the bytes sent do not vary.
        self._mesh.send(contact, Message(Kind.HELLO, fields.pop("step"), fields))

    def _on_hello(self, contact: Contact, message: Message) -> None:
        if found := _disagreements(message.get("terms", dict), self._terms):
            # Part of this text is the other end's, and it is going to be printed.
            text = "".join(c if c.isprintable() else "?" for c in "; ".join(found)[:2000])
            raise Incompatible(text, backed=message.fields.get("backed") == 1)
        if message.get("name", str) != self._mesh.names[contact.peer]:
            raise BadMessage("it gave a name that is not its own")
        standing = Standing(
            self._valid_step(message), message.get("running", bool), message.get("linked", bool)
        )
        self._talks[contact].standing, contact.greeted = standing, True
        self._mesh.problems.pop(contact.peer, None)
        self._mesh.mismatches.pop(contact.peer, None)

    def _on_fetch(self, contact: Contact, message: Message) -> None:
        if self._talks[contact].their_offer:
            raise BadMessage("it sent FETCH out of turn")
        self._talks[contact].fetch = message.get("digest", str)

    def _serve(self, contact: Contact, talks: _Talks) -> None:
        message = Message(Kind.STATE, self._step())
        if talks.fetch != self._state.digest():
            message = Message(Kind.STATE, self._step(), payload=self._state.codec.encode(self._state.read()))
        talks.fetch = None
        self._mesh.send(contact, message)

    def _on_state(self, contact: Contact, message: Message) -> None:
        if contact is not self._source:
            raise BadMessage("it sent STATE out of turn")
        step, source = self._valid_step(message), self._talks[contact]
        if len(message.payload):
            self._state.codec.check(message.payload)
            self._state.write(self._state.codec.apply(message.payload))
        for other, talks in self._talks.items():
            # What we have told these peers no longer holds, so begin afresh with them.
            misled = step != self._step() and not (talks.standing and talks.standing.running)
            if other.open and other is not contact and talks.fetch is None and (talks.our_offer or misled):
                self._mesh.release(other)
        if step != self._step():
            log.warning(
                "%s joins %s at step %d.", *(self._mesh.names[p] for p in (self._mesh.me, contact.peer)), step
            )
        self._jump(step)
        assert source.standing
        source.led_us = source.standing.linked
        for talks in self._talks.values():  # Their standings are overwritten, so that we fetch from no other.
            talks.standing = talks.standing and Standing(step, running=False, linked=False)
        self.exchanged, self._source, self._mesh.running = step, None, True

    def _on_offer(self, contact: Contact, message: Message) -> None:
        talks, weight = self._talks[contact], message.get("weight", float)
        if talks.their_offer or not (1 <= message.step <= self._steps + 1 and 0 < weight <= 1):
            raise BadMessage("it sent a repeated or impossible OFFER")
        talks.their_offer = message.step, weight
        self._agree(contact, talks)

    def _agree(self, contact: Contact, talks: _Talks) -> None:
        if talks.our_offer and talks.their_offer:
            ours, theirs = talks.our_offer, talks.their_offer
            start = self._options.exchange_from(max(ours[0], theirs[0]), self._steps)
            contact.edge = Edge(min(ours[1], theirs[1]), start, due=start)
            log.info("%s is linked with %s.", self._mesh.names[self._mesh.me], self._mesh.names[contact.peer])

    def _valid_step(self, message: Message) -> int:
        if message.step > self._steps:
            raise BadMessage(f"it claims to be at step {message.step} of {self._steps}")
        return message.step
