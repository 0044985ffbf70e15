"""The C kernels for float32 vectors on the CPU. Their references are in `codecs` and `rules`."""

import ctypes
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from potluck.devices.kernels import load_c_kernel
from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error

_SHARE = 2**21  # The elements, in whole blocks, that are worth handing to a thread.
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64


def serve(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the functions below take such vectors, which must be contiguous."""
    return dtype == torch.float32 and device.type == "cpu" and _library() is not None


def publish(value: Tensor, copy: Tensor, payload: Tensor, bits: int) -> None:
    _run("publish", value.numel(), value.data_ptr(), copy.data_ptr(), payload.data_ptr(), value.numel(), bits)


def apply(payload: Tensor, copy: Tensor, bits: int) -> None:
    _run("apply", copy.numel(), copy.data_ptr(), payload.data_ptr(), copy.numel(), bits)


def add_pull(target: Tensor, mine: Tensor, theirs: Tensor, first: int, weight: float) -> None:
    """Add to `target` the pull between as many elements of the two copies, from number `first`."""
    copies = mine.data_ptr() + 4 * first, theirs.data_ptr() + 4 * first
    _run("pull", target.numel(), target.data_ptr(), *copies, weight)


def _run(name: str, length: int, *arguments: float) -> None:
    kernel: Callable[[int, int], None] = partial(getattr(_library(), f"potluck_{name}"), *arguments)
    if length < 2 * _SHARE or torch.get_num_threads() == 1:
        return kernel(0, length)
    starts = range(0, length, _SHARE)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # The C calls release the GIL.
        list(pool.map(kernel, starts, [*starts[1:], length]))


@until_next_verdict
def _library() -> ctypes.CDLL | None:
    try:
        library = load_c_kernel("potluck.peers.algorithm._exchange")
    except Error as error:
        warnings.warn(f"Peers on the CPU exchange more slowly: {error}", stacklevel=2)
        return None
    for kernel, arguments in (
        (library.potluck_publish, (_POINTER, _POINTER, _POINTER, _COUNT, ctypes.c_int)),
        (library.potluck_apply, (_POINTER, _POINTER, _COUNT, ctypes.c_int)),
        (library.potluck_pull, (_POINTER, _POINTER, _POINTER, ctypes.c_float)),
    ):
        kernel.argtypes, kernel.restype = (*arguments, _COUNT, _COUNT), None
    return library
