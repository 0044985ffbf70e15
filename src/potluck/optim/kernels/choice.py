"""Which implementation updates a parameter."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from potluck.devices.kernels import require_triton
from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error
from potluck.optim.kernels import cpu, gpu
from potluck.optim.work import Piece, Rule

# Updates the pieces that it was prepared for, given their gradients' addresses and the step's rules.
Launch = Callable[[Sequence[int], Sequence[Rule]], None]


@dataclass(frozen=True)
class Kernel:
    name: str
    # Makes a launch for pieces of one device, dtype and format. None for the reference.
    prepare: Callable[[Sequence[Piece], str], Launch] | None = None
    missing: str | None = None  # why the reference stands in for a kernel


REFERENCE = Kernel("PyTorch reference")


def cpu_kernel(instructions: str) -> Kernel:
    return Kernel(f"C ({instructions})", partial(cpu.Launch, instructions=instructions))


TRITON = Kernel("Triton", gpu.Launch)


@until_next_verdict
def best_kernel(device: torch.device) -> Kernel:
    try:
        if device.type == "cpu":
            return cpu_kernel(cpu.instruction_sets()[-1])
        if device.type == "cuda":
            require_triton(device)
            return TRITON
    except Error as error:
        return Kernel(REFERENCE.name, missing=str(error))
    return REFERENCE


def kernel_name(device: torch.device) -> str:
    return best_kernel(device).name


def kernel_for(param: torch.Tensor, grad: torch.Tensor) -> Kernel:
    if param.dtype == torch.float64:
        return REFERENCE
    if grad.dtype != param.dtype:
        _warn_once(f"{param.dtype} parameters have {grad.dtype} gradients. Give both one dtype.")
        return REFERENCE
    kernel = best_kernel(param.device)
    if kernel.missing:
        _warn_once(kernel.missing)
    return kernel


@until_next_verdict
def _warn_once(reason: str) -> None:
    warnings.warn(f"AdamW4bit is using its much slower PyTorch reference: {reason}", stacklevel=2)
