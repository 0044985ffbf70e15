"""Loaders and streams as data, and batches that are made early."""

import os
import random
import time
from multiprocessing import active_children

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from training import toy_models as toy

import potluck
from potluck.training.randomness import preserved_randomness, reseed
from potluck.training.reading import ahead
from potluck.training.reading.sources import Streamed
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask


def train(data, loss_fn=toy.squared_error, **options):
    options = {"optimizer": toy.adamw, "devices": "cpu", "verbose": False} | options
    return potluck.train(toy.mlp(), data, loss_fn, **options)


def assert_same_run(result, other):
    toy.assert_same(result.model, result.loss_history, (other.model, other.loss_history))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data, self.passes = data, 0

    def __iter__(self):
        self.passes += 1
        return (self.data[index] for index in range(len(self.data)))


class Noisy(Dataset):
    def __init__(self, bad=None):
        self.points, self.bad = toy.points(), bad

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError("a bad sample")
        x, y = self.points[index]
        return x + torch.randn(4) + random.random(), y, os.getpid()


class Jittered(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index)[:2]


def doubled(samples):
    return [2 * part for part in default_collate(samples)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_gives_its_data_set_and_its_options(shuffle):
    options = {"batch_size": 5, "shuffle": shuffle, "collate_fn": doubled}
    assert_same_run(
        train(DataLoader(toy.points(), **options), epochs=2), train(toy.points(), epochs=2, **options)
    )


def test_a_loaders_sampler_decides_each_epoch_and_resumes(tmp_path):
    def run(**options):
        seen, sampler = [], WeightedRandomSampler([0, 1, 1, 0, 1], 8, generator=torch.Generator())

        def loss_fn(model, batch):
            seen.extend(batch.tolist())
            return model[0].weight.sum()

        train(DataLoader(range(5), 4, sampler=sampler), loss_fn, **options)
        return seen

    whole = run(epochs=3)
    assert set(whole) == {1, 2, 4} and len(whole) == 24 and whole[:8] != whole[8:16]
    assert run(steps=3, checkpoint_dir=tmp_path) + run(epochs=3, checkpoint_dir=tmp_path) == whole


def test_a_stream_is_read_once_in_its_order_and_begun_again_at_its_end():
    stream, options = Stream(toy.points(100)), {"batch_size": 40, "steps": 6}
    result = train(DataLoader(stream, 40), micro_batch_size=9, steps=6)
    expected = toy.plain_loop(toy.mlp(), stream.data, toy.squared_error, optimizer=toy.adamw, **options)
    toy.assert_same(result.model, result.loss_history, expected)
    assert stream.passes == 3


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu,cpu", marks=pytest.mark.slow)])
def test_a_stream_that_draws_random_numbers_resumes_on_any_layout(tmp_path, devices):
    options = {"batch_size": 30, "checkpoint_dir": tmp_path}
    stream = Stream(Jittered())
    train(stream, steps=3, **options)
    assert_same_run(train(stream, steps=6, devices=devices, **options), train(stream, steps=6, batch_size=30))
    with pytest.raises(potluck.Error, match="its data differs"):
        train(Stream(toy.points()), steps=7, **options)


def test_a_stream_gives_the_same_sample_at_a_place_in_whatever_order_it_is_asked():
    with preserved_randomness():
        straight, jumping = (Streamed(Stream(Jittered()), 3, 4) for _ in range(2))
        expected = [straight.at(place)[0] for place in range(150)]
        for place in random.Random(0).choices(range(150), k=20):
            assert jumping.at(place)[0].equal(expected[place])


@pytest.mark.slow
def test_a_shuffled_stream_of_datasets_resumes_across_epochs(tmp_path):
    import datasets

    def run(**options):
        seen, table = [], datasets.Dataset.from_dict({"n": range(40)})
        stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
        train(
            stream,
            lambda m, batch: seen.extend(batch["n"].tolist()) or m[0].weight.sum(),
            batch_size=10,
            **options,
        )
        return seen

    whole = run(steps=12)
    assert sorted(whole[:40]) == sorted(whole[40:80]) == list(range(40)) and whole[:40] != whole[40:80]
    assert run(steps=7, checkpoint_dir=tmp_path) + run(steps=12, checkpoint_dir=tmp_path) == whole


def test_held_out_data_may_be_a_loader_with_its_own_collate_fn_or_a_stream():
    held = toy.points(7)
    sets = {"plain": DataLoader(held, 2), "stream": Stream(held), "part": DataLoader(held, sampler=[1, 2])}
    result = train(DataLoader(toy.points(), 5, collate_fn=doubled), steps=1, eval_data=sets)
    batches = {"plain": held[:], "stream": doubled(list(held)), "part": held[1:3]}
    expected = {name: toy.squared_error(result.model, batch).item() for name, batch in batches.items()}
    assert result.eval_history[-1].metrics == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Stream([]), {"steps": 1}, "stream is empty"),
        (Stream([1]), {"epochs": 1}, "Give steps="),
        (Stream([1]), {"steps": 1, "shuffle": True}, "cannot shuffle a stream"),
        (Stream([1]), {"steps": 1, "eval_data": [1], "patience": 1}, "Give eval_every="),
        ([1], {"steps": 1, "eval_data": Stream(range(10**9))}, "over 100,000 samples"),
        (DataLoader([1], 2), {"steps": 1, "batch_size": 32}, "has its own batch_size"),
        (DataLoader([1], batch_sampler=[[0]]), {"steps": 1}, "in place of a batch_sampler"),
    ],
)
def test_what_cannot_be_kept_to_is_refused(data, options, message):
    with pytest.raises((ValueError, potluck.Error), match=message):
        train(data, **options)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_loaders_processes_make_the_batches_and_change_nothing(devices):
    def loss_fn(model, batch):
        assert not model.training or os.getpid() not in batch[2]
        return toy.squared_error(model, batch)

    before, options = set(active_children()), {"batch_size": 4, "shuffle": True}
    shares = [1] * len(devices.split(","))
    result = train(
        DataLoader(Noisy(), num_workers=2, **options), loss_fn, steps=9, devices=devices, shares=shares
    )
    assert_same_run(result, train(Noisy(), steps=9, **options))
    with pytest.raises(KeyError, match="a bad sample") as caught:
        train(DataLoader(Noisy(bad=9), 4, num_workers=1), steps=9)
    assert len(caught.value.result.loss_history) == 2 and set(active_children()) <= before


