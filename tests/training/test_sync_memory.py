"""A worker's plan counts the buffers that carry gradients and weights to the other workers."""

import functools
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck.distributed.process_group import ProcessGroup
from potluck.training.parallel.gradient_sync import BucketSync, WorkerReport, _Ownership

OPTIONS = {"batch_size": 8, "steps": 3, "optimizer": functools.partial(torch.optim.SGD, lr=0.01)}
MIB = 1 << 20


def layers(*widths):
    """A weight of 768 by 768 travels alone, and one of 768 by 256 in a bucket."""
    sizes = zip((4, *widths), (*widths, 2), strict=True)
    return toy.seeded(lambda: nn.Sequential(*(nn.Linear(*each) for each in sizes)))


def assert_as_a_plain_loop(trained, job):
    expected, _ = toy.plain_loop(*job, **OPTIONS)
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=0, atol=1e-10)


@pytest.mark.slow
def test_cpu_workers_plan_for_what_the_sync_takes(monkeypatch):
    model, staging = layers(768, 768, 768, 256, 768, 256), BucketSync._staging
    live, peaks = defaultdict(weakref.WeakSet), defaultdict(int)

    def counting(self, bucket):
        flat, group = staging(self, bucket), self._group
        live[group.rank].add(flat.untyped_storage())
        parts[group.rank] = group._spares
        peaks[group.rank] = max(peaks[group.rank], sum(each.nbytes() for each in live[group.rank]))
        return flat

    parts = {}
    monkeypatch.setattr(BucketSync, "_staging", counting)
    job, options = (model, toy.points(), toy.squared_error), {"memory": "64MiB", **OPTIONS}
    with mock.patch("potluck.compiler.trace.effects._host_randomness"):
        trained, ending, _ = train_in_threads(*job, [1, 1], **options)
    assert_as_a_plain_loop(trained, job)
    (alone,) = potluck.plan_training(*job, devices="cpu", **options).state_bytes
    plan = potluck.plan_training(*job, devices="cpu,cpu", shares=[1, 1], **options)
    assert plan.state_bytes == ending.plan.state_bytes
    for rank, planned in enumerate(plan.state_bytes):
        taken = peaks[rank] + sum(part.nbytes for own in parts[rank].values() for part in own)
        assert 0.9 * (planned - alone) <= taken <= planned - alone


@pytest.mark.gpu
@pytest.mark.parametrize("nccl", [False, True])
def test_the_sync_takes_no_more_of_a_card_than_was_planned(nccl, monkeypatch):
    """The other worker is on the CPU, or with NCCL there is none, so that the card's peak is one worker's."""
    peaks, combine, share = [], BucketSync.combine, BucketSync.share_weights

    def measured(method):
        def call(self, *arguments):
            if not self._parameters[0].is_cuda:
                return method(self, *arguments)
            torch.cuda.reset_peak_memory_stats()
            held, result = torch.cuda.memory_allocated(), method(self, *arguments)
            peaks.append(torch.cuda.max_memory_allocated() - held)
            return result

        return call

    monkeypatch.setattr(BucketSync, "combine", measured(combine))
    monkeypatch.setattr(BucketSync, "share_weights", measured(share))
    job = layers(2048, 2048, 2048, 96, 2048), toy.points(), toy.squared_error
    shares, devices = ([1], ["cuda:0"]) if nccl else ([1, 1], ["cuda:0", "cpu"])
    with mock.patch("potluck.compiler.trace.effects._host_randomness"):
        trained, ending, _ = train_in_threads(*job, shares, devices, nccl, memory="256MiB", **OPTIONS)
    assert_as_a_plain_loop(trained, job)
    (alone,) = potluck.plan_training(*job, devices="cuda:0", memory="256MiB", **OPTIONS).state_bytes
    counted = ending.plan.state_bytes[0] - alone
    assert peaks and max(peaks) <= counted + 4096 and counted < 4 * MIB


@pytest.mark.gpu
def test_a_worker_that_streams_its_state_goes_by_the_host_although_nccl_works():
    job = layers(*[1024] * 12), toy.points(), toy.squared_error
    trained, ending, _ = train_in_threads(*job, [1], ["cuda:0"], True, memory="64MiB", **OPTIONS)
    assert ending.plan.streamed_bytes[0]
    assert_as_a_plain_loop(trained, job)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_late_gradient_is_added_to_a_sum_in_the_owners_own_memory(in_place):
    store = dist.HashStore()

    def work(rank):
        group, model = ProcessGroup(rank, 2), nn.Linear(4, 4, bias=False)
        group.connect(store, {"hostname": "127.0.0.1"}, 60, None, 1)
        try:
            sync = BucketSync(_Ownership(model, [model.weight], [0], group, []), True, in_place and rank == 0)
            sync.begin()
            sync.last_backward()
            if rank == 0:
                model.weight.grad = torch.ones(4, 4)
            else:
                (10 * model.weight).sum().backward()
                (100 * model.weight).sum().backward()
            sync.combine(WorkerReport(*[0] * len(fields(WorkerReport))))
            return model.weight.grad
        finally:
            group.close(cleanly=True)

    with ThreadPoolExecutor(2) as threads:
        owners, _ = threads.map(work, range(2))
    assert torch.equal(owners, torch.full((4, 4), 111.0))
