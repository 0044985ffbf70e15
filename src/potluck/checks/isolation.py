"""A process for the work on one device, so that a driver that crashes or hangs still gets its report."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

import psutil

from potluck.errors import Error

PATIENCE = 180.0  # Seconds for one call.
T = TypeVar("T")


class Isolated:
    """After a crash or a hang, the next call has a new process."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._process: psutil.Process | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            if self._pool is None:
                spawn = multiprocessing.get_context("spawn")
                self._pool = ProcessPoolExecutor(1, spawn, signal.signal, (signal.SIGINT, signal.SIG_IGN))
                self._process = psutil.Process(self._pool.submit(os.getpid).result())
            return self._pool.submit(function, *arguments).result(PATIENCE)
        except BrokenExecutor:
            self.close()
            raise Error("the process crashed") from None
        except TimeoutError:
            self.close()
            raise Error(f"no answer in {PATIENCE:g} s") from None

    def close(self) -> None:
        if self._process and self._process.is_running():
            self._process.kill()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = self._process = None
