"""Peers that share one process: their accuracy for the bytes sent, through faults, and at scale."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from potluck import peers
from potluck.bench.harness.rows import Row
from potluck.bench.peers import digits
from potluck.peers.site.records import PeerResult, PeerStep
from potluck.peers.site.setup import make_setup
from potluck.peers.site.simulation import Simulation
from potluck.training.api import train

# Each recipe, the accuracy that it should reach, and the megabytes that a peer may send for it.
RECIPES: dict[str, tuple[dict[str, Any], float, float]] = {
    "4 bits": ({"lr": 0.1, "weight_decay": 0.02}, 93.5, 36),
    "4 bits, 4 local steps": ({"lr": 0.04, "weight_decay": 0.03, "local_steps": 4}, 92.5, 10),
}


def accuracy(seeds: int, steps: int = digits.STEPS) -> Iterator[Row]:
    data = digits.load_digits()
    options = digits.recipe(0.03, steps, weight_decay=0.05, batch_size=digits.PEERS * digits.BATCH)
    models = [
        train(digits.network, data.pooled, digits.classify, seed=s, **options).model for s in range(seeds)
    ]
    yield Row("accuracy, pooled data", "%", statistics.mean(map(digits.accuracy, models)))
    for name, (recipe, goal, budget) in RECIPES.items():
        options = digits.recipe(steps=steps, eval_every=steps, **recipe)
        runs = [
            peers.simulate(digits.network, data.parts, digits.classify, seed=s, **options)
            for s in range(seeds)
        ]
        scores = [digits.accuracy(results[0].model) for results in runs]
        score, sent = statistics.mean(scores), max(r.bytes_sent for results in runs for r in results) / 1e6
        detail = f"{sent:.1f} MB a peer; seeds {', '.join(f'{one:.1f}' for one in scores)}"
        target, met = f"{goal}% within {budget} MB", score >= goal and sent <= budget
        yield Row(f"accuracy, {name}", "%", score, target=target, detail=detail, met=met)


def fault_cost(seeds: int) -> Iterator[Row]:
    def score(**faults: tuple[int, int]) -> float:
        return statistics.mean(
            digits.accuracy(through_faults(seed, **faults)[0].model) for seed in range(seeds)
        )

    whole, target = score(), "under a point less"
    for fault in ("restart", "partition"):
        hurt, detail = score(**{fault: (300, 600)}), f"{whole:.2f}% without it"
        yield Row(f"accuracy, a {fault}", "%", hurt, target=target, detail=detail, met=whole - hurt < 1)


def through_faults(
    seed: int, restart: tuple[int, int] | None = None, partition: tuple[int, int] | None = None
) -> dict[int, PeerResult]:
    """Train on the digits over the in-process link. Each fault lasts from one step to another."""
    data, steps = digits.load_digits(), [0]
    options = digits.recipe(seed=seed, eval_every=digits.STEPS, **RECIPES["4 bits"][0])
    setup = make_setup(on_step=lambda record: steps.append(record.step), **options)
    simulation = Simulation(peers.topology("ring", digits.PEERS))

    def start(me: int) -> None:
        simulation.add(me, setup, digits.network, data.parts[me], digits.classify)

    events: list[tuple[int, Callable[[], None]]] = []
    if restart:
        events += zip(restart, (partial(simulation.kill, 3), partial(start, 3)), strict=True)
    if partition:
        cut = partial(simulation.network.cut, {0, 1, 2, 3}, {4, 5, 6, 7})
        events += zip(partition, (cut, simulation.network.heal), strict=True)
    with closing(simulation), quiet():
        for me in range(digits.PEERS):
            start(me)
        for step, happen in sorted(events, key=lambda event: event[0]):
            while steps[-1] < step:
                simulation.turn()
            happen()
        return simulation.finish()


@contextmanager
def quiet() -> Iterator[None]:
    log = logging.getLogger("potluck.peers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def scale(count: int = 64) -> Iterator[Row]:
    options = {"batch_size": 1, "devices": "cpu", "verbose": False, "lr": 0.0, "eval_every": 1}

    def sent_an_edge(kind: str, size: int) -> float:
        data = [TensorDataset(torch.ones(1, 196), torch.zeros(1, dtype=torch.long))] * size
        records: list[PeerStep] = []
        peers.simulate(
            digits.network, data, digits.classify, topology=kind, steps=3, on_step=records.append, **options
        )
        first, second = ([record for record in records if record.step == step] for step in (1, 2))
        before = {record.peer: record.bytes_sent for record in first}
        return max((record.bytes_sent - before[record.peer]) / len(record.neighbours) for record in second)

    few = sent_an_edge("ring", 8)
    for kind in ("ring", "torus", "exponential"):
        sent = sent_an_edge(kind, count)
        target, detail = f"{few:,.0f} B, as for 8", "a step to a neighbour"
        yield Row(f"traffic, {kind} of {count}", "B", sent, target=target, detail=detail, met=sent == few)
    for kind in ("ring", "torus", "exponential"):
        gap, rate = peers.topology(kind, count).spectral_gap, _consensus_rate(kind, count, options)
        target, detail = f"the gap, {gap:.4f}", "of the disagreement goes each step"
        met = abs(rate / gap - 1) < 0.1
        yield Row(f"convergence, {kind} of {count}", "", rate, target=target, detail=detail, met=met)


def _consensus_rate(kind: str, count: int, options: dict[str, Any], steps: int = 20) -> float:
    """The rate at which real 4-bit peers forget the pattern of disagreement that the matrix keeps longest."""
    values, vectors = torch.linalg.eigh(peers.topology(kind, count).weights)
    slowest = vectors[:, values[:-1].abs().argmax()]
    models = [nn.Linear(64, 1, bias=False, dtype=torch.float64) for _ in range(count)]
    direction = torch.randn(1, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for model, start in zip(models, slowest, strict=True):
        model.weight.data = start * direction
    results = peers.simulate(
        models,
        [[0.0]] * count,
        lambda model, batch: model.weight.square().sum(),
        topology=kind,
        algorithm="consensus",
        **options | {"steps": steps, "eval_every": steps},
    )
    spread = [sum(result.loss_history[step] for result in results) for step in (0, steps - 1)]
    return 1 - math.pow(spread[1] / spread[0], 0.5 / (steps - 1))
