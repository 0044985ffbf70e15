import collections
import dataclasses
import random

import numpy as np
import torch
from training import toy_models as toy

from potluck.training.samples import SampleStream, to_device


def test_each_epoch_is_its_own_permutation_however_the_stream_is_cut():
    whole = SampleStream(range(10), seed=3).indices(range(30)).tolist()
    epochs = [whole[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    stream = SampleStream(range(10), seed=3)
    for start, stop in ((25, 30), (3, 27), (0, 1), (10, 10)):
        assert stream.indices(range(start, stop)).tolist() == whole[start:stop]
    assert SampleStream(range(10), seed=4).indices(range(30)).tolist() != whole


def test_the_order_never_changes_since_checkpoints_continue_it():
    assert SampleStream(range(8), seed=0).indices(range(12)).tolist() == [4, 5, 2, 0, 6, 7, 1, 3, 6, 0, 1, 3]


def test_randomness_in_a_sample_depends_on_its_place_alone():
    class Augmented:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    whole = SampleStream(Augmented()).batch(range(6))
    assert torch.equal(SampleStream(Augmented()).batch(range(3, 5)), whole[3:5])
    assert len(whole.unique()) == whole.numel()


def test_a_tensor_dataset_gives_the_batch_that_collating_gives():
    data = toy.points()
    fast, plain = (SampleStream(source).batch(range(20, 30)) for source in (data, list(data)))
    assert type(fast) is type(plain)
    torch.testing.assert_close(fast, plain, rtol=0, atol=0)


def test_a_batch_moves_whole_and_keeps_its_containers():
    Pair = collections.namedtuple("Pair", "left right")
    Box = dataclasses.make_dataclass("Box", ["item"], frozen=True)
    batch = collections.UserDict(pair=Pair(torch.ones(1), "text"), boxes=[Box(torch.ones(1))])
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is collections.UserDict
    assert moved["pair"].left.is_meta and moved["pair"].right == "text" and moved["boxes"][0].item.is_meta
    assert batch["pair"].left.is_cpu and batch["boxes"][0].item.is_cpu
