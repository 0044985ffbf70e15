"""Every kernel against the reference, and the promises that each must keep by itself."""

import random

import pytest
import torch
from optim.runs import checked_random_steps

from potluck.optim.agreement import Agreement, checked_step


def give_gradients(params, scale=1.0):
    for param in params:
        param.grad = (torch.randn(param.shape, device=param.device) * scale).to(param.dtype)


def assert_same_state(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in ours.items():
        assert torch.equal(torch.as_tensor(value), torch.as_tensor(theirs[key])), key


def test_a_kernel_equals_the_reference_at_every_size(kernel, dtype, codes):
    sizes = [0, 1, 127, 129, 4095, 4096, 4097, 17535]
    params = [kernel.param(torch.randn(size).to(dtype)) for size in sizes]
    params.append(kernel.param(torch.tensor(0.5, dtype=dtype)))
    optimizer = kernel.optimizer(params, lr=1e-2, codes=codes)
    total = Agreement()
    for _ in range(3):
        give_gradients(params)
        total += checked_step(optimizer)
    assert total.passed, total
    assert total.codes == 2 * 3 * (4096 + 4097 + 17535)


@pytest.mark.parametrize("case", range(4))
def test_a_kernel_equals_the_reference_under_random_options(kernel, case):
    rng = random.Random(case)
    groups = [
        {
            "params": [
                kernel.param(torch.randn(rng.randrange(1, 9000)).to(dtype))
                for dtype in rng.sample([torch.float32, torch.bfloat16, torch.float16], 2)
            ],
            "lr": 10 ** rng.uniform(-5, -2),
            "betas": (rng.choice([0.0, 0.5, 0.9]), rng.choice([0.9, 0.999])),
            "eps": rng.choice([1e-12, 1e-8, 1e-3]),
            "weight_decay": rng.choice([0.0, 0.1]),
            "maximize": rng.random() < 0.5,
            "codes": rng.choice(["log", "classic"]),
        }
        for _ in range(2)
    ]
    optimizer = kernel.optimizer(groups)
    total = checked_random_steps(optimizer, rng)
    assert total.passed, total


def unaligned(values):
    return torch.empty(values.numel() + 1).to(values)[1:].view(values.shape).copy_(values)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "unaligned": unaligned,
    "gapped": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["param", "grad"])
def test_layout_changes_no_bit(implementation, layout, which):
    values = [
        torch.randn(shape, device=implementation.device).bfloat16() for shape in [(9, 7, 11, 7), (2, 3, 4, 5)]
    ]
    plain = [implementation.param(x.clone()) for x in values]
    odd = [implementation.param(LAYOUTS[layout](x) if which == "param" else x) for x in values]
    optimizers = implementation.optimizer(plain), implementation.optimizer(odd)
    for _ in range(2):
        give_gradients(plain)
        for source, param in zip(plain, odd, strict=True):
            param.grad = LAYOUTS[layout](source.grad) if which == "grad" else source.grad
        for optimizer in optimizers:
            optimizer.step()
    for source, param in zip(plain, odd, strict=True):
        assert torch.equal(source, param)
        assert_same_state(optimizers[0].state[source], optimizers[1].state[param])


@pytest.mark.parametrize("size", [100, 4100])
def test_nothing_beside_a_parameter_is_written(kernel, dtype, size):
    storage = torch.full((size + 512,), 7.0, dtype=dtype, device=kernel.device)
    param = kernel.param(storage[256:-256])
    give_gradients([param])
    kernel.optimizer([param], lr=1.0).step()
    assert (storage[256:-256] != 7).all()
    assert (storage[:256] == 7).all() and (storage[-256:] == 7).all()


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_zero_gradients_move_nothing(implementation, codes, eps):
    params = [implementation.param(torch.ones(size)) for size in (10, 4100)]
    optimizer = implementation.optimizer(params, weight_decay=0, eps=eps, codes=codes)
    for _ in range(3):
        give_gradients(params, 0)
        optimizer.step()
    assert all((param == 1).all() for param in params)


def test_a_bad_gradient_spoils_only_its_own_element(implementation, dtype, codes):
    bad = {3: torch.nan, 130: torch.inf, 200: -torch.inf, -1: torch.nan}
    for size in (300, 4100):
        clean = implementation.param(torch.randn(size).to(dtype))
        spoiled = implementation.param(clean.detach().clone())
        optimizers = [implementation.optimizer([param], codes=codes) for param in (clean, spoiled)]
        for step in range(3):
            give_gradients([clean])
            spoiled.grad = clean.grad.clone()
            if step == 1:
                for index, value in bad.items():
                    clean.grad[index], spoiled.grad[index] = 0, value
            for optimizer in optimizers:
                optimizer.step()
        assert spoiled.isnan().nonzero().flatten().tolist() == [index % size for index in bad]
        assert torch.equal(spoiled[~spoiled.isnan()], clean[~spoiled.isnan()])
        assert_same_state(optimizers[0].state[clean], optimizers[1].state[spoiled])


@pytest.mark.parametrize("scale", [1e-38, 1e-22, 1e17, 1e37])
def test_extreme_finite_gradients_leave_everything_finite(implementation, codes, scale):
    param = implementation.param(torch.randn(4096))
    optimizer = implementation.optimizer([param], codes=codes)
    for size in (scale, 1, scale):
        give_gradients([param], size)
        optimizer.step()
    assert param.isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "start", "lr"),
    [(torch.bfloat16, 1.0, 2e-4), (torch.float16, -1.0, 2e-5), (torch.float16, 2.0**-20, 5e-9)],
)
def test_updates_far_below_the_last_bit_add_up(implementation, dtype, start, lr):
    param = implementation.param(torch.full((8192,), start, dtype=dtype))
    assert (param - lr == param).all()
    optimizer = implementation.optimizer([param], lr=lr, weight_decay=0)
    for _ in range(10):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert (start - param.double().mean().item()) / (10 * lr) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_zero_rate_keeps_every_16_bit_value(implementation, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    param = implementation.param(values.clone())
    give_gradients([param])
    implementation.optimizer([param], lr=0).step()
    normal = ~(values.float().abs() < torch.finfo(torch.float32).tiny)  # Kernels may flush the others.
    torch.testing.assert_close(param.detach().cpu()[normal], values[normal], rtol=0, atol=0, equal_nan=True)
