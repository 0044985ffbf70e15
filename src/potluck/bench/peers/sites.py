"""Real peers on this machine, each in its own process: step time, link speed, and recovery from a kill."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from potluck import peers
from potluck.bench.harness.processes import Report, children, free_addresses
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import Timer, take_turns
from potluck.bench.peers import digits
from potluck.bench.peers.nvflare import nvflare_step_seconds
from potluck.bench.peers.simulated import quiet
from potluck.peers.links.interface import Closed, Opened, Received
from potluck.peers.links.tls import TlsLink
from potluck.peers.protocol.wire import Kind, Message
from potluck.peers.roster import read_roster
from potluck.peers.site.keys import keygen
from potluck.peers.site.records import PeerStep

_WARM_UP = 20  # Steps that are not timed.


def step_time(steps: int, nvflare: Path | None, rounds: int = 1) -> Iterator[Row]:
    """Four processes in a ring. `nvflare` is a Python that has it; the three then take turns."""
    links = {"TLS": "tls", "torch.distributed": "cluster"}
    sides: dict[str, Timer] = {name: partial(_step_seconds, links[name], _WARM_UP + steps) for name in links}
    if nvflare:
        sides["NVFlare"] = partial(nvflare_step_seconds, nvflare, _WARM_UP + steps, _WARM_UP)
    times = dict(zip(sides, map(statistics.median, take_turns(*sides.values(), rounds=rounds)), strict=True))
    for name, seconds in times.items():
        goal = {"TLS": 5, "torch.distributed": 15}.get(name)
        ratio = times["NVFlare"] / seconds if nvflare and goal else None
        detail = f"{ratio:.1f} times NVFlare's speed" if ratio else "" if nvflare else "NVFlare was not run"
        target = f"{goal} times NVFlare's speed" if goal else ""
        met = ratio >= goal if ratio and goal else None
        yield Row(f"step time, {name}", "ms", 1000 * seconds, target=target, detail=detail, met=met)


def link_speed(megabytes: int = 40, messages: int = 9) -> Iterator[Row]:
    with _sites(2) as (start, sites):
        sender, _ = (start(_stream, site, megabytes * 10**6, messages) for site in sites)
        speed = megabytes / statistics.median(sender.read())
    detail = f"{megabytes} MB messages"
    yield Row("encrypted link, loopback", "MB/s", speed, target="300 MB/s", detail=detail, met=speed >= 300)


def recovery() -> Iterator[Row]:
    with _sites(4) as (start, sites):
        running = [start(_report_steps, site, rank) for rank, site in enumerate(sites)]
        while running[0].read()[0] < _WARM_UP:
            pass
        running[1].kill()
        killed = time.monotonic()
        while (report := running[0].read())[2] != ("peer-2", "peer-3"):
            pass
    seconds, detail = report[1] - killed, "until a step across the gap"
    yield Row("after a kill", "s", seconds, target="10 s", detail=detail, met=seconds <= 10)


def write_roster(folder: Path, addresses: Sequence[str], topology: str = "ring") -> list[dict[str, Any]]:
    """Keys and a roster for sites named peer-0 and so on. Returns each site's arguments to `peers.train`."""
    roster, names = folder / "roster.toml", [f"peer-{place}" for place in range(len(addresses))]
    sites = [keygen(name, at, folder / f"{name}.key") for name, at in zip(names, addresses, strict=True)]
    roster.write_text("\n".join([f'topology = "{topology}"\n', *(site.entry() for site in sites)]))
    return [{"roster": roster, "name": name, "key": folder / f"{name}.key"} for name in names]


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
    with quiet():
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
