"""A replica whose micro-batches pass through stages, on several devices."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.checks.first_use import check_devices
from potluck.errors import CaptureError, Error
from potluck.training.draws.sites import MicroBatch, NewSites, Sites
from potluck.training.loss import Loss, counted
from potluck.training.metrics import CapturedMetrics
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.layout import Stages
from potluck.training.planning.fitting import levels_for
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.planning.state import has_shader
from potluck.training.randomness import preserved_randomness
from potluck.training.replicas.modes import evaluating_mirror
from potluck.training.replicas.objective import inputs_of
from potluck.training.replicas.replica import Replica
from potluck.training.settings import Parameters
from potluck.training.stages.fitting import described, wanted_pieces
from potluck.training.stages.planner import StagePlanner
from potluck.training.stages.ranks import StageRanks
from potluck.training.stages.staged_model import StagedModel
from potluck.training.task import TrainingTask

_STAND_IN = torch.zeros((), dtype=torch.float32, device="cpu")  # for a loss whose tensor stays on a device


class StagedReplica(Replica):
    """Where torch drives a stage, `parameters` are its memory. For a Vulkan stage they are the model's own.

    The model is a mirror. All of a step's micro-batches run when the first one's loss is asked for.
    Where each stage has a process, all make the same calls, and each updates the parameters that it holds.
    """

    compiled = plans_ahead = True

    def __init__(
        self, task: TrainingTask, stages: Stages, samples: int, shared: bool, ranks: StageRanks
    ) -> None:
        """It takes `samples` of a batch. With `shared`, gradients and weights pass through `parameters`."""
        if shared and batch_norms(task.model):
            raise Error(
                f"BatchNorm's statistics cannot be shared between {stages.id}, which is cut into stages, and "
                "other replicas. Train with one replica, or use GroupNorm."
            )
        self._ranks, devices = ranks, [stages.devices[stage] for stage in ranks.own(len(stages.devices))]
        check_devices(devices)
        sites = Sites()
        with contextlib.ExitStack() as stack:
            self._planner = stack.enter_context(contextlib.closing(StagePlanner(task, stages, sites, ranks)))
            self._plan = self._planner.cut(samples)
            self._compiler = self._planner.compiler
            self._staged = StagedModel(self._compiler, levels_for(task.settings.recompute)[-1])
            stack.callback(self._staged.close)
            self._staged.open()
            super().__init__(task.model, task.loss_fn, replace(task.settings, memory=None), "cpu")
            stack.pop_all()
        self.sites, self._open, self._shared = sites, True, shared
        self._stepped: dict[Tensor, Tensor] = dict(
            zip(self._compiler.weights.parameters, self.parameters, strict=True)
        )
        self._here = {own for own in self._stepped if self._staged.is_here(own)}
        self._behind = False  # Whether other processes have newer weights than the mirror.
        on_vulkan = {own for own in self._here if self._stepped[own] is own}
        self._in_shader = on_vulkan if has_shader(self.optimizer, *devices) else set()
        if on_vulkan and not has_shader(self.optimizer):
            warnings.warn(
                f"{type(self.optimizer).__name__} runs on the host for the Vulkan stages of {stages.id}, "
                "which is slower: gradients and weights cross in every step. The default, AdamW4bit, runs on "
                "the device.",
                stacklevel=2,
            )
        self._unseen = set() if shared else self._in_shader  # Their gradients and updates stay on the device.
        self._hosted = on_vulkan - self._unseen  # Their mirrors are always current.
        tables = (m for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {table.weight for table in tables if table.sparse} - self._in_shader
        self._metrics = CapturedMetrics(task.settings.metrics) if task.settings.metrics else None
        self._versions = {
            t: torch_private.version(t) for t in (*self.model.parameters(), *self.model.buffers())
        }
        self._coming: list[MicroBatch] = []
        self._losses: list[Loss] = []  # Of those that have run ahead.
        self._tracing: MicroBatch | None = None
        self._divisor = 1.0

    def _trained(self) -> Parameters:
        def stand_in(own: nn.Parameter) -> nn.Parameter:
            if self._staged.is_here(own) and (home := self._staged.home(own)).in_torch:
                return nn.Parameter(home.view(self._staged.weight(own)))
            return own

        return Parameters(self.model, stand_in)

    def homes(self) -> list[int]:
        return list(map(self._staged.stage_of, self._stepped))

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(sorted(self._staged.fallbacks))

    def fit(self, piece: MicroBatch, demand: Demand) -> int:
        while True:
            try:
                self._plan = self._planner.fitting(demand).fit(cuts=False)
            except NewSites:
                self.survey(piece)
            else:
                self.fewest_pieces = wanted_pieces(len(self._compiler.devices))
                return self._plan.micro_batch_size[0]

    def plan(self, samples: int, size: int) -> TrainingPlan:
        if (largest := self._staged.largest) is None:
            return self._plan
        return described(self._compiler, largest[1].__getitem__, size, largest[2], self._planner.rates)

    def expect(self, pieces: Iterable[MicroBatch]) -> None:
        self._coming, self._losses = list(pieces), []

    def loss(self, piece: MicroBatch) -> Loss:
        return self._losses.pop(0) if self._losses and torch.is_grad_enabled() else super().loss(piece)

    def _loss(self, batch: Any, piece: MicroBatch, first_seed: int) -> Loss:
        pieces, batches, training = [piece], [batch], torch.is_grad_enabled()
        if training:
            pieces, self._coming = [piece, *self._coming[1:]], []
            with preserved_randomness():
                batches += [each.stream.batch(each.places, each.draw) for each in pieces[1:]]
        results = self._run(pieces, batches, training)
        # A mean over nothing may have put NaN into the sums, so they are made again without it.
        kept = [i for i, (_, value, *count) in enumerate(results) if count != [0] or math.isfinite(value)]
        if training and len(kept) < len(pieces):
            self._staged.clear_gradients()
            if kept:
                self._run([pieces[i] for i in kept], [batches[i] for i in kept], True)
        if training:
            self._staged.gather_gradients()
        else:  # Evaluation too may write a weight, as Embedding(max_norm=) does.
            self._download(tensor for tensor in self._staged.written if isinstance(tensor, nn.Parameter))
        first, *self._losses = (
            counted(_STAND_IN, value, count[0] if count else None, len(each.places))
            for each, (_, value, *count) in zip(pieces, results, strict=True)
        )
        return first

    def _run(self, pieces: Sequence[MicroBatch], batches: Sequence[Any], training: bool) -> list[list[float]]:
        self._upload_changes()
        calls, steps = [], []
        for piece, batch in zip(pieces, batches, strict=True):
            self._tracing, weight = piece, len(piece.places) if training else 1
            calls.append(
                self._planner.call(batch, weight, piece.sample_seeds(), training, self.settings.precision)
            )
            steps.append(self._compiler.traced(calls[-1]))
        self._tracing = None
        return self._staged.run(steps, [call.tensors for call in calls], pieces[0].step_seed())

    def measure(self, piece: MicroBatch) -> dict[str, tuple[Any, ...]]:
        if (metrics := self._metrics) is not None:
            inputs = inputs_of(piece.stream.batch(piece.places), None, piece.sample_seeds())
            try:
                call = self._compiler.call(metrics, inputs, False, self.settings.precision)
                (scalars,) = self._staged.run(
                    [self._compiler.traced(call)], [call.tensors], piece.step_seed()
                )
                return metrics.named(scalars)
            except (CaptureError, NewSites) as error:
                self._metrics, why = None, str(error) or "It draws random numbers."
                self.sites.new.clear()
                warnings.warn(f"metrics= runs eagerly on the CPU, which is slower. {why}", stacklevel=2)
        self._refresh()
        return super().measure(piece)

    def survey(self, piece: MicroBatch) -> None:
        self._upload_changes()
        super().survey(self._tracing or piece)  # on the mirror, whose tensors it may write and put back
        self._tracing, self._versions = None, {t: torch_private.version(t) for t in self._versions}

    def backward(self, loss: Loss, divisor: float) -> None:
        self._divisor = divisor

    def finish_gradients(self, wait: bool) -> None:
        for own in self._staged.reached():
            if own in self._here and own not in self._unseen:
                gradient = self._staged.gradient(own).div_(self._divisor)
                self._stepped[own].grad = gradient.to_sparse(1) if own in self._sparse else gradient
        self._download(self._staged.written)

    def holds_gradients(self) -> bool:
        return bool(self._staged.reached())

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._staged.clear_gradients()

    def restore_buffers(self) -> bool:
        self._download(self._staged.written)
        super().restore_buffers()
        self._upload_changes()
        return True

    def _descend(self, scale: float, max_norm: float | None) -> None:
        self._upload_changes()  # What the workers made of the weights that their forward passes wrote.
        unseen = [own for own in self._staged.reached() if own in self._unseen]
        given = {own: p.grad for own, p in self._stepped.items() if p.grad is not None}
        if max_norm is not None:
            seen = float(nn.utils.get_total_norm(list(given.values())))
            squares = seen**2 + self._staged.squared_norm(unseen) / self._divisor**2
            norm = math.sqrt(sum(each for (each,) in self._ranks.group.gather([squares])))
            scale *= min(max_norm / (norm * scale + 1e-6), 1.0)  # as clip_grad_norm_
        self._staged.step(self.optimizer, unseen, scale / self._divisor)
        sent = {own: gradient for own, gradient in given.items() if own in self._in_shader}
        self._staged.upload_gradients(sent)
        self._staged.step(self.optimizer, sent, scale)
        for own in sent:
            own.grad = None
        super()._descend(scale, None)
        torch.autograd.graph.increment_version([own for own in given if own in self._hosted])
        if sent:
            self._staged.download(sent)
            self._versions.update((own, torch_private.version(own)) for own in sent)
        self._staged.copies_are_stale, self._behind = True, self._ranks.spread

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating_mirror(self.model, self._refresh, self._upload_changes)

    def spoiled(self) -> str | None:
        self._refresh()
        return super().spoiled()

    def weights(self) -> dict[str, Any]:
        self._refresh()
        return super().weights()

    def optimizer_state(self) -> dict[str, Any]:
        self.optimizer.state.update(held := self._staged.download_state())
        try:
            return super().optimizer_state()
        finally:
            for own in held:
                del self.optimizer.state[own]

    def optimizer_bytes(self) -> int:
        return super().optimizer_bytes() + self._staged.state_bytes()

    def load(
        self, weights: dict[str, Any], state: dict[str, Any], owned: Collection[int] | None = None
    ) -> None:
        super().load(weights, state, owned)
        self._upload_changes()
        states = self.optimizer.state
        self._staged.upload_state({own: states.pop(own) for own in self._in_shader if own in states})

    def close(self) -> None:
        self._open = False
        for own, stepped in self._stepped.items():
            if stepped is not own:  # Its memory goes with the session.
                stepped.grad, stepped.data = None, stepped.new_empty(0)
        self._staged.close()

    def _refresh(self) -> None:
        """If `_behind`, all processes call this together. `spoiled` does, before any reads `weights`."""
        if not self._open:
            return
        with self._ranks.together() if self._behind else contextlib.nullcontext():
            self._download(
                [*(own for own in self._stepped if own not in self._hosted), *self._staged.written]
            )
        if self._behind:
            for own in self._stepped:
                self._ranks.broadcast(own, self._staged.stage_of(own))
            self._behind = False

    def _download(self, tensors: Iterable[Tensor]) -> None:
        self._upload_changes()
        self._staged.download(tensors := list(filter(self._staged.is_here, tensors)))
        torch.autograd.graph.increment_version(tensors)
        self._versions.update((tensor, torch_private.version(tensor)) for tensor in tensors)

    def _upload_changes(self) -> None:
        changed = [tensor for tensor, seen in self._versions.items() if torch_private.version(tensor) != seen]
        self._staged.upload(changed)
        self._versions.update((tensor, torch_private.version(tensor)) for tensor in changed)
