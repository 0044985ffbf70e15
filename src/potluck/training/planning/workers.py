"""The plan of a worker that holds the whole model, made from shapes alone."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from potluck.compiler.planning.machine import Machine
from potluck.devices.eager import is_eager
from potluck.errors import CaptureError
from potluck.training.draws.sites import GuessedDraws
from potluck.training.labels import LabelLoss
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.planning.fitting import Fitting, described
from potluck.training.planning.host import may_stream, state_on_host, with_state_on_host
from potluck.training.planning.limits import compiles, gradient_bytes, uncompiled_plan, worker_limit
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.planning.samples import NORMS, longest_demand, worker_settings
from potluck.training.planning.state import has_shader, optimizer_bytes
from potluck.training.replicas.model_weights import ModelWeights
from potluck.training.replicas.objective import Objective, inputs_of
from potluck.training.replicas.replica import build_optimizer
from potluck.training.replicas.step_compiler import Call, StepCompiler
from potluck.training.settings import Parameters
from potluck.training.task import TrainingTask

_DIVIDED = (
    "Batches are divided to fit. A run first checks that this keeps their loss, and else leaves them whole."
)


def plan_worker(task: TrainingTask, device: str, memory: int | None, samples: int) -> TrainingPlan:
    model, loss_fn, settings = task.model, task.loss_fn, replace(task.settings, memory=memory)
    limit, optimizer = worker_limit(device, settings), build_optimizer(Parameters(model), settings)
    on_host = state_on_host(model, settings, device, limit)
    counted = on_host or is_eager(device) or has_shader(optimizer, device)
    state = optimizer_bytes(optimizer, model, settings) if counted else 0
    state += sum(settings.sync_bytes)
    demand = longest_demand(task, max(samples, 1), NORMS if batch_norms(model) else "")
    if isinstance(loss_fn, LabelLoss):
        loss_fn.guess_reduction(model, demand.batches(1))
    with closing(Machine([device], [limit])) as machine:
        compiler, objective = (
            StepCompiler(ModelWeights(model, machine, on_host), GuessedDraws),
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
            return plan_worker(replace(task, settings=lighter), device, memory, samples)
        except CaptureError as error:
            if not is_eager(device):
                raise
            note = f"{device} would run eagerly, so its activations and time are not known. {error}"
            return uncompiled_plan(device, model, gradient_bytes(model) + state, limit, demand.most, note)
        plan = described(compiler, fit.step, demand.samples, fit.size, fit.evaluation)
    notes = [_DIVIDED] * (fit.size < demand.most)
    if not compiles(model, worker_settings(task, device, memory), device, loss_fn):
        notes.append(
            f"{device} would first try to run eagerly, which takes more memory. memory= prevents that."
        )
    return replace(plan, notes=[*plan.notes, *notes])
