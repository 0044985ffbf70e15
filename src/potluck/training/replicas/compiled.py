"""A replica whose loss and gradients are one captured graph, as on every device that torch does not drive."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from potluck import torch_private
from potluck.devices.eager import is_eager
from potluck.errors import CaptureError, Error
from potluck.optim.adamw import AdamW4bit
from potluck.training.draws.sites import MicroBatch, NewSites, SampleDraws, Sites
from potluck.training.labels import UNFUSED, LabelLoss, has_eager_attention, scores_padding
from potluck.training.loss import Loss, LossFn, counted
from potluck.training.metrics import CapturedMetrics
from potluck.training.parallel.batchnorm import MEETING
from potluck.training.planning.fitting import Fitting, described, levels_for
from potluck.training.planning.host import may_stream, state_on_host
from potluck.training.planning.limits import check_state, gradient_bytes, is_tight
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.planning.state import has_shader, optimizer_bytes, steps_each_alone
from potluck.training.replicas.device_model import DeviceModel, Finished
from potluck.training.replicas.modes import evaluating_mirror
from potluck.training.replicas.objective import Objective, inputs_of
from potluck.training.replicas.replica import Replica
from potluck.training.replicas.step_compiler import Call
from potluck.training.settings import Settings

_STAND_IN = torch.zeros((), dtype=torch.float32, device="cpu")  # for a loss whose tensor stays on the device


class CompiledReplica(Replica):
    """The model and the optimizer that it inherits are a mirror, refreshed only when someone looks at it.

    The device sums the gradients of totals, since a step's divisor is known only once the graph has run.
    """

    compiled = True

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        settings: Settings,
        device: str,
        shared: bool,
        on_host: bool,
        limit: int,
    ) -> None:
        sites = Sites()
        if not (streams_state := state_on_host(model, settings, device, limit)):
            check_state(model, device, limit)
        self.plans_ahead = streams_state or is_tight(model, settings, limit)
        self._device_model = DeviceModel(
            model, device, lambda seed, given: SampleDraws(seed, given[2], sites), limit, streams_state
        )
        self._compiler = self._device_model.compiler
        self._compiler.levels = levels_for(settings.recompute)[:1]
        self._compiler.host_held = gradient_bytes(model) * streams_state  # The trained weights.
        self._compiler.may_stream = may_stream(device, settings.recompute)
        try:
            super().__init__(model, loss_fn, settings, "cpu")
        except BaseException:
            self._device_model.close()
            raise
        self.sites, self._open, self._id, self._limit = sites, True, device, limit
        asked_on_host = on_host
        self._on_host = on_host = self._steps_on_host(on_host or streams_state)
        if is_eager(device) or streams_state or not on_host:
            self._compiler.optimizer_bytes = optimizer_bytes(self.optimizer, model, settings)
        self._compiler.optimizer_bytes += sum(settings.sync_bytes)
        self._mirrored = on_host or shared
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]
        self._objective = Objective(loss_fn, model)
        self._metrics = CapturedMetrics(settings.metrics) if settings.metrics else None
        sparse, pairs = (
            {table.weight for table in tables},
            zip(self._device_model.parameters, self.parameters, strict=True),
        )
        self._sparse = [stepped for own, stepped in pairs if on_host and own in sparse]
        self._tensors: list[torch.Tensor] = [*model.parameters(), *model.buffers()]
        self._versions = {
            id(tensor): torch_private.version(tensor) for tensor in self._tensors
        }  # when last in agreement
        self._stale = False  # whether the device has newer weights than the mirror
        self._summed: list[tuple[Any, int]] = []  # the micro-batches in the device's gradients, and seeds
        self._unit = 1  # the samples whose mean has a weight of 1 in the sums
        self._divisor = 1.0
        self._eager_attention = has_eager_attention(model)
        self._copied = False  # whether the buffers were copied before this step
        self._is_alone = not (shared or asked_on_host)  # Or others work on the parameters and gradients.
        self._early_divisor: Callable[[Loss], float | None] | None = None  # for the next loss
        self._updated: list[nn.Parameter] = []  # during this step's backward pass

    def _steps_on_host(self, asked: bool) -> bool:
        if asked or has_shader(self.optimizer):
            return asked or not has_shader(self.optimizer, self._id)  # `check_devices` has warned of that.
        hooked = " with hooks" * (type(self.optimizer) is AdamW4bit)
        warnings.warn(
            f"{type(self.optimizer).__name__}{hooked} runs on the host for {self._device_model.backend.id}, "
            "which is slower: gradients and weights cross in every step. The default, AdamW4bit, runs on the "
            "device.",
            stacklevel=3,
        )
        return True

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._device_model.fallbacks) - {MEETING}))

    def fit(self, piece: MicroBatch, demand: Demand) -> int:
        self.plans_ahead = True

        def call(batch: Any, samples: int, gradients: bool) -> Call:
            inputs = inputs_of(
                self._for_capture(batch), 1.0, torch.zeros(samples, dtype=torch.int64, device="cpu")
            )
            return self._compiler.call(self._objective, inputs, gradients, self.settings.precision)

        while True:
            try:
                size = Fitting(self._compiler, call, demand, self.settings.recompute).fit().size
                break
            except NewSites:
                self.survey(piece)
        # Only now is the host known to have room.
        self._device_model.pin_state(parameters=self._is_alone and steps_each_alone(self.optimizer))
        return size

    def allow_early_updates(self, divisor: Callable[[Loss], float | None]) -> None:
        fitting = self._device_model.on_host and self._is_alone and self.settings.max_norm is None
        if fitting and not self._sparse and steps_each_alone(self.optimizer):
            self._early_divisor = divisor

    def _update_early(
        self,
        decide: Callable[[Loss], float | None],
        samples: int,
        results: Sequence[float],
        ready: Sequence[int],
    ) -> None:
        _, value, *count = results
        loss = counted(_STAND_IN, value, count[0] if count else None, samples)
        if not math.isfinite(value) or (divisor := decide(loss)) is None:
            return
        parameters = [self.parameters[index] for index in ready]
        for index, parameter in zip(ready, parameters, strict=True):
            parameter.grad = self._device_model.gradient_on_host(index).div_(divisor)
        self.optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        self._updated += parameters

    def plan(self, samples: int, size: int) -> TrainingPlan:
        if not (largest := self._device_model.largest).get(True):
            return super().plan(samples, size)
        return described(self._compiler, largest[True], samples, size, largest.get(False))

    def _for_capture(self, batch: Any) -> Any:
        if self._eager_attention and self._compiler.fuses_attention and scores_padding(batch):
            # Autograd gives such a query's scores a gradient, although all are hidden. Fused kernels do not.
            self._compiler.fuses_attention = False
            warnings.warn(UNFUSED, stacklevel=2)
        return self.loss_fn.for_capture(self.model, batch) if isinstance(self.loss_fn, LabelLoss) else batch

    def _loss(self, batch: Any, piece: MicroBatch, first_seed: int) -> Loss:
        decide, self._early_divisor = self._early_divisor, None
        if self._mirrored:
            self._upload_changes()
        seed, samples, training = piece.step_seed(), len(piece.places), torch.is_grad_enabled()
        if training and not (self._mirrored or self._summed):
            self._unit = samples  # so that a step of one micro-batch has no weight to upload
        weight = samples / self._unit if training else 1
        # A planned run has micro-batches of any size, and one trace serves them if all have a weight.
        weighted = weight != 1 or self.plans_ahead
        inputs = inputs_of(self._for_capture(batch), weight if weighted else None, piece.sample_seeds())
        self._compiler.must_keep_aim = self.divided_to_fit and not training and samples > 2
        finished = partial(self._update_early, decide, samples) if decide and training else None
        _, value, *count = self._run(inputs, seed, training, piece.stream.meanwhile, finished)
        if training:
            self._stale = not self._mirrored
            if count == [0] and not math.isfinite(value):
                self._drop_last()
            else:
                self._summed.append((inputs, seed))
        elif written := [t for t in self._device_model.written_buffers if isinstance(t, nn.Parameter)]:
            self._download(written)  # Evaluation too may write a weight, as Embedding(max_norm=) does.
        return counted(_STAND_IN, value, count[0] if count else None, samples)

    def measure(self, piece: MicroBatch) -> dict[str, tuple[Any, ...]]:
        if (metrics := self._metrics) is not None:
            inputs = inputs_of(piece.stream.batch(piece.places), None, piece.sample_seeds())
            options: dict[str, Any] = {"seed": piece.step_seed(), "precision": self.settings.precision}
            try:
                return metrics.named(self._device_model.run(metrics, inputs, gradients=False, **options))
            except (CaptureError, NewSites) as error:
                self._metrics, why = None, str(error) or "It draws random numbers."
                self.sites.new.clear()
                warnings.warn(f"metrics= runs eagerly on the CPU, which is slower. {why}", stacklevel=2)
        self._refresh()
        return super().measure(piece)

    def survey(self, piece: MicroBatch) -> None:
        super().survey(piece)  # on the mirror, whose tensors it may write and put back
        self._versions.update((id(tensor), torch_private.version(tensor)) for tensor in self._tensors)

    def _drop_last(self) -> None:
        """A mean over nothing may have put NaN into the sums, so they are made again without it."""
        if MEETING not in self._device_model.on_the_cpu:
            self._device_model.clear_gradients()
            for earlier in self._summed:
                self._run(*earlier, True)
            return
        # Through BatchNorm these samples shaped the other workers' losses, so their gradients must stay.
        self._take_gradients()
        if not all(p.grad.isfinite().all() for p in self.parameters if p.grad is not None):
            raise Error(
                "loss_fn gave a count of 0 and a total of NaN on a compiled worker that shares BatchNorm's "
                "statistics, and its gradient is NaN. Make the total a sum, not a mean times the count."
            )

    def _run(
        self,
        inputs: Any,
        seed: int,
        gradients: bool,
        meanwhile: Callable[[], None] | None = None,
        finished: Finished | None = None,
    ) -> tuple[float, ...]:
        options: dict[str, Any] = {"seed": seed, "gradients": gradients, "precision": self.settings.precision}
        return self._device_model.run(
            self._objective, inputs, meanwhile=meanwhile, finished=finished, **options
        )

    def backward(self, loss: Loss, divisor: float) -> None:
        self._divisor = divisor / self._unit if loss.plain else divisor

    def finish_gradients(self, wait: bool) -> None:
        if self._mirrored:
            self._take_gradients()
            for parameter in self._updated:
                parameter.grad = None
            if gradients := [p.grad for p in self.parameters if p.grad is not None]:
                torch_private.foreach_div_(gradients, self._divisor)
            for weight in self._sparse:
                weight.grad = None if weight.grad is None else weight.grad.to_sparse(1)
            self._download(self._device_model.written_buffers)

    def _take_gradients(self) -> None:
        self._device_model.download_gradients()

    def holds_gradients(self) -> bool:
        return self._device_model.has_gradients

    def clear_gradients(self) -> None:
        if self._mirrored:
            super().clear_gradients()
        self._device_model.clear_gradients()
        self._summed.clear()
        self._updated, self._early_divisor = [], None

    def copy_buffers(self, micro_batches: int) -> None:
        # A step of one graph runs out of memory before it writes anything, so it is spared the download.
        self._copied = self._mirrored or micro_batches > 1
        if self._copied:
            self._download(() if self._mirrored else self._device_model.written_buffers)
            super().copy_buffers(micro_batches)

    def restore_buffers(self) -> bool:
        self._upload_changes()
        self._download(self._device_model.written_buffers)
        if not self._copied:
            return all(buffer.isfinite().all() for buffer in self._device_model.written_buffers)
        super().restore_buffers()
        self._upload_changes()
        return True

    def _descend(self, scale: float, max_norm: float | None) -> None:
        if largest := self._device_model.largest.get(True):  # For a later plan.
            self._compiler.host_held = largest.host_bytes
        changing = [p for p in self.parameters if p.grad is not None] if self._mirrored else []
        if self._on_host:
            super()._descend(scale, max_norm)
            torch.autograd.graph.increment_version(changing)  # Some optimizers write through `.data`.
            return
        if self._mirrored:
            self._device_model.upload_gradients()
        else:
            scale /= self._divisor
        self._device_model.step(self.optimizer, scale, max_norm)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler would warn
        self._download(changing)

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating_mirror(self.model, self._refresh, self._upload_changes)

    def spoiled(self) -> str | None:
        self._refresh()
        return super().spoiled()

    def weights(self) -> dict[str, Any]:
        self._refresh()
        return super().weights()

    def optimizer_state(self) -> dict[str, Any]:
        if self._on_host:
            return super().optimizer_state()
        self.optimizer.state.update(self._device_model.download_state())
        try:
            return super().optimizer_state()
        finally:
            self.optimizer.state.clear()

    def optimizer_bytes(self) -> int:
        return super().optimizer_bytes() if self._on_host else self._device_model.state_bytes()

    def load(
        self, weights: dict[str, Any], state: dict[str, Any], owned: Collection[int] | None = None
    ) -> None:
        super().load(weights, state, owned)
        self._upload_changes()
        if not self._on_host:
            self._device_model.upload_state(self.optimizer.state)
            self.optimizer.state.clear()

    def close(self) -> None:
        self._open = False
        self._device_model.close()

    def _refresh(self) -> None:
        if self._stale:
            self._download([*self.parameters, *self._device_model.written_buffers])
            self._stale = False

    def _download(self, tensors: Iterable[torch.Tensor]) -> None:
        if tensors := list(tensors):
            self._device_model.download(tensors)
            torch.autograd.graph.increment_version(tensors)
            self._versions.update((id(tensor), torch_private.version(tensor)) for tensor in tensors)

    def _upload_changes(self) -> None:
        if changed := [
            tensor for tensor in self._tensors if torch_private.version(tensor) != self._versions[id(tensor)]
        ]:
            self._device_model.upload(changed)
            self._versions.update((id(tensor), torch_private.version(tensor)) for tensor in changed)
