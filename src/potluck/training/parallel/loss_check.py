"""Checks, before a divided run trains, that its first batch has the loss that it has undivided.

There are two links. `DivisionCheck` compares the workers' parts with the whole batch, which one of them runs.
`CallersLoss` makes sure that a worker's model and loss are the caller's. A check that cannot be made says so.
"""

import logging
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from potluck.devices.eager import typed_memory_errors
from potluck.distributed.process_group import HOST, ProcessGroup
from potluck.errors import Error
from potluck.training.draws.sites import MicroBatch
from potluck.training.labels import LabelLoss
from potluck.training.loss import Loss, compute_loss
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.parallel.trial import Trial, few_tokens
from potluck.training.randomness import preserved_randomness, reseed
from potluck.training.replicas.replica import Replica
from potluck.training.samples import SampleStream, pieces, to_device
from potluck.training.stages.ranks import StageRanks
from potluck.training.task import TrainingTask

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_CLEAR = {"cpu": 2e-5, "vulkan": 2e-4, "cuda": 2e-3}  # the least relative difference that is refused
_DRAWS = 4  # the seeds under which a difference must stay, to be more than noise
_GROWTH = 3  # Without gradients, so many micro-batches take about the memory that training on one does.
_ROOM = 128 << 20  # More samples are run together only while no tensor has more bytes than this.
_LARGE = 1 << 24  # A model with more parameters gets only a few tokens of a text on the caller's CPU.
_QUICK, _PATIENCE = 0.25, 10.0  # seconds that the caller aims to spend on its loss, and after which it stops


class _Unchecked(Exception):
    """Its text says why."""


def say_unchecked(what: str, why: object) -> None:
    """Not a Python warning, since nothing is known to be wrong."""
    logging.getLogger(__name__).warning("potluck could not check that %s, because %s.", what, why)


def _rounding(dtypes: Collection[torch.dtype]) -> float:
    return max(_TOLERANCE.get(dtype, 0.0) for dtype in dtypes)


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


class _Part(NamedTuple):
    stop: int  # the place after its last sample
    samples: int
    total: float
    tally: float  # the loss's count
    largest: float  # bytes of its largest tensor, or infinity if that is not known


@dataclass(frozen=True)
class _Comparison:
    samples: int
    whole: float
    divided: list[float]  # in an uneven cut, and as the workers divide it
    plain: bool
    rounding: float

    @property
    def farthest(self) -> float:
        return max(self.divided, key=lambda loss: abs(loss - self.whole))


