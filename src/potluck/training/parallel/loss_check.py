"""Checks, on a run's first samples, that dividing it leaves its loss as it is.

They run in eval mode, so that dropout is off. A loss with other noise cannot be judged, and passes.
"""

import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from potluck import torch_private
from potluck.devices.eager import typed_memory_errors
from potluck.errors import Error
from potluck.storage.encoding import from_bytes, to_bytes
from potluck.training.labels import LabelLoss, is_text, rows_of, shortened
from potluck.training.loss import Loss, LossFn, compute_loss
from potluck.training.models import evaluating
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.randomness import preserved_randomness, reseed
from potluck.training.replicas.buffer_copies import BufferCopies
from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream, to_device
from potluck.training.task import TrainingTask

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_LARGE, _SECONDS = 1 << 24, 0.5  # A model with more parameters than this gets so long for a check.
_TOKENS = 16  # of each text that a check uses
_DRAWS = 4  # the seeds under which a difference must stay, to be more than noise


class _Trial(TorchFunctionMode):
    """Eager calls of the loss, to compare. It notes the dtypes that occur, which decide what is rounding.

    It gives up at its deadline, and before a write to a weight, such as RWKV makes on entering eval mode.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        super().__init__()
        self._model, self._loss_fn = model, loss_fn
        self._device = next(model.parameters()).device
        self._dtypes = {parameter.dtype for parameter in model.parameters()}
        large = sum(parameter.numel() for parameter in model.parameters()) > _LARGE
        self._deadline = time.monotonic() + (_SECONDS if large else math.inf)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A failure only ends the trial. Training may not need what failed, and else meets it itself."""
        with suppress(Exception), ExitStack() as stack:
            stack.enter_context(preserved_randomness(self._device))
            stack.enter_context(evaluating(self._model))
            buffers = BufferCopies(self._model)  # Some change in eval mode too.
            buffers.take()
            stack.callback(buffers.restore)
            # Compiling for these few calls would take long. The stance is the whole process's.
            if torch_private.DYNAMO in sys.modules and threading.current_thread() is threading.main_thread():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], nn.Parameter) and name.endswith("_") and not name.endswith("__"):
            raise PermissionError
        output = func(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self._dtypes.add(output.dtype)
            if time.monotonic() > self._deadline:
                raise TimeoutError
        return output

    def loss(self, batch: Any, samples: int, draw: int) -> Loss:
        reseed("loss check", draw, device=self._device)
        batch = to_device(batch, self._device)
        return compute_loss(self._loss_fn, self._model, batch, samples, self._device, None)

    def differ(self, pair: Callable[[int], tuple[float, float]]) -> tuple[float, float] | None:
        """Two losses that should be equal, if they differ beyond rounding, and alike under every seed."""
        first, second = pair(0)
        rounding = max(_TOLERANCE.get(dtype, 0) for dtype in self._dtypes)
        rounding = max(rounding, 2e-5 if self._device.type == "cpu" else 2e-3)  # A GPU may use TF32.
        difference = abs(first - second)
        if not difference > rounding * (1 + abs(first)):
            return None
        for draw in range(1, _DRAWS):
            again = pair(draw)
            if not abs(again[0] - first) + abs(again[1] - second) < difference / 100:
                return None
        return first, second


def check_parts_add_up(replica: Replica, stream: SampleStream, places: range) -> None:
    """Raise if a loss that has a count is another for three samples together than for one and two."""
    if any(layer.running_mean is None for layer in batch_norms(replica.model)):
        return  # as in `check_loss_is_mean`
    trial, places, found = _Trial(replica.model, replica.loss_fn), places[:3], None

    def pair(draw: int) -> tuple[float, float]:
        batches = [stream.batch(places, draw)]
        if isinstance(replica.loss_fn, LabelLoss) and is_text(batches[0]):
            text, rows = shortened(batches[0], _TOKENS), list(range(len(places)))
            batches = [text, rows_of(text, rows[:1]), rows_of(text, rows[1:])]
        else:
            batches += [stream.batch(places[:1], draw), stream.batch(places[1:], draw)]
        whole = trial.loss(batches[0], len(places), draw)
        if whole.plain:  # `check_loss_is_mean` judges it.
            return 0.0, 0.0
        one, rest = trial.loss(batches[1], 1, draw), trial.loss(batches[2], len(places) - 1, draw)
        return whole.total / whole.count, (one.total + rest.total) / (one.count + rest.count)

    with trial.running():
        found = trial.differ(pair)
    if found:
        raise Error(
            f"Dividing a batch changes its loss: the first {len(places)} samples give {found[0]:.6g}, but "
            f"{found[1]:.6g} in two parts. Either the loss mixes samples, as a contrastive loss or the "
            "balancing loss of a mixture of experts does, or it depends on how far collate_fn pads, or its "
            "count is not what it is a mean over. Mend that, or use one device and no micro_batch_size. "
            "To accept the difference, give a loss_fn that returns the mean alone, such as "
            "lambda model, batch: model(**batch).loss."
        )


def sample_loss(task: TrainingTask) -> tuple[bytes, float] | None:
    """In a worker: the first sample as a batch, and its loss on the CPU, for `check_same_loss`."""
    trial = _Trial(task.model, task.loss_fn)
    with trial.running():
        batch = task.stream().batch(range(1))
        batch = shortened(batch, _TOKENS) if isinstance(task.loss_fn, LabelLoss) else batch
        packed = to_bytes(dict(batch) if isinstance(batch, Mapping) else batch)
        loss = trial.loss(from_bytes(packed), 1, 0)
        return packed, loss.total / loss.count
    return None


def check_same_loss(task: TrainingTask, theirs: tuple[bytes, float] | None) -> None:
    """In the caller: raise if the model and the loss were not the same in the worker as they are here."""
    if theirs is None:
        return
    trial, found = _Trial(task.model, task.loss_fn), None

    def pair(draw: int) -> tuple[float, float]:
        loss = trial.loss(from_bytes(theirs[0]), 1, draw)
        return loss.total / loss.count, theirs[1]

    with trial.running():
        found = trial.differ(pair)
    if found:
        raise Error(
            f"The first sample's loss is {found[0]:.6g} here, but {found[1]:.6g} in a worker. Workers import "
            "modules afresh, so they lack what this program has patched, registered or set in one. Do that "
            "when the module is imported, or keep the value on the model, or train on one device."
        )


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
        return replica.loss(stream.batch(part, draw), len(part), ("loss check", draw)).total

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
