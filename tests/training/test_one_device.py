import copy
import dataclasses
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn
from training import toy_models as toy

import potluck
from potluck.training.checkpoint.folder import Checkpoints


def train(model=None, data=None, loss_fn=toy.squared_error, **options):
    options = {"batch_size": 5, "devices": "cpu", "verbose": False, **options}
    return potluck.train(
        toy.mlp() if model is None else model, toy.points() if data is None else data, loss_fn, **options
    )


def dropping(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 80), nn.Dropout(), nn.Linear(80, 80), nn.Linear(80, 2)).to(dtype)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize("loss_fn", [toy.squared_error, toy.masked_error])
def test_it_equals_a_plain_loop(loss_fn, micro_batch_size):
    model = toy.seeded(toy.Branching)
    options = {"batch_size": 7, "epochs": 2, "optimizer": toy.adamw, "scheduler": toy.decay, "max_norm": 0.2}
    result = train(model, loss_fn=loss_fn, shuffle=False, micro_batch_size=micro_batch_size, **options)
    toy.assert_same(
        result.model, result.loss_history, toy.plain_loop(model, toy.points(), loss_fn, **options)
    )
    assert result.model.first.weight is result.model.tied.weight
    assert list(result.params) == [name for name, _ in model.named_parameters()]


def test_the_default_optimizer_is_the_4_bit_one():
    model, data = toy.mlp(80, torch.float32), toy.points(dtype=torch.float32)
    result = train(model, data, steps=4, shuffle=False)
    expected = toy.plain_loop(
        model, data, toy.squared_error, batch_size=5, steps=4, optimizer=potluck.AdamW4bit
    )
    toy.assert_same(result.model, result.loss_history, expected, 1e-12)
    assert result.optimizer_bytes < 2 * sum(p.numel() for p in model.parameters())


