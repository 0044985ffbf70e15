"""Choose one worker's micro-batch, recomputation and streaming, or say what would make its job fit."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from potluck import torch_private
from potluck.backends.rates import FAST_GPU, NOMINAL, TYPICAL_GPU, Rates, rates_path, read_rates
from potluck.compiler.passes.training.dropping import FEWEST_CUTS, LEVELS
from potluck.compiler.planning.budget import Choice, Cost, choose, halvings
from potluck.compiler.planning.cost import flops, seconds
from potluck.compiler.planning.streaming import link_seconds, moves, waiting_seconds
from potluck.devices.sizes import format_size
from potluck.ir.ops import Block, Op, Value
from potluck.training.models import evaluating
from potluck.training.parallel.batchnorm import MEETING
from potluck.training.planning.host import check_host, host_holds, may_stream
from potluck.training.planning.limits import gradient_bytes, lighter_model, weight_bytes
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.replicas.step_compiler import STREAMING, Call, Compiled, StepCompiler

_COARSE = 8  # Other shapes than the planned one take every eighth level, since each level is compiled anew.
_SECOND_SAMPLE = 0.5  # What it adds to the activations of the first, at the least.
_WORTH = 0.98  # A choice that streams more must bring a step's time down to this part.
_FEWER = 4  # Levels of recomputation, from one that is tried with streaming to the next.
_ROOM = 2  # The host must have so many times what is streamed only to save recomputation.
_CERTAIN = 1.25  # Frozen weights of so many times the limit do not fit, even if a step leaves some unread.
_SHORTEST, _LONG = 16, 1024  # Tokens.


class Fit(NamedTuple):
    size: int  # Of a micro-batch.
    level: int
    step: Compiled
    evaluation: Compiled | None


def levels_for(recompute: bool | str) -> Sequence[int]:
    return range(LEVELS + 1) if recompute == "auto" else (LEVELS if recompute else 0,)


@dataclass(frozen=True)
class Fitting:
    """`call(batch, samples, gradients)` is what the worker would ask of `compiler` for a batch."""

    compiler: StepCompiler
    call: Callable[[Any, int, bool], Call]
    demand: Demand
    recompute: bool | str

    def fit(self) -> Fit:
        """The fastest that keeps to the limit. The compiler then keeps other shapes under its peak."""
        compiler, levels = self.compiler, levels_for(self.recompute)
        compiler.streamed, compiler.aim, compiler.planned = frozenset(), math.inf, {}
        compiler.streaming_level = LEVELS
        if (choice := self._choose_either()) is None:
            raise self._refusal()
        if choice.level == STREAMING:
            self._recompute_less(choice.samples)
            self._settle_weights(choice.samples)
        step = compiler.compile(self._training(choice.samples), choice.level)
        if choice.samples < self.demand.samples:  # Later micro-batches add to the gradients.
            later = self._training(choice.samples)._replace(holding=frozenset(step.reached))
            fitting = (
                at for at in levels if at >= choice.level and compiler.cost(later, at).peak <= compiler.limit
            )
            choice = choice._replace(level=next(fitting, max(choice.level, levels[-1])))
            if compiler.may_stream and compiler.cost(later, choice.level).peak > compiler.limit:
                choice = choice._replace(level=STREAMING)
                self._settle_weights(choice.samples)
                step = compiler.compile(self._training(choice.samples), STREAMING)
            step = max(step, compiler.compile(later, choice.level), key=lambda each: each.peak)
            if choice.level < STREAMING:
                compiler.planned = {compiler.key(later): choice.level}
            if compiler.may_stream and step.peak > compiler.limit:
                if choice.samples > self._sizes[-1]:
                    return replace(self, demand=replace(self.demand, most=(choice.samples + 1) // 2)).fit()
                raise JobDoesNotFit(described(compiler, step, self.demand.samples, choice.samples), {})
        check_host(
            compiler.weights.backend.id, step.host_bytes, bool(compiler.weights.on_host), compiler.host_held
        )
        if choice != (self.demand.most, levels[0]):
            others = [level for level in levels[::_COARSE] if level <= compiler.streaming_level]
            compiler.levels, compiler.aim = sorted({choice.level, *others}), step.peak
        return Fit(*choice, step, self._evaluation(choice.samples))

    def _choose_either(self) -> Choice | None:
        """Where trained weights cross for each micro-batch, streaming activations too may save some."""
        choice = self._choose()
        if choice is None:
            return self._choose_streaming()
        if not self.compiler.weights.on_host or choice.samples == self.demand.most:
            return choice
        other = self._choose_streaming(choice.samples + 1)
        return other if other and self._step_seconds(other) < _WORTH * self._step_seconds(choice) else choice

    def _choose_streaming(self, least: int = 1) -> Choice | None:
        """Weights cross the link for each micro-batch, so a larger one may pay although more must cross."""
        compiler, best = self.compiler, None
        sizes = self._sizes if may_stream(compiler.weights.backend.id, self.recompute) else ()
        for choice in (Choice(size, STREAMING) for size in reversed(sizes) if size >= least):
            if compiler.cost(call := self._training(choice.samples), STREAMING).peak > compiler.limit:
                break
            step = compiler.compile(call, STREAMING)
            if best and (
                self._step_seconds(choice) > _WORTH * self._step_seconds(best)
                or not host_holds(step.host_bytes - compiler.host_held)
            ):
                break
            best = choice
        return best

    def _step_seconds(self, choice: Choice) -> float:
        """For a choice that streams."""
        first = self.compiler.compile(self._training(choice.samples), choice.level)
        return math.ceil(self.demand.samples / choice.samples) * _seconds(self.compiler, first, FAST_GPU)

    def _recompute_less(self, size: int) -> None:
        """While the link has time to spare, an activation comes back sooner than it is made again."""
        compiler, first = self.compiler, self._training(size)
        best, level = compiler.compile(first, STREAMING), LEVELS
        calls = [first, first._replace(holding=frozenset(best.reached))][: 1 + (size < self.demand.samples)]
        measured = read_rates(rates_path(compiler.weights.backend))
        rates = measured if measured and measured.link else FAST_GPU
        while self.recompute == "auto" and level > 0:
            repeated = sum(times * int(flops(op)) for op, times in _runs(best).items() if op.recomputed)
            if repeated / FAST_GPU.half_flops < (1 - _WORTH) * _computing_seconds(best, FAST_GPU):
                break  # There is too little to gain for another compilation.
            compiler.streaming_level = level - _FEWER
            if any(compiler.cost(call, STREAMING).peak > compiler.limit for call in calls):
                break
            step = compiler.compile(first, STREAMING)
            faster = _seconds(compiler, step, rates) < _WORTH * _seconds(compiler, best, rates)
            if not (faster and host_holds(_ROOM * (step.host_bytes - compiler.host_held))):
                break
            best, level = step, level - _FEWER
        compiler.streaming_level = level

    def _settle_weights(self, size: int) -> None:
        """All shapes will stream the frozen weights that a step's first or later micro-batches need to."""
        compiler, first = self.compiler, self._training(size)
        steps = [compiler.compile(first, STREAMING)]
        if size < self.demand.samples:
            steps.append(compiler.compile(first._replace(holding=frozenset(steps[0].reached)), STREAMING))
        streamed = (weight for step in steps for weight in step.schedule.memory[0].streamed.values())
        compiler.streamed = frozenset(weight.source for weight in streamed if not weight.is_cache)

    def _training(self, size: int) -> Call:
        return self.call(self.demand.batches(size), size, True)

    def _evaluation(self, size: int) -> Compiled | None:
        """Evaluation halves a batch that does not fit."""
        if (batches := self.demand.held_out) is None:
            return None
        with evaluating(self.compiler.weights.model):
            for samples in halvings(size):
                call = self.call(batches(samples), samples, False)
                if self.compiler.cost(call, 0).peak <= self.compiler.limit:
                    return self.compiler.compile(call, 0)
            (level,) = self.compiler.evaluation_levels(call)
            if (closest := self.compiler.compile(call, level)).peak <= self.compiler.limit:
                return closest
            plan, length = (
                described(self.compiler, closest, 1, 1),
                _fitting_length(self.compiler, call, level),
            )
        raise JobDoesNotFit(plan, {"seq_len": length} if length else {}, "That is for a sample of eval_data.")

    @property
    def _sizes(self) -> list[int]:
        return [self.demand.most] if self.demand.indivisible else list(halvings(self.demand.most))

    def _choose(self) -> Choice | None:
        compiler, calls = self.compiler, functools.cache(self._training)
        rates = FAST_GPU if compiler.weights.on_host else _typical_rates(compiler)

        @functools.cache
        def cost(size: int, level: int) -> Cost:
            if (found := compiler.cost(calls(size), level)).peak == math.inf:
                return found
            return found._replace(seconds=_seconds(compiler, compiler.compile(calls(size), level), rates))

        sizes, limit = self._sizes, compiler.limit
        model = compiler.weights.model
        if may_stream(compiler.weights.backend.id, self.recompute) and (
            weight_bytes(model) - gradient_bytes(model) > _CERTAIN * limit
        ):
            return None
        if len(sizes) > 1 and self.recompute and 2 * weight_bytes(model) > limit and _is_long(calls(1)):
            # So little is left that one sample may be all that fits, which spares the trace of several.
            least = cost(1, LEVELS)
            sizes = [1] if least.peak + _SECOND_SAMPLE * least.activations > limit else sizes
        choice = choose(cost, self.demand.samples, sizes, levels_for(self.recompute), limit)
        if choice is None and self.recompute and cost(sizes[-1], FEWEST_CUTS).peak <= limit:
            return Choice(sizes[-1], FEWEST_CUTS)
        return choice

    def _refusal(self) -> JobDoesNotFit:
        compiler, demand, size = self.compiler, self.demand, self._sizes[-1]
        call, levels = self._training(size), levels_for(self.recompute)
        level = min(
            levels[-1],
            FEWEST_CUTS if self.recompute else 0,
            levels[0],
            STREAMING if may_stream(compiler.weights.backend.id, self.recompute) else levels[0],
            key=lambda at: compiler.cost(call, at).peak,
        )
        closest = compiler.compile(call, level)
        if compiler.weights.on_host and size < demand.samples:  # Later micro-batches bring gradients in too.
            later = compiler.compile(call._replace(holding=frozenset(closest.reached)), STREAMING)
            closest = max(closest, later, key=lambda each: each.peak)
        remedies: dict[str, Any] = {}
        recomputing = replace(self, recompute=True)
        has_room = closest.weight_bytes + closest.state_bytes < compiler.limit
        if self.recompute is False and (
            (has_room and recomputing._choose()) or recomputing._choose_streaming()
        ):
            remedies["recompute"] = "auto"
        if has_room:
            divisible = replace(self, demand=replace(demand, indivisible=""))
            if demand.indivisible and (choice := divisible._choose() or divisible._choose_streaming()):
                remedies["micro_batch_size"] = choice.samples
            if length := _fitting_length(compiler, call, level):
                remedies["seq_len"] = length
        remedies |= lighter_model(compiler.weights.model, compiler.limit - closest.activation_bytes)
        plan = described(compiler, closest, demand.samples, size)
        return JobDoesNotFit(plan, remedies, demand.indivisible if size > 1 else "")


