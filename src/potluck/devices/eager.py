"""Whether torch drives a device itself, which is all that training needs to know of its kind."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from potluck.errors import OutOfMemory

# The CPU's allocator, cuBLAS and the CUDA runtime fail with a RuntimeError that only its text tells apart.
_UNTYPED = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")


def is_eager(device: str) -> bool:
    """Whether torch runs operations on the device one by one. Any other device runs only compiled graphs.

    So do the stages of a replica, whose name is that of their devices with "+" between them.
    """
    return device.partition(":")[0] in ("cpu", "cuda") and "+" not in device


def torch_device(device: str) -> torch.device:
    """Where torch keeps the tensors of work on the device: there if it is eager, or else on the host."""
    return torch.device(device if is_eager(device) else "cpu")


@contextmanager
def typed_memory_errors() -> Iterator[None]:
    """Raise OutOfMemory, which is a MemoryError, for each of torch's ways of saying so."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _UNTYPED):
            raise OutOfMemory(str(error)) from error
        raise
