import random
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck.distributed.process_group import ProcessGroup
from potluck.training.parallel import gradient_sync


@pytest.fixture(params=["small", "buckets"], autouse=True)
def route(request, monkeypatch):
    """Every test runs on both kinds of gradient sync. The buckets are tiny, and cut over three lanes."""
    if request.param == "buckets":
        monkeypatch.setattr(gradient_sync, "SMALL_BYTES", -1)
        monkeypatch.setattr(gradient_sync, "BUCKET_BYTES", 128)
        monkeypatch.setattr("potluck.distributed.process_group.LANE_BYTES", 16)
        monkeypatch.setattr("potluck.training.parallel.layout.WorkerLayout.lanes", 3)
    return request.param


def check(model, data, loss_fn, shares, micro_batch_size=None, tolerance=1e-10, **options):
    options = {"batch_size": 8, "optimizer": toy.adamw, **options}
    options |= {} if "epochs" in options else {"steps": 6}
    trained, outcome, records = train_in_threads(
        model, data, loss_fn, shares, micro_batch_size=micro_batch_size, **options
    )
    toy.assert_same(
        trained, outcome.progress.losses, toy.plain_loop(model, data, loss_fn, **options), tolerance
    )
    return outcome, records


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_layout_equals_a_plain_loop(seed):
    draw = random.Random(seed)
    shares = [draw.choice([0, 1, 1, 3]) for _ in range(draw.randint(1, 3))] + [1]
    draw.shuffle(shares)
    loss_fn = draw.choice([toy.squared_error, toy.masked_error])
    check(
        draw.choice([toy.mlp(), toy.seeded(toy.Branching)]),
        toy.points(),
        loss_fn,
        draw.choice([shares, len(shares)]),
        batch_size=draw.choice([7, 9] if loss_fn is toy.masked_error else [1, 2, 7]),
        epochs=1 if loss_fn is toy.squared_error else 2,
        micro_batch_size=draw.choice([None, 1, 2]),
        optimizer=draw.choice([toy.adamw, toy.sgd]),
        scheduler=draw.choice([None, toy.decay]),
        max_norm=draw.choice([None, 0.1]),
    )


def test_float32_differs_only_by_rounding():
    model, data = toy.mlp(dtype=torch.float32), toy.points(dtype=torch.float32)
    check(model, data, toy.masked_error, [3, 1], optimizer=toy.sgd, max_norm=0.5, tolerance=2e-6)


def test_a_worker_with_a_count_of_zero_may_return_a_constant():
    def loss_fn(model, batch):
        return toy.masked_error(model, batch) if (batch[1] > 0).any() else (0.0, 0)

    check(toy.mlp(), toy.points(), loss_fn, [7, 1], optimizer=toy.sgd)


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "NAdam", "Adadelta", "Rprop", "Adafactor"])
def test_optimizer_state_is_divided(name):
    def optimizer(parameters):
        return getattr(torch.optim, name)(parameters, lr=0.01)

    model, data = toy.mlp(), toy.points()
    outcome, _ = check(model, data, toy.squared_error, [1, 1], optimizer=optimizer)
    alone = potluck.train(
        model, data, toy.squared_error, steps=1, optimizer=optimizer, devices="cpu", verbose=False
    )
    held = [part.optimizer_bytes for part in outcome.devices]
    assert sum(held) == alone.optimizer_bytes
    assert min(held) > 0.15 * alone.optimizer_bytes


def test_the_4_bit_loss_curve_agrees_within_one_percent():
    model, data = toy.mlp(96, torch.float32), toy.points(200, torch.float32)
    options = {"steps": 40, "batch_size": 16, "lr": 1e-3, "shuffle": True}
    alone = potluck.train(model, data, toy.squared_error, devices="cpu", verbose=False, **options)
    _, outcome, _ = train_in_threads(model, data, toy.squared_error, [3, 1], **options)
    assert outcome.progress.losses == pytest.approx(alone.loss_history, rel=0.01)
    assert outcome.optimizer_bytes == alone.optimizer_bytes


@pytest.mark.parametrize(("shares", "batch_size"), [([3, 1], 8), ([0, 1, 1], 5), ([1, 1, 1, 1], 3)])
def test_batch_norm_uses_and_stores_the_whole_batchs_statistics(shares, batch_size):
    check(
        toy.convolutional(), toy.images(), toy.squared_error, shares, batch_size=batch_size, optimizer=toy.sgd
    )


