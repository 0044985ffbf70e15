"""The batches that a plan is made for: those of the longest samples."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from potluck.data.packing import PackedRows
from potluck.data.samples import StoreSubset, next_token_loss
from potluck.devices.eager import is_eager
from potluck.training.planning.limits import compiling_pays, logits_are_tight
from potluck.training.reading.sources import examples
from potluck.training.samples import SampleStream
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

_ALIKE, _MOST, _PATIENCE = 64, 100_000, 1.0  # Samples, samples, and seconds.
NORMS = "BatchNorm's statistics are over the whole batch, so it is not divided."

Batches = Callable[[int], Any]  # A batch of so many samples.
Agreed = Callable[[list[int]], list[int]]  # The samples that all processes of a replica plan for.


@dataclass(frozen=True)
class Demand:
    """What one worker must run in a step."""

    batches: Batches
    samples: int
    most: int  # In a micro-batch.
    indivisible: str = ""  # Why micro-batches may be no smaller, as a sentence.
    held_out: Batches | None = None  # For evaluation, if its samples are longer.


def longest_demand(task: TrainingTask, samples: int, indivisible: str, agreed: Agreed = list) -> Demand:
    """For a worker that takes `samples` of each batch. It may draw random numbers."""
    settings = task.settings
    most = min(samples, settings.micro_batch_size or samples)

    def longest_batches(data: Any) -> Batches:
        stream, indices = task.stream().over(data), agreed(longest(data, most))
        return lambda count: stream.batch(indices[:count])

    own = longest_batches(examples(task.data))
    every = [own, *map(longest_batches, settings.eval_sets.values())]
    held_out = max(every, key=lambda batches: elements(batches(1)))
    return Demand(own, samples, most, indivisible, None if held_out is own else held_out)


def longest_first(stream: SampleStream, places: range) -> Batches:
    order = sorted(places, key=lambda place: -elements(stream.batch([place])))
    return lambda count: stream.batch(order[:count])


def elements(sample: Any) -> int:
    """The numbers or characters in a sample or a batch."""
    if isinstance(sample, torch.Tensor | np.ndarray):
        return int(np.prod(sample.shape))
    if isinstance(sample, Mapping):
        return sum(map(elements, sample.values()))
    if isinstance(sample, list | tuple) and sample and not isinstance(sample[0], int | float):
        return sum(map(elements, sample))
    return len(sample) if isinstance(sample, str | list | tuple) else 1


def worker_settings(task: TrainingTask, device: str, memory: Any) -> Settings:
    """The command's adapters are compiled where that soon pays, or an eager step's logits would be large."""
    settings = replace(task.settings, memory=memory)
    adapts = task.loss_fn is next_token_loss and not all(p.requires_grad for p in task.model.parameters())
    if not (adapts and knows_lengths(task.data) and is_eager(device) and settings.compiled is None):
        return settings
    steps = settings.steps or (settings.epochs or 1) * len(task.data) // settings.batch_size
    if compiling_pays(task.model, device, steps):
        return replace(settings, compiled=True)
    every = task.data, *settings.eval_sets.values()
    length = max(int(data.lengths().max()) for data in every if knows_lengths(data))
    rows = min(settings.batch_size, settings.micro_batch_size or settings.batch_size)
    logits = rows * length * task.model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    return replace(settings, compiled=True) if logits_are_tight(logits, device, settings) else settings


def knows_lengths(data: Any) -> bool:
    return isinstance(data, StoreSubset | PackedRows)


def longest(data: Any, count: int) -> list[int]:
    """The indices of `count` large samples, the largest first.

    It looks at as many samples as is quick, and at few if they are all alike. It may draw random numbers.
    """
    if knows_lengths(data):  # Then a rare long sample is not missed.
        return (np.argsort(-data.lengths(), kind="stable")[:count].tolist() * count)[:count]
    sizes: dict[int, int] = {}
    deadline = time.monotonic() + _PATIENCE
    for index in np.random.RandomState(0).permutation(len(data))[:_MOST].tolist():
        try:
            sizes[index] = elements(data[index])
        except Exception:  # The step that draws a bad sample reports it.
            continue
        if time.monotonic() > deadline or (len(sizes) == _ALIKE and len(set(sizes.values())) == 1):
            break
    order = sorted(sizes, key=lambda index: -sizes[index]) or [0]
    chosen = (order * count)[:count]
    if count > 1 and sizes.get(chosen[0]) == sizes.get(chosen[-1]):
        chosen[1] = order[-1]  # A batch that needs padding may come with a mask, as most others will.
    return chosen
