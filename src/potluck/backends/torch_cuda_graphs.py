"""Record what a function launches as a CUDA graph, and leave torch in order if that fails."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

_RECORDING = threading.Lock()  # torch records one CUDA graph at a time in a process.
_LARGE = 16 << 20


class Pool:
    """A worker's graphs. They run one at a time and keep nothing, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: dict[torch.cuda.CUDAGraph, Any] = {}  # Each with the handle of its memory.
        self._handle: Any = None

    def record(self, launch: Callable[[], None], nbytes: int) -> torch.cuda.CUDAGraph:
        """On the current stream. `nbytes` is about what the function allocates."""
        if self._handle not in self.graphs.values():  # A handle dies with its last graph.
            self._handle = torch.cuda.graph_pool_handle()
        with _RECORDING:
            if nbytes > _LARGE:  # A graph cannot reuse what an eager run left in torch's cache.
                torch.cuda.empty_cache()
            try:
                graph = _capture(launch, self._handle)
            except BaseException:
                self._recover()
                raise
        self.graphs[graph] = self._handle
        return graph

    def _recover(self) -> None:
        """After a failure, torch's allocator and its random generator believe that recording goes on."""
        handle, self._handle = self._handle, None
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self.device.index, handle)
        flag = torch.empty(1, device=self.device)
        _capture(flag.zero_, None).reset()

    def close(self) -> None:
        while self.graphs:
            self.graphs.popitem()[0].reset()
        with _RECORDING:
            torch.cuda.empty_cache()


def _capture(launch: Callable[[], object], handle: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=handle, capture_error_mode="thread_local")
    try:
        launch()
    finally:
        graph.capture_end()
    return graph


class Recording:
    """Recorded after the first run, when the inputs hold real data: a stray index would end the process."""

    def __init__(self, pool: Pool, launch: Callable[[], None], nbytes: int) -> None:
        self._pool, self._launch, self._nbytes = pool, launch, nbytes
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tried = False

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
            return
        self._launch()
        if not self._tried:
            self._tried = True
            try:
                self._graph = self._pool.record(self._launch, self._nbytes)
            except RuntimeError as error:  # Such as an operation that waits for the device.
                reason = str(error.__context__ or error).splitlines()[0]
                message = (
                    f"A split on {self._pool.device} cannot be a CUDA graph, and runs more slowly: {reason}"
                )
                warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        """Once its runs have finished."""
        if self._graph is not None and self._pool.graphs.pop(self._graph, None):
            self._graph.reset()
        self._graph = None
