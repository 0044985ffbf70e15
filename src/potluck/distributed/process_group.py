"""The workers of a run, and the few collectives between them.

The gloo and NCCL groups are made directly, not by `init_process_group`, so
torch.distributed's global state stays the caller's own.
"""

import json
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from potluck import torch_private
from potluck.distributed.first_exchange import first_exchange, within_patience
from potluck.errors import Error
from potluck.storage.encoding import decode, encode

HOST = torch.device("cpu")
LANE_BYTES = 256 << 10  # A smaller tensor is not worth dividing among parallel connections ("lanes").
_TAGS = 1 << 29  # Lower ones are for callers that give their own.
_TASKS = Path("/proc/self/task")


class LinkError(Error):
    """A collective failed, nearly always because another worker did."""


class Transfer(NamedTuple):
    """Messages on their way. The owner of a sum also has the others' `parts`, for `wait` to add up."""

    works: list[Any]
    total: Any = None
    parts: Sequence[torch.Tensor] = ()


class ProcessGroup:
    """One worker's view of all of them. As built here it is alone; `connect` joins the others."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self._name = rank, size, f"Worker {rank}"
        self.wire = HOST  # where a tensor must be for `reduce` and `broadcast`
        self.blocked = 0.0  # seconds spent in collectives
        self.excused = False  # waiting on others or the disk, so that a lack of progress is no fault
        self.busy = False  # excused for work of its own, which will end without the others
        self.ticks = 0  # grows while the worker makes progress, which shows the monitor that it is not stuck
        self.failure: Exception | None = None  # an error of this worker's that the others have yet to hear of
        self._control: Any = None
        self._nccl: Any = None
        self._lanes: list[Any] = []  # without NCCL: gloo groups, each with its own sockets and thread
        self._others = [other for other in range(size) if other != rank]
        self._tags = [0] * size  # Each pair of workers counts the tensors between them.
        self._joining: Any = None  # How this group connected.
        self._subgroups: list[ProcessGroup] = []
        # Room for incoming parts, by dtype and size. Fresh memory would cost a page fault every 4 KiB.
        self._spares: dict[tuple[torch.dtype, int], list[torch.Tensor]] = defaultdict(list)

    def connect(
        self, store: dist.Store, interface: dict[str, str], timeout: float, gpu: str | None, lanes: int = 1
    ) -> None:
        """Join the others over gloo. Gradients and weights go by NCCL on `gpu`, if it works, or by `lanes`.

        Small messages, such as BatchNorm's, use another group, so the two kinds need no common order.
        """
        self._joining, limit = (store, interface, timeout, lanes), timedelta(seconds=timeout)
        self._control = self._gloo("control")
        if gpu is not None and not hasattr(dist, "ProcessGroupNCCL"):
            warnings.warn(
                "This build of torch has no NCCL, which is only for Linux, so gradients go through the host "
                "by gloo, which is slower.",
                stacklevel=2,
            )
        elif gpu is not None:  # NCCL takes its memory at first use, which must not be a backward pass.
            self._try_nccl(dist.PrefixStore("bulk", store), torch.device(gpu), limit)
        if self._nccl is None:
            self.use_the_host()

    def use_the_host(self) -> None:
        """Gradients and weights go by gloo from now on. All workers call this together."""
        *_, lanes = self._joining
        self._lanes, self.wire = [self._gloo(f"lane {lane}") for lane in range(lanes)], HOST

    def _gloo(self, name: str) -> Any:
        (store, interface, timeout, _), earlier = self._joining, _threads()
        backend: Any = dist.ProcessGroupGloo
        with self._blocking():
            options = torch_private.gloo_options(interface, timedelta(seconds=timeout))
            joined = backend(dist.PrefixStore(name, store), self.rank, self.size, options)
        _calm(_threads() - earlier)
        return joined

    def subgroup(self, ranks: range) -> "ProcessGroup":
        """Some of the workers, with connections of their own. Only they call this. `close` ends both."""
        store, interface, timeout, lanes = self._joining
        self._subgroups.append(group := ProcessGroup(ranks.index(self.rank), len(ranks)))
        group._name = self._name
        group.connect(
            dist.PrefixStore(f"{ranks} {len(self._subgroups)}", store), interface, timeout, None, lanes
        )
        return group

    def _try_nccl(self, store: dist.Store, gpu: torch.device, limit: timedelta) -> None:
        """Keep it only if it works for every worker."""
        with self._blocking():
            nccl = dist.ProcessGroupNCCL(store, self.rank, self.size, torch_private.nccl_options(limit))
            trouble = first_exchange(nccl, gpu, self.rank, self.size)
        if trouble := self.share(next(filter(None, self.collect(trouble)), None), 0):
            with self.excuse():
                within_patience(nccl.abort)
            warnings.warn(
                f"NCCL {trouble} at its first exchange, so gradients go through the host by gloo, which is "
                "slower. Between consumer cards, setting NCCL_P2P_DISABLE=1 often mends NCCL.",
                stacklevel=2,
            )
        else:
            self._nccl, self.wire = nccl, gpu

    @property
    def connected(self) -> bool:
        return self._control is not None

    def close(self, cleanly: bool) -> None:
        if self._nccl is not None:
            self._nccl.shutdown() if cleanly else self._nccl.abort()
        self._control, self._nccl, self._lanes, self._joining = None, None, [], None
        while self._subgroups:
            self._subgroups.pop().close(cleanly)

    def fill_rows(self, rows: Sequence[torch.Tensor]) -> None:
        """Send this worker's row, on the host, to all the others, and receive theirs.

        Direct messages take one hop, where gloo's own all-gather takes a ring of them and a thread.
        """
        with self._blocking():
            works = [self._control.recv([rows[rank]], rank, 0) for rank in self._others]
            works += [self._control.send([rows[self.rank]], rank, 0) for rank in self._others]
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
        self._send(state, self._others)
        return state

    def collect(self, state: Any) -> list[Any]:
        """Every worker's nested state on rank 0, by rank, and nothing elsewhere.

        A worker whose state cannot be encoded gives None, and raises the TypeError itself.
        """
        if self.rank == 0:
            return [state, *map(self._receive, range(1, self.size))]
        try:
            self._send(state, [0])
        except TypeError:
            self._send(None, [0])
            raise
        return []

    def reduce(self, tensor: torch.Tensor, owner: int, among: Sequence[int] = ()) -> Transfer:
        """Start summing a flat tensor into the owner's. Pass the result to `wait`.

        Without NCCL, it may be `among` only some ranks, and only those call this.
        """
        tensor = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
        if self.wire != HOST:
            with self._blocking():
                return Transfer([self._nccl.reduce(tensor, owner)])
        # gloo's own reduce takes three times as long as sending each part straight to the owner.
        if self.rank != owner:
            return self.post("send", tensor, owner)
        spares, others = self._spares[tensor.dtype, len(tensor)], self._others_of(among)
        parts = [spares.pop() if spares else torch.empty_like(tensor) for _ in others]
        pairs = zip(parts, others, strict=True)
        return Transfer(
            [w for part, rank in pairs for w in self.post("recv", part, rank).works], tensor, parts
        )

    def broadcast(self, tensor: torch.Tensor, owner: int, among: Sequence[int] = ()) -> Transfer:
        """Start copying the owner's flat tensor into the others'."""
        if self.wire != HOST:
            with self._blocking():
                return Transfer([self._nccl.broadcast(tensor.view(torch.uint8), owner)])
        if self.rank != owner:
            return self.post("recv", tensor, owner)
        return Transfer([w for rank in self._others_of(among) for w in self.post("send", tensor, rank).works])

    def _others_of(self, among: Sequence[int]) -> list[int]:
        return [rank for rank in among or self._others if rank != self.rank]

    def post(self, verb: str, tensor: torch.Tensor, rank: int, tag: int | None = None) -> Transfer:
        """Start to "send" or "recv" a contiguous tensor on the host, a piece in each lane.

        Without a tag, both sides must post their tensors in the same order.
        """
        if tag is None:
            self._tags[rank] = (self._tags[rank] + 1) % _TAGS
            tag = _TAGS + self._tags[rank]
        if not tensor.numel():
            return Transfer([])
        flat = _flat(tensor)
        pieces = flat.chunk(len(self._lanes)) if flat.nbytes >= LANE_BYTES else [flat]
        with self._blocking():
            pairs = zip(self._lanes, pieces, strict=False)
            return Transfer([getattr(lane, verb)([piece], rank, tag) for lane, piece in pairs])

    def wait(self, transfers: Iterable[Transfer]) -> None:
        with self._blocking():
            for works, total, parts in transfers:
                for work in works:
                    work.wait()
                for part in parts:  # in the order of ranks, so that a run repeats
                    total.add_(part)
                    self._spares[part.dtype, len(part)].append(part)
                self.ticks += 1
            if self.wire != HOST:  # NCCL's wait holds up only the stream
                torch.cuda.current_stream(self.wire).synchronize()

    def tick(self) -> None:
        self.ticks += 1

    @contextmanager
    def excuse(self, busy: bool = True) -> Iterator[None]:
        """However long this takes, the worker is not frozen. If it is not `busy`, it waits for others."""
        self.busy, self.excused = busy, True
        try:
            yield
        finally:
            self.ticks += 1
            self.excused = self.busy = False

    @contextmanager
    def _blocking(self) -> Iterator[None]:
        began = time.perf_counter()
        self.excused = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise LinkError(f"{self._name} lost touch with another worker: {error}") from error
        finally:
            self.ticks += 1
            self.excused = False
            self.blocked += time.perf_counter() - began

    def _send(self, state: Any, ranks: list[int]) -> None:
        """Its tensors follow one by one, straight from their memory."""
        if ranks:
            tree, tensors = encode(state)
            kinds = {name: (str(t.dtype).removeprefix("torch."), t.shape) for name, t in tensors.items()}
            text = torch.frombuffer(bytearray(json.dumps([tree, kinds]).encode()), dtype=torch.uint8)
            with self._blocking():
                for part in (torch.tensor([len(text)], device=HOST), text, *tensors.values()):
                    for work in [self._control.send([_flat(part)], r, 0) for r in ranks if part.numel()]:
                        work.wait()

    def _receive(self, source: int) -> Any:
        def received(dtype: str, shape: Sequence[int]) -> torch.Tensor:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=HOST)
            if tensor.numel():
                with self._blocking():
                    self._control.recv([_flat(tensor)], source, 0).wait()
            return tensor

        tree, kinds = json.loads(received("uint8", received("int64", [1]).tolist()).numpy().tobytes())
        return decode(tree, {name: received(*kind) for name, kind in kinds.items()})


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's bytes."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _threads() -> set[str]:
    return set(os.listdir(_TASKS)) if _TASKS.is_dir() else set()


def _calm(threads: set[str]) -> None:
    """Keep gloo's socket threads from preempting the worker.

    Woken while the worker holds a connection's lock, such a thread takes its core and spins on that lock for
    a whole time slice. With no core to spare, that makes a small message about nine times slower.
    """
    for thread in threads:
        with suppress(OSError):
            if (_TASKS / thread / "comm").read_text().startswith("gloo_tcp"):
                os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
