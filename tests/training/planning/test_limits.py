"""A job keeps to its memory limit, makes the update that it makes without one, and says if it cannot fit."""

import copy
import functools
import re

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from torch.nn import functional

import potluck
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.bench.harness.models import peak_bytes
from potluck.compiler.trace import captures
from potluck.training.planning.fitting import Fitting
from potluck.training.planning.plan import JobDoesNotFit
from potluck.training.replicas.step_compiler import StepCompiler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* runs on the host")]
MIB = 1 << 20


class Stack(nn.Module):
    """Residual layers with dropout, over rows of any length."""

    def __init__(self, layers=6, width=32, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(
                norm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Dropout(0.1),
                nn.Linear(4 * width, width),
            )
            for _ in range(layers)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def rows(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(length, 32, generator=generator) for length in lengths]


def padded(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def summed(model, x):
    real = (x != 0).any(-1, keepdim=True)
    return (model(x).square() * real).sum() / 32, real.sum()


def contrastive(model, x):
    pooled = model(x).mean(1)
    return functional.cross_entropy(pooled @ pooled.T, torch.arange(x.shape[0]))


def options(device, **changes):
    fixed = {"batch_size": 4, "steps": 2, "shuffle": False, "verbose": False, "collate_fn": padded}
    return {"devices": device, "optimizer": functools.partial(torch.optim.SGD, lr=0.05), **fixed, **changes}


def assert_same_update(result, data, loss_fn, **changes):
    expected = potluck.train(Stack(), data, loss_fn, **options("cpu", **changes))
    assert result.loss_history == pytest.approx(expected.loss_history, rel=2e-5)
    torch.testing.assert_close(result.params, expected.params, rtol=0, atol=2e-5)


@pytest.fixture
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("driver")
    return request.param


def measured(work, device, monkeypatch):
    """The result, and the most that the device held."""
    results, held = [], [0]
    if device == "cpu":
        peak = peak_bytes(lambda: results.append(work()), "cpu")
        return results[0], peak
    allocate = VulkanDevice.allocate

    def counting(self, nbytes):
        buffer = allocate(self, nbytes)
        held.append(sum(each.nbytes for each in self._buffers if each.host is None))
        return buffer

    monkeypatch.setattr(VulkanDevice, "allocate", counting)
    return work(), max(held)


@pytest.mark.parametrize(
    ("device", "loss_fn", "limit"),
    [("cpu", summed, 14), ("cpu", contrastive, 22), ("vulkan:0", contrastive, 22)],
    indirect=["device"],
)
def test_a_limit_is_kept_and_changes_no_update(device, loss_fn, limit, monkeypatch):
    model, data, given = Stack(), rows(*[1024] * 8), options(device, memory=limit * MIB)
    result, peak = measured(lambda: potluck.train(model, data, loss_fn, **given), device, monkeypatch)
    assert 0.9 * result.plan.peak_bytes[0] <= peak <= result.plan.peak_bytes[0] <= limit * MIB
    assert (result.plan.micro_batch_size == [4]) == (loss_fn is contrastive)
    assert result.plan.recomputed[0] > 0 or loss_fn is summed
    assert_same_update(result, data, loss_fn)


@pytest.mark.parametrize("device", ["cpu", "vulkan:0"], indirect=True)
def test_a_language_models_plan_is_never_under_what_it_takes_and_within_a_tenth(device, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=512, num_hidden_layers=6, num_attention_heads=2
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(256, (2, 256))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    given = {"devices": device, "batch_size": 2, "steps": 2, "recompute": True, "verbose": False}
    with monkeypatch.context() as patch:
        patch.setattr(VulkanDevice, "__init__", None)
        plan = potluck.plan_training(model, data, **given)
    result, peak = measured(lambda: potluck.train(model, data, **given), device, monkeypatch)
    assert 0.9 * plan.peak_bytes[0] <= peak <= plan.peak_bytes[0]
    assert result.plan.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.01)
    assert plan.weight_bytes[0] == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=0.02)
    assert plan.seconds > 0 and re.search(r"computes again: \d+ x", str(plan))


def test_the_level_that_was_planned_is_not_sought_again(monkeypatch):
    compiled, compile, fit = [], StepCompiler._compile, Fitting.fit
    monkeypatch.setattr(StepCompiler, "_compile", lambda *given: compiled.append(given) or compile(*given))
    monkeypatch.setattr(Fitting, "fit", lambda self: (fit(self), compiled.clear())[0])
    given = options("cpu", memory=5 * MIB, batch_size=2, steps=1)
    plan = potluck.train(Stack(), rows(1024, 1024), summed, **given).plan
    assert plan.micro_batch_size == [1] and plan.recomputed[0] > 0
    assert not [level for _, call, level in compiled if call.holding]


def test_recomputation_grows_only_as_the_limit_falls():
    def plan(**changes):
        return potluck.plan_training(Stack(12), rows(1024), summed, **options("cpu", batch_size=1, **changes))

    none, most = plan(recompute=False), plan(recompute=True)
    assert none.recomputed == [0] and most.activation_bytes[0] < 0.4 * none.activation_bytes[0]
    limits = [int(part * most.peak_bytes[0] + (1 - part) * none.peak_bytes[0]) for part in (0, 0.3, 0.7, 1)]
    plans = [plan(memory=limit) for limit in limits]
    assert all(0.85 * limit < each.peak_bytes[0] <= limit for each, limit in zip(plans, limits, strict=True))
    seconds = [each.seconds for each in plans]
    assert seconds == sorted(set(seconds)) and seconds[0] == none.seconds


def test_batches_of_any_length_and_evaluation_keep_to_the_plan_without_new_traces(monkeypatch):
    data = rows(100, 90, 80, 70, 200, 300, 250, 220, 1024, 50, 900, 60, 500, 400, 30, 510)
    changes = {"steps": 4, "eval_data": rows(2000, 1500, 10, 20)}
    given, traces, capture = options("cpu", memory=6 * MIB, **changes), [], captures.capture
    plan = potluck.plan_training(model := Stack(), data, summed, **given)
    monkeypatch.setattr(
        captures, "capture", lambda *arguments: traces.append(capture(*arguments)) or traces[-1]
    )
    result, peak = measured(lambda: potluck.train(model, data, summed, **given), "cpu", monkeypatch)
    assert peak <= plan.peak_bytes[0] <= 6 * MIB
    assert len(traces) <= 4  # Training and evaluation, each of one sample and of several.
    assert_same_update(result, data, summed, **changes)


def test_a_batch_that_is_longer_than_any_that_was_looked_at_is_planned_when_it_comes(monkeypatch):
    monkeypatch.setattr("potluck.training.planning.samples.longest", lambda data, count: [0] * count)
    data = rows(*[64] * 4, 64, 1024, 64, 64)
    result = potluck.train(Stack(), data, summed, **options("cpu", memory=6 * MIB))
    assert result.plan.peak_bytes[0] <= 6 * MIB and result.plan.micro_batch_size == [1]
    assert_same_update(result, data, summed)


def test_each_worker_keeps_to_its_own_limit():
    data, given = rows(*[1024] * 8), options(["cpu", "cpu"], shares=[1, 1], memory=[6 * MIB, "1GiB"])
    result = potluck.train(Stack(), data, summed, **given)
    assert result.plan.micro_batch_size == [1, 2] and result.plan.limit_bytes == [6 * MIB, 1 << 30]
    assert_same_update(result, data, summed)
    with pytest.raises(JobDoesNotFit) as caught:
        potluck.train(Stack(), data, summed, **given | {"memory": ["1GiB", MIB]})
    assert caught.value.remedies["memory"] == MIB + caught.value.missing_bytes


class RowNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


@pytest.mark.parametrize(
    ("norm", "changes", "remedy", "words"),
    [
        (RowNorm, {"memory": 8 * MIB}, "micro_batch_size", "BatchNorm"),
        (nn.LayerNorm, {"memory": 6 * MIB, "recompute": False}, "recompute", 'recompute="auto"'),
    ],
)
def test_a_job_that_does_not_fit_says_by_how_much_and_its_remedies_work(norm, changes, remedy, words):
    model, data, given = Stack(norm=norm), rows(*[1024] * 4), options("cpu", **changes)
    with pytest.raises(JobDoesNotFit, match=f"MiB is missing.*{words}") as caught:
        potluck.train(model, data, summed, **given)
    assert caught.value.result.loss_history == [] and set(caught.value.remedies) == {"memory", remedy}
    for name, value in caught.value.remedies.items():
        potluck.plan_training(model, data, summed, **given | {name: value})
    with pytest.raises(JobDoesNotFit):
        potluck.plan_training(model, data, summed, **given | {"memory": caught.value.remedies["memory"] - 1})


@pytest.mark.parametrize("memory", [[MIB], ["1GiB", MIB]])
def test_a_job_that_does_not_fit_says_so_before_the_first_evaluation(memory):
    given = options(["cpu"] * len(memory), memory=memory, eval_data=rows(8, 8), eval_first=True)
    with pytest.raises(JobDoesNotFit) as caught:
        potluck.train(Stack(), rows(*[1024] * 4), summed, **given)
    assert caught.value.result.eval_history == []


def test_a_model_that_cannot_be_captured_trains_eagerly_within_its_limit():
    def reading(model, x):
        return summed(model, x) if x.abs().sum() > 0 else None

    data = rows(*[1024] * 8)
    with pytest.warns(UserWarning) as said:
        result = potluck.train(Stack(), data, reading, **options("cpu", memory=16 * MIB))
        with pytest.raises(MemoryError, match="single sample"):
            potluck.train(Stack(), data, reading, **options("cpu", memory=2 * MIB))
    assert "runs eagerly" in str(said[0].message) and result.plan.micro_batch_size == [1]
    assert_same_update(result, data, summed)


def test_a_large_model_on_the_cpu_is_not_compiled_unasked_under_a_loss_that_may_change(monkeypatch):
    def annealed():
        weight = [1.0]
        result = potluck.train(
            Stack(1),
            rows(8, 8, 8, 8),
            lambda model, x: weight[0] * model(x).square().mean(),
            **options("cpu", on_step=lambda record: weight.insert(0, 0.0)),
        )
        return result.loss_history

    expected = annealed()
    monkeypatch.setattr("potluck.training.planning.limits._LARGE", 0)
    monkeypatch.setattr("potluck.training.planning.limits._TIGHT", 0)
    assert annealed() == expected and expected[1] == 0 < expected[0]


def test_an_eager_job_that_runs_out_on_one_sample_is_compiled():
    def cramped(model, x):
        if not torch.compiler.is_compiling() and x.shape[0] < 2 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return summed(model, x)

    data = rows(64, 64)
    result = potluck.train(Stack(), data, cramped, **options("cpu", batch_size=1))
    assert result.plan.activation_bytes[0] > 0
    assert_same_update(result, data, summed, batch_size=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpoints_are_honoured(reentrant):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=256, num_hidden_layers=6, num_attention_heads=2
    )
    plain, tokens = transformers.LlamaForCausalLM(config), torch.randint(64, (2, 64))
    checkpointed, data = copy.deepcopy(plain), [{"input_ids": row, "labels": row} for row in tokens]
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    given = options("cpu", batch_size=2, collate_fn=None, memory="1GiB", recompute=False)
    ours, theirs = (potluck.train(model, data, **given) for model in (checkpointed, plain))
    assert ours.plan.activation_bytes[0] < 0.5 * theirs.plan.activation_bytes[0]
    torch.testing.assert_close(ours.params, theirs.params, rtol=0, atol=1e-6)
