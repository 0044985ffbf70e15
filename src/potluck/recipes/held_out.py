"""A run's held-out samples, kept beside its model, so that a converted copy can be measured on them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch.nn import functional

from potluck.data.samples import collate
from potluck.data.store import IGNORED
from potluck.devices.listing import resolve_devices
from potluck.inference.pretrained import Setup

FILE = Path("tokens", "held-out.safetensors")

_VERSION = 1
_MOST = 64  # samples


@dataclass(frozen=True)
class HeldOut:
    """The losses are those of these very samples, or None where the run did not measure that."""

    samples: Sequence[tuple[np.ndarray, np.ndarray]]  # inputs and targets
    before: float | None  # training
    after: float | None  # of the model that was saved

    @classmethod
    def of(cls, data: Any, before: float | None, after: float | None) -> "HeldOut":
        count = min(len(data), _MOST)
        samples = [data[place * len(data) // count] for place in range(count)]
        return cls(samples, before, after) if count == len(data) else cls(samples, None, None)

    def write(self, folder: Path) -> None:
        (folder / FILE).parent.mkdir(exist_ok=True)
        tensors = {str(number): np.stack(sample).astype("<i4") for number, sample in enumerate(self.samples)}
        save_file(tensors, folder / FILE, {"potluck": json.dumps([_VERSION, self.before, self.after])})

    @classmethod
    def read(cls, folder: Path) -> "HeldOut | None":
        """None if the file is missing, damaged or of another version."""
        damaged = (OSError, SafetensorError, ValueError, KeyError, TypeError)
        with suppress(*damaged), safe_open(folder / FILE, "np") as file:
            version, before, after = json.loads(file.metadata()["potluck"])
            if version == _VERSION:
                return cls([tuple(file.get_tensor(name)) for name in file.keys()], before, after)  # noqa: SIM118
        return None

    def loss(self, model: str, base: str | None = None, devices: str | None = None) -> float:
        """In nats a token, of anything that --model takes. By default the CPU takes what no GPU holds."""
        everything = dict.fromkeys([*resolve_devices("auto", vulkan=True), "cpu"])
        setup = Setup(model, devices or ",".join(everything), base=base)
        longest, total, count = max(len(inputs) for inputs, _ in self.samples), 0.0, 0
        with setup.start(setup.open()[0]) as program, torch.no_grad():
            for sample in self.samples:
                batch = collate([sample], round_up_to=longest)
                logits = program(input_ids=batch["inputs"], use_cache=False, return_dict=True).logits
                trained = batch["targets"] != IGNORED
                losses = functional.cross_entropy(
                    logits[trained].float(), batch["targets"][trained], reduction="none"
                )
                total, count = total + losses.sum().item(), count + len(losses)
        return total / count
