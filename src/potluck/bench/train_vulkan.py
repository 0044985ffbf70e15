"""Training on a Vulkan device, beside eager torch on another device in the same run."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from potluck.bench.train_workloads import LossFn, workload
from potluck.models.small_model import Shape, SmallTransformer
from potluck.optim.adamw import AdamW4bit
from potluck.training.api import train
from potluck.training.replicas.resident import Resident

CASES = ("fp32", "mixed", "small", "curve")


@dataclass(frozen=True)
class Row:
    case: str
    unit: str
    ours: float
    theirs: float
    result: str
    target: str


@dataclass(frozen=True)
class Trial:
    device: str
    peer: str
    model: str
    batch_size: int = 8
    length: int = 512
    rounds: int = 5
    steps: int = 200  # Of the loss curve, and of the small network in each round.


def run(case: str, trial: Trial) -> Iterator[Row]:
    if case == "small":
        return _small(trial)
    return _curve(trial) if case == "curve" else _language_model(trial, "bf16" if case == "mixed" else None)


def _language_model(trial: Trial, precision: str | None) -> Iterator[Row]:
    """Both sides use AdamW4bit, which is quicker and smaller than any optimizer of torch's."""
    from potluck.models.pretrained import load_model

    model = load_model(trial.model).float().train()
    tokens = torch.randint(model.config.vocab_size, (trial.batch_size, trial.length))

    def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
        return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss

    on_gpu = trial.peer != "cpu"
    before = torch.cuda.memory_allocated(trial.peer) if on_gpu else 0
    theirs = _eager_step(model, loss_fn, [tokens], trial.peer, AdamW4bit, precision)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(trial.peer)
    with contextlib.closing(Resident(model, trial.device)) as resident:
        ours = _resident_step(resident, model, loss_fn, [tokens], precision)
        times = _in_turns(trial, resident, ours, theirs, 3)
        name = f"{trial.batch_size} by {trial.length} tokens, {'mixed precision' if precision else 'fp32'}"
        yield _speed(name, *times, 0.35 if precision else 0.6)
        if on_gpu:
            held, peak = (
                resident.device_bytes() / 2**20,
                (torch.cuda.max_memory_allocated(trial.peer) - before) / 2**20,
            )
            yield Row(
                name, "MiB", held, peak, f"{held / peak:.2f} of its memory", "" if precision else "1 or less"
            )


def _small(trial: Trial) -> Iterator[Row]:
    work = workload("small", trial.peer != "cpu")
    batch = list(work.data[: work.batch_size])
    theirs = _eager_step(
        work.model, work.loss_fn, batch, trial.peer, lambda p: torch.optim.AdamW(p, fused=True), None
    )
    with contextlib.closing(Resident(work.model, trial.device)) as resident:
        ours = _resident_step(resident, work.model, work.loss_fn, batch, None)
        mine, peers = _in_turns(trial, resident, ours, theirs, trial.steps)
    yield _speed("4-16-2 network", mine, peers, 2)
    # The whole loop also draws and collates each batch, which the peer's figure leaves out.
    times: list[float] = []
    train(
        work.model,
        work.data,
        work.loss_fn,
        batch_size=work.batch_size,
        steps=trial.rounds * trial.steps + 2,
        devices=[trial.device],
        on_step=lambda _: times.append(time.perf_counter()),
        verbose=False,
    )
    marks = times[1 :: trial.steps]
    step = median(later - earlier for earlier, later in itertools.pairwise(marks)) / trial.steps
    yield _speed("4-16-2 network, through potluck.train", step, peers, 2)


def _curve(trial: Trial) -> Iterator[Row]:
    """A byte-level transformer on Python's own help text. Each step's loss is compared."""
    length = min(trial.length, 128) + 1
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    data = text[: len(text) // length * length].view(-1, length).long()

    def loss_fn(model: nn.Module, rows: Tensor) -> Tensor:
        return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    model, size = SmallTransformer(Shape(vocabulary=256)), 4 * trial.batch_size
    together, alone = (
        train(
            model,
            data,
            loss_fn,
            batch_size=size,
            steps=trial.steps,
            devices=devices,
            shares=[1] * len(devices),
            verbose=False,
        ).loss_history
        for devices in ([trial.device, trial.peer], [trial.peer])
    )
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(together, alone, strict=True))
    name = f"{trial.device} with {trial.peer}, {trial.steps} steps"
    yield Row(name, "last loss", together[-1], alone[-1], f"within {gap:.2%} at every step", "1%")


def _speed(case: str, ours: float, theirs: float, target: float) -> Row:
    return Row(
        case, "ms a step", ours * 1e3, theirs * 1e3, f"{theirs / ours:.2f} of its speed", f"{target} or more"
    )


def _eager_step(
    model: nn.Module,
    loss_fn: LossFn,
    batch: list[Tensor],
    device: str,
    build: Callable[[Any], torch.optim.Optimizer],
    precision: str | None,
) -> Callable[[], float]:
    model = copy.deepcopy(model).to(device)
    optimizer, kind = build(model.parameters()), torch.device(device).type

    def step() -> float:
        with torch.autocast(kind, torch.bfloat16) if precision else contextlib.nullcontext():
            loss = loss_fn(model, [tensor.to(device) for tensor in batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _resident_step(
    resident: Resident, model: nn.Module, loss_fn: LossFn, batch: list[Tensor], precision: str | None
) -> Callable[[], float]:
    optimizer, seeds = AdamW4bit(model.parameters()), itertools.count()

    def function(model: nn.Module, batch: Any) -> tuple[Tensor]:
        return (loss_fn(model, batch),)

    def step() -> float:
        resident.clear_gradients()
        (loss,) = resident.run(function, batch, seed=next(seeds), gradients=True, precision=precision)
        resident.step(optimizer)
        return loss

    return step


def _in_turns(
    trial: Trial, resident: Resident, ours: Callable[[], float], theirs: Callable[[], float], steps: int
) -> tuple[float, float]:
    """Each side's median seconds a step. Reading torch's loss waits for its whole step."""
    times: tuple[list[float], list[float]] = [], []
    ours(), theirs()
    for _ in range(trial.rounds + 1):  # The first round brings the clocks up.
        for step, own in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            for _ in range(steps):
                step()
            resident.synchronize()
            own.append((time.perf_counter() - start) / steps)
    return median(times[0][1:]), median(times[1][1:])
