"""The loss over held-out data, with each sample counted once."""

from collections.abc import Callable
from typing import Any

import torch

from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def sum_loss(
    replica: Replica,
    data: Any,
    after_batch: Callable[[], None],
    places: range | None = None,
    size: int | None = None,
) -> tuple[float, float]:
    """The total and the count over `data`, or over `places` of it, in eval mode and batches of `size`."""
    settings = replica.settings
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
