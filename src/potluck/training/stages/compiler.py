"""Trace a model's steps, cut them, and count each stage's memory. A plan and a run both go through this."""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from torch import nn

from potluck.backends.allocate import aligned
from potluck.compiler.compile import compiling
from potluck.compiler.passes.training.dropping import Activations
from potluck.compiler.passes.training.stages import Cutter, Homes, Part
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.pipeline import in_flight
from potluck.compiler.stages import StageSchedule, compile_stage
from potluck.compiler.trace.capture import Capture
from potluck.compiler.trace.gradients import MakeDraws
from potluck.compiler.trace.text import TextWasRead
from potluck.compiler.training import fuse_layers, fuse_step
from potluck.devices.eager import is_eager
from potluck.errors import Error, OutOfMemory
from potluck.ir.graph import Weight
from potluck.ir.symbols import Binding, specialize
from potluck.optim.kernels.vulkan import ALIGNMENT
from potluck.runtime.executor import plainly
from potluck.training.replicas.model_weights import ModelWeights
from potluck.training.replicas.step_compiler import Call, StepCompiler
from potluck.training.stages.ranks import StageRanks

_TABLE_BYTES = 256 << 10  # On Vulkan: the tables of sizes that dispatches read.
_SHAPES = 128  # How many of the latest stay compiled.


class CannotBeCut(Error):
    """A model has no cut into so many stages."""


@dataclass(eq=False)
class Traced:
    """A call at its sizes, and what has been compiled of it, by cut, stage and level."""

    call: Call
    capture: Capture
    binding: Binding
    cutter: Cutter
    compiled: dict[Hashable, StageSchedule] = field(default_factory=dict)


class Held(NamedTuple):
    """A stage's bytes."""

    weights: int
    state: int
    activations: int
    reserved: int  # The part of those that is neither the arena nor a weight that the session loads.

    @property
    def peak(self) -> int:
        return self.weights + self.state + self.activations


