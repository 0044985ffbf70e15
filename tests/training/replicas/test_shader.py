"""The AdamW shader against optim/reference.py."""

import contextlib
import copy
import random

import pytest
import torch
from optim.runs import checked_random_steps

from potluck.backends.vulkan.backend import VulkanBackend
from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import Agreement, checked_step
from potluck.optim.kernels.vulkan import DTYPES
from potluck.optim.kernels.vulkan_twin import VulkanTwin


@pytest.fixture(scope="module")
def backend(driver):
    with contextlib.closing(VulkanBackend(0)) as backend:
        yield backend


@pytest.fixture
def on_device(backend):
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        yield lambda optimizer: stack.enter_context(contextlib.closing(VulkanTwin(optimizer, backend)))


def give_gradients(params):
    for param in params:
        param.grad = torch.randn(param.shape).to(param.dtype)


@pytest.mark.parametrize("codes", ["log", "classic"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_shader_equals_the_reference_at_every_size(on_device, dtype, codes):
    params = [
        torch.randn(size).to(dtype) for size in [0, (), 1, 127, 129, 4095, 4096, 4097, 6271, (300, 257)]
    ]
    on_device(optimizer := AdamW4bit(params, lr=1e-2, codes=codes))
    total = Agreement()
    for _ in range(4):
        give_gradients(params)
        total += checked_step(optimizer)
    assert total.passed, total
    assert total.codes == 2 * 4 * (4096 + 4097 + 6271 + 300 * 257)


@pytest.mark.parametrize("case", range(6))
def test_the_shader_equals_the_reference_under_random_options(on_device, case):
    rng = random.Random(case)
    groups = [
        {
            "params": [torch.randn(rng.randrange(1, 12000)).to(dtype) for dtype in rng.sample(DTYPES, 2)],
            "lr": 10 ** rng.uniform(-5, -2),
            "betas": (rng.choice([0.0, 0.5, 0.9]), rng.choice([0.9, 0.999])),
            "eps": rng.choice([0.0, 1e-8, 1e-3]),
            "weight_decay": rng.choice([0.0, 0.1]),
            "maximize": rng.random() < 0.5,
            "codes": rng.choice(["log", "classic"]),
        }
        for _ in range(2)
    ]
    on_device(optimizer := AdamW4bit(groups))
    total = checked_random_steps(optimizer, rng)
    assert total.passed, total


@pytest.mark.parametrize("codes", ["log", "classic"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_bad_gradient_spoils_only_its_own_parameter(on_device, dtype, codes):
    params = [torch.randn(size).to(dtype) for size in (100, 5000)]
    on_device(optimizer := AdamW4bit(params, codes=codes))
    give_gradients(params)
    for param in params:
        param.grad[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert checked_step(optimizer).passed
    assert all(param[:3].isnan().all() and param[3:].isfinite().all() for param in params)


@pytest.mark.parametrize(("scale", "max_norm"), [(0.25, None), (0.5, 3.0), (1.0, 1e6)])
def test_scaling_and_clipping_are_torchs(on_device, scale, max_norm):
    params = [torch.randn(size) for size in (3, 4099, 40001)]
    others = copy.deepcopy(params)
    # So large an eps makes the step proportional to the gradient. The last parameter only counts in the norm.
    ours, theirs = (AdamW4bit(side[:2], lr=1.0, eps=1.0) for side in (params, others))
    twin = on_device(AdamW4bit(params))
    give_gradients(params)
    twin.upload()
    twin.shader.step(ours.param_groups, twin._places, scale, max_norm)
    twin.download()
    for param, other in zip(params, others, strict=True):
        other.grad = param.grad * scale
    if max_norm:
        torch.nn.utils.clip_grad_norm_(others, max_norm)
    theirs.step()
    torch.testing.assert_close(params, others, rtol=0, atol=1e-6)


def test_state_moves_between_the_shader_and_the_hosts_kernel_and_between_formats(backend):
    torch.manual_seed(0)
    params = [torch.randn(10), torch.randn(5000)]
    optimizer = AdamW4bit(params)
    for codes, on_vulkan in [("log", False), ("log", True), ("classic", True), ("classic", False)]:
        optimizer.param_groups[0]["codes"] = codes
        give_gradients(params)
        with contextlib.closing(VulkanTwin(optimizer, backend)) if on_vulkan else contextlib.nullcontext():
            assert checked_step(optimizer).passed
    assert [state["step"] for state in optimizer.state.values()] == [4, 4]
