"""A call's options, checked once, from which each of its peers is built."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Subset

from potluck.devices.eager import is_eager
from potluck.devices.listing import DeviceRequest
from potluck.peers.site.options import Options
from potluck.peers.site.peer import Peer
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.console import Console
from potluck.training.loss import LossFn, resolve_loss_fn
from potluck.training.observer import Observer
from potluck.training.parallel.choice import choose_devices, is_auto
from potluck.training.samples import check_data
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

_OWN_METRICS = ("train", "distance", "bytes_sent")


@dataclass(frozen=True)
class PeerSetup:
    settings: Settings
    options: Options
    eval_every: int | None  # Not in `settings`, which refuse it without eval_data. A peer has its own data.
    request: DeviceRequest
    devices: list[str]  # What the request comes to, for a model that any device trains.
    observer: Observer

    def device_for(self, model: nn.Module, place: int) -> str:
        """The device of this process's peer number `place`."""
        devices = self.devices
        if not all(map(is_eager, devices)):  # Unless named, one that cannot train the model is left out.
            devices = peer_devices(self.request, model)
        return devices[place % len(devices)]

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
        """A peer that takes `model` over. It holds its device and checkpoints until `stack` closes."""
        check_data(data)
        named = {"eval" if key is None else key: value for key, value in self.settings.eval_sets.items()}
        folder = Path(self.settings.checkpoint_dir, subfolder) if self.settings.checkpoint_dir else None
        settings = replace(
            self.settings,
            eval_data=named | {"train": _spread(data, self.options.eval_samples)},
            eval_every=self.eval_every,
            eval_first=True,
            checkpoint_dir=folder,
        )
        checkpoints = Checkpoints(folder) if folder else None
        task = TrainingTask(model, data, resolve_loss_fn(model, loss_fn), settings, checkpoints, name)
        observer = Observer(self.observer.on_step, None, Console(False) if quiet else self.observer.console)
        observer.stops = self.observer.stops
        peer = stack.enter_context(closing(Peer(task, device, self.options, observer)))
        if checkpoints:
            stack.enter_context(checkpoints.claimed())
        peer.resume()
        return peer


def make_setup(
    *,
    devices: DeviceRequest = "auto",
    shares: Any = "auto",
    eval_every: int | None = None,
    on_step: Callable[[Any], object] | None = None,
    stop: threading.Event | None = None,
    verbose: bool | int = True,
    **rest: Any,
) -> PeerSetup:
    ours, trainings = ({field.name for field in fields(kind)} for kind in (Options, Settings))
    for name in sorted(rest.keys() - ours - trainings):
        raise TypeError(f"Peers have no option {name}=.")
    if rest.get("epochs") is not None or rest.get("steps") is None:
        raise ValueError(
            "Give steps=, and not epochs=: peers step together, and their epochs differ in length."
        )
    if rest.get("patience") is not None:
        raise ValueError(
            "Peers cannot use patience=: each has its own held-out loss, and all must end at one step."
        )
    if not is_auto(shares):
        raise ValueError("shares= divides a batch over devices, and a peer trains on one. Leave it out.")
    observer = Observer(on_step, stop, Console(verbose))
    settings = Settings(**{name: value for name, value in rest.items() if name in trainings})
    for name in filter(settings.eval_sets.__contains__, _OWN_METRICS):
        raise ValueError(
            f"A peer's records have their own {name!r}. Give that set in eval_data another name."
        )
    options = Options(**{name: value for name, value in rest.items() if name in ours})
    return PeerSetup(settings, options, eval_every, devices, peer_devices(devices), observer)


def peer_devices(request: DeviceRequest, model: nn.Module | None = None) -> list[str]:
    """The devices asked for. To a peer, "auto" means one: under torchrun, another for each local rank."""
    devices = choose_devices(request, lambda text: None, model)
    return [devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]] if is_auto(request) else devices


def _spread(data: Any, count: int | None) -> Any:
    """At most `count` samples, evenly spaced."""
    if count is None or count >= len(data):
        return data
    return Subset(data, [place * len(data) // count for place in range(count)])
