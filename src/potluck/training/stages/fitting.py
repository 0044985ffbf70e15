"""Choose a replica's cut, its micro-batch and each stage's recomputation, from memory and speed."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from torch.optim import Optimizer

from potluck.backends.rates import NOMINAL, TYPICAL_GPU, Rates, rates_of, rates_path, read_rates
from potluck.compiler.passes.training.stages import Homes, Unit
from potluck.compiler.planning.budget import Cost, halvings, least_level
from potluck.compiler.planning.cost import copy_seconds, flops, seconds
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.pipeline import LEAD, partition, pipeline_seconds
from potluck.compiler.stages import StageSchedule
from potluck.devices.eager import is_eager
from potluck.ir.graph import Weight
from potluck.ir.ops import unrolled
from potluck.optim.adamw import AdamW4bit
from potluck.training.planning.fitting import levels_for
from potluck.training.planning.limits import gradient_bytes, lighter_model
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.planning.state import adamw4bit_bytes, has_shader, optimizer_bytes
from potluck.training.replicas.step_compiler import Call
from potluck.training.settings import Settings
from potluck.training.stages.compiler import CannotBeCut, PipelineCompiler, Traced

_UNITS = 64  # Cuts are looked for between so many runs of weights, at most.
_TRIES = 6  # Cuts that are compiled for one size of micro-batch.
_FOR_EACH_STAGE = 4  # Micro-batches. Equal stages are then idle for less than a fifth of a step.


def wanted_pieces(stages: int) -> int:
    return _FOR_EACH_STAGE * stages


def typical_rates(machine: Machine) -> Rates:
    return NOMINAL if machine.ids[0] == "cpu" else TYPICAL_GPU


def stage_rates(compiler: PipelineCompiler, speeds: Sequence[float] | None, measures: bool) -> list[Rates]:
    """The `speeds` that were given, or else the devices' own. Those that are all alike need no measuring."""
    ranks, machines = compiler.ranks, compiler.machines.values()
    kinds = ranks.each(lambda: [(each.ids[0], each.backends[0].name) for each in machines])

    def rates(machine: Machine) -> Rates:
        if measures and not speeds and len(set(kinds)) > 1:
            return rates_of(machine.backends[0])
        return read_rates(rates_path(machine.backends[0])) or typical_rates(machine)

    own = [Rates(*row) for row in ranks.each(lambda: [astuple(rates(each)) for each in machines])]
    if not speeds:
        return own
    best = own[speeds.index(max(speeds))]
    return [
        replace(
            best,
            flops=best.flops * part,
            half_flops=best.half_flops * part,
            bandwidth=best.bandwidth * part,
            launch=best.launch / part,
        )
        for part in (speed / max(speeds) for speed in speeds)
    ]


def count_optimizer(compiler: PipelineCompiler, optimizer: Optimizer, settings: Settings) -> None:
    """Tell the compiler what each weight takes on each stage for the optimizer's state and the sync."""
    model, parameters = compiler.weights.model, compiler.weights.parameters
    if isinstance(optimizer, AdamW4bit):
        sizes = [adamw4bit_bytes([parameter]) for parameter in parameters]
    else:
        ratio = optimizer_bytes(optimizer, model, settings) / max(gradient_bytes(model), 1)
        sizes = [math.ceil(ratio * parameter.nbytes) for parameter in parameters]
    own = [each.ids[0] for each in compiler.machines.values()]
    in_shader = has_shader(optimizer, *own)
    compiler.optimizer_parts = [
        dict(zip(compiler.gradients, sizes, strict=True)) if on_device else {}
        for on_device in compiler.ranks.each(lambda: [is_eager(device) or in_shader for device in own])
    ]
    for device, parts in zip(compiler.devices, compiler.optimizer_parts, strict=True):
        for name, nbytes in zip(
            compiler.gradients, settings.sync_bytes if device == "cpu" else (), strict=False
        ):
            parts[name] += nbytes


