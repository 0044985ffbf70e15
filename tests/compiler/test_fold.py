"""A graph whose layers are folded into calls of a block computes what the plain graph does."""

import copy

import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from compiler.random_stacks import WIDTH, Stack, loss
from inference.tiny_models import assert_same, eager, text
from training.replicas.against_autograd import Pair
from training.replicas.architectures import gpt2, llama

import potluck
from potluck.compiler import compile
from potluck.ir.ops import blocks_in, unrolled

SHAPES = [(3, 5), (2, 3), (1, 2)]
# Through ten BatchNorms of fewer samples than these, eager fp32 is itself 1e-3 from fp64.
BATCHES, ROUNDING = [(3, 5), (4, 7)], 2e-4


def seeds(quick, all):
    return [pytest.param(seed, marks=pytest.mark.slow) if seed >= quick else seed for seed in range(all)]


@pytest.fixture(params=["cpu", "vulkan:0"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("driver")
    return request.param


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def graphs(session):
    return [schedule.graph for schedule in session._bound]


def check_forward(model, device):
    twin = copy.deepcopy(model).eval()
    with potluck.schedule(model, device) as program:
        for shape in SHAPES:
            x = torch.randn(*shape, WIDTH)
            assert_same(program(x), eager(twin, x))
            assert_same(model.state_dict(), twin.state_dict())
        return graphs(program._session), program.plan(x)


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.sweep(keep=12)
def test_a_folded_forward_pass_is_right(seed, device):
    (first, *_), plan = check_forward(Stack(seed), device)
    assert blocks_in(first.ops) and not plan.fallbacks


@pytest.mark.parametrize("seed", seeds(1, 6))
@pytest.mark.sweep(keep=3)
def test_folded_gradients_are_right_and_add_up(seed, driver):  # noqa: F811
    with Pair(Stack(seed), loss) as pair:
        pair.check(*(torch.randn(*shape, WIDTH) for shape in BATCHES), seed=seed, tolerance=ROUNDING)
        assert all(blocks_in(graph.ops) for graph in graphs(pair.device_model.session))


@pytest.mark.slow
def test_a_layer_may_hold_an_operation_that_the_device_lacks(driver):  # noqa: F811
    model = Stack(0, also=["fallback"])
    _, plan = check_forward(copy.deepcopy(model), "vulkan:0")
    assert len(plan.fallbacks) == len(model.layers)
    with Pair(model, loss) as pair:
        pair.check(torch.randn(3, 5, WIDTH), seed=0, tolerance=ROUNDING)
        assert pair.device_model.fallbacks


@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.slow
def test_twice_the_layers_leave_no_more_to_lower(build):
    def counts(layers):
        with potluck.schedule(build(layers=layers), "cpu") as program:
            program(input_ids=torch.ones(2, 5, dtype=torch.int64))
            (graph,) = graphs(program._session)
        calls = [op for op in graph.ops if op.target in blocks_in(graph.ops)]
        distinct = len(graph.ops) - len(calls) + sum(len(block.ops) for block in blocks_in(graph.ops))
        return distinct, len(list(unrolled(graph.ops)))

    (distinct, run), (distinct_of_more, run_of_more) = counts(12), counts(24)
    assert distinct == distinct_of_more and run_of_more > 1.7 * run


@pytest.mark.slow
def test_a_folded_plan_counts_every_layer(device, monkeypatch, tmp_path):
    def plan():
        with potluck.schedule(model, device) as program:
            plan, memory = program.reserve(**inputs), program._session.memories[0]
            held = sum(tensor.region.nbytes for tensor in memory.tensors.values()) + sum(memory.arena_sizes)
            assert held <= plan.peak_bytes[0]
            return plan, bool(blocks_in(graphs(program._session)[0].ops))

    def products(plan):
        return [name for split in plan.splits for name in split.ops if "linear" in name or "mm" in name]

    model, inputs = llama(layers=6), {"input_ids": text(4, 32)["input_ids"] % 50}
    folded, has_blocks = plan()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "plain"))
    monkeypatch.setattr(compile, "fold", lambda graph, typical: graph)
    plain, plain_has_blocks = plan()
    assert has_blocks and not plain_has_blocks
    assert products(folded) == products(plain) and len(products(plain)) > 6 * 7
    assert folded.weight_bytes == plain.weight_bytes
    assert folded.peak_bytes[0] == pytest.approx(plain.peak_bytes[0], rel=0.2)
