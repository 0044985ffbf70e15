"""`potluck.plan_training`: the plan that `potluck.train` would follow, made from shapes alone."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from potluck.compiler.planning.machine import Machine
from potluck.compiler.trace.draws import BatchAxis, Draws
from potluck.devices.eager import is_eager
from potluck.devices.shares import divide
from potluck.devices.sizes import memory_limits
from potluck.errors import CaptureError
from potluck.training.api import train
from potluck.training.labels import LabelLoss
from potluck.training.loss import LossFn, resolve_loss_fn
from potluck.training.models import own_model
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.choice import choose_layout
from potluck.training.planning.fitting import Fitting, described
from potluck.training.planning.host import check_host, may_stream, state_on_host, with_state_on_host
from potluck.training.planning.limits import compiles, gradient_bytes, limit_of, uncompiled_plan
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.planning.samples import NORMS, longest_demand
from potluck.training.planning.state import has_shader, optimizer_bytes
from potluck.training.randomness import preserved_randomness
from potluck.training.reading.loaders import resolve_data
from potluck.training.replicas.model_weights import ModelWeights
from potluck.training.replicas.objective import Objective, inputs_of
from potluck.training.replicas.replica import build_optimizer
from potluck.training.replicas.step_compiler import Call, StepCompiler
from potluck.training.settings import Parameters, Settings
from potluck.training.task import TrainingTask

_DIVIDED = (
    "Batches are divided to fit. A run first checks that this keeps their loss, and else leaves them whole."
)


def plan_training(
    model: nn.Module | Callable[[], nn.Module], data: Any, loss_fn: LossFn | None = None, **options: Any
) -> TrainingPlan:
    """What `train` would hold on each device, and how long a step would take. It takes `train`'s options.

    >>> data = [(torch.ones(256), torch.ones(256))] * 64
    >>> plan = plan_training(
    ...     nn.Linear(256, 256, bias=False), data, lambda model, batch: (model(batch[0]) - batch[1]).mean(),
    ...     devices="cpu", memory="16MiB",
    ... )
    >>> plan.weight_bytes, plan.micro_batch_size
    ([262144], [32])

    No device memory is taken, and the model is traced but never run. A job that does not fit raises a
    `MemoryError` that says by how much, and whose `remedies` are the options that would make it fit.
    """
    arguments = inspect.signature(train).bind(model, data, loss_fn, **options)
    arguments.apply_defaults()
    given = arguments.arguments
    if given["steps"] is None and given["epochs"] is None:
        given["steps"] = 1
    named = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    data, settings, _ = resolve_data(data, named)
    notes: list[str] = []
    with torch.inference_mode(False), torch.enable_grad(), preserved_randomness():
        owned = own_model(model, settings.seed, for_plan=True)
        layout = choose_layout(given["devices"], given["shares"], notes.append, owned)
        task = TrainingTask(owned, data, resolve_loss_fn(owned, loss_fn), settings, None)
        batch = (
            min(settings.batch_size, len(data) * settings.epochs) if settings.epochs else settings.batch_size
        )
        limits = memory_limits(settings.memory, len(layout.devices))
        workers = list(zip(layout.devices, limits, divide(batch, layout.speeds), strict=True))
        plans = {worker: _plan_worker(task, *worker) for worker in dict.fromkeys(workers)}
    if len(workers) > 1 and layout.shares is None:
        notes.append("Shares follow the workers' speeds, and a worker whose share grows plans again.")
    plan = TrainingPlan.joined([plans[worker] for worker in workers])
    check_host(", ".join(plan.devices), sum(plan.host_bytes), trains_there=True)
    return replace(plan, notes=[*plan.notes, *notes])


class _Guessed(Draws):
    """A run finds where a draw's samples lie by running the model. Mostly that is the first axis."""

    def __init__(self, seed: torch.Tensor, inputs: Any) -> None:
        super().__init__(seed)
        self._seeds = inputs[2]

    def locate(self, ordinal: int, size: Sequence[int]) -> tuple[torch.Tensor, BatchAxis]:
        by_sample = size and size[0] % self._seeds.shape[0] == 0
        return (self._seeds, BatchAxis(0)) if by_sample else super().locate(ordinal, size)


def _plan_worker(task: TrainingTask, device: str, memory: int | None, samples: int) -> TrainingPlan:
    model, loss_fn, settings = task.model, task.loss_fn, replace(task.settings, memory=memory)
    limit, optimizer = limit_of(device, memory), build_optimizer(Parameters(model), settings)
    on_host = state_on_host(model, settings, device, limit)
    counted = on_host or is_eager(device) or has_shader(optimizer)
    state = optimizer_bytes(optimizer, model, settings) if counted else 0
    demand = longest_demand(task, max(samples, 1), NORMS if batch_norms(model) else "")
    if isinstance(loss_fn, LabelLoss):
        loss_fn.guess_reduction(model, demand.batches(1))
    with closing(Machine([device], [limit])) as machine:
        compiler, objective = (
            StepCompiler(ModelWeights(model, machine, on_host), _Guessed),
            Objective(loss_fn, model),
        )
        compiler.optimizer_bytes, compiler.may_stream = state, may_stream(device, settings.recompute)

        def call(batch: Any, samples: int, gradients: bool) -> Call:
            batch = loss_fn.for_capture(model, batch) if isinstance(loss_fn, LabelLoss) else batch
            inputs = inputs_of(batch, 1.0, torch.zeros(samples, dtype=torch.int64, device="cpu"))
            return compiler.call(objective, inputs, gradients, settings.precision)

        try:
            fit = Fitting(compiler, call, demand, settings.recompute).fit()
        except JobDoesNotFit as error:
            if (lighter := with_state_on_host(error, model, settings)) is None:
                raise
            return _plan_worker(replace(task, settings=lighter), device, memory, samples)
        except CaptureError as error:
            if not is_eager(device):
                raise
            note = f"{device} would run eagerly, so its activations and time are not known. {error}"
            return uncompiled_plan(device, model, gradient_bytes(model) + state, limit, demand.most, note)
        plan = described(compiler, fit.step, demand.samples, fit.size, fit.evaluation)
    notes = [_DIVIDED] * (fit.size < demand.most)
    if not compiles(model, settings, device):
        notes.append(
            f"{device} would first try to run eagerly, which takes more memory. memory= prevents that."
        )
    return replace(plan, notes=[*plan.notes, *notes])
