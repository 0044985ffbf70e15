"""Record what a function launches as a CUDA graph, and leave torch in order if that fails."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from potluck import torch_private

_RECORDING = threading.RLock()  # torch records one CUDA graph at a time in a process.
_LARGE = 16 << 20


class Pool:
    """A worker's graphs. They run one at a time and keep nothing, so they share their memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.device = stream, stream.device
        self.graphs: dict[torch.cuda.CUDAGraph, Any] = {}  # Each with the handle of its memory.
        self._handle: Any = None
        self._largest = 0  # About the bytes that the graphs hold.
        self._lent = False  # Whether the stream's workspace may lie in another's pool, and keep that alive.

    def record(
        self, launch: Callable[[], None], nbytes: int, others: Sequence["Pool"]
    ) -> torch.cuda.CUDAGraph:
        """The function allocates about `nbytes`, and may branch to the streams of `others`."""
        if self._handle not in self.graphs.values():  # A handle dies with its last graph.
            self._handle = torch.cuda.graph_pool_handle()
        # A first recording takes memory that queued work may still use, and other streams then write to it.
        for pool in (self, *others):
            pool.stream.synchronize()
        with _undisturbed():
            # torch frees a stream's cuBLAS workspace when any graph of that stream ends, though others point
            # to it. So free it now: the graph then takes one from this pool, whose memory outlives it.
            for pool in (self, *others):
                pool._record_nothing()
                pool._lent = pool._lent or pool is not self
            if nbytes > _LARGE:  # A graph cannot reuse what an eager run left in torch's cache.
                torch.cuda.empty_cache()
            try:
                graph = _capture(launch, self._handle)
            except BaseException:
                self._recover()
                raise
        self.graphs[graph], self._largest = self._handle, max(self._largest, nbytes)
        return graph

    def make_room(self, nbytes: int) -> None:
        """For a plain run. It cannot use the graphs' memory, and a plan counts only the larger of the two."""
        if min(nbytes, self._largest) > _LARGE:
            self.stream.synchronize()
            self.close()

    def _recover(self) -> None:
        """After a failure, torch's allocator and its random generator believe that recording goes on."""
        handle, self._handle = self._handle, None
        with contextlib.suppress(RuntimeError):
            torch_private.end_allocating_to_pool(self.device.index, handle)
        self._record_nothing()

    def _record_nothing(self) -> None:
        with torch.cuda.stream(self.stream):
            _capture(torch.empty(1, device=self.device).zero_, None).reset()

    def close(self) -> None:
        """The pool can be used again."""
        self._largest = 0
        while self.graphs:
            self.graphs.popitem()[0].reset()
        with _undisturbed():
            if self._lent:
                self._record_nothing()
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """By other recordings, and by the garbage collector, which could close a program in the middle of one."""
    with _RECORDING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def _capture(launch: Callable[[], object], handle: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=handle, capture_error_mode="thread_local")
    try:
        launch()
    finally:
        graph.capture_end()
    return graph


class Recording:
    """The first run is plain, and compiles what it needs. The second is recorded, unless that fails."""

    def __init__(
        self, pool: Pool, launch: Callable[[], None], nbytes: int, others: Iterable[Pool] = ()
    ) -> None:
        self._pool, self._launch, self._nbytes, self._others = pool, launch, nbytes, tuple(others)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_run = self._failed = False

    def __call__(self) -> None:
        if self._has_run and not self._failed and self._graph not in self._pool.graphs:
            self._record()
        if self._graph is not None:
            self._graph.replay()
            return
        if not self._has_run:
            self._pool.make_room(self._nbytes)
        self._launch()
        self._has_run = True

    def _record(self) -> None:
        self._graph = None
        try:
            self._graph = self._pool.record(self._launch, self._nbytes, self._others)
        except RuntimeError as error:  # Such as an operation that waits for the device.
            self._failed, reason = True, str(error.__context__ or error).splitlines()[0]
            message = f"A split on {self._pool.device} cannot be a CUDA graph, and runs more slowly: {reason}"
            warnings.warn(message, stacklevel=3)

    def close(self) -> None:
        """Once its runs have finished."""
        if self._graph is not None and self._pool.graphs.pop(self._graph, None):
            self._graph.reset()
        self._graph = None
