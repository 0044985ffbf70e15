"""`keyed_uniform`, and dropout by it, for eager tensors: a C loop on the CPU, and a Triton kernel on a GPU.

Here the keys may span several leading axes of a draw, which then count as one.
"""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.devices.kernels import load_c_kernel, on_torchs_threads, require_triton
from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.random import KEYED_UNIFORM, keyed_uniform

AXES = 5  # The most that the kernels take, besides the keys'.
_WORTH_A_THREAD = 1 << 15  # elements

# Takes a contiguous result, keys, `AXES` sizes, and for dropout its input, its chance and its scale.
Kernel = Callable[[Tensor, Tensor, Sequence[int], Tensor | None, float, float], None]


def uniform(keys: Tensor, size: Sequence[int]) -> Tensor:
    rest = size[keys.dim() :]
    if len(rest) > AXES or not (kernel := _kernel(keys.device)):
        return keyed_uniform(keys.flatten(), [keys.numel(), *rest]).view(size)
    numbers = torch.empty(size, dtype=torch.float32, device=keys.device)
    if numbers.numel():
        kernel(numbers, keys, (1,) * (AXES - len(rest)) + tuple(rest), None, 0.0, 0.0)
    return numbers


# Compiled steps on these devices draw by the same kernels.
torch.library.register_kernel(
    KEYED_UNIFORM, ("cpu", "cuda"), lambda keys, size: uniform(keys.contiguous(), size)
)


def dropout(x: Tensor, keys: Tensor, p: float) -> Tensor:
    """Keeps the elements whose number is at least `p`. The backward pass computes the mask again."""
    return _Dropout.apply(x, keys, p) if x.requires_grad and torch.is_grad_enabled() else _dropped(x, keys, p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, p: float) -> Tensor:
        ctx.mask = keys, p
        return _dropped(x, keys, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return dropout(grad, *ctx.mask), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return dropout(tangent, *ctx.mask)


class Attention(torch.autograd.Function):
    """`potluck.attention` with dropout, and the gradients of its queries, keys and values."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        import_module("potluck.backends.torch.cuda_attention")  # It registers the kernels.
        *operands, seeds, ctx.scale, ctx.p = arguments
        with torch_private.without_autocast():
            result, normalizer = ATTENTION(*operands, ctx.scale, 0.0, seeds, ctx.p)
        ctx.save_for_backward(result, normalizer, *operands, seeds)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, seeds = ctx.saved_tensors
        return *ATTENTION_BACKWARD(grad, *saved, ctx.scale, 0.0, seeds, ctx.p), *[None] * 5


def _dropped(x: Tensor, keys: Tensor, p: float) -> Tensor:
    rest, scale = x.shape[keys.dim() :], 1 / (1 - p) if p < 1 else 0.0
    fits = x.dtype == torch.float32 or (x.is_cuda and x.dtype in (torch.float16, torch.bfloat16))
    if not (
        fits
        and x.numel()
        and len(rest) <= AXES
        and torch_private.has_storage(x)
        and (kernel := _kernel(x.device))
    ):
        return (x * (uniform(keys, x.shape) >= p)).mul_(scale)
    dense = x.contiguous()
    kernel(y := torch.empty_like(dense), keys, (1,) * (AXES - len(rest)) + tuple(rest), dense, p, scale)
    return y if dense is x else torch.empty_like(x).copy_(y)  # Later views may count on the strides.


@until_next_verdict
def _kernel(device: torch.device) -> Kernel | None:
    try:
        if device.type == "cpu":
            return _c_kernel()
        require_triton(device)
        return import_module("potluck.training.draws.triton_kernel").launch
    except Error as error:
        warnings.warn(f"Dropout and other random numbers on {device} are much slower: {error}", stacklevel=2)
        return None


class _Job(ctypes.Structure):
    """`Job` in csrc/uniform.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("result", "keys", "x")),
        ("rows", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * AXES),
        *((name, ctypes.c_float) for name in ("chance", "scale")),
        ("next", ctypes.c_int64),
    )


def _c_kernel() -> Kernel:
    work = load_c_kernel("potluck.training.draws._uniform").potluck_uniform
    work.argtypes, work.restype = (ctypes.c_void_p,), None

    def launch(
        y: Tensor, keys: Tensor, sizes: Sequence[int], x: Tensor | None, p: float, scale: float
    ) -> None:
        source = None if x is None else x.data_ptr()
        job = _Job(y.data_ptr(), keys.data_ptr(), source, y.numel() // sizes[-1], sizes, p, scale)
        on_torchs_threads(work, ctypes.addressof(job), y.numel() // _WORTH_A_THREAD)

    return launch
