"""Copies between tensors on the host and memory on the device.

Most pass through a ring of mapped memory, a chunk at a time, so that the host fills one chunk while the
device drains another. A large download lands straight in the tensor that the caller gets, when there is room
in the pinned arena; it holds its place until that tensor is collected.
"""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from potluck.backends.vulkan.compiler.dispatch import CODES
from potluck.backends.vulkan.runtime.device import Buffer, VulkanDevice
from potluck.errors import Error
from potluck.weights.mappings import address_of

RING_BYTES, CHUNK_BYTES = 32 << 20, 8 << 20
PINNED_BYTES, LARGE_BYTES = 128 << 20, 1 << 20
_ALIGNMENT = 256


class BadIndex(Error, IndexError):
    """An operation met an index outside its tensor. torch raises `IndexError` there."""


@dataclass(eq=False)
class _Flight:
    """A queued copy, and its place in the ring. A download still has to go from there to `target`."""

    ticket: int
    start: int
    nbytes: int
    target: torch.Tensor | None = None
    held: torch.Tensor | None = None  # Pinned memory, which must not be handed out again meanwhile.
    landed: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Transfers:
    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self._ring = device.allocate_mapped(RING_BYTES + _ALIGNMENT)
        self._bytes = torch.from_numpy(self._ring.host)
        self._pointer = self._bytes.data_ptr()
        self._head = 0  # Bytes ever taken from the ring.
        self._flights: deque[_Flight] = deque()
        self._leases: dict[int, int] = {}  # Start and end of each live tensor in the pinned arena.
        # Shaders report a bad index or a division by zero in the word after the ring.
        self.fault_address = self._ring.address + RING_BYTES
        self._fault = self._ring.host[RING_BYTES : RING_BYTES + 4].view("uint32")
        self._fault[0] = 0
        self._fault_lock, self._closed = threading.Lock(), False
        self.watched: set[Transfers] = set()  # Of the workers whose results this one reads.

    @cached_property
    def arena(self) -> Buffer | None:
        return self._device.pin(PINNED_BYTES)

    def pinned(self, nbytes: int) -> torch.Tensor | None:
        """Bytes that the device copies directly, if there is room."""
        start = 0
        for taken, end in sorted(self._leases.copy().items()):
            if taken - start >= nbytes:
                break
            start = end
        if start + nbytes > PINNED_BYTES or self.arena is None:
            return None
        self._leases[start] = start + _aligned(nbytes)
        piece = self.arena.host[start : start + nbytes]
        weakref.finalize(piece, self._leases.pop, start)
        return torch.from_numpy(piece)

    def upload(self, buffer: Buffer, offset: int, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        if not tensor.nbytes:
            return
        if self._leases and self.arena and tensor.is_contiguous():
            start = address_of(tensor) - self.arena.host.ctypes.data
            if 0 <= start < PINNED_BYTES:
                ticket = self._device.copy(self.arena, start, buffer, offset, tensor.nbytes)
                self._flights.append(_Flight(ticket, self._take(0), 0, held=tensor))
                return
        if tensor.nbytes > CHUNK_BYTES:
            tensor = tensor.view(-1) if tensor.is_contiguous() else tensor.squeeze()
            rows = max(1, CHUNK_BYTES // tensor[0].nbytes)
            for piece in tensor.split(rows):
                self.upload(buffer, offset, piece)
                self._device.submit()
                offset += piece.nbytes
            return
        start = self._take(tensor.nbytes)
        # Some of autograd's zeros have no memory, and so a null address.
        plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and address_of(tensor)
        if tensor.nbytes < LARGE_BYTES and plain:
            ctypes.memmove(self._pointer + start % RING_BYTES, address_of(tensor), tensor.nbytes)
        else:
            self._window(start, tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        ticket = self._device.copy(self._ring, start % RING_BYTES, buffer, offset, tensor.nbytes)
        self._flights.append(_Flight(ticket, start, tensor.nbytes))

    def download(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], torch.Tensor]:
        """Queue a copy. The function returned waits for it, and gives its bytes."""
        flights = []
        result = self.pinned(nbytes) if nbytes >= LARGE_BYTES else None
        if result is not None and self.arena:
            start = self._take(0)
            self._device.copy(
                buffer, offset, self.arena, result.data_ptr() - self.arena.host.ctypes.data, nbytes
            )
            flights.append(_Flight(self._device.submit(), start, 0, held=result))
            self._flights.append(flights[-1])
        else:
            result = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            for done in range(0, nbytes, CHUNK_BYTES):
                target = result[done : done + CHUNK_BYTES] if nbytes > CHUNK_BYTES else result
                start = self._take(target.nbytes)
                self._device.copy(buffer, offset + done, self._ring, start % RING_BYTES, target.nbytes)
                flights.append(_Flight(self._device.submit(), start, target.nbytes, target))
                self._flights.append(flights[-1])

        def arrive() -> torch.Tensor:
            for flight in flights:
                self._land(flight)
            self.check()
            return result

        return arrive

    def _window(self, start: int, nbytes: int) -> torch.Tensor:
        return self._bytes[start % RING_BYTES : start % RING_BYTES + nbytes]

    def _take(self, nbytes: int) -> int:
        """A place in the ring, once the oldest copies have left it."""
        if self._head % RING_BYTES + nbytes > RING_BYTES:
            self._head += -self._head % RING_BYTES
        start, flights = self._head, self._flights
        self._head += _aligned(nbytes)
        while flights and (
            flights[0].landed or flights[0].start < self._head - RING_BYTES or len(flights) > 256
        ):
            self._retire()
        return start

    def _retire(self) -> None:
        if self._flights[0].ticket > self._device.submitted:
            self._device.submit()
        self._land(self._flights[0])
        self._flights.popleft()

    def _land(self, flight: _Flight) -> None:
        with flight.lock:
            if not flight.landed:
                if self._closed:
                    raise Error(
                        f"{self._device.name} was lost before this result arrived. Make a new program."
                    )
                self._device.wait(flight.ticket)
                if flight.target is not None and flight.nbytes < LARGE_BYTES:  # Not worth torch's threads.
                    ctypes.memmove(
                        flight.target.data_ptr(), self._pointer + flight.start % RING_BYTES, flight.nbytes
                    )
                elif flight.target is not None:
                    with (
                        torch.inference_mode()
                    ):  # The target may have been made in that mode, in another thread.
                        flight.target.copy_(self._window(flight.start, flight.nbytes))
                flight.landed, flight.target, flight.held = True, None, None

    def drain(self) -> None:
        """Wait for everything queued."""
        self._device.wait(self._device.submit())
        while self._flights:
            self._retire()

    def check(self) -> None:
        """Raise what shaders have reported since the last time, here or wherever their inputs came from."""
        workers = [self]
        for worker in workers:
            workers += [other for other in worker.watched if other not in workers]
        errors = [error for worker in workers if (error := worker._take_fault())]
        if errors:
            raise errors[0]

    def _take_fault(self) -> Error | None:
        with self._fault_lock:
            fault = int(self._fault[0])
            if not fault:
                return None
            if not self._closed:  # Work that is still queued would report the same call again.
                self._device.wait(self._device.submitted)
            self._fault[0] = 0
        if fault == CODES["FAULT_DIVISION"]:
            return Error(f"An integer was divided by zero on {self._device.name}. Check the model's inputs.")
        return BadIndex(
            f"An index was out of range on {self._device.name}. Check that token ids are below the "
            "vocabulary's size, and that the input is no longer than the model's context."
        )

    def close(self) -> None:
        """Let go of mapped memory before it vanishes. Results that have landed can still be collected."""
        with self._fault_lock:
            self._closed, self._fault = True, self._fault.copy()


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