class PipelineCompiler(StepCompiler):
    """A plan sets `homes`, the stage of each weight, each stage's level of recomputation, and the `lead`.

    Every process of a replica traces and cuts the whole graph, but has `machines` only for its own stages.
    """

    def __init__(
        self, model: nn.Module, machines: Mapping[int, Machine], ranks: StageRanks, draws: MakeDraws
    ) -> None:
        self.ranks = ranks
        self.devices = ranks.each(lambda: [each.ids[0] for each in machines.values()])
        self.limits = ranks.each(lambda: [each.limits[0] for each in machines.values()])
        strictest = min(machines.values(), key=lambda each: is_eager(each.ids[0]))
        super().__init__(ModelWeights(model, strictest), draws)
        self.machines = machines
        self.homes: Homes = {}
        self.stage_levels, self.lead = [0] * len(self.devices), 1
        names = [self.weights.weights[id(parameter)].source.name for parameter in self.weights.parameters]
        self.gradients = dict(zip(names, self.weights.gradients, strict=True))
        self.optimizer_parts: list[dict[str, int]] = []  # A weight's bytes on each stage.
        self._traced: OrderedDict[Hashable, Traced] = OrderedDict()

    def home(self, name: str) -> int:
        return self.homes.get(name, 0)

    def traced(self, call: Call) -> Traced:
        while (key := self.key(call)) not in self._traced:
            try:
                with compiling():
                    if found := self._trace(call):
                        self._traced[key] = found
            except TextWasRead:
                self._reading_text.add(call.function)
        self._traced.move_to_end(key)
        if len(self._traced) > _SHAPES:
            self._traced.popitem(last=False)
        return self._traced[key]

    def _autocasts(self, call: Call) -> bool:
        """All stages are of one trace, so beside a device of torch's, Vulkan too is under autocast."""
        return call.precision == "bf16" and any(map(is_eager, self.devices))

    def _trace(self, call: Call) -> Traced | None:
        """None where `_capture` gives that."""
        if (found := self._capture(call)) is None:
            return None
        capture, binding = found
        reached, changed = capture.signature
        if (fused := ("to cut", self.fuses_attention)) not in capture.compiled:
            with plainly():
                graph = specialize(capture.graph, Binding(capture.equalities))
                graph = (fuse_step if self.fuses_attention else fuse_layers)(graph)
            names = list(self.gradients)
            trained, written = [names[i] for i in reached], [weight.source.name for weight in changed]
            capture.compiled[fused] = Cutter(graph, trained, written, Activations(capture.typical).nbytes)
        return Traced(call, capture, binding, capture.compiled[fused])

    def outline(self, steps: Sequence[Traced]) -> str:
        """A text that differs between processes whose stages would not fit together."""
        if not self.ranks.spread:
            return ""
        return repr(
            [
                [len(step.cutter.graph.ops), *((*t.shape, t.dtype) for t in step.call.tensors)]
                + [len(part.graph.inputs) for part in self.parts(step)]
                for step in steps
            ]
        )

    def parts(self, traced: Traced) -> list[Part]:
        return [part for part, _ in self._parts(traced, tuple(self.homes.values()))]

    def _parts(self, traced: Traced, cut: Hashable) -> list[tuple[Part, Capture]]:
        capture = traced.capture
        if (key := (traced.cutter, cut)) not in capture.compiled:
            with compiling(), plainly():
                parts = traced.cutter.parts(self.homes, len(self.devices))
            for stage, part in enumerate(parts):
                others = (
                    w.source.name for each in parts if each is not part for w in each.graph.weights.values()
                )
                away = {name for name in part.changed if self.home(name) != stage}
                if shared := away | set(part.changed).intersection(others):
                    raise CannotBeCut(
                        f"The forward pass writes to {min(shared)}, which several stages use. Train this "
                        "model with one device in each replica."
                    )
            capture.compiled[key] = [
                (part, replace(capture, graph=part.graph, compiled={})) for part in parts
            ]
        return capture.compiled[key]

    def stage(self, traced: Traced, stage: int, level: int) -> StageSchedule:
        cut, call = tuple(self.homes.values()), traced.call
        if (key := (cut, stage, level)) not in traced.compiled:
            changed = {weight.source.name: weight for weight in traced.capture.signature.changed}
            with compiling(), plainly():
                part, capture = self._parts(traced, cut)[stage]
                traced.compiled[key] = compile_stage(
                    part,
                    capture,
                    traced.binding,
                    self.machines[stage],
                    [self.gradients[name] for name in part.gradients],
                    [changed[name] for name in part.changed],
                    halves=call.precision == "bf16" and not self._autocasts(call),
                    level=level,
                    pauses=call.gradients and stage < len(self.devices) - 1,
                )
        return traced.compiled[key]

    def state_of(self, stage: int, schedules: Iterable[StageSchedule] = ()) -> list[Weight]:
        """The weights, buffers and gradients that are at home on a stage, and the copies that these need."""
        own = [w for w in self.weights.mirrors if w.is_cache and self.home(w.source.name) == stage]
        own += [gradient for name, gradient in self.gradients.items() if self.home(name) == stage]
        own += [weight for each in schedules for weight in each.schedule.memory[0].weights if weight.is_cache]
        return list(dict.fromkeys(own))

    def held(self, stage: int, schedules: Sequence[StageSchedule], micro_batches: int) -> Held:
        """What a stage needs for a step whose micro-batches have these schedules."""
        count, device = in_flight(stage, len(self.devices), micro_batches, self.lead), self.devices[stage]
        memories = [each.slots(count)[0].memory[0] for each in schedules]
        frozen = {w: int(n) for memory in memories for w, n in memory.weights.items() if not w.is_cache}
        size = functools.partial(aligned, alignment=ALIGNMENT)
        state = self.state_of(stage, schedules)
        loaded, kept = sum(frozen.values()), sum(size(w.nbytes) for w in state if w in self.weights.mirrors)
        updating = sum(size(weight.nbytes) for weight in state if weight not in self.weights.mirrors)
        updating += sum(n for name, n in self.optimizer_parts[stage].items() if self.home(name) == stage)
        arena = sum(map(max, zip_longest((), *(memory.blocks for memory in memories), fillvalue=0)))
        activations, beside = int(arena + max(memory.private for memory in memories)), 0
        sent = int(max(sum(value.nbytes for value in each.schedule.graph.outputs) for each in schedules))
        if not is_eager(device):
            beside = count * _TABLE_BYTES + (loaded + kept) // 1024
        elif device == "cpu":  # The inputs of the micro-batches that wait, and what torch's kernels hold.
            inputs = max(sum(value.nbytes for value in each.schedule.graph.inputs) for each in schedules)
            beside = (1 + self.lead) * int(inputs) + activations // 64
            if self.ranks.spread:  # What it has sent, until the receiver is known to have it.
                beside += (1 + self.lead) * sent
        else:  # CUDA keeps a result until it is taken.
            beside = (self.lead - 1) * sent
        return Held(loaded + kept, updating, activations + beside, kept + updating + beside)

    def peak(self, steps: Sequence[Traced], stage: int, level: int, micro_batches: int) -> float:
        """Infinite if a tensor is larger than the device allows."""
        try:
            return self.held(stage, [self.stage(each, stage, level) for each in steps], micro_batches).peak
        except OutOfMemory:
            return math.inf
