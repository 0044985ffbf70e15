"""The loss and the metrics over held-out data, with each sample counted once."""

from collections.abc import Callable
from typing import Any

from potluck.data.samples import next_token_loss
from potluck.devices.eager import typed_memory_errors
from potluck.training.draws.sites import MicroBatch
from potluck.training.loss import choose_collate_fn, weight_in_batch
from potluck.training.metrics import Sums, added, as_sums
from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream


def sum_held_out(
    replica: Replica,
    data: Any,
    after_batch: Callable[[], None],
    places: range | None = None,
    size: int | None = None,
) -> tuple[tuple[float, float], Sums]:
    """Totals and counts over `data`, or over `places` of it, in eval mode and batches of `size`."""
    settings = replica.settings
    collate_fn = choose_collate_fn(replica.loss_fn, settings.collate_fn)
    stream = SampleStream(data, seed=settings.seed, shuffle=False, collate_fn=collate_fn)
    size = size or min(settings.micro_batch_size or settings.batch_size, settings.batch_size)
    left = range(len(data)) if places is None else places
    total = count = 0.0
    sums: Sums = {}
    # A lone sample needs a trace of its own. A sum over tokens is the same however it is batched.
    evened = replica.compiled and replica.loss_fn is next_token_loss
    with replica.evaluating():
        while left:
            piece = left[: size - 1 if evened and size > 2 and len(left) == size + 1 else size]
            try:
                with typed_memory_errors():
                    batch = MicroBatch(stream, piece, (settings.seed, "eval"))
                    loss = replica.loss(batch)
                    if settings.metrics is not None:
                        sums = added([sums, as_sums(replica.measure(batch), len(piece))])
            except MemoryError:
                if len(piece) == 1:
                    raise
                size = len(piece) // 2
                continue
            total, count, left = total + loss.total, count + loss.count, left[len(piece) :]
            after_batch()
    return (total, weight_in_batch(replica.loss_fn, count, settings.batch_size)), sums
