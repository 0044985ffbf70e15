"""What it takes to run potluck's own kernels: the C ones on the CPU, and Triton's on a GPU."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from potluck import torch_private
from potluck.devices.verdicts import FastPath, is_off
from potluck.errors import Error
from potluck.system.remedies import install_compiler, install_triton

_OLDEST_NVIDIA = (7, 0)  # The compute capability of Volta, the oldest that the Triton kernels compile for.
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft.
_FAILED = 'failed a check on this device. "potluck doctor" checks again.'


def load_c_kernel(module: str) -> ctypes.CDLL:
    """A library that installing potluck built, by its module name. Calls into it release the GIL."""
    if is_off(FastPath.C_KERNELS, "cpu"):
        raise Error(f"potluck's CPU kernels {_FAILED}")
    remedy = install_compiler()
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise Error(f"potluck was installed without its CPU kernel. {remedy}")
    try:
        return ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Error(f"potluck's CPU kernel does not load ({error}). {remedy}") from error


@functools.cache
def _openmp() -> Any:
    """The call that runs a function on torch's OpenMP threads, if any. Our own would compete with those."""
    library = ctypes.CDLL(torch_private.native_library())
    if pause := getattr(library, "omp_pause_resource_all", None):
        # A forked child would wait forever for its parent's threads. They start again when next needed.
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
    fork = getattr(library, "GOMP_parallel", None)
    if fork is not None:
        fork.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        fork.restype = None
    return fork


def on_torchs_threads(work: Any, job: int, useful_threads: int) -> None:
    """Have each thread call a C function with the address of one job, from which it takes its pieces."""
    threads = min(torch.get_num_threads(), useful_threads)
    if threads <= 1:
        work(job)
    elif fork := _openmp():
        fork(work, job, torch.get_num_threads(), 0)  # OpenMP rebuilds its pool for any other count.
    else:
        list(_pool(os.getpid(), torch.get_num_threads()).map(work, [job] * threads))


@functools.lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Kept, since starting threads takes longer than a small product. A forked child needs its own."""
    return ThreadPoolExecutor(threads, "potluck-kernel")


def require_triton(device: torch.device) -> None:
    """Raise an Error with the reason, unless Triton kernels can run on this GPU."""
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # Builds Triton's C helper.
    except Exception as error:  # Triton has no error type of its own for a missing compiler or driver.
        raise Error(f"Triton does not start ({error}). {install_triton()}") from error
    if not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA:
        raise Error(f"Triton does not support the {torch.cuda.get_device_name(device)}.")
    if is_off(FastPath.TRITON, f"cuda:{device.index or 0}"):
        raise Error(f"Triton's kernels {_FAILED}")


@functools.cache
def warm_triton() -> None:
    """Have Triton take the digest of its own files in the background, which every first launch waits for."""

    def warm() -> None:
        with contextlib.suppress(Exception):  # `require_triton` reports what is wrong with it.
            import_module("triton.runtime.cache").triton_key()

    if "triton" in sys.modules:  # Or two threads could be importing it at once.
        threading.Thread(target=warm, name="potluck-triton", daemon=True).start()