def test_the_callers_model_and_random_state_are_untouched():
    model, data = dropping(torch.float64), toy.points()
    before = copy.deepcopy(model.state_dict())
    draws = []
    for trains in (False, True):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        if trains:
            result = train(lambda: model, data, steps=2)
        draws.append((torch.rand(()).item(), random.random(), np.random.rand()))
    assert draws[0] == draws[1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not result.model.training
    assert all(p.grad is None for p in (*model.parameters(), *result.model.parameters()))


def test_the_seed_decides_weights_order_and_dropout():
    data = toy.points(dtype=torch.float32)
    first, again, other = (train(dropping, data, steps=3, seed=seed).loss_history for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_it_trains_under_the_callers_modes(mode):
    model, data = toy.mlp(), toy.points()
    with mode():
        inside = train(model, data, steps=3, optimizer=toy.sgd)
    assert inside.loss_history == train(model, data, steps=3, optimizer=toy.sgd).loss_history


def test_bf16_autocasts_and_keeps_the_weights_dtype():
    seen = []
    model = toy.mlp(dtype=torch.float32)
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    result = train(model, toy.points(dtype=torch.float32), steps=1, precision="bf16")
    assert seen == [torch.bfloat16]
    assert result.model[0].weight.dtype == torch.float32


def test_records_describe_each_step():
    records, held_out = [], toy.points(7)
    result = train(
        epochs=1,
        optimizer=toy.sgd,
        scheduler=toy.decay,
        on_step=records.append,
        eval_data=held_out,
        eval_every=2,
        eval_first=True,
    )
    assert [(r.step, r.steps, r.samples, r.count) for r in records] == [
        (i + 1, 5, n, n) for i, n in enumerate([5, 5, 5, 5, 3])
    ]
    assert [r.lr for r in records] == [0.05, 0.05, 0.025, 0.025, 0.025]
    assert [r.loss for r in records] == result.loss_history
    assert [r.step for r in result.eval_history] == [0, 2, 4, 5]
    assert [r.evaluation for r in records if r.evaluation] == result.eval_history[1:]
    assert result.eval_history[-1].loss == pytest.approx(
        toy.squared_error(result.model, held_out.tensors).item(), abs=1e-12
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.eval_history[0].loss = 0


def test_verbose_prints_every_so_many_steps_and_a_summary(capsys):
    train(steps=5)
    assert capsys.readouterr().out == ""
    train(steps=5, verbose=2)
    *steps, summary = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in steps] == ["2/5", "4/5", "5/5"]
    assert all(word in summary for word in ("cpu: 25 samples", "computing", "exchanging", "waiting"))


SCHEDULERS = {
    "none": None,
    "one cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.01, total_steps=9),
    "lambda": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "plateau": lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "sequence": lambda o: torch.optim.lr_scheduler.SequentialLR(
        o, [torch.optim.lr_scheduler.LinearLR(o), toy.decay(o)], [3]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stopped_run_resumes_bit_for_bit(tmp_path, name, dtype):
    data, stop = toy.points(dtype=dtype), threading.Event()
    options = {"steps": 9, "scheduler": SCHEDULERS[name], "eval_data": data, "eval_every": 3}
    whole = train(lambda: dropping(dtype), data, **options)
    options["checkpoint_dir"] = tmp_path
    part = train(
        lambda: dropping(dtype), data, stop=stop, on_step=lambda r: r.step == 4 and stop.set(), **options
    )
    assert part.stopped and part.loss_history == whole.loss_history[:4]
    for resumed_from in (4, 9):
        rest = train(lambda: dropping(dtype), data, **options)
        assert (rest.resumed_from, rest.stopped, rest.optimizer_bytes) == (
            resumed_from,
            False,
            whole.optimizer_bytes,
        )
        toy.assert_same(rest.model, rest.loss_history, (whole.model, whole.loss_history), 0)
        assert [r.loss for r in rest.eval_history] == [r.loss for r in whole.eval_history]


def test_more_epochs_continue_after_a_short_step_with_no_sample_repeated(tmp_path):
    seen = []

    def loss_fn(model, batch):
        seen.extend(batch.tolist())
        return model[0].weight.sum() * 0

    for epochs in (1, 2):
        train(data=range(7), loss_fn=loss_fn, epochs=epochs, shuffle=False, checkpoint_dir=tmp_path)
    assert seen == [*range(7), *range(7)]


def test_ctrl_c_saves_and_stops(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        train(
            steps=9,
            checkpoint_dir=tmp_path,
            on_step=lambda r: r.step == 3 and os.kill(os.getpid(), signal.SIGINT),
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert len(caught.value.result.loss_history) == Checkpoints(tmp_path).latest().step == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": toy.mlp(9)}, r"0.weight is float64 \[8, 4\] there and float64 \[9, 4\] here"),
        ({"model": nn.Sequential(toy.mlp()[0], nn.ReLU(), *toy.mlp()[2:])}, "1 is Tanh there and ReLU here"),
        ({"data": toy.points(24)}, "data length is 23 there and 24 here"),
        ({"batch_size": 6}, "batch size is 5 there and 6 here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"optimizer": toy.sgd}, "optimizer is AdamW4bit there and SGD here"),
    ],
)
def test_another_run_is_refused_with_the_difference(tmp_path, change, message):
    train(steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=message) as caught:
        train(steps=4, checkpoint_dir=tmp_path, **change)
    assert isinstance(caught.value, potluck.Error)
    assert Checkpoints(tmp_path).steps() == [2]


def test_a_resumed_run_says_what_it_cannot_change(tmp_path):
    train(steps=2, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="goes on with its own rate"):
        train(steps=3, lr=0.5, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="at step 3, past the end"):
        assert len(train(steps=1, checkpoint_dir=tmp_path).loss_history) == 3


@pytest.mark.parametrize(
    ("fault", "message"), [("loss", "loss is nan at step 3"), ("gradient", "not finite after step 3")]
)
def test_divergence_ends_the_run_and_spoils_no_checkpoint(tmp_path, fault, message):
    calls = iter(range(1, 10))

    def loss_fn(model, batch):
        loss = toy.squared_error(model, batch)
        if next(calls) < 3:
            return loss
        return loss * torch.nan if fault == "loss" else (loss * 0).sqrt()

    with pytest.raises(potluck.Error, match=message):
        train(loss_fn=loss_fn, steps=5, optimizer=toy.sgd, checkpoint_dir=tmp_path, checkpoint_every=1)
    latest = Checkpoints(tmp_path).latest()
    assert latest.step == 2 and all(value.isfinite().all() for value in latest.state["model"].values())


def test_a_step_that_counts_nothing_changes_nothing():
    data = toy.points()
    data.tensors[1].fill_(-1)
    with pytest.warns(UserWarning, match="count of 0"):
        result = train(data=data, loss_fn=toy.masked_error, steps=2, optimizer=toy.sgd)
    toy.assert_same(result.model, result.loss_history, (toy.mlp(), [0, 0]), 0)


def test_a_loss_that_ignores_the_given_model_warns():
    outer = toy.mlp()
    with pytest.warns(UserWarning, match="no gradient"):
        train(outer, loss_fn=lambda _, batch: toy.squared_error(outer, batch), steps=2)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [(toy.convolutional(), toy.images(), "BatchNorm"), (toy.mlp(), toy.points(), "single sample")],
)
@pytest.mark.filterwarnings("ignore:cpu ran out")
def test_memory_that_halving_cannot_find_is_an_error(model, data, message):
    with pytest.raises(potluck.Error, match=f"cpu ran out of memory.*{message}"):
        train(model, data, lambda model, batch: torch.empty(2**60, dtype=torch.uint8), steps=1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"steps": None}, ValueError, "exactly one"),
        ({"epochs": 1}, ValueError, "exactly one"),
        ({"steps": 0}, ValueError, "steps must be 1 or more"),
        ({"batch_size": 2.5}, TypeError, "whole number"),
        ({"lr": 0.1, "optimizer": toy.sgd}, ValueError, "default optimizer"),
        ({"lr": float("nan")}, ValueError, "lr must be finite"),
        ({"max_norm": 0}, ValueError, "max_norm"),
        ({"precision": "fp16"}, ValueError, "bf16"),
        ({"shares": [1, 1]}, ValueError, "2 entries for 1"),
        ({"eval_every": 2}, ValueError, "eval_data"),
        ({"eval_data": {"a": []}}, ValueError, r"eval_data\['a'\] is empty"),
        ({"worker_timeout": 0}, ValueError, "worker_timeout"),
        ({"data": []}, ValueError, "empty"),
        ({"data": iter([1])}, TypeError, r"len\(\) and \[i\]"),
        ({"data": torch.utils.data.DataLoader([1])}, ValueError, "has its own batch_size"),
        ({"model": "gpt2"}, TypeError, "nn.Module"),
        ({"model": nn.ReLU()}, ValueError, "nothing to train"),
        ({"model": nn.LazyLinear(2)}, ValueError, "no shape yet"),
        ({"model": nn.Linear(4, 2, device="meta")}, ValueError, "meta device"),
        ({"loss_fn": None}, TypeError, "only for a transformers model"),
        ({"loss_fn": nn.MSELoss()}, TypeError, r"takes \(output, target\)"),
        ({"loss_fn": lambda model, batch: model(batch[0])}, ValueError, r"shape \(5, 2\)"),
        ({"loss_fn": lambda model, batch: (model(batch[0]).sum(), -1)}, ValueError, "count of -1"),
        ({"optimizer": toy.sgd(toy.mlp().parameters())}, TypeError, "must be a function"),
        ({"optimizer": lambda _: toy.sgd(toy.mlp().parameters())}, ValueError, "parameters that it is given"),
        ({"optimizer": torch.optim.LBFGS}, ValueError, "LBFGS"),
        ({"stop": True}, TypeError, "Event"),
    ],
)
def test_a_wrong_argument_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        train(**{"steps": 1, **options})
