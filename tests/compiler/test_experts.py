import pytest
import torch
from inference.tiny_models import assert_same, eager
from training import families

import potluck

TOKENS = torch.randint(3, 64, (3, 5), generator=torch.Generator().manual_seed(0))


def operations(program, *inputs):
    return [name for split in program.plan(*inputs).splits for name in split.ops]


def mixture(family, **options):
    return families.build(f"CausalLM/{family}", initializer_range=0.2, **options)[0].eval()


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # The second has biases, and transposed matrices.
def test_a_mixtures_experts_are_one_operation_with_no_sort_and_no_copy(family, spelling):
    model = mixture(family, experts_implementation=spelling)
    with potluck.schedule(model, "cpu") as program:
        assert_same(program(TOKENS).logits, eager(model, TOKENS).logits)
        names = operations(program, TOKENS)
        assert program.plan(TOKENS).weight_bytes[0] < 1.01 * sum(p.nbytes for p in model.parameters())
    assert names.count("potluck.expert_linear.default") == 4
    assert not [name for name in names if "sort" in name or "grouped_mm" in name or "histc" in name]


@pytest.mark.slow
def test_replicas_divide_a_mixtures_batch():
    with potluck.shard(model := mixture("mixtral"), replicas=[["cpu", "cpu"], ["cpu"]]) as program:
        assert_same(program(TOKENS).logits, eager(model, TOKENS).logits)
        assert not program.plan(TOKENS).notes


def sorted_layer(between, restores=True):
    def layer(x, stack, experts):
        ordered, order = experts.sort()
        offsets = ordered.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        y = between(torch.nn.functional.grouped_mm(x[order], stack, offs=offsets))
        return torch.empty_like(y).index_copy(0, order, y) if restores else y

    return layer


@pytest.mark.parametrize(
    ("layer", "sorts"),
    [
        (sorted_layer(lambda y: y.softmax(1) + torch.arange(8, dtype=y.dtype)), False),
        (sorted_layer(lambda y: y.cumsum(0)), True),
        (sorted_layer(lambda y: y + torch.arange(y.shape[0], dtype=y.dtype)[:, None]), True),
        (sorted_layer(torch.relu, restores=False), True),
    ],
    ids=["row by row", "across rows", "by position", "left sorted"],
)
def test_the_sort_stays_where_the_order_of_rows_matters(layer, sorts):
    torch.manual_seed(0)
    inputs = torch.randn(6, 8).bfloat16(), torch.randn(4, 8, 8).bfloat16(), torch.tensor([3, 0, 1, 3, 1, 0])
    with potluck.schedule(layer, "cpu") as program:
        assert_same(program(*inputs), layer(*inputs), tolerance=2**-7)
        names = operations(program, *inputs)
    assert "potluck.expert_linear.default" in names
    assert ("aten.sort.default" in names) == sorts
