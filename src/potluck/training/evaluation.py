"""The loss over held-out data, with each sample counted once."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from potluck.training.records import EvalRecord
from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream
from potluck.training.settings import Settings


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def sum_loss(
    replica: Replica,
    data: Any,
    settings: Settings,
    places: range | None = None,
    size: int | None = None,
    after_batch: Callable[[], None] = lambda: None,
) -> tuple[float, float]:
    """The total and the count over `data`, or over `places` of it, in eval mode and batches of `size`."""
    stream = SampleStream(data, seed=settings.seed, shuffle=False, collate_fn=settings.collate_fn)
    size = size or min(settings.micro_batch_size or settings.batch_size, settings.batch_size)
    left = range(len(data)) if places is None else places
    total = count = 0.0
    with replica.evaluating():
        while left:
            piece = left[:size]
            try:
                loss = replica.loss(stream.batch(piece), len(piece), (settings.seed, "eval", piece.start))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(piece) == 1:
                    raise
                size = len(piece) // 2
                continue
            total, count, left = total + loss.total, count + loss.count, left[len(piece) :]
            after_batch()
    return total, count


def eval_record(step: int, seconds: float, sums: Mapping[str | None, Sequence[float]]) -> EvalRecord:
    """The record for each set's total and count."""
    losses = {name: total / count if count else math.nan for name, (total, count) in sums.items()}
    metrics = {name: loss for name, loss in losses.items() if name is not None}
    return EvalRecord(step, seconds, next(iter(losses.values())), metrics)
