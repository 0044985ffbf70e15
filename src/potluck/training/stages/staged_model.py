"""A model's state over the stages of one replica, and the micro-batches that run through them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from potluck.compiler.stages import StageSchedule
from potluck.devices.sizes import format_size
from potluck.ir.graph import Weight
from potluck.optim.kernels.vulkan import Places
from potluck.runtime.executor import Executor, plainly
from potluck.runtime.pipeline import Passage, run_pipeline, run_stage
from potluck.training.planning.plan import OverLimit
from potluck.training.stages.compiler import PipelineCompiler, Traced
from potluck.training.stages.stage import Stage


class StagedModel:
    """The model on the host is a mirror, and its tensors name those on the devices.

    Each weight is updated at its home. Another stage that reads it, as with tied weights, has a copy, and a
    gradient of its own. Those cross once a step, and not for each micro-batch.
    """

    def __init__(self, compiler: PipelineCompiler, top_level: int) -> None:
        """A step that is larger than was planned may take `top_level` of recomputation."""
        self.compiler, self._top_level, self._executor = compiler, top_level, Executor()
        self.stages = {index: Stage(machine) for index, machine in compiler.machines.items()}  # Those here.
        own, self._ranks = compiler.weights, compiler.ranks
        self._gradients: dict[Tensor, Weight] = dict(zip(own.parameters, own.gradients, strict=True))
        self._summed: list[set[Weight]] = [
            set() for _ in compiler.devices
        ]  # The gradients each has added to.
        self._copies: list[tuple[int, int]] = []  # Here: a place in `_tensors`, and the stage with the copy.
        self._tensors = [*own.model.parameters(), *own.model.buffers()]
        self._places: dict[tuple[int, ...], Places] = {}
        self.copies_are_stale = False
        self.fallbacks: set[str] = set()
        self.written: set[Tensor] = set()  # The buffers and parameters that a forward pass writes.
        # The step with the most bytes: those, its schedules by stage, and its micro-batches.
        self.largest: tuple[int, Mapping[int, Sequence[StageSchedule]], int] | None = None

    def open(self) -> None:
        for index, stage in self.stages.items():
            stage.hold(self.compiler.state_of(index), self.compiler.weights.mirrors)

    def weight(self, tensor: Tensor) -> Weight:
        return self.compiler.weights.weights[id(tensor)]

    def stage_of(self, tensor: Tensor) -> int:
        return self.compiler.home(self.weight(tensor).source.name)

    def is_here(self, tensor: Tensor) -> bool:
        """Whether its home is in this process."""
        return self.stage_of(tensor) in self.stages

    def home(self, tensor: Tensor) -> Stage:
        return self.stages[self.stage_of(tensor)]

    def run(
        self, steps: Sequence[Traced], inputs: Sequence[Sequence[Tensor]], seed: int
    ) -> list[list[float]]:
        """Each micro-batch's scalars. If the steps have gradients, those are added up."""
        compiler, ranks = self.compiler, self._ranks
        parts = {step: compiler.parts(step) for step in dict.fromkeys(steps)}
        with ranks.together(compiler.outline(steps)):
            chosen = {index: self._within_limit(index, list(parts), len(steps)) for index in self.stages}
        schedules = {index: list(own.values()) for index, own in chosen.items()}
        peaks = ranks.each(lambda: [self._admit(index, own, len(steps)) for index, own in schedules.items()])
        if steps[0].call.gradients and sum(peaks) >= (self.largest[0] if self.largest else 0):
            self.largest = sum(peaks), schedules, len(steps)
        for step, own in parts.items():
            self.written.update(compiler.weights.mirrors[weight] for weight in step.capture.signature.changed)
            for summed, part in zip(self._summed, own, strict=True):
                summed.update(compiler.gradients[name] for name in part.gradients)
        self._refresh_copies()
        seeded = torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu")
        passages = [
            Passage(
                step.cutter.graph,
                step.binding,
                parts[step],
                {index: own[step] for index, own in chosen.items()},
                [*(tensor.detach() for tensor in tensors), seeded],
            )
            for step, tensors in zip(steps, inputs, strict=True)
        ]
        with ranks.together():
            for stage in self.stages.values():
                stage.wait_for_torch()
        return ranks.each(lambda: [result.tolist() for result in self._through_stages(passages)])

    def _through_stages(self, passages: Sequence[Passage]) -> list[Tensor]:
        sessions, group = {index: stage.session for index, stage in self.stages.items()}, self._ranks.group
        lead = self.compiler.lead
        with plainly():
            if self._ranks.spread:
                return run_stage(self._executor, sessions[group.rank], passages, lead, group)
            return run_pipeline(self._executor, sessions, passages, lead)

    def _within_limit(self, index: int, steps: Sequence[Traced], count: int) -> dict[Traced, StageSchedule]:
        compiler, machine = self.compiler, self.compiler.machines[index]
        for level in (compiler.stage_levels[index], self._top_level) if steps[0].call.gradients else (0,):
            if (peak := compiler.peak(steps, index, level, count)) <= machine.limits[0]:
                return {step: compiler.stage(step, index, level) for step in steps}
        needs = "a larger tensor than it allows" if peak == math.inf else format_size(peak)
        raise OverLimit(
            f"{machine.ids[0]} is out of memory: stage {index + 1} needs {needs}, and the limit is "
            f"{format_size(machine.limits[0])}. Raise memory=, or use a smaller batch."
        )

    def _admit(self, index: int, schedules: Sequence[StageSchedule], count: int) -> int:
        """Give a stage the state that its schedules need. Returns its peak."""
        compiler, mirrors, stage = self.compiler, self.compiler.weights.mirrors, self.stages[index]
        held = compiler.held(index, schedules, count)
        stage.session.memories[0].reserved = held.reserved
        new = stage.hold(compiler.state_of(index, schedules), mirrors)
        if copied := {mirrors[w] for w in new if w in mirrors and self.stage_of(mirrors[w]) != index}:
            self._copies += [(place, index) for place, tensor in enumerate(self._tensors) if tensor in copied]
            self.copies_are_stale = True
        self.fallbacks.update(op.name for each in schedules for op in each.schedule.fallbacks)
        reached = dict.fromkeys(
            compiler.gradients[name] for each in schedules for name in each.part.gradients
        )
        stage.zero(tuple(weight for weight in reached if weight not in self._summed[index]))
        return held.peak

    def _refresh_copies(self) -> None:
        found = self._ranks.each(lambda: [(self.copies_are_stale, self._copies)])
        if any(stale for stale, _ in found):
            for place, index in (copy for _, own in found for copy in own):
                weight = self.weight(tensor := self._tensors[place])
                if (current := self._carried(weight, self.stage_of(tensor), index)) is not None:
                    self.stages[index].send([(weight, current)])
            self.copies_are_stale = False

    def _carried(self, weight: Weight, source: int, target: int) -> Tensor | None:
        """What one stage holds, on the host of another. None in any other process."""
        group = self._ranks.group
        with self._ranks.together():
            if source in self.stages:
                tensor = self.stages[source].read(weight).contiguous()
            elif target in self.stages:
                tensor = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
        if (source in self.stages) != (target in self.stages):
            verb, other = ("send", target) if source in self.stages else ("recv", source)
            group.wait([group.post(verb, tensor, other)])
        return tensor if target in self.stages else None

    def gather_gradients(self) -> None:
        """Add the terms that other stages have made to the gradient at home."""
        for parameter, gradient in self._gradients.items():
            home, holders = (
                self.stage_of(parameter),
                [i for i, own in enumerate(self._summed) if gradient in own],
            )
            if holders not in ([], [home]):
                terms = [t for i in holders if (t := self._carried(gradient, i, home)) is not None]
                if terms:
                    self.stages[home].send([(gradient, sum(terms[1:], terms[0]))])
                for index, own in enumerate(self._summed):
                    (own.add if index == home else own.discard)(gradient)

    def reached(self) -> list[Tensor]:
        """The parameters that have a gradient, in any process."""
        every = set().union(*self._summed)
        return [parameter for parameter, gradient in self._gradients.items() if gradient in every]

    def clear_gradients(self) -> None:
        self._summed = [set() for _ in self._summed]

    def gradient(self, parameter: Tensor) -> Tensor:
        """The device's own memory where torch drives it, and otherwise a copy on the host."""
        home, gradient = self.home(parameter), self._gradients[parameter]
        return home.view(gradient) if home.in_torch else home.read(gradient)

    def _by_home(self, tensors: Iterable[Tensor]) -> Iterator[tuple[Stage, tuple[Tensor, ...]]]:
        groups: dict[Stage, list[Tensor]] = {}
        for tensor in filter(self.is_here, tensors):
            if self.weight(tensor) in (home := self.home(tensor)).tensors:  # Sessions see to frozen ones.
                groups.setdefault(home, []).append(tensor)
        return ((home, tuple(own)) for home, own in groups.items())

    def download(self, tensors: Iterable[Tensor]) -> None:
        for home, own in self._by_home(tensors):
            home.fetch((self.weight(tensor), tensor) for tensor in own)

    def upload(self, tensors: Iterable[Tensor]) -> None:
        for home, own in self._by_home(tensors):
            home.send((self.weight(tensor), tensor) for tensor in own)
            self.copies_are_stale = True

    # The rest is for parameters whose home is on Vulkan.
    def upload_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for home, own in self._by_home(gradients):
            home.send((self._gradients[p], gradients[p].to(p.dtype)) for p in own)

    def squared_norm(self, parameters: Iterable[Tensor]) -> float:
        """Of their gradients."""
        groups = self._by_home(parameters)
        return sum(home.squared_norm(tuple(self._gradients[p] for p in own)) for home, own in groups)

    def step(self, optimizer: Optimizer, parameters: Iterable[Tensor], scale: float) -> None:
        """Queue an `AdamW4bit`'s step of these, with its groups' options and the devices' state."""
        for home, own in self._by_home(parameters):
            if (key := tuple(map(id, own))) not in self._places:
                self._places[key] = {
                    p: (home.tensors[self.weight(p)], home.tensors[self._gradients[p]]) for p in own
                }
            assert home.shader
            home.shader.step(optimizer.param_groups, self._places[key], scale)

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        shaders = [stage.shader for stage in self.stages.values() if stage.shader]
        return {p: state for shader in shaders for p, state in shader.download_state().items()}

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        for stage in self.stages.values():
            if stage.shader:
                stage.shader.upload_state({p: state for p, state in states.items() if self.home(p) is stage})

    def state_bytes(self) -> int:
        return sum(stage.shader.state_bytes() for stage in self.stages.values() if stage.shader)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # One device that is lost does not keep the others open.
            for stage in self.stages.values():
                stack.callback(stage.close)
            self._executor.close()
