"""Choose one worker's micro-batch and recomputation, or say what would make its job fit."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from potluck import torch_private
from potluck.backends.rates import NOMINAL, TYPICAL_GPU, Rates, rates_path, read_rates
from potluck.compiler.passes.training.dropping import FEWEST_CUTS, LEVELS
from potluck.compiler.planning.budget import Choice, Cost, choose, halvings
from potluck.compiler.planning.cost import flops, seconds
from potluck.ir.ops import Block, Op
from potluck.training.models import evaluating
from potluck.training.planning.limits import lighter_model, weight_bytes
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.replicas.step_compiler import Call, Compiled, StepCompiler

_COARSE = 8  # Other shapes than the planned one take every eighth level, since each level is compiled anew.
_SECOND_SAMPLE = 0.5  # What it adds to the activations of the first, at the least.
_SHORTEST = 16  # Tokens.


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
        if (choice := self._choose()) is None:
            raise self._refusal()
        step = compiler.compile(self._training(choice.samples), choice.level)
        if choice.samples < self.demand.samples:  # Later micro-batches add to the gradients.
            later = self._training(choice.samples)._replace(holding=frozenset(step.reached))
            fitting = (
                at for at in levels if at >= choice.level and compiler.cost(later, at).peak <= compiler.limit
            )
            choice = choice._replace(level=next(fitting, max(choice.level, levels[-1])))
            step = max(step, compiler.compile(later, choice.level), key=lambda each: each.peak)
        if choice != (self.demand.most, levels[0]):
            compiler.levels, compiler.aim = sorted({choice.level, *levels[::_COARSE]}), step.peak
        return Fit(*choice, step, self._evaluation(choice.samples))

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
            plan = described(self.compiler, self.compiler.compile(call, 0), 1, 1)
            length = _fitting_length(self.compiler, call, 0)
        raise JobDoesNotFit(plan, {"seq_len": length} if length else {}, "That is for a sample of eval_data.")

    @property
    def _sizes(self) -> list[int]:
        return [self.demand.most] if self.demand.indivisible else list(halvings(self.demand.most))

    def _choose(self) -> Choice | None:
        compiler, calls = self.compiler, functools.cache(self._training)
        rates = _typical_rates(compiler)

        @functools.cache
        def cost(size: int, level: int) -> Cost:
            if (found := compiler.cost(calls(size), level)).peak == math.inf:
                return found
            return found._replace(seconds=_seconds(compiler.compile(calls(size), level), rates))

        sizes, limit = self._sizes, compiler.limit
        model = compiler.weights.model
        if len(sizes) > 1 and self.recompute and 2 * weight_bytes(model) > limit:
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
            key=lambda at: compiler.cost(call, at).peak,
        )
        closest = compiler.compile(call, level)
        remedies: dict[str, Any] = {}
        if closest.weight_bytes + closest.state_bytes < compiler.limit:
            if self.recompute is False and replace(self, recompute=True)._choose():
                remedies["recompute"] = "auto"
            divisible = replace(self, demand=replace(demand, indivisible=""))
            if demand.indivisible and (choice := divisible._choose()):
                remedies["micro_batch_size"] = choice.samples
            if length := _fitting_length(compiler, call, level):
                remedies["seq_len"] = length
        remedies |= lighter_model(compiler.weights.model, compiler.limit - closest.activation_bytes)
        plan = described(compiler, closest, demand.samples, size)
        return JobDoesNotFit(plan, remedies, demand.indivisible if size > 1 else "")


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
    return TrainingPlan(
        [device],
        [step.weight_bytes],
        [step.state_bytes],
        [step.activation_bytes + max(0, evaluation.peak - step.peak if evaluation else 0)],
        [compiler.limit],
        [size],
        [sum(amount for op, amount in work.items() if op.recomputed) / max(sum(work.values()), 1)],
        math.ceil(samples / size) * _seconds(step, measured or _typical_rates(compiler)),
        notes,
    )


def _typical_rates(compiler: StepCompiler) -> Rates:
    return NOMINAL if compiler.weights.backend.id == "cpu" else TYPICAL_GPU


def _runs(step: Compiled) -> Counter[Op]:
    """How often each operation runs."""
    runs = Counter(op for op in step.graph.ops if type(op.target) is not Block)
    for block, calls in Counter(op.target for op in step.graph.ops if type(op.target) is Block).items():
        runs.update(dict.fromkeys(block.ops, calls))
    return runs


def _seconds(step: Compiled, rates: Rates) -> float:
    return sum(times * float(seconds(op, rates)) for op, times in _runs(step).items())
