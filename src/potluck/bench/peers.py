"""Measure peers: accuracy for the bytes sent, step time, link speed, recovery, and scale."""

import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from potluck import peers
from potluck.bench import peers_digits as digits
from potluck.bench.peers_nvflare import nvflare_step_seconds
from potluck.bench.peers_sites import children, free_addresses, write_roster
from potluck.peers.links.interface import Closed, Opened, Received
from potluck.peers.links.tls import TlsLink
from potluck.peers.protocol.wire import Kind, Message
from potluck.peers.roster import read_roster
from potluck.peers.site.records import PeerResult, PeerStep
from potluck.peers.site.setup import make_setup
from potluck.peers.site.simulation import Simulation
from potluck.training.api import train

Report = Callable[[Any], None]

# Each recipe, the accuracy that it should reach, and the megabytes that a peer may send for it.
RECIPES: dict[str, tuple[dict[str, Any], float, float]] = {
    "4 bits": ({"lr": 0.1, "weight_decay": 0.02}, 93.5, 36),
    "4 bits, 4 local steps": ({"lr": 0.04, "weight_decay": 0.03, "local_steps": 4}, 92.5, 10),
}
_WARM_UP = 20


@dataclass(frozen=True)
class Row:
    case: str
    value: float
    unit: str
    detail: str = ""
    target: str = ""
    met: bool | None = None


def accuracy(seeds: int, steps: int = digits.STEPS) -> Iterator[Row]:
    data = digits.load_digits()
    options = digits.recipe(0.03, steps, weight_decay=0.05, batch_size=digits.PEERS * digits.BATCH)
    models = [
        train(digits.network, data.pooled, digits.classify, seed=s, **options).model for s in range(seeds)
    ]
    yield Row("accuracy, pooled data", statistics.mean(map(digits.accuracy, models)), "%")
    for name, (recipe, goal, budget) in RECIPES.items():
        options = digits.recipe(steps=steps, eval_every=steps, **recipe)
        runs = [
            peers.simulate(digits.network, data.parts, digits.classify, seed=s, **options)
            for s in range(seeds)
        ]
        scores = [digits.accuracy(results[0].model) for results in runs]
        score, sent = statistics.mean(scores), max(r.bytes_sent for results in runs for r in results) / 1e6
        detail = f"{sent:.1f} MB a peer; seeds {', '.join(f'{one:.1f}' for one in scores)}"
        yield Row(
            f"accuracy, {name}",
            score,
            "%",
            detail,
            f"{goal}% within {budget} MB",
            score >= goal and sent <= budget,
        )


def fault_cost(seeds: int) -> Iterator[Row]:
    def score(**faults: tuple[int, int]) -> float:
        return statistics.mean(
            digits.accuracy(through_faults(seed, **faults)[0].model) for seed in range(seeds)
        )

    whole = score()
    for fault in ("restart", "partition"):
        hurt, detail = score(**{fault: (300, 600)}), f"{whole:.2f}% without it"
        yield Row(f"accuracy, a {fault}", hurt, "%", detail, "under a point less", whole - hurt < 1)


def through_faults(
    seed: int, restart: tuple[int, int] | None = None, partition: tuple[int, int] | None = None
) -> dict[int, PeerResult]:
    """Train on the digits over the in-process link. Each fault lasts from one step to another."""
    data, steps = digits.load_digits(), [0]
    options = digits.recipe(seed=seed, eval_every=digits.STEPS, **RECIPES["4 bits"][0])
    plan = make_setup(on_step=lambda record: steps.append(record.step), **options)
    simulation = Simulation(peers.topology("ring", digits.PEERS))

    def start(me: int) -> None:
        simulation.add(me, plan, digits.network, data.parts[me], digits.classify)

    events: list[tuple[int, Callable[[], None]]] = []
    if restart:
        events += zip(restart, (partial(simulation.kill, 3), partial(start, 3)), strict=True)
    if partition:
        cut = partial(simulation.network.cut, {0, 1, 2, 3}, {4, 5, 6, 7})
        events += zip(partition, (cut, simulation.network.heal), strict=True)
    with closing(simulation), _quiet():
        for me in range(digits.PEERS):
            start(me)
        for step, happen in sorted(events, key=lambda event: event[0]):
            while steps[-1] < step:
                simulation.turn()
            happen()
        return simulation.finish()


