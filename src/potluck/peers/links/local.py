"""The in-process link. It has no threads and a virtual clock, so a simulation repeats exactly."""

from collections import deque
from collections.abc import Set

from potluck.peers.links.interface import Closed, Event, Opened, Probed, Received
from potluck.peers.protocol.wire import BadMessage, Message, Parser, frame


class LocalNetwork:
    """Joins the links of one simulation, and can cut and heal the paths between them."""

    def __init__(self) -> None:
        self.links: dict[int, LocalLink] = {}
        self.clock = 0.0
        self._cut: set[frozenset[int]] = set()

    def join(self, me: int, limit: int) -> "LocalLink":
        self.links[me] = LocalLink(self, me, limit)
        return self.links[me]

    def cut(self, some: Set[int], others: Set[int]) -> None:
        self._cut |= {frozenset((i, j)) for i in some for j in others}
        for link in self.links.values():
            for connection in list(link.connections.values()):
                if not self.reaches(link.me, connection.peer):
                    connection.end("the network was cut")

    def heal(self) -> None:
        self._cut.clear()

    def reaches(self, me: int, peer: int) -> bool:
        return peer in self.links and frozenset((me, peer)) not in self._cut

    def tick(self) -> None:
        """Let time pass, in which every link probes once the peers that it lacks."""
        self.clock += 0.01
        for link in self.links.values():
            link.probe_watched()


class LocalLink:
    def __init__(self, network: LocalNetwork, me: int, limit: int) -> None:
        self.network, self.me, self.limit = network, me, limit
        self.events: deque[Event] = deque()
        self.connections: dict[int, LocalConnection] = {}
        self._wanted: Set[int] = set()
        self._watched: Set[int] = set()

    def seek(self, wanted: Set[int], watched: Set[int]) -> None:
        self._wanted, self._watched = wanted, watched

    def poll(self) -> Event | None:
        return self.events.popleft() if self.events else None

    def now(self) -> float:
        return self.network.clock

    def close(self) -> None:
        if self.network.links.get(self.me) is self:
            del self.network.links[self.me]
        for connection in list(self.connections.values()):
            connection.close()

    def probe_watched(self) -> None:
        for peer in sorted(self._watched - self.connections.keys()):
            other = self.network.links[peer] if self.network.reaches(self.me, peer) else None
            wants_us = other is not None and self.me in other._wanted
            self.events.append(Probed(peer, other is not None, wants_us))
            if other and wants_us and peer in self._wanted:
                near, far = LocalConnection(self, peer), LocalConnection(other, self.me)
                near.far, far.far = far, near


class LocalConnection:
    """One end of a connection. Messages pass through the wire format, as on the other links."""

    far: "LocalConnection"

    def __init__(self, link: LocalLink, peer: int) -> None:
        self.peer = peer
        self._link = link
        self._parser = Parser(link.limit)
        self._sent = 0
        self._open = True
        link.connections[peer] = self
        link.events.append(Opened(self))

    def send(self, message: Message) -> int:
        framed = frame(message, self._sent)
        self._sent += 1
        for chunk in framed.chunks():
            self.far.feed(chunk)
        return len(framed)

    def feed(self, chunk: bytes) -> None:
        try:
            if self._open and (message := self._parser.feed(chunk)):
                self._link.events.append(Received(self, message))
        except BadMessage as error:
            self.end(error)

    def close(self) -> None:
        self.end("the connection closed")

    def end(self, reason: str | Exception) -> None:
        if self._open:
            self._open = False
            del self._link.connections[self.peer]
            self._link.events.append(Closed(self, reason))
            self.far.close()
