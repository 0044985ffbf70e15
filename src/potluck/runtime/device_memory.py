"""What one device holds: weights and caches, and an arena for activations that all shapes share."""

from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor

from potluck.backends.interface import Backend
from potluck.compiler.planning.schedule import Memory
from potluck.ir.graph import Weight
from potluck.runtime.host_memory import HostMemory
from potluck.runtime.tensors import DeviceTensor, allocate_tensors, free_tensors, upload
from potluck.waiting import waiting_for


class DeviceMemory:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.tensors: dict[Weight, DeviceTensor] = {}
        self.on_host: dict[Weight, Tensor] = {}  # State that the session's user keeps there, to be streamed.
        self.host = HostMemory(backend)
        # While a call streams, this is told the weights that it has finished reading and writing.
        self.on_finished: Callable[[Sequence[Weight]], None] | None = None
        self.arena: list[Any] = []
        self.arena_sizes: list[int] = []
        self.reserved = 0  # Bytes that the session's user holds, or will, apart from what is loaded.
        self._blocks: list[dict[Weight, int]] = []  # What was loaded for schedules, with each one's bytes.

    @property
    def held_bytes(self) -> int:
        return self.reserved + sum(sum(sizes.values()) for sizes in self._blocks) + sum(self.arena_sizes)

    def bytes_with(self, needs: Sequence[Memory], met: Sequence[Memory]) -> int:
        """What the device would hold after `take(needs)`, at the peak of any of those or of `met`."""
        held = sum(sum(sizes.values()) for sizes in (*self._blocks, self._missing(needs)))
        return self.reserved + held + sum(self.grown(needs)) + max(need.private for need in (*needs, *met))

    def grown(self, needs: Sequence[Memory]) -> list[int]:
        return list(map(max, zip_longest(self.arena_sizes, *(need.blocks for need in needs), fillvalue=0)))

    def take(self, needs: Sequence[Memory]) -> None:
        """Grow the arena, and load the weights that are not here yet."""
        if (sizes := self.grown(needs)) != self.arena_sizes:
            self.drop_arena()
            self.arena.extend(self.backend.allocate(max(size, 1)) for size in sizes)
            self.arena_sizes = sizes
        missing = self._missing(needs)
        for caches, mapped in [(False, False), (False, True), (True, False)]:  # Caches come and go.
            group = [weight for weight in missing if (weight.is_cache, weight.mapped) == (caches, mapped)]
            allocated = allocate_tensors(self.backend, group, mapped=mapped and self.backend.reads_host)
            tensors = dict(zip(group, allocated, strict=True))
            try:
                with waiting_for(f"copying weights to {self.backend.id}"):
                    upload((tensor, weight.load()) for weight, tensor in tensors.items())
            except BaseException:
                free_tensors(tensors.values())
                raise
            blocks: dict[int, dict[Weight, int]] = {}
            for weight, tensor in tensors.items():
                blocks.setdefault(id(tensor.region.block), {})[weight] = missing[weight]
            self._blocks += blocks.values()
            self.tensors |= tensors

    def _missing(self, needs: Sequence[Memory]) -> dict[Weight, int]:
        return {w: size for need in needs for w, size in need.weights.items() if w not in self.tensors}

    def drop_arena(self) -> None:
        self.arena_sizes = []
        while self.arena:
            self.backend.free(self.arena.pop())

    def keep_only(self, wanted: Sequence[Collection[Weight]]) -> None:
        """Free the loaded blocks that hold no weight of any of these collections."""
        for block in [b for b in self._blocks if not any(weight in own for own in wanted for weight in b)]:
            self._blocks = [other for other in self._blocks if other is not block]
            free_tensors([self.tensors.pop(weight) for weight in block])

    def close(self) -> None:
        """Also frees what the session's user holds. CUDA would keep that for as long as anything names it."""
        self.drop_arena()
        free_tensors(self.tensors.values())
        self.tensors, self._blocks = {}, []
        self.host.close()
