"""A worker process: takes its orders, runs the loop, and keeps the caller informed."""

import builtins
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from potluck.compiler.trace.export import CaptureError
from potluck.devices.eager import torch_device
from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.distributed.shared_pickle import unpack
from potluck.errors import Error
from potluck.storage.encoding import to_bytes
from potluck.training.parallel.data_parallel import train_worker
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.records import StepRecord
from potluck.training.step import TrainingStep

HEARTBEAT_SECONDS = 0.1
_NEVER = 30 * 24 * 3600.0  # the caller watches for frozen workers, so collectives need not give up


@dataclass(frozen=True)
class Numerics:
    """The caller's global switches that change what torch computes."""

    dtype: torch.dtype
    precisions: tuple[str, ...]
    deterministic: tuple[bool, bool]
    cudnn: tuple[bool, bool, bool]
    default_device: bool  # whether one is set, so that the model may count on new tensors landing beside it

    @staticmethod
    def _backends() -> list[Any]:
        backends: Any = torch.backends
        return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]

    @classmethod
    def current(cls) -> "Numerics":
        cudnn = torch.backends.cudnn
        return cls(
            torch.get_default_dtype(),
            tuple(backend.fp32_precision for backend in cls._backends()),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            torch.get_default_device().type != "cpu",
        )

    def apply(self, device: torch.device) -> None:
        if self.default_device and device.type != "cpu":
            torch.set_default_device(device)
        torch.set_default_dtype(self.dtype)
        if self.precisions != self.current().precisions:
            matmul, conv = self.precisions[:2]
            # torch refuses to read its older switches while they disagree with the newer ones.
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = (
                matmul == "tf32",
                conv == "tf32",
            )
            for backend, precision in zip(self._backends(), self.precisions, strict=True):
                backend.fp32_precision = precision
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        cudnn = torch.backends.cudnn
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = self.cudnn


@dataclass(frozen=True)
class Orders:
    layout: WorkerLayout
    task: int  # a shared pickle's file descriptor
    start: int  # the same, of a checkpoint's state or an empty one
    store: str  # the file through which the workers find each other
    threads: int
    numerics: Numerics
    argv: list[str]
    lockstep: bool  # wait for the caller's word after each step


@dataclass(frozen=True)
class Failure:
    kind: str  # the nearest built-in exception class
    message: str
    trace: str
    ours: bool  # a potluck.Error, whose message says it all
    secondhand: bool  # another worker's fault
    uncapturable: bool


class _Line:
    """The worker's end of its channel. A thread listens, and beats while the process lives."""

    def __init__(self, channel: Connection, orders: Orders, group: ProcessGroup) -> None:
        self._channel, self._orders, self._group = channel, orders, group
        self._sending = threading.RLock()
        self._words: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stop = False
        self._records: list[StepRecord] = []  # sent with the next message, to spare the caller's core
        self.step: TrainingStep | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, body: Any) -> None:
        with self._sending:
            if count := len(self._records):
                self._channel.send(("records", self._records[:count]))
                del self._records[:count]
            self._channel.send((kind, body))

    def beat(self) -> None:
        with self._sending:  # read under the lock, so that an older beat never follows a newer one
            summary = self.step and self.step.summary()
            self.send("beat", (self._group.ticks, self._group.excused, summary))

    def stop_requested(self) -> bool:
        return self._stop

    def report(self, record: StepRecord) -> bool:
        if not self._orders.lockstep:
            if self._group.rank == 0:
                self._records.append(record)
            return False
        with self._group.excuse():
            if self._group.rank == 0:
                self.send("step", record)
            return self._words.get()

    def _listen(self) -> None:
        due = 0.0
        with suppress(OSError, EOFError):
            while True:
                if time.monotonic() >= due:
                    self.beat()
                    due = time.monotonic() + HEARTBEAT_SECONDS
                if self._channel.poll(HEARTBEAT_SECONDS):
                    kind, stop = self._channel.recv()
                    if kind == "word":
                        self._words.put(stop)
                    self._stop |= stop
        os.kill(os.getpid(), signal.SIGKILL)  # The caller is gone.


def work(rank: int, descriptor: int) -> None:
    """Never returns: the worker waits to be killed, so that its end is not mistaken for a fault."""
    channel = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=channel.close)  # or a fork of the user's would hide this one's death
    orders: Orders = channel.recv()
    group = ProcessGroup(rank, len(orders.layout.devices))
    line = _Line(channel, orders, group)
    warnings.showwarning = lambda message, category, *_, **__: line.send(
        "warning", (str(message), _builtin(category))
    )
    try:
        _train(orders, group, line)
    except BaseException as error:
        trace = "".join(traceback.format_exception(error))
        ours = isinstance(error, Error)
        message = str(error) if ours else f"{type(error).__name__}: {error}"
        _flush()
        causes = isinstance(error, LinkError), isinstance(error, CaptureError)
        line.send("failure", Failure(_builtin(type(error)), message, trace, ours, *causes))
    group.excused = True
    threading.Event().wait()


def _train(orders: Orders, group: ProcessGroup, line: _Line) -> None:
    layout = orders.layout
    device = layout.devices[group.rank]
    torch.set_num_threads(orders.threads)
    orders.numerics.apply(torch_device(device))
    sys.argv[:] = orders.argv
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    if group.size > 1:
        # A file and loopback, since torch's TCPStore would listen on every interface.
        store = dist.FileStore(orders.store, group.size)
        gpu = device if layout.distinct_gpus else None
        group.connect(store, {"hostname": "127.0.0.1"}, _NEVER, gpu, layout.lanes)

    def ready(step: TrainingStep) -> None:
        line.step = step
        line.beat()  # Until the caller hears this, it allows the time for starting, not worker_timeout.

    task = unpack(orders.task)
    outcome = train_worker(task, layout, group, unpack(orders.start), line, ready)
    _flush()
    group.excused = True
    if group.rank == 0 and not outcome.left_out:
        for name, value in task.model.state_dict().items():
            if isinstance(value, torch.Tensor):
                line.send("tensor", (name, to_bytes(value)))
            else:  # from a module's get_extra_state
                line.send("extra", (name, pickle.dumps(value)))
    line.send("outcome", outcome if group.rank == 0 else None)


def _builtin(kind: type) -> str:
    return next(base.__name__ for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


def _flush() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
