"""What splitting and allocating promise, on seeded random graphs."""

import itertools
import random

import pytest
import torch

from potluck.backends.allocate import allocate
from potluck.backends.interface import Temporary
from potluck.backends.torch.cpu import CpuBackend
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import assemble
from potluck.compiler.planning.split import split
from potluck.ir.builder import Builder
from potluck.ir.ops import Value, aten

DEVICES = 3


def overlap(a, b):
    return a.block == b.block and max(a.offset, b.offset) < min(a.offset + a.nbytes, b.offset + b.nbytes)


@pytest.mark.parametrize("seed", range(20))
def test_tensors_that_are_alive_together_never_share_memory(seed):
    rng = random.Random(seed)
    starts = [rng.randrange(40) for _ in range(80)]
    lives = [Temporary(rng.choice([0, 1, 64, 100, 900]), first, first + rng.randrange(6)) for first in starts]
    spots, sizes = allocate(lives, 64, 4096)
    for (a, here), (b, there) in itertools.combinations(zip(lives, spots, strict=True), 2):
        assert a.last < b.first or b.last < a.first or not overlap(here, there)
    assert all(s.offset % 64 == 0 and s.offset + s.nbytes <= sizes[s.block] <= 4096 for s in spots)
    busiest = max(sum(life.nbytes + 63 for life in lives if life.first <= t <= life.last) for t in range(46))
    assert sum(sizes) <= 2 * busiest


def placed_graph(seed):
    rng, builder = random.Random(seed), Builder()
    values = [Value("x", (64, 64), torch.float32) for _ in range(2)]
    for _ in range(60):
        builder.device = rng.randrange(DEVICES) if rng.random() < 0.5 else builder.device
        target = rng.choice([aten.add.Tensor, aten.mm.default])
        values.append(builder.one(target, (values[-1], rng.choice(values[-6:])), (64, 64), torch.float32))
    return builder.graph(values[:2], [values[30], values[-1]]), builder.devices


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_splits_come_in_an_order_that_can_run_and_no_value_is_sent_twice(seed, parallel):
    graph, placement = placed_graph(seed)
    runs = split(graph, placement, parallel)
    sent, held = set(graph.inputs), [set() for _ in range(DEVICES)]
    for run in runs:
        assert sent.issuperset(run.uploads)
        assert held[run.device].isdisjoint(run.uploads)
        held[run.device].update(run.uploads)
        assert held[run.device].issuperset(run.split.inputs)
        assert {placement[op] for op in run.split.ops} == {run.device}
        held[run.device].update(run.split.outputs)
        sent.update(run.downloads)
    assert sent.issuperset(graph.outputs)
    assert sum(len(run.split.ops) for run in runs) == len(graph.ops)


@pytest.mark.parametrize("seed", range(20))
def test_memory_that_another_device_pulls_from_is_not_reused_until_it_must_have_been_read(seed, monkeypatch):
    monkeypatch.setattr(CpuBackend, "reaches", lambda self, other: True)
    schedule = assemble(*placed_graph(seed), Machine(["cpu"] * DEVICES, [None] * DEVICES), parallel=True)
    maker = {value: run for run in schedule.runs for value in run.downloads}
    assert schedule.direct
    before, latest = {}, {}  # The runs that have surely ended when a run has made its pulls.
    for run in schedule.runs:
        waits = [maker[value] for value in run.uploads if value in maker] + latest.get(run.device, [])
        before[run], latest[run.device] = {r for wait in waits for r in (wait, *before[wait])}, [run]
    for value, reader in schedule.direct:
        spots = schedule.memory[maker[value].device].spots
        for run in schedule.runs:
            if run.device == maker[value].device and maker[value] in before[run]:
                written = (*run.uploads, *run.split.outputs)
                assert reader in before[run] or not any(overlap(spots[value], spots[v]) for v in written)
