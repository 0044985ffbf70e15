"""A call's options, checked once, from which each of its peers is built."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from potluck.errors import Error
from potluck.hardware.devices import DeviceRequest, resolve_devices
from potluck.peers.learner import Learner
from potluck.peers.options import Options
from potluck.peers.peer import Peer
from potluck.peers.records import PeerStep
from potluck.training.console import Console
from potluck.training.loss import LossFn, resolve_loss_fn
from potluck.training.samples import check_data
from potluck.training.settings import Settings

_OWN_METRICS = ("train", "distance", "bytes_sent")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    options: Options
    eval_every: int | None
    devices: list[str]
    on_step: Callable[[PeerStep], object] | None
    stops: tuple[threading.Event, ...]
    verbose: bool | int

    def stopping(self) -> bool:
        return any(stop.is_set() for stop in self.stops)

    def build(
        self,
        stack: ExitStack,
        model: nn.Module,
        data: Any,
        loss_fn: LossFn | None,
        *,
        name: str,
        device: str,
        subfolder: str = "",
        quiet: bool = False,
    ) -> Peer:
        """A peer that takes `model` over. Its checkpoint folder stays claimed until `stack` closes."""
        check_data(data)
        named = {"eval" if key is None else key: value for key, value in self.settings.eval_sets.items()}
        folder = self.settings.checkpoint_dir
        settings = replace(
            self.settings,
            eval_data=named | {"train": data},
            eval_every=self.eval_every,
            checkpoint_dir=folder and Path(folder) / subfolder,
        )
        learner = Learner(model, data, resolve_loss_fn(model, loss_fn), settings, device, name)
        if learner.checkpoints:
            stack.enter_context(learner.checkpoints.claimed())
        return Peer(
            learner, self.options, Console(False if quiet else self.verbose), self.on_step, self.stopping
        )


def make_plan(
    *,
    devices: DeviceRequest = "auto",
    shares: Any = "auto",
    eval_every: int | None = None,
    on_step: Callable[[PeerStep], object] | None = None,
    stop: threading.Event | None = None,
    verbose: bool | int = True,
    **rest: Any,
) -> Plan:
    ours, trainings = ({field.name for field in fields(kind)} for kind in (Options, Settings))
    for name in sorted(rest.keys() - ours - trainings):
        raise TypeError(f"Peers have no option {name}=.")
    if rest.get("epochs") is not None or rest.get("steps") is None:
        raise ValueError(
            "Give steps=, and not epochs=: peers step together, and their epochs differ in length."
        )
    if not (isinstance(shares, str) and shares == "auto"):
        raise ValueError("shares= divides a batch over devices, and a peer trains on one. Leave it out.")
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function of one record, not {on_step!r}.")
    if stop is not None and not hasattr(stop, "is_set"):
        raise TypeError(f"stop must be a threading.Event, not {stop!r}.")
    Console(verbose)  # Checks it.
    settings = Settings(**{name: value for name, value in rest.items() if name in trainings})
    for name in settings.eval_sets.keys() & set(_OWN_METRICS):
        raise ValueError(
            f"A peer's records have their own {name!r}. Give that set in eval_data another name."
        )
    options = Options(**{name: value for name, value in rest.items() if name in ours})
    return Plan(settings, options, eval_every, _devices(devices), on_step, (stop,) if stop else (), verbose)


def _devices(request: DeviceRequest) -> list[str]:
    refusal = Error('A peer cannot train on a Vulkan device. Give devices="cpu" or "cuda:N".')
    if "vulkan" in str(request).lower():
        raise refusal
    devices = [device for device in resolve_devices(request) if not device.startswith("vulkan")] or ["cpu"]
    if isinstance(request, str) and request.strip().lower() == "auto":
        return [devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]]
    return devices
