"""Trace and schedule a model's steps, and count their memory. A plan and a run both go through this."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from potluck.backends.allocate import aligned
from potluck.compiler.compile import compiling
from potluck.compiler.passes.training.dropping import FEWEST_CUTS, LEVELS
from potluck.compiler.planning.budget import Cost, least_level
from potluck.compiler.planning.schedule import Schedule, Streamed
from potluck.compiler.planning.streaming import Streamer, host_bytes
from potluck.compiler.trace.capture import Capture
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.gradients import Function, Gradients, MakeDraws, shared_draws
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.compiler.training import schedule_step, step_graph
from potluck.devices.sizes import format_size
from potluck.errors import CaptureError, OutOfMemory
from potluck.ir.graph import DeviceState, Graph, Source, Weight
from potluck.ir.symbols import Binding
from potluck.optim.kernels.vulkan import ALIGNMENT
from potluck.runtime.executor import plainly
from potluck.runtime.staging import Slots, slots_of
from potluck.training.planning.plan import OverLimit
from potluck.training.replicas.model_weights import ModelWeights

STREAMING = FEWEST_CUTS + 1  # A level that streams what is still too much after recomputation.
_TABLE_BYTES = 768 << 10  # On Vulkan: the staging buffer, and the tables of sizes that dispatches read.
_TRIALS = 8  # The latest compilations are kept, so that the one that a plan chose need not be made again.


class Call(NamedTuple):
    """The scalars of `function(model, batch)`, and perhaps the first one's gradients."""

    function: Function
    spec: TreeSpec
    tensors: Sequence[Tensor]
    gradients: bool
    precision: str | None
    holding: frozenset[int]  # The parameters whose gradients are added to.
    modes: tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class Compiled:
    graph: Graph
    schedule: Schedule
    slots: Slots
    reached: tuple[int, ...]  # The parameters that get a gradient.
    changed: tuple[Weight, ...]
    reserved_bytes: int  # All but the arena and the weights that the session loads.
    weight_bytes: int
    state_bytes: int
    activation_bytes: int
    host_bytes: int  # Beside the frozen weights.

    @property
    def peak(self) -> int:
        return self.weight_bytes + self.state_bytes + self.activation_bytes


