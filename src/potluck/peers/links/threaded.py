"""What the links between processes share: bounded queues, heartbeats, and probing absent peers."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Set
from queue import Empty, SimpleQueue
from typing import Any

from potluck.peers.links.interface import Closed, Event, Opened, Probed, Received
from potluck.peers.protocol.wire import MAX_FIELDS, BadMessage, Frame, Message, Parser, frame

# Seconds between probes: a tenth of the time since anything changed, within these bounds. Each probe is a
# name look-up and a TLS handshake, and a site may be away for hours.
_QUICKEST_PROBE, _SLOWEST_PROBE = 0.2, 3.0
# Bounds on a queue. Peers step together, so an honest one is at most two updates and one STATE ahead.
_MAX_PAYLOADS = 6
_MAX_MESSAGES = 1024


class Backlog:
    """Counts what waits in a queue. One thread adds and one removes, so neither needs a lock."""

    def __init__(self) -> None:
        self._added, self._removed = [0, 0, 0], [0, 0, 0]

    def add(self, payload: int, text: int) -> bool:
        """Count a message in. False if that is more than an honest peer can cause."""
        self._added = [sum(pair) for pair in zip(self._added, (1, payload > 0, text), strict=True)]
        messages, payloads, texts = (a - r for a, r in zip(self._added, self._removed, strict=True))
        return messages <= _MAX_MESSAGES and payloads <= _MAX_PAYLOADS and texts <= 4 * MAX_FIELDS

    def remove(self, payload: int, text: int) -> None:
        self._removed = [sum(pair) for pair in zip(self._removed, (1, payload > 0, text), strict=True)]


class Stream:
    """A connection over any transport of chunks, which drains `outgoing` and calls `feed` and `end`."""

    def __init__(self, link: "ThreadedLink", peer: int) -> None:
        self.peer = peer
        self.heard = time.monotonic()
        self.ended = threading.Event()
        self.closing = False
        self.abort: Callable[[], Any] = lambda: None  # Set by a transport that can interrupt its threads.
        self._link = link
        self._parser = Parser(link.limit)
        self._outbox: SimpleQueue[Frame | None] = SimpleQueue()
        self._unsent, self._unread = Backlog(), Backlog()
        self._unread_texts: deque[int] = deque()
        self._fed = self._sent = 0

    def send(self, message: Message) -> int:
        framed = frame(message, self._sent)
        self._sent += 1
        if not self._unsent.add(len(framed.payload), len(framed.head)):
            self.end(BadMessage("it does not read what it is sent"))
        elif not self.ended.is_set():
            self._outbox.put(framed)
        return len(framed)

    def close(self) -> None:
        self.closing = True
        self._outbox.put(None)

    def outgoing(self) -> Iterator[bytes]:
        """The chunks to send, with heartbeats in the pauses, until the connection closes."""
        while not self.ended.is_set():
            try:
                framed = self._outbox.get(timeout=min(1.0, self._link.timeout / 5))
            except Empty:
                yield b""
                continue
            if framed is None:
                return
            self._unsent.remove(len(framed.payload), len(framed.head))
            yield from framed.chunks()
            del framed

    def feed(self, chunk: bytes | memoryview) -> None:
        self.heard = time.monotonic()
        if self.ended.is_set():
            return
        try:
            self._fed += len(chunk)
            if message := self._parser.feed(chunk):
                text, self._fed = self._fed - len(message.payload), 0
                if not self._unread.add(len(message.payload), text):
                    raise BadMessage("it sent more than the protocol allows")
                self._unread_texts.append(text)
                self._link.events.put(Received(self, message))
        except BadMessage as error:
            self.end(error)

    def mark_read(self, message: Message) -> None:
        self._unread.remove(len(message.payload), self._unread_texts.popleft())

    def end(self, reason: str | Exception = "the connection closed") -> None:
        with self._link.lock:
            if self.ended.is_set():
                return
            self.ended.set()
            if self._link.streams.get(self.peer) is self:
                del self._link.streams[self.peer]
            self._link.events.put(Closed(self, reason))
        self._outbox.put(None)
        self.abort()


class ThreadedLink(ABC):
    """A link whose threads keep connections alive while the peer computes.

    Any chunk counts as a sign of life, so a slow line is no reason to drop a peer: only `timeout` seconds
    of silence are. Payloads may hold up to `limit` bytes.
    """

    def __init__(self, me: int, limit: int, timeout: float) -> None:
        self.me, self.limit, self.timeout = me, limit, timeout
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.streams: dict[int, Stream] = {}
        self.lock = threading.RLock()
        self.wanted: Set[int] = frozenset()
        self.closed = threading.Event()
        self._watched: Set[int] = frozenset()
        self._probing: set[int] = set()
        self._changed = time.monotonic()
        self._threads: list[threading.Thread] = []
        self._ready: Event | None = None
        self.spawn(self._watch_silence)

    @abstractmethod
    def probe(self, peer: int) -> Probed: ...

    @abstractmethod
    def connect(self, peer: int) -> None:
        """Do this end's part in connecting with `peer`, which wants to. May give up: it is called again."""

    @abstractmethod
    def release(self) -> None:
        """Free the transport, interrupting whatever still uses it."""

    def seek(self, wanted: Set[int], watched: Set[int]) -> None:
        self.wanted, self._watched = frozenset(wanted), frozenset(watched)
        self.hurry()
        for peer in watched - self._probing:
            self._probing.add(peer)
            self.spawn(self._keep_probing, peer)

    def hurry(self) -> None:
        """Something has changed, so probe often again."""
        self._changed = time.monotonic()

    def wait(self, seconds: float) -> None:
        """Sleep until an event is ready, or for `seconds`."""
        try:
            self._ready = self._ready or self.events.get(timeout=seconds)
        except Empty:
            return

    def poll(self) -> Event | None:
        event, self._ready = self._ready, None
        if event is None and not self.events.empty():
            event = self.events.get()
        if isinstance(event, Received) and isinstance(event.connection, Stream):
            event.connection.mark_read(event.message)
        return event

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        with self.lock:
            self.closed.set()
            streams = list(self.streams.values())
        for stream in streams:
            stream.close()
        deadline = time.monotonic() + 2
        for stream in streams:
            stream.ended.wait(max(0, deadline - time.monotonic()))
            stream.end()
        self.release()
        deadline = time.monotonic() + self.timeout + 1
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def open_stream(self, peer: int) -> Stream:
        stream = Stream(self, peer)
        with self.lock:
            if older := self.streams.get(peer):
                older.end("it connected afresh")
            self.streams[peer] = stream
            self.events.put(Opened(stream))
            if self.closed.is_set():
                stream.end()
        return stream

    def spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, name="potluck-link", daemon=True)
        with self.lock:
            thread.start()
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]

    def _keep_probing(self, peer: int) -> None:
        probed = -math.inf
        while not self.closed.is_set():
            due = probed + min((time.monotonic() - self._changed) / 10, _SLOWEST_PROBE)
            if peer in self._watched and peer not in self.streams and time.monotonic() >= due:
                probed, answer = time.monotonic(), self.probe(peer)
                with self.lock:
                    if peer not in self.streams:  # Else the answer is already out of date.
                        self.events.put(answer)
                if answer.wants_us and peer in self.wanted and peer not in self.streams:
                    self.hurry()
                    self.connect(peer)
            self.closed.wait(_QUICKEST_PROBE)

    def _watch_silence(self) -> None:
        while not self.closed.wait(min(0.5, self.timeout / 5)):
            for stream in list(self.streams.values()):
                if time.monotonic() - stream.heard > self.timeout:
                    stream.end(f"it was silent for {self.timeout:g} s")
