"""Held-out loss under fp32 AdamW and under AdamW4bit's formats, from the same weights and batches."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from potluck.bench.quality_data import Samples
from potluck.data.samples import next_token_loss
from potluck.models.pretrained import load_model
from potluck.models.small_model import Shape, SmallTransformer
from potluck.recipes.job import best_precision
from potluck.recipes.optimizer import RateSchedule, Scheduler, build_optimizer
from potluck.training.samples import SampleStream

TOLERANCE = 0.02
SHAPE = Shape(vocabulary=10_000, width=384, hidden=1024, layers=4, heads=6)  # 10.9M parameters

_OPTIMIZERS = {"fp32": "adamw", "log": "adamw4bit", "classic": "adamw4bit-classic"}


@dataclass(frozen=True, kw_only=True)
class Study:
    model: str | Shape  # a pretrained model's name, or the shape of a new one
    samples: Samples
    device: str
    steps: int
    batch_size: int


@dataclass(frozen=True)
class Run:
    lr: float
    state: str  # "fp32", "log" or "classic"
    seed: int


@dataclass(frozen=True)
class Outcome:
    """One learning rate: for each kind of state, the held-out loss of each seed."""

    lr: float
    losses: dict[str, list[float]]

    def mean(self, state: str) -> float:
        return statistics.fmean(self.losses[state])

    def excess(self, state: str) -> float:
        return self.mean(state) - self.mean("fp32")

    @property
    def passed(self) -> bool:
        return abs(self.excess("log")) <= TOLERANCE


def compare(
    study: Study, rates: Sequence[float], seeds: int, *, on_run: Callable[[Run, float], None]
) -> list[Outcome]:
    """Train once for each rate, kind of state and seed."""
    losses: dict[Run, float] = {}
    for run in (Run(lr, state, seed) for state in _OPTIMIZERS for lr in rates for seed in range(seeds)):
        losses[run] = train_once(study, run)
        on_run(run, losses[run])
    return [
        Outcome(lr, {state: [losses[Run(lr, state, seed)] for seed in range(seeds)] for state in _OPTIMIZERS})
        for lr in rates
    ]


def build_model(model: str | Shape, seed: int) -> nn.Module:
    return load_model(model) if isinstance(model, str) else SmallTransformer(model, seed=seed)


def train_once(study: Study, run: Run) -> float:
    """The held-out loss after one run."""
    device, samples = torch.device(study.device), study.samples
    model = build_model(study.model, run.seed).to(device).train()
    optimizer = build_optimizer(model.parameters(), name=_OPTIMIZERS[run.state], weight_decay=0.01)
    scheduler = Scheduler(optimizer, RateSchedule(run.lr, min(100, study.steps // 10), study.steps))
    inputs, targets = (torch.tensor(array, device=device) for array in (samples.inputs, samples.targets))
    bf16 = best_precision([study.device]) == "bf16"

    def loss(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            return next_token_loss(model, {"inputs": inputs[rows].long(), "targets": targets[rows].long()})

    def find_gradients(rows: torch.Tensor) -> None:
        model.zero_grad()
        total, count = loss(rows)
        (total / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    training = range(samples.held_out, len(inputs))
    order = SampleStream(training, seed=run.seed).indices(range(study.steps * study.batch_size))
    batches = torch.from_numpy(np.add(order, samples.held_out)).to(device).split(study.batch_size)
    replay = device.type == "cuda" and isinstance(study.model, Shape)
    backward = _replayed(find_gradients, batches[0]) if replay else find_gradients
    torch.manual_seed(run.seed)  # for dropout
    for rows in batches:
        backward(rows)
        optimizer.step()
        scheduler.step()
    model.eval()
    with torch.no_grad():
        parts = [loss(rows) for rows in torch.arange(samples.held_out, device=device).split(study.batch_size)]
    return float(sum(total for total, _ in parts)) / float(sum(count for _, count in parts))


def _replayed(work: Callable[[torch.Tensor], None], example: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """`work` as a CUDA graph. Python launches a small model's kernels more slowly than they run."""
    argument, graph = example.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.device(example.device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(argument)  # Libraries set themselves up at the first call, which cannot be captured.
        with torch.cuda.graph(graph, stream=stream):
            work(argument)

    def replay(value: torch.Tensor) -> None:
        argument.copy_(value)
        graph.replay()

    return replay
