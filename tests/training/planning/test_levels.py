"""Every level of recomputation gives autograd's gradients, and large models fit where they should."""

import copy

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from training.planning import hollow
from training.replicas import architectures
from training.replicas.against_autograd import same_draws

import potluck
from potluck.compiler.passes.training.dropping import FEWEST_CUTS, LEVELS
from potluck.compiler.planning.budget import Choice, Cost, choose
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.ops import blocks_in, unrolled
from potluck.training.planning.fitting import described
from potluck.training.replicas.device_model import DeviceModel


def loss_of(model, batch):
    return (architectures.own_loss(model, batch),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: architectures.gpt2(5), lambda: architectures.text(3, 24)),
        (lambda: architectures.resnet18(), lambda: architectures.images(3, 32)),
    ],
    ids=["with dropout", "with batch norm"],
)
def test_every_level_gives_autograds_gradients_and_buffers(build, batch):
    model, batch = build().train(), batch()
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    with same_draws(7):
        loss_of(twin, batch)[0].backward()
    device_model, repeated = DeviceModel(model, "cpu"), []
    try:
        for level in (3, LEVELS // 2, LEVELS, FEWEST_CUTS):
            model.load_state_dict(start)
            device_model.upload(model.buffers())
            device_model.compiler.levels = [level]
            device_model.session._remembered.clear()
            device_model.clear_gradients()
            device_model.run(loss_of, batch, seed=7, gradients=True)
            device_model.download_gradients()
            device_model.download(model.buffers())
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=2e-5)
            torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
            step = device_model.compiler.compile(
                device_model.compiler.call(loss_of, batch, True, None), level
            )
            repeated.append(sum(op.recomputed for op in unrolled(step.graph.ops)))
    finally:
        device_model.close()
    assert repeated[0] < repeated[1] < repeated[2] <= repeated[3] and device_model.captures.count == 1


@pytest.mark.parametrize(
    ("limit", "launch", "expected"),
    [
        (500, 0, Choice(4, 0)),
        (350, 0, Choice(2, 0)),
        (450, 3, Choice(4, 2)),
        (130, 0, Choice(1, 8)),
        (110, 0, None),
    ],
)
def test_the_fastest_pair_that_fits_is_chosen(limit, launch, expected):
    def cost(samples, level):
        activations = samples * (100 - 9 * level)
        return Cost(100 + activations, activations, launch + samples * (1 + level / 24))

    assert choose(cost, 4, [4, 2, 1], range(9), limit) == expected


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda:0", "vulkan:0"])
def test_an_adapter_on_an_8b_model_in_4_bits_fits_in_7_gib(device, driver, monkeypatch):  # noqa: F811
    hollow.pretend_gpus(monkeypatch, bf16=True)
    steps, tokens = [], torch.randint(1000, (2, 2048))
    monkeypatch.setattr(
        "potluck.training.planning.workers.described",
        lambda *given: steps.append(given[1]) or described(*given),
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    options = {"batch_size": 2, "devices": device, "precision": "bf16", "memory": "7GiB"}
    plan = potluck.plan_training(hollow.adapted_llama("8b"), data, **options)
    print(plan)
    assert plan.peak_bytes[0] <= 7 << 30 and 0.2 < plan.recomputed[0] < 0.26
    assert plan.weight_bytes[0] / 2**30 == pytest.approx(4.58 + 0.16, abs=0.02)  # With the adapter.
    ops = steps[0].graph.ops
    assert len(ops) + sum(len(block.ops) for block in blocks_in(ops)) < len(list(unrolled(ops))) / 4
    attentions = [op for op in unrolled(ops) if op.target in (ATTENTION, ATTENTION_BACKWARD)]
    assert {op.arguments["query"].dtype.itemsize for op in attentions} == {2}
