"""Training on a Vulkan device, beside eager torch on another device in the same run."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from potluck import AdamW4bit, train
from potluck.bench.harness.models import language_model, peak_bytes
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import Call, Timer, medians, timer
from potluck.bench.training.workloads import Workload, next_token, workload
from potluck.models.small_model import Shape, SmallTransformer
from potluck.training.replicas.device_model import DeviceModel

CASES = ("fp32", "mixed", "memory", "small", "curve")
_LONG_MODEL, _LONGER = "random:135m", 8


@dataclass(frozen=True)
class Trial:
    device: str
    rival: str  # Where eager torch runs.
    model: str
    batch_size: int
    length: int
    rounds: int
    steps: int  # Of the loss curve, and of the small network in each round.


def rows(case: str, trial: Trial) -> Iterator[Row]:
    if case == "small":
        return _small(trial)
    if case == "memory":
        return _memory(trial)
    return _curve(trial) if case == "curve" else _transformer(trial, "bf16" if case == "mixed" else None)


def _transformer(trial: Trial, precision: str | None) -> Iterator[Row]:
    """Both sides use AdamW4bit, which is quicker and smaller than any optimizer of torch's."""
    model = language_model(trial.model)
    tokens = torch.randint(model.config.vocab_size, (trial.batch_size, trial.length))
    work = Workload(model, TensorDataset(tokens), next_token, trial.batch_size)
    eager = partial(_eager_step, work, trial.rival, AdamW4bit, precision)
    # The second step is the first that begins with the optimizer's state.
    peak = 0 if trial.rival == "cpu" else peak_bytes(lambda: timer(eager(), calls=2)(), trial.rival)
    name = f"{trial.batch_size} by {trial.length} tokens, {'mixed precision' if precision else 'fp32'}"
    theirs = timer(eager(), calls=3)
    with _compiled_steps(work, trial.device, precision, 3) as (ours, device_bytes):
        yield _speed(name, trial, medians(ours, theirs, rounds=trial.rounds), 0.65 if precision else 0.6)
        held = device_bytes()
    if peak:
        target, detail = "" if precision else "1 or less", f"{held / peak:.2f} of its memory"
        yield Row(name, "MiB", held / 2**20, trial.rival, peak / 2**20, target, True, detail)


def _memory(trial: Trial) -> Iterator[Row]:
    """How a step's memory grows with the length of its one sequence, less weights and gradients."""
    model, lengths = language_model(_LONG_MODEL), (trial.length, _LONGER * trial.length)
    batches = [[torch.randint(model.config.vocab_size, (1, length))] for length in lengths]
    theirs = _eager_activations(copy.deepcopy(model).to(trial.rival), batches, trial.rival)
    if trial.rival != "cpu":
        torch.cuda.empty_cache()
    ours = []
    with closing(DeviceModel(model, trial.device)) as device_model:
        held = device_model.device_bytes()
        for batch in batches:
            device_model.clear_gradients()
            device_model.run(_next_token, batch, seed=0, gradients=True, precision="bf16")
            ours.append(device_model.device_bytes() - held)
    name, growth = "a 135M Llama's activations, from {} to {} tokens".format(*lengths), ours[1] / ours[0]
    detail = ", against ".join(f"{short >> 20} to {long >> 20} MiB" for short, long in (ours, theirs))
    yield Row(
        name, "times", growth, trial.rival, theirs[1] / theirs[0], "8.5 or less", True, detail, growth <= 8.5
    )


def _eager_activations(model: nn.Module, batches: list[list[Tensor]], device: str) -> list[int]:
    def step(batch: list[Tensor]) -> None:
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            loss = next_token(model, [tensor.to(device) for tensor in batch])
        loss.backward()

    step(batches[0])  # From here on the gradients are there, and so are not counted.
    return [peak_bytes(partial(step, batch), device) for batch in batches]


def _next_token(model: nn.Module, batch: Any) -> tuple[Tensor]:
    return (next_token(model, batch),)


def _small(trial: Trial) -> Iterator[Row]:
    work = workload("small", trial.rival != "cpu")
    eager = _eager_step(work, trial.rival, partial(torch.optim.AdamW, fused=True), None)
    with _compiled_steps(work, trial.device, None, trial.steps) as (compiled, _):
        ours, theirs = medians(compiled, timer(eager, calls=trial.steps), rounds=trial.rounds)
    yield _speed("4-16-2 network", trial, [ours, theirs], 2)
    # The whole loop also draws and collates each batch, which the rival's figure leaves out.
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
    yield _speed("4-16-2 network, through potluck.train", trial, [step, theirs], 2)


def _curve(trial: Trial) -> Iterator[Row]:
    """A byte-level transformer on Python's own help text. Each step's loss is compared."""
    length = min(trial.length, 128) + 1
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    data = text[: len(text) // length * length].view(-1, length).long()

    def loss_fn(model: nn.Module, rows: Tensor) -> Tensor:
        return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    model, size = SmallTransformer(Shape(vocabulary=256)), 4 * trial.batch_size
    run = partial(train, model, data, loss_fn, batch_size=size, steps=trial.steps, verbose=False)
    together = run(devices=[trial.device, trial.rival], shares=[1, 1]).loss_history
    alone = run(devices=[trial.rival], shares=[1]).loss_history
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(together, alone, strict=True))
    name = f"{trial.device} with {trial.rival}, {trial.steps} steps"
    detail = f"within {gap:.2%} at every step"
    yield Row(name, "last loss", together[-1], trial.rival, alone[-1], "1%", detail=detail)


def _speed(case: str, trial: Trial, seconds: list[float], target: float) -> Row:
    ours, theirs = seconds
    aim, detail = f"{target} of it or more", f"{theirs / ours:.2f} of its speed"
    return Row(case, "ms a step", ours * 1e3, trial.rival, theirs * 1e3, aim, True, detail)


def _eager_step(work: Workload, device: str, build: Callable[..., Any], precision: str | None) -> Call:
    """One step of a copy of the model. Reading its loss waits for all of it."""
    model, batch = copy.deepcopy(work.model).to(device), work.data[: work.batch_size]
    optimizer, kind = build(model.parameters()), torch.device(device).type

    def step() -> float:
        with torch.autocast(kind, torch.bfloat16) if precision else nullcontext():
            loss = work.loss_fn(model, [tensor.to(device) for tensor in batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@contextmanager
def _compiled_steps(
    work: Workload, device: str, precision: str | None, steps: int
) -> Iterator[tuple[Timer, Callable[[], int]]]:
    """A timer of `steps` steps without `train`'s loop, and a function that reads the device's memory."""
    optimizer, seeds = AdamW4bit(work.model.parameters()), itertools.count()
    batch = list(work.data[: work.batch_size])

    def function(model: nn.Module, batch: Any) -> tuple[Tensor]:
        return (work.loss_fn(model, batch),)

    def step() -> None:
        device_model.clear_gradients()
        device_model.run(function, batch, seed=next(seeds), gradients=True, precision=precision)
        device_model.step(optimizer)

    with closing(DeviceModel(work.model, device)) as device_model:
        yield timer(step, device_model.synchronize, steps), device_model.device_bytes
