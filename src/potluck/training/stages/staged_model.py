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
from potluck.runtime.pipeline import Passage, run_pipeline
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
        self.stages = list(map(Stage, compiler.machines))
        own = compiler.weights
        self._gradients: dict[Tensor, Weight] = dict(zip(own.parameters, own.gradients, strict=True))
        self._summed: list[set[Weight]] = [
            set() for _ in self.stages
        ]  # The gradients that each has added to.
        self._copies: set[tuple[Weight, Stage]] = set()
        self._places: dict[tuple[int, ...], Places] = {}
        self.copies_are_stale = False
        self.fallbacks: set[str] = set()
        self.written: set[Tensor] = set()  # The buffers and parameters that a forward pass writes.
        self.largest: tuple[int, Sequence[Sequence[StageSchedule]], int] | None = (
            None  # Bytes, and the count.
        )

    def open(self) -> None:
        for index, stage in enumerate(self.stages):
            stage.hold(self.compiler.state_of(index), self.compiler.weights.mirrors)

    def weight(self, tensor: Tensor) -> Weight:
        return self.compiler.weights.weights[id(tensor)]

    def home(self, tensor: Tensor) -> Stage:
        return self.stages[self.compiler.home(self.weight(tensor).source.name)]

    def run(
        self, steps: Sequence[Traced], inputs: Sequence[Sequence[Tensor]], seed: int
    ) -> list[list[float]]:
        """Each micro-batch's scalars. If the steps have gradients, those are added up."""
        compiler, distinct = self.compiler, list(dict.fromkeys(steps))
        chosen = [self._within_limit(index, distinct, len(steps)) for index in range(len(self.stages))]
        self._admit([list(own.values()) for own in chosen], len(steps), steps[0].call.gradients)
        for step in distinct:
            self.written.update(compiler.weights.mirrors[weight] for weight in step.capture.signature.changed)
        seeded = torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu")
        passages = [
            Passage(
                step.cutter.graph, [own[step] for own in chosen], [*(t.detach() for t in tensors), seeded]
            )
            for step, tensors in zip(steps, inputs, strict=True)
        ]
        for stage in self.stages:
            stage.wait_for_torch()
        with plainly():
            results = run_pipeline(self._executor, [stage.session for stage in self.stages], passages)
        return [result.tolist() for result in results]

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

    def _admit(self, schedules: Sequence[Sequence[StageSchedule]], count: int, gradients: bool) -> None:
        compiler, mirrors, total = self.compiler, self.compiler.weights.mirrors, 0
        for index, (stage, own) in enumerate(zip(self.stages, schedules, strict=True)):
            held = compiler.held(index, own, count)
            stage.session.memories[0].reserved, total = held.reserved, total + held.peak
            for weight in stage.hold(compiler.state_of(index, own), mirrors):
                if weight in mirrors and self.home(mirrors[weight]) is not stage:
                    self._copies.add((weight, stage))
                    self.copies_are_stale = True
            self.fallbacks.update(op.name for each in own for op in each.schedule.fallbacks)
            if gradients:
                reached = [compiler.gradients[name] for each in own for name in each.part.gradients]
                stage.zero(tuple(w for w in dict.fromkeys(reached) if w not in self._summed[index]))
                self._summed[index].update(reached)
        if self.copies_are_stale:
            for weight, stage in self._copies:
                stage.send([(weight, self.home(mirrors[weight]).read(weight))])
            self.copies_are_stale = False
        if gradients and total >= (self.largest[0] if self.largest else 0):
            self.largest = total, schedules, count

    def gather_gradients(self) -> None:
        """Add the terms that other stages have made to the gradient at home."""
        for parameter, gradient in self._gradients.items():
            home = self.home(parameter)
            holders = [stage for stage, own in zip(self.stages, self._summed, strict=True) if gradient in own]
            if holders not in ([], [home]):
                first, *others = (stage.read(gradient) for stage in holders)
                home.send([(gradient, sum(others, first))])
                for stage, own in zip(self.stages, self._summed, strict=True):
                    (own.add if stage is home else own.discard)(gradient)

    def reached(self) -> list[Tensor]:
        """The parameters that have a gradient."""
        every = set().union(*self._summed)
        return [parameter for parameter, gradient in self._gradients.items() if gradient in every]

    def clear_gradients(self) -> None:
        self._summed = [set() for _ in self.stages]

    def gradient(self, parameter: Tensor) -> Tensor:
        """The device's own memory where torch drives it, and otherwise a copy on the host."""
        home, gradient = self.home(parameter), self._gradients[parameter]
        return home.view(gradient) if home.in_torch else home.read(gradient)

    def _by_home(self, tensors: Iterable[Tensor]) -> Iterator[tuple[Stage, tuple[Tensor, ...]]]:
        groups: dict[Stage, list[Tensor]] = {}
        for tensor in tensors:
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
        return {p: s for each in self.stages if each.shader for p, s in each.shader.download_state().items()}

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        for stage in self.stages:
            if stage.shader:
                stage.shader.upload_state({p: state for p, state in states.items() if self.home(p) is stage})

    def state_bytes(self) -> int:
        return sum(stage.shader.state_bytes() for stage in self.stages if stage.shader)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # One device that is lost does not keep the others open.
            for stage in self.stages:
                stack.callback(stage.close)
            self._executor.close()
