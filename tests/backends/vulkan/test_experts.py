import pytest
import torch
from backends.test_experts import case
from backends.vulkan.harness import compare, shaders
from backends.vulkan.test_half_products import WITHOUT_UNITS
from inference.tiny_models import assert_same, eager
from training import families

import potluck
from potluck.ir.experts import EXPERT_LINEAR


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 7))])
def test_experts_match_the_reference_and_few_rows_copy_nothing(vulkan, seed):
    x, weight, experts = case(seed)
    lowered = compare(vulkan, EXPERT_LINEAR, x, weight, experts)
    if len(x) <= 6:
        assert shaders(lowered) == ["elementwise", "matvec"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("seed", "limits"), [(1, {}), (3, {}), (3, WITHOUT_UNITS)], ids=["few", "many", "no units"]
)
def test_experts_of_16_bits_match_the_reference(vulkan, seed, limits, dtype):
    compare(vulkan, EXPERT_LINEAR, *case(seed, dtype), **limits)


def test_topk_ranks_ties_nan_and_infinities(vulkan):
    x = torch.tensor([[1.0, torch.nan, 1.0, -torch.inf, 2.0], [0.0] * 5])
    compare(vulkan, lambda x: (x.topk(5).values, x.topk(5).indices.sum(1), x.topk(2).values), x)


@pytest.mark.slow
def test_a_mixture_runs_whole_on_the_device(driver):
    model = families.build("CausalLM/mixtral", initializer_range=0.2)[0].eval()
    tokens = torch.randint(3, 64, (1, 9), generator=torch.Generator().manual_seed(0))
    with potluck.schedule(model, "vulkan:0") as program:
        assert not program.plan(tokens).fallbacks
        assert_same(program(tokens).logits, eager(model, tokens).logits)
        assert not program.plan_generation(1, 16).fallbacks