class DivisionCheck:
    """All workers `run` it together, and all come to the same verdict."""

    def __init__(
        self,
        replica: Replica,
        stream: SampleStream,
        group: ProcessGroup,
        layout: WorkerLayout,
        ranks: StageRanks,
    ) -> None:
        self._replica, self._stream, self._group, self._layout = replica, stream, group, layout
        self._ranks = ranks
        self._trial = Trial(replica.model)
        self._eager = not replica.compiled
        self._training = False  # the mode that is being tried
        self._doubt: tuple[str, object] | None = None
        self.done = False

    def run(self, places: range, mine: list[range], asked: bool) -> bool:
        """Whether the loss differs. `mine` are this worker's micro-batches of `places`.

        If the user `asked` for the division, a difference is also refused, or for a plain mean warned of.
        """
        what, settings = "dividing a batch keeps its loss", self._replica.settings
        self.done, loss_fn = True, self._replica.loss_fn
        alone = (
            len(self._layout.devices) == 1 and not asked
        )  # Then no worker's data or share can be at fault.
        if alone and isinstance(loss_fn, LabelLoss) and loss_fn.keeps_rows_apart(self._replica.model):
            return False  # Trying would take two more traces of a large model.
        if any(layer.running_mean is None for layer in batch_norms(self._replica.model)):
            self._doubt = what, "a BatchNorm layer has no running statistics"
            return False
        self._replica.settings = replace(settings, precision=None)  # Its rounding would hide a difference.
        try:
            # A compiled replica's writes to weights cannot be taken back, and training mode makes more.
            compiled = any(row[0] for row in self._group.gather([self._replica.compiled]))
            for training in (False,) if compiled else (True, False):
                self._training = training
                try:
                    return self._judge(places, mine, asked)
                except _Unchecked as why:
                    self._doubt = f"{what}{' in training mode' * self._training}", why
        finally:
            self._replica.settings = settings
        return False

    def say_doubt(self) -> None:
        """Once the step has succeeded. If the loss fails in training too, that error says it all."""
        if self._doubt and self._group.rank == 0:
            say_unchecked(*self._doubt)
        self._doubt = None

    def _judge(self, places: range, mine: list[range], asked: bool) -> bool:
        first = self._compare(places, mine, 0)
        if not all(map(math.isfinite, (first.whole, *first.divided))):
            raise _Unchecked("the first batch has a count of 0, or a loss that is not finite")
        difference = abs(first.farthest - first.whole)
        if difference <= self._allowed(first):
            return False
        for draw in range(1, _DRAWS):
            again = self._compare(places, mine, draw)
            if not abs(again.whole - first.whole) + abs(again.farthest - first.farthest) < difference / 100:
                raise _Unchecked("the difference that it found may come from random numbers")
        if not asked:
            return True
        found = f"the first {first.samples} samples give {first.whole:.6g}, but {first.farthest:.6g} in parts"
        if first.plain:
            message = (
                f"loss_fn is not a mean over samples: {found}, so dividing a batch changes the update. "
                "Return (total, count), such as the summed loss and the number of tokens."
            )
        else:
            raise Error(
                f"Dividing a batch changes its loss: {found}. Either the loss mixes samples, as a "
                "contrastive loss or the balancing loss of a mixture of experts does, or it depends on how "
                "far collate_fn pads, or its count is not what it is a mean over, or the workers' data "
                "differs. Mend that, or use one device and no micro_batch_size. To accept the difference, "
                "give a loss_fn that returns the mean alone, such as "
                "lambda model, batch: model(**batch).loss."
            )
        if self._group.rank == 0:
            warnings.warn(message, stacklevel=2)
        return True

    def _allowed(self, found: _Comparison) -> float:
        """A refusal needs a clearer difference than a warning does. CUDA may compute in TF32."""
        kinds = {device.partition(":")[0] for own in self._layout.devices for device in own.split("+")}
        if found.plain and len(kinds) == 1:
            return max(found.rounding, 2e-4 * ("cuda" in kinds)) * abs(found.whole)
        return max(found.rounding, *(_CLEAR[kind] for kind in kinds)) * (1 + abs(found.whole))

    def _compare(self, places: range, mine: list[range], draw: int) -> _Comparison:
        """The worker with the largest micro-batch runs the batch undivided."""
        group, layout = self._group, self._layout
        own = _attempt(lambda: [list(part) for piece in mine for part in self._parts(piece, draw)])
        shared = [group.share(own, rank) for rank in layout.firsts]
        parts = [[_Part(*part) for part in _succeeded(each)] for each in shared]
        sizes = [max((part.samples for part in each), default=0) for each in parts]
        judge, verdict = sizes.index(max(sizes)), None
        if group.rank in layout.ranks_of(judge):
            with group.excuse():
                every = [part for each in parts for part in each]
                verdict = _attempt(lambda: vars(self._undivided(places, every, draw)))
        return _Comparison(**_succeeded(group.share(verdict, layout.firsts[judge])))

    def _parts(self, piece: range, draw: int) -> list[_Part]:
        """A micro-batch that does not fit is halved, as the step will halve it."""
        try:
            loss = self._loss(piece, draw)
        except MemoryError:
            if len(piece) == 1:
                raise
        else:
            largest = self._trial.largest if self._eager else math.inf
            return [_Part(piece.stop, len(piece), loss.total, loss.count, largest)]
        return [part for half in pieces(piece, (len(piece) + 1) // 2) for part in self._parts(half, draw)]

    def _undivided(self, places: range, parts: list[_Part], draw: int) -> _Comparison:
        """Of all the batch, or else of as many of its first parts as fit."""
        each = max(part.largest / part.samples for part in parts)
        most = max(_GROWTH * max(part.samples for part in parts), _ROOM // max(each, 1))
        while True:
            parts = [part for part in parts if part.stop - places.start <= most]
            places = places[: parts[-1].stop - places.start if len(parts) > 1 else int(most)]
            # The workers' parts may hold equally many tokens by chance, which later batches will not.
            cut = max(2 if len(places) > 4 else 1, len(places) // 4)  # A lone sample needs its own trace.
            try:
                whole, one, rest = (self._loss(p, draw) for p in (places, places[:cut], places[cut:]))
                break
            except MemoryError:
                if (most := len(places) // 2) < 2:
                    raise
        divided = [_mean(one.total + rest.total, one.count + rest.count)]
        if len(parts) > 1:
            divided.append(_mean(sum(part.total for part in parts), sum(part.tally for part in parts)))
        mean, rounding = _mean(whole.total, whole.count), _rounding(self._trial.dtypes)
        return _Comparison(len(places), mean, divided, whole.plain, rounding)

    def _loss(self, places: range, draw: int) -> Loss:
        piece = MicroBatch(self._stream, places, ("loss check", draw), draw=draw)
        running = self._trial.running(self._training) if self._eager else self._on_device()
        with self._ranks.section(), typed_memory_errors(), running:
            loss = self._replica.loss(piece)
        self._group.tick()
        return loss

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._replica.copy_buffers(micro_batches=2)  # A step of one would be spared the copy.
        try:
            with self._replica.evaluating():
                yield
        finally:
            self._replica.restore_buffers()


def _attempt(work: Callable[[], Any]) -> Any:
    """What `work()` returns, or as text why it failed. Training may not need what failed."""
    try:
        return work()
    except MemoryError:
        return "too few samples fit in memory together"
    except TimeoutError as error:
        return str(error)
    except Exception as error:
        return f"trying it raised {error!r}"


def _succeeded(outcome: Any) -> Any:
    if isinstance(outcome, str):
        raise _Unchecked(outcome)
    return outcome


class Probe(NamedTuple):
    """The start of the first batch, and how it is run on the CPU."""

    samples: int = 1
    cut: bool = False  # whether texts are cut to a few tokens
    training: bool = True


_FIRST = Probe()


def sample_loss(task: TrainingTask, probe: Probe = _FIRST, trial: Trial | None = None) -> float | str:
    """The probe's total loss, or why there is none. One seed gives every process the same noise."""

    def total() -> float:
        with preserved_randomness():
            batch = to_device(task.stream().batch(range(probe.samples)), HOST)
        batch = few_tokens(batch) if probe.cut else batch
        with (trial or Trial(task.model)).running(probe.training):
            reseed("loss check")
            return float(compute_loss(task.loss_fn, task.model, batch, probe.samples, HOST, None).total)

    return _attempt(total)


class CallersLoss:
    """The loss in the caller's process, on as much of the first batch as is quick, while workers start."""

    _WHAT = "the loss is the same in a worker as here"

    def __init__(self, task: TrainingTask) -> None:
        self._task, self._trial = task, Trial(task.model, _PATIENCE)
        large = sum(parameter.numel() for parameter in task.model.parameters()) > _LARGE
        self.probe: Probe | None = None  # for a worker's `sample_loss`
        started = time.monotonic()
        for probe in dict.fromkeys([Probe(1, large), _FIRST, Probe(1, large, training=False)]):
            began, self._loss = time.monotonic(), sample_loss(task, probe, self._trial)
            if not isinstance(self._loss, str):
                self.probe = probe
            if self.probe or time.monotonic() > started + _PATIENCE:
                break
        if not self.probe:
            say_unchecked(self._WHAT, self._loss)
        # Doubling finds the limit by trying, since padding makes a batch larger than its first sample.
        while self.probe and not large and self.probe.samples < task.settings.batch_size:
            if time.monotonic() - began > _QUICK / 2 or 2 * self._trial.largest > _ROOM:
                break
            more = self.probe._replace(samples=min(2 * self.probe.samples, task.settings.batch_size))
            began, loss = time.monotonic(), sample_loss(task, more, self._trial)
            if isinstance(loss, str):
                break
            self.probe, self._loss = more, loss

    def check(self, theirs: float | str) -> None:
        """Raise if a worker's `sample_loss` shows that its model, data or loss is not the caller's."""
        ours, probe = self._loss, self.probe
        assert probe is not None and not isinstance(ours, str)
        if isinstance(theirs, str):
            return say_unchecked(self._WHAT, theirs)
        if not math.isfinite(ours):
            return say_unchecked(self._WHAT, "the first samples' loss is not finite")
        difference = abs(ours - theirs)
        if difference <= max(_rounding(self._trial.dtypes), 2e-5) * (probe.samples + abs(ours)):
            return None
        for _ in range(1, _DRAWS):
            again = sample_loss(self._task, probe, self._trial)
            if isinstance(again, str) or abs(again - ours) > difference / 100:
                return say_unchecked(self._WHAT, "it varies from call to call, whatever the seed")
        raise Error(
            f"The first samples' total loss is {ours:.6g} here, but {theirs:.6g} in a worker. Workers import "
            "modules afresh, so they lack what this program has patched, registered or set in one. Do that "
            "when the module is imported, or keep the value on the model, or train on one device."
        )
