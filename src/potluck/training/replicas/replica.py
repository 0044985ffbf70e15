"""A replica: one worker's copy of the model, which is asked for gradients and then for an update.

Every replica has a model, an optimizer and a scheduler in torch, and this file is about those: updating,
saving and loading them. How the loss and its gradients are computed is left to the subclasses.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from potluck import torch_private
from potluck.devices.eager import torch_device
from potluck.storage.encoding import encode
from potluck.training.draws.sites import MicroBatch, NewSites, Sites
from potluck.training.draws.survey import survey
from potluck.training.loss import Loss, LossFn, compute_loss
from potluck.training.metrics import read_metrics
from potluck.training.models import evaluating, load_weights, moved_to
from potluck.training.planning.limits import gradient_bytes, uncompiled_plan, worker_limit
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import Demand
from potluck.training.randomness import reseed
from potluck.training.replicas.buffer_copies import BufferCopies
from potluck.training.samples import to_device
from potluck.training.settings import Parameters, Settings
from potluck.training.task import MismatchError
from potluck.weights.quantized import exact_products


class Replica(ABC):
    """All that the step, the loop and evaluation ask of a device. It takes the model over.

    `model`, `parameters` (the trainable ones, in model order) and `optimizer` are on the torch device
    `device`. Those of a `compiled` replica are a mirror on the host, except as `in_torch.py` says.
    """

    compiled = False
    plans_ahead = False  # Whether memory is so short that `fit` should come before the first step.
    fewest_pieces = 1  # Micro-batches in a step, however short the samples are.
    divided_to_fit = False  # Whether micro-batches are smaller than was asked for.

    def __init__(self, model: nn.Module, loss_fn: LossFn, settings: Settings, device: str) -> None:
        self.device = torch_device(device)
        self._id, self._limit = device, worker_limit(device, settings)
        self.model = moved_to(model, self.device)
        trained = self._trained()
        self.parameters = list(trained)
        self.loss_fn, self.settings = loss_fn, settings
        self.sites = Sites()
        # Those whose gradients malloc puts on its heap: larger ones get a mapping of their own.
        self._on_heap = [p for p in self.parameters if p.is_cpu and 16 << 10 <= p.nbytes < 16 << 20]
        self._unbounded = _not_finite(model)  # not finite from the start, such as a mask of -inf
        reseed(settings.seed, "optimizer", device=self.device)
        self._buffer_copies = BufferCopies(model)
        self.optimizer = build_optimizer(trained, settings)
        self._first_rates = [float(group.get("lr", 0.0)) for group in self.optimizer.param_groups]
        self.scheduler = settings.scheduler(self.optimizer) if settings.scheduler else None
        self.scheduler_error: Exception | None = None  # It ends the run, but only once the step is complete.
        if settings.scheduler and not hasattr(self.scheduler, "step"):
            raise TypeError(f"scheduler= returned a {type(self.scheduler).__name__}, not an LRScheduler.")

    def _trained(self) -> Parameters:
        return Parameters(self.model)

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr", 0.0))

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The operations that the device lacks, and that ran on the CPU."""
        return ()

    def homes(self) -> list[int]:
        """The stage that holds each of `parameters`."""
        return [0] * len(self.parameters)

    def fit(self, piece: MicroBatch, demand: Demand) -> int:
        """If `compiled`: choose what to compute again, and return the size of micro-batch for `demand`."""
        raise NotImplementedError

    def plan(self, samples: int, size: int) -> TrainingPlan:
        """Of the largest step so far, for a worker with `samples` in micro-batches of `size`."""
        state = gradient_bytes(self.model) + self.optimizer_bytes()
        note = f"{self._id} ran no compiled step, so its activations and its time are not known."
        return uncompiled_plan(self._id, self.model, state, self._limit, size, note)

    def expect(self, pieces: Iterable[MicroBatch]) -> None:  # noqa: B027 (optional for a subclass)
        """These are the step's micro-batches, whose losses will be asked for in turn."""

    def allow_early_updates(self, divisor: Callable[[Loss], float | None]) -> None:  # noqa: B027 (optional)
        """The next loss is the step's last, so a parameter may be updated as soon as its gradient is done.

        A replica that does so first asks for the `divisor` of the totals' gradients, given that loss. None
        says that the step will make no update. `update` then sees only to the other parameters.
        """

    def loss(self, piece: MicroBatch) -> Loss:
        """A micro-batch's loss. With gradients, `NewSites` asks for a `survey` and for the step again."""
        batch = piece.stream.batch(piece.places, piece.draw)
        first_seed = piece.reseed(self.device)
        try:
            loss = self._loss(batch, piece, first_seed)
        except NewSites:
            if torch.is_grad_enabled():
                raise
            self.survey(piece)
            return self.loss(piece)
        if piece.watched:
            self.sites.watch(first_seed, self.device)
        return loss

    @abstractmethod
    def _loss(self, batch: Any, piece: MicroBatch, first_seed: int) -> Loss:
        """`first_seed` is that of torch's generator."""

    def measure(self, piece: MicroBatch) -> dict[str, tuple[Any, ...]]:
        """What `metrics=` gives for a micro-batch, in an evaluation."""
        assert self.settings.metrics is not None
        batch, halves = piece.stream.batch(piece.places), self.settings.precision == "bf16"
        piece.reseed(self.device)
        with exact_products(), torch.autocast(self.device.type, torch.bfloat16, enabled=halves):
            return read_metrics(self.settings.metrics(self.model, to_device(batch, self.device)))

    def survey(self, piece: MicroBatch) -> None:
        """Find where the samples lie in the draws that were new in this micro-batch."""
        precision = self.settings.precision if self.device.type == "cuda" else None  # Slow on most CPUs.

        def run(batch: Any) -> None:
            batch = to_device(batch, self.device)
            compute_loss(self.loss_fn, self.model, batch, 1, self.device, precision)

        survey(self.sites, self.model, run, piece)

    @abstractmethod
    def backward(self, loss: Loss, divisor: float) -> None:
        """Add the gradient of the latest loss's `total / divisor`. A step has one divisor."""

    @abstractmethod
    def finish_gradients(self, wait: bool) -> None:
        """After a step's last micro-batch. With `wait` the device is idle afterwards, and can be timed."""

    def holds_gradients(self) -> bool:
        """Whether the device has gradients that `parameters` do not show."""
        return False

    def clear_gradients(self) -> None:
        # When the top of the heap is free, malloc returns it to the system, and the next step pays a page
        # fault for each page again. Holding on to the gradient with the highest address prevents that.
        if small := [p.grad for p in self._on_heap if p.grad is not None and not p.grad.is_sparse]:
            self._heap_top = max(small, key=torch.Tensor.data_ptr)
        for parameter in self.parameters:
            parameter.grad = None

    def copy_buffers(self, micro_batches: int) -> None:
        """Before a step of so many micro-batches, note the buffers that its forward passes may change."""
        self._buffer_copies.take()

    def restore_buffers(self) -> bool:
        """Put them back. False if that cannot be done, and they are unfit to be saved."""
        self._buffer_copies.restore()
        return True

    def update(self, scale: float = 1.0, whole_norm: Callable[[], float] | None = None) -> None:
        """Multiply the gradients by `scale`, clip them, and step the optimizer and the scheduler.

        `whole_norm` gives the norm before scaling, where other workers hold some of the gradients.
        """
        max_norm = self.settings.max_norm
        if max_norm is not None and whole_norm is not None:
            scale *= min(max_norm / (whole_norm() * scale + 1e-6), 1.0)  # as clip_grad_norm_
            max_norm = None
        self._descend(scale, max_norm)
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            try:
                self.scheduler.step()
            except Exception as error:
                self.scheduler_error = error

    def _descend(self, scale: float, max_norm: float | None) -> None:
        if scale != 1 and (gradients := [p.grad for p in self.parameters if p.grad is not None]):
            torch_private.foreach_mul_(gradients, scale)
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, max_norm)
        self.optimizer.step()

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.model)

    def spoiled(self) -> str | None:
        """The name of a parameter that training has left not finite."""
        return next((name for name in _not_finite(self.model) if name not in self._unbounded), None)

    def weights(self) -> dict[str, Any]:
        return self.model.state_dict()

    def optimizer_state(self) -> dict[str, Any]:
        """The optimizer's and the scheduler's state. Entries are numbered alike on every worker."""
        scheduler = self.scheduler.state_dict() if self.scheduler else {}
        optimizer = self.optimizer.state_dict()
        return {
            "kind": type(self.optimizer).__name__,
            "first_rates": self._first_rates,
            "optimizer": optimizer | {"param_groups": list(map(_storable, optimizer["param_groups"]))},
            "scheduler_kind": type(self.scheduler).__name__ if self.scheduler else None,
            "scheduler": _storable(scheduler),
        }

    def optimizer_bytes(self) -> int:
        return state_bytes(list(self.optimizer.state.values()))

    def load(
        self, weights: dict[str, Any], state: dict[str, Any], owned: Collection[int] | None = None
    ) -> None:
        """Take `weights()` and `optimizer_state()` back, the latter only for the `owned` parameters."""
        self._check_kinds(state)
        load_weights(self.model, weights)
        saved = state["optimizer"]
        if owned is not None:
            mine = {id(self.parameters[index]) for index in owned}
            held = [id(p) in mine for group in self.optimizer.param_groups for p in group["params"]]
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            others = {key for key, is_mine in zip(keys, held, strict=False) if not is_mine}
            saved = saved | {"state": {k: v for k, v in saved["state"].items() if k not in others}}
        fresh = self.optimizer.param_groups
        self.optimizer.load_state_dict(saved)
        for group, before in zip(self.optimizer.param_groups, fresh, strict=True):
            group.update({key: before[key] for key in before.keys() - group.keys()})
        if self.scheduler is not None:
            self.scheduler.load_state_dict(self.scheduler.state_dict() | state["scheduler"])

    def _check_kinds(self, state: dict[str, Any]) -> None:
        kinds = state["kind"], type(self.optimizer).__name__
        schedulers = state["scheduler_kind"], type(self.scheduler).__name__ if self.scheduler else None
        for role, (there, here) in (("optimizer", kinds), ("scheduler", schedulers)):
            if there != here and (there, here) != ("AdamW", "AdamW4bit"):
                raise MismatchError(
                    f"The checkpoint is from another run: the {role} is {there} there and {here} here. "
                    "Use that run's settings, or name another folder."
                )

    def at_own_rates(self, state: dict[str, Any], step: int) -> dict[str, Any]:
        """A saved `optimizer_state()` of that step, as if it had begun at this replica's learning rates."""
        self._check_kinds(state)
        saved, groups = state["optimizer"]["param_groups"], self.optimizer.param_groups
        # A scheduler such as OneCycleLR sets rates of its own, and notes the first in "initial_lr".
        theirs = [float(g.get("initial_lr", r)) for g, r in zip(saved, state["first_rates"], strict=True)]
        ours = [float(g.get("initial_lr", r)) for g, r in zip(groups, self._first_rates, strict=True)]
        if theirs == ours or len(theirs) != len(ours):
            return state
        warnings.warn(
            f"The checkpoint's run began with lr={theirs}. This call goes on with its own rate, lr={ours}.",
            stacklevel=2,
        )
        if isinstance(self.scheduler, ReduceLROnPlateau):  # The reductions so far still hold.
            for group, old, first in zip(groups, saved, theirs, strict=True):
                group["lr"] *= old["lr"] / first if first else 1.0
        elif self.scheduler is not None:
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped.
                for _ in range(step):
                    self.scheduler.step()
            state = state | {"scheduler": _storable(self.scheduler.state_dict())}
        saved = [
            old | {key: value for key, value in group.items() if key == "lr" or key.endswith("_lr")}
            for old, group in zip(saved, groups, strict=True)
        ]
        return state | {"optimizer": state["optimizer"] | {"param_groups": saved}}

    def keep_state_of(self, owned: Collection[int]) -> None:
        """Drop the state that an optimizer such as Adagrad makes ahead for other workers' parameters."""
        for index, parameter in enumerate(self.parameters):
            if index not in owned:
                self.optimizer.state.pop(parameter, None)

    def close(self) -> None:  # noqa: B027 (optional for a subclass)
        """Release the device. `weights()` stays as `spoiled()` or `weights()` last saw them."""


