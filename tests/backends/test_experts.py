import os
import random

import pytest
import torch
from triton_offline import compile_only, mend_interpreter, pass_in_the_interpreter

from potluck.ir.experts import EXPERT_LINEAR

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def case(seed, dtype=torch.float32, device="cpu"):
    """Few rows or many, an expert with several tiles, and the last expert, which none choose, all NaN."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, count = [1, 6, 9, 150][seed % 4], draw.choice([3, 4])
    outputs, depth = draw.choice([5, 72]), draw.choice([7, 80])
    x, weight = (
        torch.randn(shape, generator=generator) for shape in [(rows, depth), (count, outputs, depth)]
    )
    weight[-1] = torch.nan
    experts = torch.tensor(draw.choices([0, 1, 1 - count, count], [3, 1, 1, 1], k=rows))
    return x.to(device, dtype), weight.to(device, dtype), experts.to(device)


def assert_is_the_product(found, x, weight, experts):
    exact = torch.einsum("rk,rnk->rn", x.double(), weight.double()[experts % len(weight)])
    tolerance = max(1e-5, torch.finfo(x.dtype).eps) * exact.abs().max().item()
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_the_reference_reads_only_the_chosen_matrices(seed):
    assert_is_the_product(EXPERT_LINEAR(*case(seed)), *case(seed))


@(pytest.mark.slow if INTERPRETING else pytest.mark.gpu)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(4 if INTERPRETING else 8))
def test_tritons_kernels_give_the_product(seed, dtype, monkeypatch):
    from potluck.backends.torch.triton.experts import expert_linear

    if INTERPRETING:
        mend_interpreter(monkeypatch)
    operands = case(seed, dtype, "cpu" if INTERPRETING else "cuda")
    assert_is_the_product(*expert_linear(*operands), *operands)


@pytest.mark.slow
def test_tritons_kernels_give_the_product_in_the_interpreter():
    pass_in_the_interpreter(__file__, "tritons_kernels_give and not interpreter")


@pytest.mark.slow
def test_tritons_kernels_compile_for_a_card(monkeypatch):
    from potluck.backends.torch.triton.experts import expert_linear

    built = compile_only(monkeypatch, ("cuda", 90, 32))
    for seed in (0, 3):
        expert_linear(*case(seed, torch.float16))
    x, weight, experts = case(3, torch.float16)
    expert_linear(x, weight.mT.contiguous().mT, experts)
    assert [kernel.name for kernel in built] == ["_each_row", "_by_tiles", "_by_tiles"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:A split on")
@pytest.mark.parametrize("length", [1, 40])
def test_a_mixture_runs_as_a_cuda_graph(length):
    from inference.tiny_models import assert_same, eager
    from training import families

    import potluck

    model = families.build("CausalLM/mixtral", initializer_range=0.2)[0].eval()
    with potluck.schedule(model, "cuda:0") as program:
        for tokens in torch.randint(3, 64, (3, 2, length), generator=torch.Generator().manual_seed(0)):
            assert_same(program(tokens).logits, eager(model, tokens).logits)