@dataclass(frozen=True)
class StageFitting:
    """`call(batch, samples, gradients)` is what the replica would ask of `compiler` for a batch."""

    compiler: PipelineCompiler
    call: Callable[[Any, int, bool], Call]
    demand: Demand
    settings: Settings
    rates: Sequence[Rates]

    def fit(self, cuts: bool = True) -> TrainingPlan:
        """Set the compiler's levels, and if it `cuts`, its homes too."""
        demand, stages = self.demand, len(self.compiler.devices)
        first = self.settings.micro_batch_size or math.ceil(demand.samples / wanted_pieces(stages))
        sizes = [demand.most] if demand.indivisible else list(halvings(min(first, demand.most)))
        for size in sizes:
            step = self.compiler.traced(self.call(demand.batches(size), size, True))
            count = math.ceil(demand.samples / size)
            if self._cut(step, count, size == sizes[-1]) if cuts else max(self._levels(step, count)) <= 0:
                return self._described(step, size)
        raise self._refusal(self._described(step, size))

    def _levels(self, step: Traced, count: int) -> list[float]:
        """Give each stage the least recomputation that fits. Returns each one's bytes over its limit.

        Stages run further ahead only in memory that is left over then.
        """
        compiler, levels = self.compiler, levels_for(self.settings.recompute)
        compiler.lead = 1

        def fitted(stage: int) -> tuple[int, float]:
            def cost(level: int) -> Cost:
                return Cost(compiler.peak([step], stage, level, count), 0.0, 0.0)

            level = least_level(cost, levels, compiler.limits[stage])
            level = levels[-1] if level is None else level
            return level, cost(level).peak - compiler.limits[stage]

        found = compiler.ranks.each(lambda: list(map(fitted, compiler.machines)), compiler.outline([step]))
        compiler.stage_levels = [level for level, _ in found]
        compiler.lead = LEAD
        peaks = compiler.ranks.each(
            lambda: [compiler.peak([step], stage, found[stage][0], count) for stage in compiler.machines]
        )
        compiler.lead = LEAD if all(map(operator.le, peaks, compiler.limits)) else 1
        return [excess for _, excess in found]

    def _cut(self, step: Traced, count: int, last_chance: bool) -> bool:
        """Activations are known only once a cut is compiled. A stage that is over then gives up weights."""
        compiler, limits = self.compiler, self.compiler.limits
        units = step.cutter.units({weight.source.name for weight in compiler.weights.mirrors}, _UNITS)
        if len(units) < len(limits):
            raise CannotBeCut(
                f"The model can be cut into at most {len(units)} stages, and a replica has {len(limits)} "
                "devices. Give it fewer."
            )
        times, tolls, nbytes = self._costs(step, units)
        if sum(nbytes) > 2 * sum(limits) and not last_chance:  # Tied weights count twice.
            return False
        rooms = list(limits)
        tried: dict[tuple[int, ...], tuple[float, Homes, list[int]]] = {}  # The worst excess, and levels.
        while (
            len(tried) < _TRIES and (starts := (*partition(times, tolls, nbytes, rooms, count),)) not in tried
        ):
            spans = [slice(*span) for span in zip(starts, [*starts[1:], None], strict=True)]
            compiler.homes = {
                name: i for i, span in enumerate(spans) for unit in units[span] for name in unit.names
            }
            if max(excess := self._levels(step, count)) <= 0:
                return True
            tried[starts] = max(excess), compiler.homes, list(compiler.stage_levels)
            if max(excess) == math.inf:
                break
            for stage, (span, over, limit) in enumerate(zip(spans, excess, limits, strict=True)):
                # As if all of the stage's memory were in proportion to its weights.
                rooms[stage] = int(sum(nbytes[span]) * limit / max(limit + over, 1))
        _, compiler.homes, compiler.stage_levels = min(tried.values(), key=lambda each: each[0])
        return False

    def _costs(self, step: Traced, units: Sequence[Unit]) -> tuple[list[list[float]], list[float], list[int]]:
        """Each unit's seconds on each stage, those of a cut before it, and its bytes of weights and state."""
        compiler = self.compiler
        places, _ = step.cutter.stages(
            {name: i for i, unit in enumerate(units) for name in unit.names}, len(units)
        )
        times = {rates: [0.0] * len(units) for rates in self.rates}
        for op, unit in places.items():
            sized = step.binding.op(op)
            for rates, own in times.items():
                own[unit] += float(seconds(sized, rates))
        slowest = min(self.rates, key=lambda rates: rates.transfer)
        crossing = (sum(int(step.binding.value(value).nbytes) for value in unit.entering) for unit in units)
        read: list[set[Weight]] = [set() for _ in units]
        for op, unit in places.items():
            read[unit].update(step.cutter.weights(op))
        optimizer = max(compiler.optimizer_parts, key=len)

        def size(weight: Weight) -> int:
            name, nbytes = weight.source.name, math.prod(step.binding(weight.shape)) * weight.dtype.itemsize
            return int(nbytes) * (1 + (name in compiler.gradients)) + optimizer.get(name, 0)

        tolls = [2 * copy_seconds(nbytes, [slowest]) for nbytes in crossing]
        return [times[rates] for rates in self.rates], tolls, [sum(map(size, own)) for own in read]

    def _described(self, step: Traced, size: int) -> TrainingPlan:
        compiler, count = self.compiler, math.ceil(self.demand.samples / size)
        levels = compiler.stage_levels
        return described(compiler, lambda i: [compiler.stage(step, i, levels[i])], size, count, self.rates)

    def _refusal(self, plan: TrainingPlan) -> JobDoesNotFit:
        """It is worded for the stage that is furthest over its limit."""
        worst = max(range(len(plan.devices)), key=lambda i: plan.peak_bytes[i] - plan.limit_bytes[i])
        row: dict[str, Any] = {k: v[worst : worst + 1] for k, v in vars(plan).items() if k in _COLUMNS}
        room = sum(plan.limit_bytes) - sum(plan.activation_bytes)
        why = f"That is stage {worst + 1} of {'+'.join(plan.devices)}, in the cut that came closest."
        why += f" {self.demand.indivisible}" * bool(self.demand.indivisible and self.demand.most > 1)
        error = JobDoesNotFit(replace(plan, **row), lighter_model(self.compiler.weights.model, room), why)
        error.plan = plan
        return error