def test_batch_norm_keeps_its_digits_far_from_zero_and_in_channels_last():
    data = toy.images()
    data.tensors[0].add_(1e4)
    model = toy.convolutional().to(memory_format=torch.channels_last)
    model[0].requires_grad_(False)
    trained, outcome, _ = train_in_threads(
        model, data, toy.squared_error, [5, 3], steps=3, batch_size=8, optimizer=toy.sgd
    )
    expected = toy.plain_loop(model, data, toy.squared_error, steps=3, batch_size=8, optimizer=toy.sgd)
    toy.assert_same(trained, outcome.progress.losses, expected)
    check(toy.convolutional().to(memory_format=torch.channels_last), toy.images(), toy.masked_error, [7, 1])


def test_batch_norm_can_be_differentiated_twice():
    def penalised(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return slope.square().sum(), len(inputs)

    model = toy.seeded(lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()))
    check(model, toy.points(), penalised, [3, 1], optimizer=toy.sgd, max_norm=1)


def test_a_batch_norm_that_only_some_workers_reach_hangs_nobody():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rare, self.last = nn.Linear(4, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)

        def forward(self, x):
            hidden, chosen = self.first(x).tanh(), x[:, 0] > 0
            if chosen.any():
                hidden = hidden.index_put((chosen,), self.rare(hidden[chosen]))
            return self.last(hidden)

    data = toy.points(8)
    data.tensors[0][:, 0] = torch.tensor([-1, -2, -3, -1, 1, 2, -1, 3])
    with pytest.warns(UserWarning, match="different BatchNorm layers"):
        check(toy.seeded(Routed), data, toy.squared_error, [1, 1], optimizer=toy.sgd)


def test_a_frozen_batch_norm_stays_frozen():
    model = toy.convolutional()
    model[1].eval()
    trained, _, _ = train_in_threads(model, toy.images(), toy.squared_error, [1, 1], steps=2, batch_size=8)
    assert trained[1].num_batches_tracked == 0
    assert trained[5].num_batches_tracked == 2


def test_batch_norm_with_micro_batches_warns():
    with pytest.warns(UserWarning, match="BatchNorm sees a micro-batch"):
        train_in_threads(
            toy.convolutional(),
            toy.images(),
            toy.squared_error,
            [3, 1],
            steps=2,
            batch_size=8,
            micro_batch_size=2,
        )


def test_a_gradient_that_grows_after_it_has_left_is_complete():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.shared = nn.Linear(4, 2), nn.Linear(2, 2)

        def forward(self, x):
            hidden = self.first(x)
            for _ in range(2):
                hidden = (
                    checkpoint(self.shared, hidden, use_reentrant=True)
                    if self.training
                    else self.shared(hidden)
                )
            return hidden

    check(toy.seeded(Twice), toy.points(), toy.squared_error, [1, 1], optimizer=toy.sgd)


def test_sparse_gradients_reach_a_sparse_optimizer():
    model = toy.seeded(lambda: nn.Sequential(nn.Embedding(30, 2, sparse=True)))
    data = [(index * 7 % 30, target) for index, (_, target) in enumerate(toy.points())]
    check(model, data, toy.squared_error, [1, 1], optimizer=lambda p: torch.optim.SparseAdam(p, lr=0.1))


def test_mixed_and_complex_dtypes_travel():
    model = nn.ParameterList(
        [torch.ones(4, dtype=torch.complex128), torch.ones(4, dtype=torch.float64), torch.tensor(0.5)]
    )

    def loss_fn(model, batch):
        return ((batch[0] * model[1] * 1j + model[0] * model[2]).abs() ** 2).mean()

    check(model, toy.points(), loss_fn, [3, 1], optimizer=toy.sgd, max_norm=1, tolerance=1e-6)


def test_gradients_leave_before_the_backward_pass_ends(route, monkeypatch):
    events, reduce = [], ProcessGroup.reduce
    monkeypatch.setattr(ProcessGroup, "reduce", lambda *args: events.append("sent") or reduce(*args))

    def loss_fn(model, batch):
        hidden = model[0](batch[0])
        hidden.register_hook(lambda _: events.append("first layer"))
        return (model[1:](hidden) - batch[1]).square().sum(), len(hidden)

    train_in_threads(toy.mlp(), toy.points(), loss_fn, [1], steps=1, optimizer=toy.sgd)
    assert events[0] == ("sent" if route == "buckets" else "first layer")


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_worker_out_of_memory_halves_its_micro_batch(where):
    def exhaust(_):
        torch.empty(2**60, dtype=torch.uint8)

    def cramped(model, batch):
        hidden = model[0](batch[0])
        if len(hidden) > 2 and model.training:
            exhaust(None) if where == "forward" else hidden.register_hook(exhaust)
        return (model[1:](hidden) - batch[1]).square().mean()

    options = {"steps": 3, "batch_size": 8, "optimizer": toy.sgd}
    with pytest.warns(UserWarning, match="out of memory on . samples, and goes on with micro-batches of"):
        trained, outcome, _ = train_in_threads(toy.mlp(), toy.points(), cramped, [3, 1], **options)
    expected = toy.plain_loop(toy.mlp(), toy.points(), toy.squared_error, **options)
    toy.assert_same(trained, outcome.progress.losses, expected)


