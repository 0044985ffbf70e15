"""A model's base: its frozen weights, which need not be sent or saved while they stay as they were."""

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from potluck.training.models import frozen_weights
from potluck.weights.digests import digest
from potluck.weights.mappings import Mappings
from potluck.weights.origins import is_from_file
from potluck.weights.quantized import QuantizedTensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Base:
    """The frozen weights as the caller gave them, by their keys in the `state_dict`."""

    checksums: dict[str, int]  # of all, to tell which a forward pass has written
    digests: dict[str, str]  # of those that come from a file, for a checkpoint to hold in their place

    @classmethod
    def of(cls, model: nn.Module, with_digests: bool) -> "Base":
        frozen = frozen_weights(model)
        checksums = {name: _checksum(weight) for name, weight in frozen.items()}
        return cls(checksums, digests_of(model, from_files(model)) if with_digests else {})

    def without_unchanged(self, weights: Mapping[str, Any], only_files: bool = False) -> dict[str, Any]:
        """A `state_dict` without the frozen weights that are still the caller's."""
        names = self.digests if only_files else self.checksums
        return {
            name: weight
            for name, weight in weights.items()
            if name not in names or _checksum(weight) != self.checksums[name]
        }

    def differences(self, model: nn.Module, theirs: Mapping[str, str]) -> list[str]:
        """The weights whose digests are not `theirs`, whether or not they come from a file here."""
        ours = self.digests | digests_of(model, theirs.keys() - self.digests.keys())
        return [name for name in theirs if ours.get(name) != theirs[name]]


def from_files(model: nn.Module) -> list[str]:
    mappings = Mappings()
    return [name for name, weight in frozen_weights(model).items() if is_from_file(weight, mappings)]


def digests_of(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Of those of the names that are frozen weights."""
    frozen, mappings = frozen_weights(model), Mappings()
    named = {name: frozen[name] for name in names if name in frozen}
    distinct = {id(weight): weight for weight in named.values()}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = dict(zip(distinct, pool.map(lambda w: digest([w], mappings), distinct.values()), strict=True))
    return {name: f"{getattr(w, 'format', 'plain')} {found[id(w)]}" for name, w in named.items()}


def _checksum(weight: Tensor) -> int:
    """The same on every device, and as quick as memory. torch's version misses writes through `.data`."""
    if isinstance(weight, QuantizedTensor) or not weight.numel():
        return 0
    numbers = weight.detach().to_dense()
    numbers = torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
    words = torch.atleast_2d(numbers).view(_WORDS[numbers.element_size()])
    # The sums wrap around, so a change of every sign can cancel out. The first column shows that.
    return zlib.crc32(torch.stack([words.sum(-1, dtype=words.dtype), words[..., 0]]).cpu().numpy().tobytes())
