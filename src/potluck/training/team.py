"""The workers of a run, and the few collectives between them.

The process groups are private objects, so torch.distributed's global state stays the caller's own.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from potluck.errors import Error
from potluck.training.encoding import from_bytes, to_bytes

HOST = torch.device("cpu")


class LinkError(Error):
    """A collective failed, nearly always because another worker did."""


class Team:
    """One worker's view of all of them. As built here it is alone; `connect` joins the others."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.wire = HOST  # where a tensor must be for `reduce` and `broadcast`
        self.blocked = 0.0  # seconds spent in collectives
        self.excused = False  # held up by something other than this worker's own computing
        self.ticks = 0  # grows while the worker makes progress
        self._control: Any = None
        self._bulk: Any = None

    def connect(self, store: dist.Store, interface: dict[str, str], timeout: float, gpu: str | None) -> None:
        """Join the others over gloo, and move gradients and weights by NCCL if `gpu` is given.

        There are two groups so that BatchNorm's messages need no fixed order among the gradients'.
        """
        limit = timedelta(seconds=timeout)

        def gloo(name: str) -> Any:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(**interface)]  # type: ignore[attr-defined]
            options._timeout = limit
            return dist.ProcessGroupGloo(dist.PrefixStore(name, store), self.rank, self.size, options)  # type: ignore[call-overload,arg-type]

        with self._blocking():
            self._control = gloo("control")
            if gpu is None:
                self._bulk = gloo("bulk")
            else:
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = limit
                self._bulk = dist.ProcessGroupNCCL(
                    dist.PrefixStore("bulk", store), self.rank, self.size, options
                )
                self.wire = torch.device(gpu)

    @property
    def connected(self) -> bool:
        return self._control is not None

    def close(self, cleanly: bool) -> None:
        if self._bulk is not None and self.wire != HOST:
            self._bulk.shutdown() if cleanly else self._bulk.abort()
        self._control = self._bulk = None

    def fill_rows(self, rows: Sequence[torch.Tensor]) -> None:
        """Send this worker's row, on the host, to all the others, and receive theirs.

        Direct messages take one hop, where gloo's own all-gather takes a ring of them and a thread.
        """
        others = [rank for rank in range(self.size) if rank != self.rank]
        with self._blocking():
            works = [self._control.recv([rows[rank]], rank, 0) for rank in others]
            works += [self._control.send([rows[self.rank]], rank, 0) for rank in others]
            for work in works:
                work.wait()

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every worker's numbers, by rank."""
        if self.size == 1:
            return [list(values)]
        rows = torch.tensor([values] * self.size, dtype=torch.float64, device=HOST)
        self.fill_rows(rows.unbind())
        return rows.tolist()

    def share(self, state: Any, source: int) -> Any:
        """`source`'s nested state, on every worker."""
        if self.rank != source:
            return self._receive(source)
        self._send(state, [rank for rank in range(self.size) if rank != source])
        return state

    def collect(self, state: Any) -> list[Any]:
        """Every worker's nested state on rank 0, by rank, and nothing elsewhere."""
        if self.rank == 0:
            return [state, *map(self._receive, range(1, self.size))]
        self._send(state, [0])
        return []

    def reduce(self, tensor: torch.Tensor, owner: int) -> Any:
        """Start summing into the owner's tensor. The others' are spoiled. Pass the result to `wait`."""
        options = dist.ReduceOptions()
        options.rootRank = owner
        with self._blocking():
            return self._bulk.reduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor], options)

    def broadcast(self, tensor: torch.Tensor, owner: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = owner
        with self._blocking():
            return self._bulk.broadcast([tensor.view(torch.uint8)], options)

    def wait(self, works: Iterable[Any]) -> None:
        with self._blocking():
            for work in works:
                work.wait()
            if self.wire != HOST:  # NCCL's wait holds up only the stream
                torch.cuda.current_stream(self.wire).synchronize()

    @contextmanager
    def excuse(self) -> Iterator[None]:
        """However long this takes, the worker is not frozen."""
        self.excused = True
        try:
            yield
        finally:
            self.ticks += 1
            self.excused = False

    @contextmanager
    def _blocking(self) -> Iterator[None]:
        began = time.perf_counter()
        self.excused = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise LinkError(f"Worker {self.rank} lost touch with another worker: {error}") from error
        finally:
            self.ticks += 1
            self.excused = False
            self.blocked += time.perf_counter() - began

    def _send(self, state: Any, ranks: list[int]) -> None:
        if ranks:
            message = torch.frombuffer(bytearray(to_bytes(state)), dtype=torch.uint8)
            parts = (torch.tensor([len(message)], device=HOST), message)
            with self._blocking():
                for part in parts:
                    for work in [self._control.send([part], rank, 0) for rank in ranks]:
                        work.wait()

    def _receive(self, source: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device=HOST)
        with self._blocking():
            self._control.recv([length], source, 0).wait()
            message = torch.empty(int(length), dtype=torch.uint8, device=HOST)
            self._control.recv([message], source, 0).wait()
        return from_bytes(message.numpy().tobytes())
