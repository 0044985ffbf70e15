import os

import pytest
import torch
from triton_offline import mend_interpreter

from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import pin_kernel
from potluck.optim.kernels import choice as kernels
from potluck.optim.kernels import cpu


class Implementation:
    def __init__(self, kernel, device):
        self.kernel, self.device = kernel, torch.device(device)

    def param(self, values):
        return torch.nn.Parameter(values.to(self.device))

    def optimizer(self, params, **options):
        return pin_kernel(AdamW4bit(params, **options), self.kernel)


def _implementation(name):
    if name == "reference":
        return Implementation(kernels.REFERENCE, "cpu")
    if name in ("Triton", "interpreted"):
        return Implementation(kernels.TRITON, "cuda" if name == "Triton" else "cpu")
    if name not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    return Implementation(kernels.cpu_kernel(name), "cpu")


# Triton interprets or compiles for a whole process, so test_triton.py starts another for the interpreter.
KERNELS = (
    ["interpreted"]
    if os.environ.get("TRITON_INTERPRET") == "1"
    else ["portable", "AVX2", "AVX-512", "NEON", pytest.param("Triton", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    if KERNELS == ["interpreted"]:
        mend_interpreter(monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel(request):
    return _implementation(request.param)


@pytest.fixture(params=["reference", *KERNELS])
def implementation(request):
    return _implementation(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["log", "classic"])
def codes(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
