"""From a task and a replica's devices to a cut. No device memory is taken until a replica opens them."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from potluck.compiler.planning.machine import Machine
from potluck.compiler.trace.gradients import MakeDraws
from potluck.training.draws.sites import GuessedDraws
from potluck.training.labels import UNFUSED, LabelLoss, has_eager_attention, scores_padding
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.layout import Stages
from potluck.training.planning.limits import limit_of
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import NORMS, Demand, longest_demand
from potluck.training.randomness import preserved_randomness
from potluck.training.replicas.objective import Objective, inputs_of
from potluck.training.replicas.replica import build_optimizer
from potluck.training.replicas.step_compiler import Call
from potluck.training.settings import Parameters
from potluck.training.stages.compiler import PipelineCompiler
from potluck.training.stages.fitting import StageFitting, count_optimizer, stage_rates
from potluck.training.task import TrainingTask


class StagePlanner:
    """If it `runs`, it may measure the devices and call the model. Otherwise it goes by shapes alone."""

    def __init__(self, task: TrainingTask, stages: Stages, runs: bool) -> None:
        self._task, self._runs = task, runs
        self._guesses: list[GuessedDraws] = []
        self._objective, self._eager_attention = (
            Objective(task.loss_fn, task.model),
            has_eager_attention(task.model),
        )
        with contextlib.ExitStack() as stack:
            machines = []
            for device, given in zip(stages.devices, stages.limits, strict=True):
                # Stages on one device without a limit have equal parts of it.
                limit = limit_of(device, given) // (stages.devices.count(device) if given is None else 1)
                machines.append(stack.enter_context(contextlib.closing(Machine([device], [limit]))))
            self.compiler = PipelineCompiler(task.model, machines, self._guessed)
            self.rates = stage_rates(machines, stages.speeds, runs)
            self.close = stack.pop_all().close

    def _guessed(self, seed: Tensor, inputs: Any) -> GuessedDraws:
        self._guesses.append(GuessedDraws(seed, inputs))
        return self._guesses[-1]

    def draw_with(self, draws: MakeDraws) -> None:
        """In place of the guesses that served for the cut. A trace that drew nothing still holds."""
        self.compiler.draw_with(draws, any(guess.count for guess in self._guesses))
        self._guesses.clear()

    def call(self, batch: Any, weight: float, seeds: Tensor, gradients: bool, precision: str | None) -> Call:
        model, loss_fn, compiler = self._task.model, self._task.loss_fn, self.compiler
        if self._eager_attention and compiler.fuses_attention and scores_padding(batch):
            compiler.fuses_attention = False
            warnings.warn(UNFUSED, stacklevel=2)
        batch = loss_fn.for_capture(model, batch) if isinstance(loss_fn, LabelLoss) else batch
        return compiler.call(self._objective, inputs_of(batch, weight, seeds), gradients, precision)

    def fitting(self, demand: Demand) -> StageFitting:
        settings = self._task.settings

        def call(batch: Any, samples: int, gradients: bool) -> Call:
            seeds = torch.zeros(samples, dtype=torch.int64, device="cpu")
            return self.call(batch, 1.0, seeds, gradients, settings.precision)

        return StageFitting(self.compiler, call, demand, settings, self.rates)

    def cut(self, samples: int) -> TrainingPlan:
        """For a replica that takes so many samples of each batch."""
        task, model = self._task, self._task.model
        with preserved_randomness():
            count_optimizer(self.compiler, build_optimizer(Parameters(model), task.settings), task.settings)
            demand = longest_demand(task, max(samples, 1), NORMS if batch_norms(model) else "")
            if isinstance(task.loss_fn, LabelLoss) and not self._runs:
                task.loss_fn.guess_reduction(model, demand.batches(1))
            return self.fitting(demand).fit()