_COLUMNS = {"devices", "weight_bytes", "state_bytes", "activation_bytes", "limit_bytes"}


def described(
    compiler: PipelineCompiler,
    schedules: Callable[[int], Sequence[StageSchedule]],
    size: int,
    count: int,
    rates: Sequence[Rates],
) -> TrainingPlan:
    """A row for each stage, which has those schedules in a step of `count` micro-batches of `size`."""

    def row(stage: int) -> tuple[int, int, int, float, float]:
        held, graph = compiler.held(stage, schedules(stage), count), schedules(stage)[0].schedule.graph
        moved = sum(int(value.nbytes) for value in (*graph.inputs, *graph.outputs))
        ops, speed = list(unrolled(graph.ops)), rates[stage]
        time = sum(float(seconds(op, speed)) for op in ops) + copy_seconds(moved, [speed])
        work = [(op, int(flops(op))) for op in ops if flops(op) > 2 * op.outputs[0].numel]
        again = sum(n for op, n in work if op.recomputed) / max(sum(n for _, n in work), 1)
        return held.weights, held.state, held.activations, again, time

    rows, devices = compiler.ranks.each(lambda: list(map(row, compiler.machines))), list(compiler.devices)
    weights, state, activations, recomputed, times = map(list, zip(*rows, strict=True))
    firsts = {stage: name for name, stage in reversed(list(compiler.homes.items()))}
    cuts = ", ".join(firsts[stage] for stage in range(1, len(devices)))
    return TrainingPlan(
        devices,
        weights,
        state,
        activations,
        list(compiler.limits),
        [size] * len(devices),
        recomputed,
        pipeline_seconds(times, count, compiler.lead),
        [f"{'+'.join(devices)} are the stages of one replica, which is cut before {cuts}."],
    )