def _is_long(call: Call) -> bool:
    """Whether a sample is anything but a short row of tokens, of which several will mostly fit."""
    return any(x.numel() >= _LONG or x.is_floating_point() for x in call.tensors if x.dim() > 1)


def _fitting_length(compiler: StepCompiler, call: Call, level: int) -> int | None:
    """For a batch of tokens: a power of two that is short enough."""
    rows = [tensor for tensor in call.tensors if tensor.dim() > 1]
    if not rows or any(tensor.shape != rows[0].shape[:2] or tensor.is_floating_point() for tensor in rows):
        return None
    length = rows[0].shape[1]
    while (length := 1 << (length - 1).bit_length() >> 1) >= _SHORTEST:
        cut = [tensor[:, :length] if tensor.dim() > 1 else tensor for tensor in call.tensors]
        try:
            if compiler.cost(call._replace(tensors=cut), level).peak <= compiler.limit:
                return length
        except Exception:  # The model takes only the length that it was given.
            break
    return None


def described(
    compiler: StepCompiler, step: Compiled, samples: int, size: int, evaluation: Compiled | None = None
) -> TrainingPlan:
    """The plan of a worker that runs `samples` in micro-batches of `size`."""
    device = compiler.weights.backend.id
    measured = read_rates(rates_path(compiler.weights.backend))
    products = Counter({op: n for op, n in _runs(step).items() if flops(op) > 2 * op.outputs[0].numel})
    work = {op: times * int(flops(op)) for op, times in products.items()}
    repeated: Counter[str] = Counter()
    for op, times in products.items():
        repeated[torch_private.op_name(op.target)] += times * op.recomputed
    notes = [f"The time is for a typical device, since {device} has not been measured."] * (not measured)
    if +repeated:
        listed = ", ".join(f"{times} x {name}" for name, times in (+repeated).most_common())
        notes.append(f"On {device}, the backward pass computes again: {listed}.")
    if lacking := sorted({op.name for op in step.schedule.fallbacks} - {MEETING}):
        notes.append(f"{device} lacks these, so they run on the CPU, and take longer: {', '.join(lacking)}.")
    rates, count, streamed = measured or _typical_rates(compiler), math.ceil(samples / size), _streamed(step)
    if streamed:
        listed = ", ".join(f"{format_size(nbytes)} of {kind}" for kind, nbytes in streamed.items())
        notes.append(f"{device} streams from the host, at {rates.streaming / 1e9:.3g} GB/s: {listed}.")
    if compiler.weights.on_host:
        notes.append(f"The optimizer of {device} runs on the host, and the estimate leaves out its time.")
    return TrainingPlan(
        [device],
        [step.weight_bytes],
        [step.state_bytes],
        [step.activation_bytes + max(0, evaluation.peak - step.peak if evaluation else 0)],
        [compiler.limit],
        [size],
        [sum(amount for op, amount in work.items() if op.recomputed) / max(sum(work.values()), 1)],
        count * _seconds(compiler, step, rates),
        notes,
        [sum(streamed.values())],
        [step.host_bytes],
        [count * link_seconds(step.schedule, rates)],
    )


def _streamed(step: Compiled) -> Counter[str]:
    """Bytes, by kind."""
    kinds: Counter[str] = Counter()
    for what in dict.fromkeys(move.what for move in moves(step.schedule)):
        if isinstance(what, Value):
            kinds["saved activations"] += int(what.nbytes)
        else:
            kinds["trained weights and gradients" if what.is_cache else "frozen weights"] += int(what.nbytes)
    return kinds


def _typical_rates(compiler: StepCompiler) -> Rates:
    return NOMINAL if compiler.weights.backend.id == "cpu" else TYPICAL_GPU


def _runs(step: Compiled) -> Counter[Op]:
    """How often each operation runs."""
    runs = Counter(op for op in step.graph.ops if type(op.target) is not Block)
    for block, calls in Counter(op.target for op in step.graph.ops if type(op.target) is Block).items():
        runs.update(dict.fromkeys(block.ops, calls))
    return runs


def _seconds(compiler: StepCompiler, step: Compiled, rates: Rates) -> float:
    return _computing_seconds(step, rates) + waiting_seconds(step.schedule, compiler.weights.backend, rates)


def _computing_seconds(step: Compiled, rates: Rates) -> float:
    return sum(times * float(seconds(op, rates)) for op, times in _runs(step).items())
