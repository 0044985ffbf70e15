import math
import warnings

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck import peers
from potluck.training.checkpoint.folder import Checkpoints

# Training moves the one weight from 0 towards 10, a tenth of the way in a step. It is nearest to 4 at step 5.
FAR, NEAR = [torch.tensor([10.0]).double()] * 4, [torch.tensor([4.0]).double()] * 3


def walker():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1).requires_grad_(False)).double()
    nn.init.zeros_(model[0].weight)
    return model


def distance(model, batch):
    return (model[0].weight - batch).square().mean()


def walk(**options):
    defaults = {"steps": 50, "eval_data": NEAR, "eval_every": 1, "patience": 3, "devices": "cpu"}
    options = defaults | {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.05)} | options
    return potluck.train(walker(), FAR, distance, batch_size=2, verbose=False, **options)


def assert_ended(result, last, best):
    assert (len(result.loss_history), result.best_step, result.stopped) == (last, best, False)
    assert result.model[0].weight.item() == pytest.approx(10 * (1 - 0.9**best), abs=1e-12)


@pytest.mark.parametrize(
    ("options", "last", "best"),
    [
        ({}, 8, 5),
        ({"steps": 7}, 7, 5),
        ({"steps": 3}, 3, 3),
        ({"eval_every": None, "patience": 2}, 8, 4),
        ({"eval_data": {"near": NEAR, "far": FAR}}, 8, 5),
        ({"eval_data": {"far": FAR, "near": NEAR}, "steps": 12}, 12, 12),
        ({"eval_data": [-NEAR[0]], "eval_first": True}, 3, 0),
        pytest.param({"devices": "cpu,cpu"}, 8, 5, marks=pytest.mark.slow),
    ],
)
def test_patience_ends_the_run_and_returns_the_best_weights(options, last, best):
    records = []
    assert_ended(walk(on_step=records.append, **options), last, best)
    assert records[-1].step == records[-1].steps == last


def test_patience_holds_across_a_resume_and_keeps_only_what_is_trained(tmp_path):
    assert_ended(walk(steps=6, checkpoint_dir=tmp_path), 6, 5)
    assert list(Checkpoints(tmp_path).latest().state["progress"]["best"]["weights"]) == ["0.weight"]
    for resumed_from in (6, 8):
        assert_ended(result := walk(checkpoint_dir=tmp_path), 8, 5)
        assert result.resumed_from == resumed_from
    assert_ended(longer := walk(checkpoint_dir=tmp_path, patience=5), 10, 5)
    assert longer.loss_history == walk(patience=None, steps=10).loss_history


def scores(model, batch):
    output, positive = model(batch[0]), batch[1] > 0
    right = (output > 0) == positive
    return {"accuracy": right.to(output.dtype).mean(), "recall": ((right & positive).sum(), positive.sum())}


def expected_scores(model, data):
    found = scores(model, data[:])
    return {"accuracy": found["accuracy"].item(), "recall": int(found["recall"][0]) / int(found["recall"][1])}


@pytest.mark.parametrize("shares", [(1,), (5, 0, 2)])
def test_metrics_are_those_of_the_whole_set_on_any_layout(shares):
    held = {"a": toy.points(11), "b": toy.points(2)}
    options = {"batch_size": 7, "micro_batch_size": 3, "steps": 2, "eval_data": held, "metrics": scores}
    model, ending, _ = train_in_threads(toy.mlp(), toy.points(), toy.squared_error, shares, **options)
    found = ending.progress.evaluations[-1].metrics
    expected = {f"{name}/{k}": v for name in held for k, v in expected_scores(model, held[name]).items()}
    assert found == pytest.approx(expected | {name: found[name] for name in held}, abs=1e-12)


def evaluated(metrics, devices="cpu", **options):
    model, data, held = (
        toy.mlp(dtype=torch.float32),
        toy.points(23, torch.float32),
        toy.points(9, torch.float32),
    )
    options |= {"batch_size": 4, "steps": 3, "lr": 0.1, "eval_data": held, "devices": devices}
    result = potluck.train(model, data, toy.squared_error, metrics=metrics, **options)
    return result.eval_history[-1].metrics, expected_scores(result.model, held)


def test_metrics_are_printed_beside_the_loss(capsys):
    found, expected = evaluated(scores)
    assert found == pytest.approx(expected)
    assert f"  accuracy {found['accuracy']:.4f}" in capsys.readouterr().out.partition("held-out loss")[2]


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("options", [{"devices": "cpu", "recompute": True}, {"devices": "vulkan:0"}], ids=str)
def test_a_compiled_worker_captures_metrics_or_says_that_it_cannot(options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "metrics=")
        found, expected = evaluated(scores, verbose=False, **options)
    assert found == pytest.approx(expected)
    with pytest.warns(UserWarning, match="metrics= runs eagerly on the CPU"):
        found, expected = evaluated(lambda *both: {"a": scores(*both)["accuracy"].numpy()[()]}, **options)
    assert found["a"] == pytest.approx(expected["accuracy"])


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
def test_patience_returns_the_best_weights_of_a_vulkan_worker():
    options = {
        "steps": 50,
        "lr": 1.0,
        "eval_every": 1,
        "patience": 2,
        "devices": "vulkan:0",
        "verbose": False,
    }
    far, near = ([x.float() for x in data] for data in (FAR, NEAR))
    result = potluck.train(walker().float(), far, distance, eval_data=near, **options)
    assert len(result.loss_history) == result.best_step + 2
    best = min(record.loss for record in result.eval_history)
    assert distance(result.model, near[0]).item() == pytest.approx(best, abs=1e-6)


def test_a_metric_over_nothing_is_nan():
    assert math.isnan(evaluated(lambda *_: {"none": (math.nan, 0)}, verbose=False)[0]["none"])


@pytest.mark.parametrize(
    ("returned", "message"),
    [(0.5, "must return a dict"), ({"a": torch.ones(3)}, r"shape \(3,\)"), ({"a": (1, -1)}, "count of -1")],
)
def test_what_is_no_metric_is_refused(returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluated(lambda *_: returned, verbose=False)


def test_patience_needs_held_out_data_and_is_not_for_peers():
    with pytest.raises(ValueError, match="patience= has nothing to evaluate"):
        walk(eval_data=None, eval_every=None)
    with pytest.raises(ValueError, match="Peers cannot use patience"):
        peers.simulate(walker(), [FAR, FAR], distance, steps=2, eval_data=NEAR, patience=1)
