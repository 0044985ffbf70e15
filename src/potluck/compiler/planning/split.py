"""Cut a placed graph into runs of operations on one device, and estimate how long they take."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from potluck.backends.interface import Split
from potluck.backends.rates import NOMINAL, Rates
from potluck.compiler.planning import cost
from potluck.ir.graph import Graph
from potluck.ir.ops import IN_PLACE, Op, Value

Placement = Mapping[Op, int]

_WORTH_A_SPLIT = 10 * NOMINAL.latency


@dataclass(frozen=True, eq=False)
class Run:
    """A split on a device. `uploads` come from the caller or another device just before it."""

    device: int
    split: Split
    uploads: tuple[Value, ...]
    downloads: tuple[Value, ...]


def split(
    graph: Graph, placement: Placement, parallel: bool = True, pause: int = 0, cuts: Sequence[int] = ()
) -> list[Run]:
    """In an order that can run. Each device keeps the graph's order, and is sent a value only once.

    The first `pause` operations are in runs of their own, which come first. No run crosses one of `cuts`.
    """
    edges = sorted({0, pause, *cuts, len(graph.ops)})
    parts = (replace(graph, ops=graph.ops[start:stop]) for start, stop in itertools.pairwise(edges))
    groups = [group for part in parts for group in _groups(part, placement, parallel)]
    if parallel:
        groups = _cut_where_others_wait(groups, placement)
    maker = {value: i for i, ops in enumerate(groups) for op in ops for value in op.outputs}
    devices = [placement[ops[0]] for ops in groups]
    inputs = [
        dict.fromkeys(v for op in ops for v in op.inputs if maker.get(v) != i) for i, ops in enumerate(groups)
    ]
    leaving, abroad = set(graph.outputs), set(graph.outputs)
    for values, device in zip(inputs, devices, strict=True):
        leaving.update(values)
        abroad.update(value for value in values if value in maker and devices[maker[value]] != device)
    present: set[tuple[Value, int]] = set()
    runs = []
    for ops, values, device in zip(groups, inputs, devices, strict=True):
        uploads = [v for v in values if v not in graph.weights and (v, device) not in present]
        made = [value for op in ops for value in op.outputs if value in leaving]
        present.update((value, device) for value in (*uploads, *made))
        outputs = [v for op in ops if op.target not in IN_PLACE for v in op.outputs if v in leaving]
        part = Split(tuple(ops), tuple(values), tuple(outputs), staying=frozenset(outputs) - abroad)
        runs.append(Run(device, part, tuple(uploads), tuple(value for value in made if value in abroad)))
    return runs


def _groups(graph: Graph, placement: Placement, parallel: bool) -> list[list[Op]]:
    """An operation joins its device's latest round, or starts the round after those that it waits for."""
    made: dict[Value, tuple[int, int]] = {}
    latest: dict[int, int] = {}
    groups: dict[tuple[int, int], list[Op]] = {}
    for op in graph.ops:
        device = placement[op]
        waits = [made[value][0] + 1 for value in op.inputs if value in made and made[value][1] != device]
        latest[device] = max([latest.get(device, 0), *waits])
        groups.setdefault(key := (latest[device], device), []).append(op)
        made.update(dict.fromkeys(op.outputs, key))
    awaited = {made[v] for op in graph.ops for v in op.inputs if v in made and made[v][1] != placement[op]}
    costly = {value for value in graph.inputs if value.dtype.is_floating_point}
    costly.update(value for value in graph.weights if len(value.shape) > 1)
    for op in graph.ops:
        costly.update(() if costly.isdisjoint(op.inputs) else op.outputs)
    ordered = []
    postponed: dict[int, list[Op]] = {}
    for key in sorted(groups, key=lambda key: key[0]):
        ops = postponed.pop(key[1], [])
        ops += groups[key]
        # Masks and positions that no one else waits for are not worth a split of their own.
        early = parallel and any(not costly.isdisjoint(op.inputs) for op in groups[key])
        if not early and key not in awaited and key[0] < latest[key[1]]:
            postponed[key[1]] = ops
        else:
            ordered.append(ops)
    return ordered


def _cut_where_others_wait(groups: list[list[Op]], placement: Placement) -> list[list[Op]]:
    """End a split once it has made all that another device needs, if much work would follow."""
    made = {v: (i, j) for i, ops in enumerate(groups) for j, op in enumerate(ops) for v in op.outputs}
    ends: list[set[int]] = [set() for _ in groups]
    for ops in groups:
        needed: dict[int, int] = {}
        for i, j in (made[value] for op in ops for value in op.inputs if value in made):
            if placement[groups[i][0]] != placement[ops[0]]:
                needed[i] = max(needed.get(i, 0), j + 1)
        for i, end in needed.items():
            ends[i].add(end)
    pieces = []
    for ops, candidates in zip(groups, ends, strict=True):
        cuts, following = [len(ops)], 0.0
        for j in range(len(ops) - 1, min(candidates, default=len(ops)) - 1, -1):
            following += cost.seconds(ops[j], NOMINAL)
            if j in candidates and following > _WORTH_A_SPLIT:
                cuts.append(j)
                following = 0.0
        cuts = [0, *reversed(cuts)]
        pieces += [ops[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]
    return pieces


def estimate(runs: Sequence[Run], ids: Sequence[str], rates: Sequence[Rates], parallel: bool) -> float:
    """Seconds for one call. Two mentions of a device share its speed."""
    free: dict[str, float] = {}
    ready: dict[Value, float] = {}
    for run in runs:
        own, hardware = rates[run.device], ids[run.device] if parallel else ""
        time = max([free.get(hardware, 0.0), *(ready.get(value, 0.0) for value in run.uploads)])
        time += cost.copy_seconds(sum(value.nbytes for value in (*run.uploads, *run.downloads)), [own])
        free[hardware] = time + sum(cost.seconds(op, own) for op in run.split.ops)
        ready.update(dict.fromkeys(run.downloads, free[hardware]))
    return max(free.values(), default=0.0)