@pytest.mark.slow
def test_when_one_of_a_loaders_processes_dies_the_run_ends_and_leaves_none():
    class Dying(Noisy):
        def __getitem__(self, index):
            return os._exit(1) if index == 20 and get_worker_info() else super().__getitem__(index)

    before = set(active_children())
    with pytest.raises(RuntimeError, match="DataLoader worker") as caught:
        train(DataLoader(Dying(), 4, num_workers=2), steps=9)
    assert caught.value.result.stopped and set(active_children()) <= before


@pytest.mark.slow
def test_a_loaders_process_that_breaks_off_a_handover_is_named():
    class Lost:
        def __reduce__(self):  # As a shared tensor's socket is gone when its process has died.
            return os.stat, ("/no/such/socket",)

    def collate(samples):
        return Lost() if get_worker_info() else torch.utils.data.default_collate(samples)

    before = set(active_children())
    with pytest.raises(RuntimeError, match="DataLoader worker exited while it handed over"):
        train(DataLoader(Noisy(), 4, num_workers=1, collate_fn=collate), steps=3)
    assert set(active_children()) <= before


class Slow(Noisy):
    def __init__(self, bad=None):
        super().__init__(bad)
        self.read = []

    def __getitem__(self, index):
        time.sleep(0.001)
        self.read.append(index)
        return [part.float() for part in super().__getitem__(index)[:2]]


def test_a_batch_made_early_is_the_same_draws_nothing_and_keeps_its_error_for_its_step():
    task = TrainingTask(
        toy.mlp(), Slow(bad=5), toy.squared_error, Settings(steps=3, batch_size=2, shuffle=False), None
    )
    stream = ahead.ReadAhead(task, "cuda:0")
    with preserved_randomness():
        expected = task.stream().batch(range(2, 4))
        for number in (1, 2):
            stream.expect([places := range(2 * number - 2, 2 * number)], number)
            batch, state = stream.batch(places), (reseed(0), torch.get_rng_state(), random.getstate())
            stream.meanwhile()
            assert torch.get_rng_state().equal(state[1]) and random.getstate() == state[2]
        assert task.data.read == [2, 3, 0, 1, 2, 3, 4, 5] and batch[0].equal(expected[0])
        with pytest.raises(KeyError, match="a bad sample"):
            stream.batch(range(4, 6))


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
def test_a_vulkan_worker_makes_the_next_batch_before_it_waits_and_gets_the_same_result(monkeypatch):
    def run():
        data, read = Slow(), []
        options = {"batch_size": 2, "steps": 4, "devices": "vulkan:0", "verbose": False}
        model, note = toy.mlp(dtype=torch.float32), lambda _: read.append(len(data.read))
        return potluck.train(model, data, toy.squared_error, on_step=note, **options).loss_history, read

    early, read = run()
    monkeypatch.setattr(ahead.ReadAhead, "meanwhile", lambda _: None)
    losses, in_turn = run()
    assert early == losses and [a - b for a, b in zip(read, in_turn, strict=True)] == [2, 2, 2, 0]