def build_optimizer(parameters: Parameters, settings: Settings) -> Optimizer:
    if settings.optimizer is None:
        from potluck.optim.adamw import AdamW4bit

        return AdamW4bit(parameters, lr=1e-3 if settings.lr is None else settings.lr)
    given = set(map(id, parameters))
    optimizer = settings.optimizer(parameters)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= returned a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS evaluates the loss many times a step, and potluck does so once. Use another.")
    if any(
        p.requires_grad and id(p) not in given for group in optimizer.param_groups for p in group["params"]
    ):
        raise ValueError(
            "optimizer= must use the parameters that it is given, since a copy of the model is trained: "
            "lambda parameters: torch.optim.AdamW(parameters)."
        )
    return optimizer


def state_bytes(state: Any) -> int:
    if isinstance(state, torch.Tensor):
        return (torch_private.sparse_values(state) if state.is_sparse else state).nbytes
    if isinstance(state, dict):
        return sum(map(state_bytes, state.values()))
    return sum(map(state_bytes, state)) if isinstance(state, list | tuple) else 0


def _not_finite(model: nn.Module) -> list[str]:
    def finite(tensor: torch.Tensor) -> bool:
        # A sum needs no temporary and settles nearly every case; it may overflow, though.
        return bool(tensor.sum().isfinite() or tensor.isfinite().all())

    return [name for name, p in model.named_parameters() if p.requires_grad and not finite(p.detach())]


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    """Functions and such are left out of a checkpoint, since the user's factory makes them again."""
    kept = {}
    for key, value in options.items():
        with suppress(TypeError):
            encode(value)
            kept[key] = value
    return kept
