"""The kernels of eager draws beside their reference: in C, on a GPU, and in Triton's interpreter."""

import os
import random
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from triton_offline import compile_only

from potluck.errors import Error
from potluck.ir.random import keyed_uniform
from potluck.training.draws import kernels
from potluck.training.draws.eager import EagerDraws
from potluck.training.draws.sites import MicroBatch, Sites

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICES = ["cpu"] if INTERPRETED else ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if INTERPRETED:
        from potluck.training.draws.triton_kernel import launch

        monkeypatch.setattr(kernels, "_kernel", lambda _: launch)


def cases():
    """Sizes, and keys for one or more of their axes."""
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    sizes = [[draw.randint(1, 3) for _ in range(rank)] for rank in range(1, 8)]
    sizes += [[], [3, 0, 2], [2, 19, 136], [2, 3, 5, 67]] + [[3, 70, 700]] * (not INTERPRETED)
    for size in sizes:
        for axes in {1, min(2, len(size))} - {0}:
            yield size, torch.randint(-(2**63), 2**63 - 1, size[:axes] or [1], generator=generator)


def reference(keys, size):
    return keyed_uniform(keys.flatten(), [keys.numel(), *size[keys.dim() :]]).view(size)


@pytest.mark.parametrize("device", DEVICES)
def test_the_numbers_are_the_references(device):
    for size, keys in cases():
        assert torch.equal(kernels.uniform(keys.to(device), size).cpu(), reference(keys, size)), size


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_dropout_and_its_gradient_use_the_references_mask(device, dtype):
    for size, keys in cases():
        dense = torch.randn(size, dtype=dtype, device=device)
        shifted = F.pad(dense.flatten(), (1, 0))[1:].view(size)
        for x in dense, shifted, dense.transpose(0, -1).contiguous().transpose(0, -1):
            y = kernels.dropout(x.requires_grad_(), keys.to(device), 0.3)
            scales = (reference(keys, size) >= 0.3).to(x) / 0.7
            torch.testing.assert_close(y, x * scales)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], scales)
            assert y.is_contiguous() == x.is_contiguous()


def test_dropout_has_every_kind_of_derivative():
    x, keys = torch.randn(2, 3, dtype=torch.float64, requires_grad=True), torch.arange(2)
    options = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda x: kernels.dropout(x, keys, 0.5), x, **options)
    assert torch.autograd.gradgradcheck(lambda x: kernels.dropout(x, keys, 0.5).square(), x)


def test_attention_has_its_gradients():
    operands = torch.randn(3, 2, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    rest = torch.ones(3, 3, dtype=torch.bool).tril()[None, None], None, torch.arange(2), 0.5, 0.3
    assert torch.autograd.gradcheck(lambda x: kernels.Attention.apply(*x, *rest), operands, fast_mode=True)


def test_threads_share_the_rows():
    keys, before = torch.arange(5) << 31, torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.equal(kernels.uniform(keys, (5, 7, 11, 301)), reference(keys, (5, 7, 11, 301)))
    finally:
        torch.set_num_threads(before)


def test_without_the_c_kernel_the_reference_runs_and_says_so(monkeypatch):
    def missing(_):
        raise Error("There is no compiler.")

    x, keys = torch.randn(4, 9), torch.arange(4)
    expected = kernels.dropout(x, keys, 0.5)
    monkeypatch.setattr(kernels, "load_c_kernel", missing)
    monkeypatch.setattr(kernels, "_kernel", kernels._kernel.__wrapped__)
    with pytest.warns(UserWarning, match="much slower: There is no compiler"):
        assert torch.equal(kernels.dropout(x, keys, 0.5), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["causal", "padding", "bias", "learned bias", "grouped"])
def test_attention_on_a_gpu_drops_what_the_cpu_does(kind, autocast):
    def attend(device):
        generator = torch.Generator().manual_seed(0)
        sizes = [(2, 4, 9, 16), *[(2, 2 if kind == "grouped" else 4, 9, 16)] * 2, (9, 9)]
        *operands, bias = (
            torch.randn(size, generator=generator).to(device).requires_grad_() for size in sizes
        )
        mask = {"padding": bias[:1] > 0, "bias": bias.detach(), "learned bias": bias}.get(kind)
        piece = MicroBatch(None, range(2), (0,))
        with (
            torch.random.fork_rng(devices=[]),
            EagerDraws(piece, Sites(), piece.reseed(torch.device("cpu"))),
            torch.autocast("cuda", torch.bfloat16, autocast),
        ):
            y = F.scaled_dot_product_attention(
                *operands, mask, 0.3, kind == "causal", enable_gqa=kind == "grouped"
            )
        assert y.dtype == (torch.bfloat16 if autocast and y.is_cuda else torch.float32)
        return [x.float().cpu() for x in (y, *torch.autograd.grad(y.float().square().sum(), operands))]

    for ours, expected in zip(attend("cuda:0"), attend("cpu"), strict=True):
        assert (ours - expected).norm() < (3e-2 if autocast else 1e-4) * expected.norm()


@pytest.mark.slow
def test_the_triton_kernel_passes_in_the_interpreter():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "numbers_are or (references_mask and dtype0)",
    ]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)])
def test_the_triton_kernel_compiles_once_for_all_lengths(monkeypatch, target):
    pytest.importorskip("triton")
    from potluck.training.draws.triton_kernel import launch

    built = compile_only(monkeypatch, target)
    for batch, length in (1, 1), (16, 32), (3, 7):
        x = torch.empty(batch, length, 128, dtype=torch.bfloat16)
        launch(x, torch.arange(batch), (1, 1, 1, length, 128), x, 0.1, 1.1)
    assert len(set(built)) == 1
