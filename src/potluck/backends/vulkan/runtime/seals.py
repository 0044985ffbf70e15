"""Proof that a submission ran to its end.

After a reset, a driver may report work as done that it threw away, and memory still holds the results of an
earlier call. So the last command of a submission writes its ticket to host memory, where a wait looks for it.
"""

import threading
from collections import deque
from typing import Any

from potluck.devices.vulkan.api import Commands

_WORDS = 1024  # More than the submissions that can be in flight.
SEAL_BYTES = 4 * _WORDS


class Seals:
    def __init__(self, call: Commands, buffer: Any) -> None:
        self._call, self._handle, self._words = call, buffer.handle, buffer.host.view("uint32")
        self._words[:] = 0
        self._expected: deque[int] = deque()  # Tickets, in order.
        self._lock = threading.Lock()

    def write(self, commands: int, ticket: int) -> None:
        self._call.vkCmdFillBuffer(commands, self._handle, ticket % _WORDS * 4, 4, ticket % (1 << 32))
        self._expected.append(ticket)

    def are_whole(self, ticket: int) -> bool:
        """Whether all seals up to that ticket have arrived. A missing one is missed by every later call."""
        with self._lock:
            while self._expected and (oldest := self._expected[0]) <= ticket:
                if self._words[oldest % _WORDS] != oldest % (1 << 32):
                    return False
                self._expected.popleft()
        return True
