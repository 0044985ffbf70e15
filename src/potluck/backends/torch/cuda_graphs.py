"""Record what a function launches as a CUDA graph, and leave torch in order if that fails."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from potluck import torch_private

_RECORDING = threading.RLock()  # torch records one CUDA graph at a time in a process.
_LARGE = 16 << 20
# For what lies outside a run's segment: small tensors, and cuBLAS's workspaces, of up to 32 MiB a stream.
_APART = 128 << 20


def segment_bytes(planned: int) -> int:
    """What a run takes from torch's allocator in one piece, of all that is planned for it.

    Left alone, the allocator gives each large tensor a segment of just its size, and never joins two. Their
    gaps have come to half of a step's peak. Within one segment, neighbouring gaps join.
    """
    return planned - min(_APART, planned // 5)


def planned_bytes(segment: int) -> int:
    """What to plan for a run whose segment must have this size.

    >>> [segment_bytes(planned_bytes(mib << 20)) >> 20 for mib in (20, 512, 4000)]
    [20, 512, 4000]
    """
    return segment + min(_APART, segment // 4)


class Pool:
    """A worker's graphs. They run one at a time and keep nothing, so they share their memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.device = stream, stream.device
        self.graphs: dict[torch.cuda.CUDAGraph, Any] = {}  # Each with the handle of its memory.
        self._handle: Any = None
        self._held = 0  # About the bytes that the graphs hold, if that is large.
        self._needs: dict[Recording, int] = {}  # The bytes of each, whether it is recorded yet or not.
        self._lent = False  # Whether the stream's workspace may lie in another's pool, and keep that alive.

    def record(
        self, launch: Callable[[], None], nbytes: int, others: Sequence["Pool"]
    ) -> torch.cuda.CUDAGraph:
        """The function allocates about `nbytes`, and may branch to the streams of `others`."""
        # A first recording takes memory that queued work may still use, and other streams then write to it.
        for pool in (self, *others):
            pool.stream.synchronize()
        if 0 < self._held < nbytes and not others:  # The graphs' segment cannot grow.
            self.close()
        if self._handle not in self.graphs.values():  # A handle dies with its last graph.
            self._handle, self._held = torch.cuda.graph_pool_handle(), 0
        segment = 0  # The first large graph takes one that will hold any of the worker's.
        if nbytes > _LARGE and not (self._held or others):
            segment = nbytes = max(self._needs.values())
        with _undisturbed():
            # torch frees a stream's cuBLAS workspace when any graph of that stream ends, though others point
            # to it. So free it now: the graph then takes one from this pool, whose memory outlives it.
            for pool in (self, *others):
                pool._record_nothing()
                pool._lent = pool._lent or pool is not self
            give_back(nbytes)  # A graph cannot reuse what an eager run left in torch's cache.
            try:
                graph = _capture(partial(self._in_one_segment, launch, segment), self._handle)
            except BaseException:
                self._recover()
                raise
        self.graphs[graph] = self._handle
        if nbytes > _LARGE:
            self._held = max(self._held, nbytes)
        return graph

    def run_plainly(self, launch: Callable[[], None], nbytes: int, alone: bool) -> None:
        """A plain run cannot use the graphs' memory, and a plan counts only the larger of the two."""
        if nbytes <= _LARGE:
            return launch()
        self.stream.synchronize()
        if self._held:
            self.close()
        if not alone:
            return launch()
        give_back(nbytes)
        self._use_cublas()  # It keeps its workspaces, and so would keep all of a segment that they lay in.
        try:
            self._in_one_segment(launch, nbytes)
        finally:
            self.stream.synchronize()
            give_back(nbytes)

    def open_libraries(self) -> None:
        """Each thread has its own handles of cuBLAS and cuDNN, and cannot make them while it records."""
        with torch.cuda.stream(self.stream):
            self._use_cublas()
            one = torch.ones(1, dtype=torch.float32, device=self.device)
            torch.nn.functional.batch_norm(one.view(1, 1, 1, 1), one, one, one, one)

    def _use_cublas(self) -> None:
        square = torch.zeros(16, 16, dtype=torch.float32, device=self.device)
        torch.addmm(square[0], square @ square, square)

    def _in_one_segment(self, launch: Callable[[], None], nbytes: int) -> None:
        if nbytes:
            with contextlib.suppress(torch.OutOfMemoryError):  # The run itself may need less.
                torch.empty(segment_bytes(nbytes), dtype=torch.uint8, device=self.device)
        launch()

    def expect(self, recording: "Recording", nbytes: int) -> None:
        self._needs[recording] = nbytes

    def forget(self, recording: "Recording", graph: torch.cuda.CUDAGraph | None) -> None:
        """Once its runs have finished. No plan counts its memory any longer."""
        self._needs.pop(recording, None)
        if graph is not None and self.graphs.pop(graph, None):
            graph.reset()
        if self._held > max(self._needs.values(), default=0):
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
        self._held = 0
        while self.graphs:
            self.graphs.popitem()[0].reset()
        with _undisturbed():
            if self._lent:
                self._record_nothing()
            torch.cuda.empty_cache()


def give_back(nbytes: int) -> None:
    """Empty torch's cache, if that is worthwhile for so many bytes. A limit counts what lies there."""
    if nbytes > _LARGE:
        with _undisturbed():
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
        self._first_thread: threading.Thread | None = None  # To have run it.
        self._failed = False
        pool.expect(self, nbytes)

    def __call__(self) -> None:
        if self._first_thread and not self._failed and self._graph not in self._pool.graphs:
            self._record()
        if self._graph is not None:
            self._graph.replay()
        elif self._first_thread:
            self._launch()
        else:
            self._pool.run_plainly(self._launch, self._nbytes, alone=not self._others)
            self._first_thread = threading.current_thread()

    def _record(self) -> None:
        self._graph = None
        if threading.current_thread() is not self._first_thread:
            for pool in (self._pool, *self._others):
                pool.open_libraries()
        try:
            self._graph = self._pool.record(self._launch, self._nbytes, self._others)
        except RuntimeError as error:  # Such as an operation that waits for the device.
            self._failed, reason = True, str(error.__context__ or error).splitlines()[0]
            message = f"A split on {self._pool.device} cannot be a CUDA graph, and runs more slowly: {reason}"
            warnings.warn(message, stacklevel=3)

    def close(self) -> None:
        """Once its runs have finished."""
        self._pool.forget(self, self._graph)
        self._graph = None