class StepCompiler:
    """A plan sets `levels`, of recomputation, and `aim`: a peak to keep under, if any of those levels can.

    It also sets `streamed`: the frozen weights that stay on the host, for all shapes and levels. And it sets
    `streaming_level`: the level of recomputation that `STREAMING` stands for.
    """

    def __init__(self, weights: ModelWeights, draws: MakeDraws = shared_draws) -> None:
        self.weights, self._draws, self._modules = weights, draws, list(weights.model.modules())
        self.captures = Captures()
        self.fuses_attention = True
        self.optimizer_bytes = 0  # What the optimizer holds on the device, once it has stepped.
        self.host_held = 0  # What the job has already taken of the host's memory, of a step's `host_bytes`.
        self.levels: Sequence[int] = (0,)
        self.aim: float = math.inf
        self.planned: dict[Hashable, int] = {}  # By a call's key: a level that need not be sought again.
        self.may_stream = False
        self.streamed: frozenset[Source | DeviceState] = frozenset()
        self.streaming_level = LEVELS
        self.must_keep_aim = False  # For calls without gradients, which the caller can divide.
        self._reading_text: set[Function] = set()
        self._revision = 0  # How often `weights` has changed.
        self._trials: dict[Hashable, Compiled] = {}

    @property
    def limit(self) -> int:
        return self.weights.machine.limits[0]

    def call(
        self,
        function: Function,
        batch: Any,
        gradients: bool,
        precision: str | None,
        holding: frozenset[int] = frozenset(),
    ) -> Call:
        try:
            tensors, spec = flatten(batch)
        except TypeError as error:
            raise CaptureError(f"The batch cannot go to {self.weights.backend.id}. {error}") from error
        modes = tuple([module.training for module in self._modules])
        return Call(
            function, spec, tensors, gradients, precision, holding if gradients else frozenset(), modes
        )

    def key(self, call: Call, as_given: bool = False) -> Hashable:
        """Equal for calls that one step serves. `as_given` is quicker, but tells apart all strings."""
        shapes = tuple([(tensor.shape, tensor.dtype) for tensor in call.tensors])
        spec = call.spec if as_given else self._spec(call)
        return spec, call.function, shapes, *call[3:], self.fuses_attention, self._revision, self.streamed

    def _spec(self, call: Call) -> TreeSpec:
        return call.spec if call.function in self._reading_text else without_text(call.spec)

    def within_limit(self, call: Call) -> Compiled:
        """At the lowest level that fits."""
        levels = self.levels if call.gradients else self.evaluation_levels(call)
        cost = functools.cache(lambda at: self.cost(call, at))
        level = self.planned.get(self.key(call))
        if level is None or cost(level).peak > min(self.aim, self.limit):
            level = least_level(cost, levels, min(self.aim, self.limit))
        if level is None and (self.streamed or self.weights.on_host):
            # Each level is cut into other sections, so the highest need not have the lowest peak.
            level = next((at for at in levels if cost(at).peak <= min(self.aim, self.limit)), None)
        if level is None and (cost(levels[-1]).peak > self.limit or self.must_keep_aim):
            needs = self.compile(call, levels[-1]).peak  # This raises for a tensor that is too large.
            raise OverLimit(
                f"{self.weights.backend.id} is out of memory: the step needs {format_size(needs)}, and the "
                f"limit is {format_size(self.limit)}. Raise memory=, or use a smaller batch."
            )
        return self.compile(call, levels[-1] if level is None else level)

    def evaluation_levels(self, call: Call) -> Sequence[int]:
        """Where weights leave little room, a smaller batch may not help. Evaluation may precede any plan."""
        if not self.may_stream or self.must_keep_aim:
            return (0,)
        plain = self.compile(call, 0)
        crowded = self.streamed or 2 * (plain.weight_bytes + plain.state_bytes) > self.limit
        return (STREAMING if crowded and plain.peak > self.limit else 0,)

    def cost(self, call: Call, level: int) -> Cost:
        """Without the time."""
        try:
            compiled = self.compile(call, level)
        except OutOfMemory:
            return Cost(math.inf, math.inf, 0.0)
        return Cost(compiled.peak, compiled.activation_bytes, 0.0)

    def compile(self, call: Call, level: int) -> Compiled:
        while (
            key := (self.key(call), level, self.streaming_level * (level == STREAMING))
        ) not in self._trials:
            try:
                with compiling():
                    compiled = self._compile(call, level)
            except TextWasRead:
                self._reading_text.add(call.function)
                continue
            if compiled is not None:
                self._trials = dict([*self._trials.items(), (key, compiled)][-_TRIALS:])
        return self._trials[key]

    def _autocasts(self, call: Call) -> bool:
        """torch's devices compute as they do under autocast. Vulkan narrows only the products' operands."""
        return call.precision == "bf16" and self.weights.in_torch

    def _capture(self, call: Call) -> tuple[Capture, Binding] | None:
        """None if the trace wrote to a frozen parameter, which is state from now on."""
        own, autocast = self.weights, self._autocasts(call)
        parameters = own.parameters if call.gradients else ()
        subject = Gradients(
            call.function, own.model, parameters, own.weights, own.sources, self._draws, autocast
        )
        traced = (call.function, call.modes, call.gradients, autocast, self._revision)
        captured, binding = self.captures.find(traced, subject, self._spec(call), call.tensors)
        _, changed = captured.signature
        if frozen := [weight for weight in changed if not weight.is_cache]:
            own.make_writable(frozen)
            self._revision += 1
            return None
        return captured, binding

    def _compile(self, call: Call, level: int) -> Compiled | None:
        """None where `_capture` gives that."""
        own, halves = self.weights, call.precision == "bf16" and not self._autocasts(call)
        if (found := self._capture(call)) is None:
            return None
        captured, binding = found
        reached, changed = captured.signature
        targets, adding = [own.gradients[i] for i in reached], {own.gradients[i] for i in call.holding}
        streams = bool(level == STREAMING or self.streamed or own.on_host)
        recomputing = level if level < STREAMING else self.streaming_level * call.gradients
        with plainly():
            graph = step_graph(
                captured, binding, own.machine, targets, adding, halves, self.fuses_attention, recomputing
            )
            slots = slots_of(graph, own.backend)
            schedule = schedule_step(graph, own.machine, [slots.results, *changed], slots.inputs, streams)
        if streams:
            schedule = self._streaming(Streamer(schedule, 0, own.backend, {*targets} - adding), level)
        on_host = sum(weight.nbytes for weight in own.on_host) + self.optimizer_bytes * bool(own.on_host)
        on_host += host_bytes(schedule, own.backend)
        return Compiled(graph, schedule, slots, reached, changed, *self._bytes(schedule), on_host)

    def _streaming(self, streamer: Streamer, level: int) -> Schedule:
        """Frozen weights go before activations, since they take no more of the host's memory.

        But once a plan has chosen among them, another choice would have the session load the others again.
        """
        frozen = streamer.frozen_weights()
        always = [*self.weights.on_host, *(weight for weight in frozen if weight.source in self.streamed)]
        if level < STREAMING:
            return streamer.schedule(always)
        others, saved = (
            [weight for weight in frozen if weight.source not in self.streamed],
            streamer.activations(),
        )
        candidates: list[Streamed] = [*saved, *others] if self.streamed else [*others, *saved]
        most = min(self.aim, self.limit)
        return streamer.least(always, candidates, lambda schedule: sum(self._bytes(schedule)[1:]) <= most)

    def _bytes(self, schedule: Schedule) -> tuple[int, int, int, int]:
        own, memory = self.weights, schedule.memory[0]
        loaded = sum(int(nbytes) for weight, nbytes in memory.weights.items() if not weight.is_cache)
        held = sum(aligned(w.nbytes, ALIGNMENT) for w in own.mirrors if w.is_cache and w not in own.on_host)
        state = sum(aligned(weight.nbytes, ALIGNMENT) for weight in own.gradients) + self.optimizer_bytes
        state, streamed = 0 if own.on_host else state, sum(w.nbytes for w in {*memory.streamed.values()})
        activations, beside = int(sum(memory.blocks) + memory.private), 0
        if not own.in_torch:
            beside = _TABLE_BYTES + (loaded + held + int(streamed)) // 1024  # More layers have more tables.
        elif own.backend.id == "cpu":  # The micro-batches before and after, and what torch's kernels hold.
            beside = 2 * int(sum(value.nbytes for value in schedule.graph.inputs)) + activations // 64
        return held + state + beside, loaded + held, state, activations + beside
