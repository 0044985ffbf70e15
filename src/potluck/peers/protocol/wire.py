"""The wire format: messages, cut into chunks. Nothing here trusts what it reads.

A message is a 28-byte header, a JSON object (which may be absent), and a payload of raw bytes. It travels
as one or more chunks, and no chunk holds parts of two messages. An empty chunk is a heartbeat.
"""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import torch

PROTOCOL = 2  # In 1, an update's y followed its x within a block.
CHUNK = 2**20
MAX_FIELDS = 2**24  # Bytes of JSON: enough to describe a model with 30,000 tensors.
_MAGIC = b"PL"
_NOTHING = np.empty(0, np.uint8)
_HEADER = struct.Struct("<2sBBIQIQ")  # magic, protocol, kind, sequence, step, JSON bytes, payload bytes


class BadMessage(Exception):
    """The other end broke the protocol. The text completes "Dropped the link to NAME: ..."."""


class Incompatible(BadMessage):
    """The other end has another protocol version, other settings, or another model."""

    def __init__(self, text: str, backed: bool = False) -> None:
        super().__init__(text)
        self.backed = backed  # Some third peer agrees with the other end.


def other_protocol(version: int) -> Incompatible:
    place = "there" if version < PROTOCOL else "here"
    return Incompatible(
        f"the protocol version is {version} there and {PROTOCOL} here, so upgrade potluck {place}"
    )


class Kind(IntEnum):
    HELLO = 1  # Settings, layout and progress.
    FETCH = 2  # Asks for STATE.
    STATE = 3  # The sender's step and weights.
    OFFER = 4  # The first step at which the sender can use this edge, and a mixing weight.
    UPDATE = 5  # One round's x and y.
    NEWS = 6  # Flooded facts about peers: their sample counts and their last edges.
    SUM = 7  # The weights summed over a subtree.
    HAVE = 8  # The sender holds the final average.
    WANT = 9  # Asks for AVERAGE.
    AVERAGE = 10
    BYE = 11


def _no_bytes() -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class Message:
    kind: Kind
    step: int = 0
    fields: dict[str, Any] = field(default_factory=dict)
    payload: torch.Tensor = field(default_factory=_no_bytes)  # uint8, on the CPU

    def get(self, name: str, kind: type) -> Any:
        """A field that the sender must have given, with exactly this type."""
        if type(self.fields.get(name)) is not kind:
            raise BadMessage(f"its {self.kind.name} message has no valid {name!r}")
        return self.fields[name]


@dataclass(frozen=True)
class Frame:
    """A message that is ready to send."""

    head: bytes
    payload: memoryview

    def __len__(self) -> int:
        return len(self.head) + len(self.payload)

    def chunks(self) -> Iterator[bytes]:
        whole, rest = divmod(len(self.head), CHUNK)
        for start in range(0, whole * CHUNK, CHUNK):
            yield self.head[start : start + CHUNK]
        if rest:
            yield self.head[-rest:] + self.payload[: CHUNK - rest]
        for start in range(-rest % CHUNK, len(self.payload), CHUNK):
            yield bytes(self.payload[start : start + CHUNK])


def frame(message: Message, sequence: int) -> Frame:
    """`message`, as number `sequence` (from 0) in one direction of a connection."""
    text = json.dumps(message.fields, separators=(",", ":")).encode() if message.fields else b""
    payload = message.payload.numpy().data
    header = _HEADER.pack(
        _MAGIC, PROTOCOL, message.kind, sequence % 2**32, message.step, len(text), len(payload)
    )
    return Frame(header + text, payload)


class Parser:
    """Rebuilds the messages of one direction of a connection. Payloads may hold up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sequence = 0
        self._header: tuple[Kind, int] | None = None
        self._text = bytearray()
        self._text_size = 0
        self._payload = _NOTHING
        self._filled = 0

    @property
    def midway(self) -> bool:
        return self._header is not None

    def feed(self, chunk: bytes | memoryview) -> Message | None:
        """Take one chunk, and return the message that it completes, if any."""
        if not len(chunk):
            if self.midway:
                raise BadMessage("it sent a truncated message")
            return None
        data = memoryview(chunk)
        if self._header is None:
            self._header = self._begin(data)
            data = data[_HEADER.size :]
        due = self._text_size - len(self._text)
        self._text += data[:due]
        data = data[due:]
        if self._filled + len(data) > len(self._payload):
            raise BadMessage("it sent an oversized message: more bytes than its header announced")
        self._payload.data[self._filled : self._filled + len(data)] = data
        self._filled += len(data)
        if len(self._text) < self._text_size or self._filled < len(self._payload):
            return None
        message = Message(*self._header, _fields(self._text), torch.from_numpy(self._payload))
        self._header, self._payload = None, _NOTHING
        return message

    def _begin(self, data: memoryview) -> tuple[Kind, int]:
        # The first three bytes keep their meaning in every version.
        if len(data) >= 3 and data[:2] == _MAGIC and data[2] != PROTOCOL:
            raise other_protocol(data[2])
        if len(data) < _HEADER.size:
            raise BadMessage("it sent a truncated message")
        magic, _, kind, sequence, step, text_size, size = _HEADER.unpack_from(data)
        if magic != _MAGIC or not Kind.HELLO <= kind <= Kind.BYE:
            raise BadMessage("it sent something that is not a potluck message")
        if sequence != self._sequence % 2**32:
            raise BadMessage(f"it repeated or skipped a message: number {sequence} came for {self._sequence}")
        if text_size > MAX_FIELDS or size > self._limit:
            raise BadMessage(f"it sent an oversized message of {text_size + size:,} bytes")
        self._sequence += 1
        self._text, self._text_size = bytearray(), text_size
        self._payload, self._filled = np.empty(size, np.uint8), 0
        return Kind(kind), step


def _fields(text: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(text.decode()) if text else {}
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise BadMessage("it sent a message whose fields are not a JSON object")
    return fields
