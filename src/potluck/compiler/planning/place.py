"""Choose a device for each operation: propose a few layouts, and keep the fastest that fits."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from potluck.compiler.planning import cost
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import DoesNotFit, Schedule, assemble
from potluck.compiler.planning.split import estimate, split
from potluck.ir.builder import VIEWS
from potluck.ir.graph import Graph, Weight, readers
from potluck.ir.ops import Op, Value, aten

Homes = Mapping[Weight, Sequence[int]]  # The devices that hold each weight already.

_SMALL = 4096  # Bytes. A weight this small, read in several places, is copied sooner than followed.
_WORTH_BRANCHING = 0.8  # Estimates are rough, so running branches apart must promise this much.


@dataclass(frozen=True)
class Problem:
    graph: Graph
    machine: Machine
    pins: Mapping[Op, int]
    homes: Homes
    parallel: bool

    @cached_property
    def read_by(self) -> dict[Value, list[Op]]:
        return readers(self.graph.ops)

    @cached_property
    def anchors(self) -> dict[Op, list[Value]]:
        """The weights that each operation follows, the largest first."""
        heavy = {v for v in self.graph.weights if v.nbytes >= _SMALL or len(self.read_by.get(v, ())) == 1}
        return {
            op: sorted(filter(heavy.__contains__, op.inputs), key=lambda v: -v.nbytes)
            for op in self.graph.ops
        }

    @cached_property
    def alive(self) -> list[int]:
        """Bytes of activations that a cut before each operation, or after the last, would send across."""
        change = [0] * (len(self.graph.ops) + 2)
        position = {op: i for i, op in enumerate(self.graph.ops)}
        for i, op in enumerate(self.graph.ops):
            for value in op.outputs:
                change[i + 1] += value.nbytes
                change[position[self.read_by.get(value, [op])[-1]] + 1] -= value.nbytes
        return list(itertools.accumulate(change))

    def seconds(self, wanted: Mapping[Op, int]) -> float:
        placement = {op: self.machine.runs(op, device) for op, device in wanted.items()}
        runs = split(self.graph, placement, self.parallel)
        return estimate(runs, self.machine.ids, self.machine.rates, self.parallel)


def place(problem: Problem) -> Schedule:
    """Raises `DoesNotFit`, with the layout that comes closest."""
    machine = problem.machine
    devices = list(range(machine.asked))
    if len(set(machine.ids[: machine.asked])) > 1:
        unpinned = replace(problem, pins={}) if problem.pins else problem
        devices.sort(key=lambda device: unpinned.seconds(_all_on(unpinned, device)))

    def schedule(wanted: Mapping[Op, int]) -> Schedule:
        return assemble(problem.graph, wanted, machine, problem.parallel)

    def seconds(schedule: Schedule) -> float:
        return estimate(schedule.runs, machine.ids, machine.rates, problem.parallel)

    tried = [schedule(_all_on(problem, devices[0]))]
    if problem.parallel and len(set(machine.ids[: machine.asked])) > 1:
        branches = settle(problem, _earliest_finish(problem))
        if problem.seconds(branches) < _WORTH_BRANCHING * seconds(tried[0]):
            tried.append(schedule(branches))
    if len(devices) > 1 and all(any(layout.excess(machine)) for layout in tried):
        tried += [schedule(_all_on(problem, device)) for device in devices[1:]]
        roomiest = sorted(devices, key=lambda device: -machine.limits[device])
        for order in dict.fromkeys(map(tuple, (devices, roomiest, roomiest[::-1]))):
            tried += _fillings(problem, order)
            if not any(tried[-1].excess(machine)):
                break
    if fitting := [layout for layout in tried if not any(layout.excess(machine))]:
        return min(fitting, key=seconds) if len(fitting) > 1 else fitting[0]
    raise DoesNotFit(min(tried, key=lambda layout: sum(layout.excess(machine))), machine)


def place_at_home(problem: Problem) -> Schedule:
    """For a graph whose weights all have homes, which leave nothing to search for."""
    schedule = assemble(problem.graph, _all_on(problem, 0), problem.machine, problem.parallel)
    if any(schedule.excess(problem.machine)):
        raise DoesNotFit(schedule, problem.machine)
    return schedule


def _all_on(problem: Problem, device: int) -> dict[Op, int]:
    proposal = dict.fromkeys(problem.graph.ops, device)
    return proposal if problem.machine.asked == 1 else settle(problem, proposal)


def settle(problem: Problem, proposal: Mapping[Op, int]) -> dict[Op, int]:
    """Pins come first, then operations follow their weights, and what those make draws its readers."""
    graph = problem.graph
    homes = {
        value: problem.homes[weight] for value, weight in graph.weights.items() if weight in problem.homes
    }
    for op, device in problem.pins.items():
        homes |= {value: [device] for value in problem.anchors[op] if value not in homes}
    wanted: dict[Op, int] = {}
    made: dict[Value, tuple[int, int, bool]] = {}  # When and where, and whether against the proposal.
    given = {value for value in graph.inputs if value.dtype.is_floating_point}
    floating = []
    for i, op in enumerate(graph.ops):
        device = proposal[op]
        anchors = problem.anchors[op]
        inputs = sorted((made[value], value.nbytes) for value in op.inputs if value in made)
        if op in problem.pins:
            device = problem.pins[op]
        elif anchors and (anchors[0] in homes or not graph.weights[anchors[0]].is_cache):
            held = [d for d in homes.get(anchors[0], ()) if d < problem.machine.asked]
            device = device if device in held or not held else held[0]
        elif any(moved for (_, _, moved), _ in inputs):
            nearby: dict[int, int] = {}
            for (_, where, _), nbytes in reversed(inputs):  # The latest wins a tie.
                nearby[where] = nearby.get(where, 0) + nbytes
            device = max(nearby, key=nearby.__getitem__)
        elif not inputs and (op.target in VIEWS or given.isdisjoint(op.inputs)):
            if not given.isdisjoint(op.inputs):
                given.update(op.outputs)
            wanted[op] = device
            floating.append(op)
            continue
        if op.target is aten.expand.default and op not in problem.pins and not anchors:
            floating.append(op)
        wanted[op] = device
        homes |= {value: [device] for value in anchors if value not in homes}
        made.update(dict.fromkeys(op.outputs, (i, device, device != proposal[op])))
    # Masks and positions, and whatever only spreads a tensor out, are made where it is first read.
    for op in reversed(floating):
        if first := problem.read_by.get(op.outputs[0]):
            wanted[op] = wanted[first[0]]
    return wanted


def _earliest_finish(problem: Problem) -> dict[Op, int]:
    """Each operation goes where it would be done first, which sends independent branches apart."""
    machine, rates = problem.machine, problem.machine.rates
    free = dict.fromkeys(machine.ids, 0.0)
    ready: dict[Value, tuple[float, int]] = {}
    proposal = {}

    def finish(op: Op, device: int) -> float:
        start = free[machine.ids[device]]
        for value in op.inputs:
            if value not in problem.graph.weights:
                time, source = ready.get(value, (0.0, machine.fallback))
                ends = [] if source == device else [rates[source], rates[device]]
                start = max(start, time + cost.copy_seconds(value.nbytes, ends))
        return start + cost.seconds(op, rates[device])

    for op in problem.graph.ops:
        options = [problem.pins[op]] if op in problem.pins else range(machine.asked)
        time, proposal[op] = min((finish(op, machine.runs(op, device)), device) for device in options)
        device = machine.runs(op, proposal[op])
        free[machine.ids[device]] = time
        ready.update(dict.fromkeys(op.outputs, (time, device)))
    return proposal


def _fillings(problem: Problem, order: Sequence[int]) -> Iterator[Schedule]:
    """Fill the devices in turn. Where one overflows, try again with that much less room on it."""
    machine = problem.machine
    budgets = list(machine.limits)
    for attempt in range(10):
        wanted, planned = _fill(problem, order, budgets, roomy=attempt < 4)
        schedule = assemble(problem.graph, settle(problem, wanted), machine, problem.parallel)
        yield schedule
        excess = schedule.excess(machine)
        if not any(excess):
            return
        for device in order:
            if excess[device] and device != order[-1]:
                budgets[device] = min(budgets[device], planned[device]) - excess[device]


def _fill(
    problem: Problem, order: Sequence[int], budgets: Sequence[int], roomy: bool
) -> tuple[dict[Op, int], list[int]]:
    """Each device takes the next operations until it is full. Also gives the bytes planned for each."""
    graph, ops, alive = problem.graph, problem.graph.ops, problem.alive
    held = [0] * len(budgets)
    settled: set[Value] = set()

    def unsettled(op: Op, taken: Collection[Value] = ()) -> set[Value]:
        return {v for v in op.inputs if v in graph.weights and v not in settled and v not in taken}

    def give(values: set[Value], device: int) -> None:
        held[device] += sum(value.nbytes for value in values)
        settled.update(values)

    for value, weight in graph.weights.items():
        if weight in problem.homes:
            give({value}, problem.homes[weight][0])
    for op, device in problem.pins.items():
        give(unsettled(op), device)
    wanted: dict[Op, int] = {}
    start = 0
    for turn, device in enumerate(order):
        later = order[turn + 1 :]
        # Weights that would fill this device alone go elsewhere, and do not end its turn.
        taken: set[Value] = set()
        loads, working = [0], [0]
        for i in range(start, len(ops)):
            op, need = ops[i], sum(value.nbytes for value in unsettled(ops[i], taken))
            busy = alive[i] + (0 if op.target in VIEWS else sum(value.nbytes for value in op.outputs))
            room = budgets[device] - held[device]
            if need and (
                need + busy > room or (not later and loads[-1] + need + max(busy, working[-1]) > room)
            ):
                other = max((d for d in order if d != device), key=lambda d: budgets[d] - held[d])
                if need + busy <= budgets[other] - held[other]:
                    wanted[op], need, busy = other, 0, 0
                    give(unsettled(op, taken), other)
            if later and loads[-1] + need + max(busy, working[-1]) > room:
                break
            taken |= unsettled(op)
            loads.append(loads[-1] + need)
            working.append(max(busy, working[-1]))
        count = len(loads) - 1
        if start + count < len(ops):
            rest = sum(value.nbytes for value in graph.weights if value not in settled) - loads[-1]
            spare = sum(max(0, budgets[d] - held[d] - max(alive)) for d in later) - rest
            count = _narrowest(
                problem, start, loads, max(0, spare) // len(later) if roomy else 0, device, later[0]
            )
        for op in ops[start : start + count]:
            give(unsettled(op), wanted.setdefault(op, device))
        held[device] += working[count]
        start += count
    return wanted, held


def _narrowest(
    problem: Problem, start: int, loads: Sequence[int], spare: int, device: int, following: int
) -> int:
    """How many operations to keep: giving a few up may let the cut fall where little crosses."""
    rates = problem.machine.rates
    options, delay = [], 0.0
    for count in range(len(loads) - 1, -1, -1):
        if loads[-1] - loads[count] > min(spare, loads[-1] // 2):
            break
        crossing = cost.copy_seconds(problem.alive[start + count], [rates[device], rates[following]])
        options.append((crossing + delay, -count))
        op = problem.graph.ops[start + count - 1]
        delay += cost.seconds(op, rates[following]) - cost.seconds(op, rates[device])
    return -min(options)[1]
