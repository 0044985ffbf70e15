"""From a task and a replica's devices to a cut. No device memory is taken until a replica opens them."""

import contextlib
import platform
import warnings
from typing import Any

import torch
from torch import Tensor

from potluck.compiler.planning.machine import Machine
from potluck.compiler.trace.draws import Draws
from potluck.training.draws.sites import GuessedDraws, MicroBatch, NewSites, SampleDraws, Sites
from potluck.training.draws.survey import survey
from potluck.training.labels import UNFUSED, LabelLoss, has_eager_attention, scores_padding
from potluck.training.loss import compute_loss
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.layout import Stages
from potluck.training.planning.limits import shared_limit
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import NORMS, Demand, longest_demand
from potluck.training.randomness import preserved_randomness
from potluck.training.replicas.objective import Objective, inputs_of
from potluck.training.replicas.replica import build_optimizer
from potluck.training.replicas.step_compiler import Call
from potluck.training.settings import Parameters
from potluck.training.stages.compiler import PipelineCompiler
from potluck.training.stages.fitting import StageFitting, count_optimizer, stage_rates
from potluck.training.stages.ranks import StageRanks
from potluck.training.task import TrainingTask


class StagePlanner:
    """For a run, which has `sites`, it may measure the devices and call the model. A plan goes by shapes."""

    def __init__(
        self, task: TrainingTask, stages: Stages, sites: Sites | None = None, ranks: StageRanks | None = None
    ) -> None:
        self._task, self._sites, ranks = task, sites, ranks or StageRanks()

        def draws(seed: Tensor, inputs: Any) -> Draws:
            return SampleDraws(seed, inputs[2], sites) if sites else GuessedDraws(seed, inputs)

        self._objective, self._eager_attention = (
            Objective(task.loss_fn, task.model),
            has_eager_attention(task.model),
        )
        with contextlib.ExitStack() as stack:
            machines, own = {}, ranks.own(len(stages.devices))
            hosts = ranks.each(lambda: [platform.node()] * len(own))
            named = list(zip(stages.devices, stages.limits, strict=True))
            here = [each for each, host in zip(named, hosts, strict=True) if host == platform.node()]
            for stage in own:
                device, given = named[stage]
                limit = shared_limit(device, given or task.settings.rooms.get(device), here)
                machines[stage] = stack.enter_context(contextlib.closing(Machine([device], [limit])))
            self.compiler = PipelineCompiler(task.model, machines, ranks, draws)
            self.rates = stage_rates(self.compiler, stages.speeds, measures=sites is not None)
            self.close = stack.pop_all().close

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
            indivisible = NORMS if batch_norms(model) else ""
            demand = longest_demand(task, max(samples, 1), indivisible, self.compiler.ranks.agreed)
            if isinstance(task.loss_fn, LabelLoss) and not self._sites:
                task.loss_fn.guess_reduction(model, demand.batches(1))
            while True:
                try:
                    return self.fitting(demand).fit()
                except NewSites:
                    self._survey()

    def _survey(self) -> None:
        task, host = self._task, torch.device("cpu")
        piece = MicroBatch(task.stream(), range(1), (task.settings.seed, "step"), 1)
        assert self._sites, "guessed draws have no sites"
        survey(
            self._sites,
            task.model,
            lambda batch: compute_loss(task.loss_fn, task.model, batch, 1, host, None),
            piece,
        )
