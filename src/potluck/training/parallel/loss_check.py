"""A check that a plain loss is a mean over samples, without which dividing a batch changes its gradient."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace

import torch

from potluck.devices.eager import typed_memory_errors
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def check_loss_is_mean(replica: Replica, stream: SampleStream, places: range) -> None:
    """Warn if the loss of `places`, in eval mode, is not the weighted mean of its parts' losses."""
    if any(layer.running_mean is None for layer in batch_norms(replica.model)):
        return  # Such a layer mixes samples in eval mode too, and in training it is shared.
    settings = replica.settings
    replica.settings = replace(settings, precision=None)  # autocast's rounding would hide the difference
    try:
        with replica.evaluating():
            while len(places) > 1:
                with suppress(MemoryError), typed_memory_errors():
                    return _compare(replica, stream, places)
                places = places[: len(places) // 2]
    except Exception as error:
        # Training needs neither eval mode nor these sizes, so the run goes on.
        warnings.warn(f"loss_fn could not be checked for being a mean over samples: {error!r}", stacklevel=2)
    finally:
        replica.settings = settings


def _compare(replica: Replica, stream: SampleStream, places: range) -> None:
    def total(part: range, draw: int = 0) -> float:
        return replica.loss(stream.batch(part), len(part), ("loss check", draw)).total

    first = replica.loss(stream.batch(places), len(places), ("loss check", 0))
    whole = first.total
    dtypes = {first.value.dtype, *(parameter.dtype for parameter in replica.parameters)}
    tolerance = max(_TOLERANCE.get(dtype, 1e-5) for dtype in dtypes)
    if replica.device.type == "cuda" and torch.float32 in dtypes:
        tolerance = max(tolerance, 2e-4)  # convolutions default to TF32
    # Halves of padded text can hold equally many tokens by chance, so an uneven cut is tried too.
    for cut in sorted({len(places) // 2, len(places) // 4} - {0}, reverse=True):
        parts = total(places[:cut]), total(places[cut:])
        if not math.isfinite(whole) or abs(whole - sum(parts)) <= tolerance * (abs(parts[0]) + abs(parts[1])):
            continue
        if total(places, draw=1) == whole:  # A loss that draws its own noise cannot be judged.
            warnings.warn(
                f"loss_fn is not a mean over samples: the first batch gives {whole / len(places):.6g}, "
                f"but its halves {sum(parts) / len(places):.6g}, so dividing it changes the update. "
                "Return (total, count), such as the summed loss and the number of tokens.",
                stacklevel=2,
            )
        return