def test_evaluation_counts_each_sample_once():
    sets = {"odd": toy.points(11), "lone": toy.points(4)}
    trained, outcome, records = train_in_threads(
        toy.mlp(),
        toy.points(),
        toy.masked_error,
        [3, 1, 1],
        steps=3,
        batch_size=5,
        eval_data=sets,
        eval_every=2,
    )
    evaluations = outcome.progress.evaluations
    assert [record.evaluation for record in records] == [None, *evaluations]
    for name, data in sets.items():
        total, count = toy.masked_error(trained, data.tensors)
        assert evaluations[-1].metrics[name] == pytest.approx((total / count).item(), abs=1e-12)


def test_a_checkpoint_resumes_on_other_workers(tmp_path):
    model, data = toy.seeded(toy.Branching), toy.points()
    options = {"batch_size": 5, "optimizer": toy.adamw, "scheduler": toy.decay}
    for steps, shares in ((2, [1, 1]), (4, [1, 3, 1])):
        train_in_threads(
            model, data, toy.squared_error, shares, steps=steps, checkpoint_dir=tmp_path, **options
        )
    result = potluck.train(
        model,
        data,
        toy.squared_error,
        steps=7,
        devices="cpu",
        shuffle=False,
        checkpoint_dir=tmp_path,
        verbose=False,
        **options,
    )
    assert result.resumed_from == 4
    toy.assert_same(
        result.model, result.loss_history, toy.plain_loop(model, data, toy.squared_error, steps=7, **options)
    )


def test_measured_shares_follow_the_speeds_and_keep_the_update(route):
    slow = []

    def loss_fn(model, batch):
        if threading.current_thread() is not threading.main_thread() and model.training:
            slow.append(model)
            time.sleep(0.03 * len(batch[0]) * (model is slow[0]))
        return toy.squared_error(model, batch)

    outcome, records = check(toy.mlp(), toy.points(), loss_fn, 2)
    assert records[0].shares == (4, 4)
    assert max(records[-1].shares) >= 6
    assert [part.samples for part in outcome.devices] == [
        sum(r.shares[rank] for r in records) for rank in (0, 1)
    ]
    assert max(part.waiting for part in outcome.devices) > 0.05


def test_only_a_plain_loss_that_is_no_mean_over_samples_warns():
    def per_target(model, batch):
        total, count = toy.masked_error(model, batch)
        return total / count

    def noisy(model, batch):
        return toy.squared_error(model, [batch[0] + torch.randn_like(batch[0]), batch[1]])

    options = {"steps": 1, "batch_size": 12, "devices": "cpu", "verbose": False}
    with pytest.warns(UserWarning, match="not a mean over samples"):
        train_in_threads(toy.mlp(), toy.points(), per_target, [0, 1, 1], steps=1, batch_size=12)
    with pytest.warns(UserWarning, match="not a mean over samples"):
        potluck.train(toy.mlp(), toy.points(), per_target, micro_batch_size=6, **options)
    with warnings.catch_warnings(action="error"):
        potluck.train(toy.mlp(), toy.points(), per_target, **options)
        potluck.train(toy.mlp(), toy.points(), noisy, micro_batch_size=6, **options)


def test_an_optimizer_with_a_function_among_its_options_resumes(tmp_path):
    def optimizer(parameters):
        built = toy.sgd([{"params": parameters, "note": print}])
        built.register_step_pre_hook(lambda self, *_: self.param_groups[0]["note"] and None)
        return built

    options = {"batch_size": 5, "optimizer": optimizer}
    for steps in (2, 4):
        trained, outcome, _ = train_in_threads(
            toy.mlp(),
            toy.points(),
            toy.squared_error,
            [1, 1],
            steps=steps,
            checkpoint_dir=tmp_path,
            **options,
        )
    expected = toy.plain_loop(toy.mlp(), toy.points(), toy.squared_error, steps=4, **options)
    toy.assert_same(trained, outcome.progress.losses, expected)