@contextmanager
def _quiet() -> Iterator[None]:
    log = logging.getLogger("potluck.peers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def step_time(steps: int, nvflare: Path | None, rounds: int = 1) -> Iterator[Row]:
    """Four processes in a ring. `nvflare` is a Python that has it; the three then take turns."""
    cases: dict[str, Callable[[int], float]] = {
        "TLS": partial(_step_seconds, "tls"),
        "torch.distributed": partial(_step_seconds, "cluster"),
    }
    if nvflare:
        cases["NVFlare"] = partial(nvflare_step_seconds, nvflare, warm_up=_WARM_UP)
    times = [{name: case(_WARM_UP + steps) for name, case in cases.items()} for _ in range(rounds)]
    medians = {name: statistics.median(row[name] for row in times) for name in cases}
    for name, seconds in medians.items():
        goal = {"TLS": 5, "torch.distributed": 15}.get(name)
        ratio = medians["NVFlare"] / seconds if nvflare and goal else None
        detail = f"{ratio:.1f} times NVFlare's speed" if ratio else "" if nvflare else "NVFlare was not run"
        target = f"{goal} times NVFlare's speed" if goal else ""
        yield Row(
            f"step time, {name}",
            1000 * seconds,
            "ms",
            detail,
            target,
            ratio >= goal if ratio and goal else None,
        )


def link_speed(megabytes: int = 40, messages: int = 9) -> Iterator[Row]:
    with _sites(2) as (start, sites):
        sender, _ = (start(_stream, site, megabytes * 10**6, messages) for site in sites)
        speed = megabytes / statistics.median(sender.read())
    yield Row("encrypted link, loopback", speed, "MB/s", f"{megabytes} MB messages", "300 MB/s", speed >= 300)


def recovery() -> Iterator[Row]:
    with _sites(4) as (start, sites):
        running = [start(_report_steps, site, rank) for rank, site in enumerate(sites)]
        while running[0].read()[0] < _WARM_UP:
            pass
        running[1].kill()
        killed = time.monotonic()
        while (report := running[0].read())[2] != ("peer-2", "peer-3"):
            pass
    seconds = report[1] - killed
    yield Row("after a kill", seconds, "s", "until a step across the gap", "10 s", seconds <= 10)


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
        yield Row(
            f"traffic, {kind} of {count}",
            sent,
            "B",
            "a step to a neighbour",
            f"{few:,.0f} B, as for 8",
            sent == few,
        )
    for kind in ("ring", "torus", "exponential"):
        gap, rate = peers.topology(kind, count).spectral_gap, _consensus_rate(kind, count, options)
        detail = "of the disagreement goes each step"
        yield Row(
            f"convergence, {kind} of {count}",
            rate,
            "",
            detail,
            f"the gap, {gap:.4f}",
            abs(rate / gap - 1) < 0.1,
        )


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


@contextmanager
def _sites(count: int) -> Iterator[tuple[Callable[..., Any], list[dict[str, Any]]]]:
    with tempfile.TemporaryDirectory(prefix="potluck-") as folder, children() as start:
        yield start, write_roster(Path(folder), free_addresses(count))


def _step_seconds(link: str, steps: int) -> float:
    with _sites(4) as (start, sites):
        running = [start(_time_steps, link, site, rank, steps) for rank, site in enumerate(sites)]
        return statistics.mean(child.read() for child in running)


def _train(site: dict[str, Any], rank: int, steps: int, on_step: Callable[[PeerStep], None]) -> None:
    torch.manual_seed(rank)
    data = TensorDataset(torch.rand(512, 784), torch.randint(10, (512,)))
    options = digits.recipe(
        0.01, steps, optimizer=torch.optim.SGD, scheduler=None, eval_every=steps, on_step=on_step
    )
    peers.train(digits.network(784), data, digits.classify, **site, **options)


def _time_steps(report: Report, link: str, site: dict[str, Any], rank: int, steps: int) -> None:
    if link == "cluster":
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}
        dist.init_process_group("gloo", f"file://{site['roster'].parent}/store", rank=rank, world_size=4)
    times: list[float] = []
    _train(site if link == "tls" else {}, rank, steps + 1, lambda record: times.append(time.perf_counter()))
    report((times[steps - 1] - times[_WARM_UP - 1]) / (steps - _WARM_UP))


def _report_steps(report: Report, site: dict[str, Any], rank: int) -> None:
    with _quiet():
        _train(
            site, rank, 10**6, lambda r: None if rank else report((r.step, time.monotonic(), r.neighbours))
        )


def _stream(report: Report, site: dict[str, Any], size: int, messages: int) -> None:
    """The first site sends a message, and the second answers each with an empty one."""
    roster = read_roster(site["roster"])
    me = roster.index(site["name"])
    times: list[float] = []
    payload = torch.randint(256, (0 if me else size,), dtype=torch.uint8)
    with closing(TlsLink(roster, me, site["key"], size, timeout=20)) as link:
        link.listen()
        link.seek({1 - me}, {1 - me})
        while len(times) <= messages:
            link.wait(1)
            event = link.poll()
            if isinstance(event, Closed):
                return
            if isinstance(event, Received) or (isinstance(event, Opened) and me == 0):
                times.append(time.perf_counter())
                event.connection.send(Message(Kind.UPDATE, payload=payload))
    report([after - before for before, after in pairwise(times)])
