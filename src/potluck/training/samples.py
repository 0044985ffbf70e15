"""The data as one endless stream, epoch after epoch. A sample's "place" is its position in that stream."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from potluck.training.randomness import derive_seed, reseed
from potluck.training.reading.sources import Source

# Indexing these draws no random numbers, so they are spared the cost of seeding each sample.
_INERT = (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, TensorDataset)


def check_data(data: Any, name: str = "data") -> None:
    """For what `reading/loaders.py` has left, and for peers, who take neither loaders nor streams."""
    if isinstance(data, DataLoader):
        raise TypeError(f"{name} is a DataLoader, but peers make their own batches. Give its .dataset.")
    indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    named = isinstance(data, Mapping) and len(data) > 0 and 0 not in data
    if not indexable or named or isinstance(data, str | bytes | IterableDataset):
        raise TypeError(
            f"{name} must have len() and [i], as a list or a Dataset has, but it is a {type(data).__name__}. "
            "potluck.train also takes a DataLoader or an IterableDataset."
        )
    if len(data) == 0:
        raise ValueError(f"{name} is empty. Give it at least one sample.")


@dataclasses.dataclass(frozen=True)
class Collated:
    """A data set with a `collate_fn` of its own, which counts before the run's."""

    data: Any
    collate_fn: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.data[index]


class SampleStream:
    """A data set, epoch after epoch, in an order that depends only on the seed.

    A place counts samples from the start of the first epoch.

    >>> stream = SampleStream([10, 11, 12], shuffle=False)
    >>> stream.batch(range(2, 6)).tolist()
    [12, 10, 11, 12]
    """

    def __init__(
        self,
        data: Any,
        *,
        seed: int = 0,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self._data, self._length = data, len(data)
        self._seed, self._shuffle = seed, shuffle
        self._collate_fn = data.collate_fn if isinstance(data, Collated) else collate_fn
        # RandomState, since NumPy promises that its numbers never change; checkpoints rely on that.
        self._shuffler = np.random.RandomState(0)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def over(self, data: Any) -> "SampleStream":
        """Of this or other data, in its own order, so that a place in the first epoch is an index."""
        return SampleStream(data, seed=self._seed, shuffle=False, collate_fn=self._collate_fn)

    def indices(self, places: Sequence[int]) -> np.ndarray:
        """The indices into the data of these places."""
        if not isinstance(places, range):
            return np.concatenate([self.indices(range(place, place + 1)) for place in places])
        parts, place = [], places.start
        while place < places.stop:
            epoch, first = divmod(place, self._length)
            last = min(self._length, first + places.stop - place)
            parts.append(self._permutation(epoch)[first:last] if self._shuffle else np.arange(first, last))
            place += last - first
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])

    def batch(self, places: Sequence[int], draw: int = 0) -> Any:
        """The collated samples at these places. This may reseed the global generators.

        Each `draw` gives `collate_fn` other random numbers.
        """
        if isinstance(self._data, Source):
            return self._collated([self._data.at(place) for place in places], places, draw)
        data, indices = self._data, self.indices(places)
        if self._collate_fn is None and type(data) is TensorDataset:
            rows = torch.from_numpy(indices)
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in data.tensors]
        if type(data) in _INERT:
            samples = [data[index] for index in indices.tolist()]
        else:
            samples = []
            for place, index in zip(places, indices.tolist(), strict=True):
                reseed(self._seed, "sample", place)
                samples.append(data[index])
        return self._collated(samples, places, draw)

    def meanwhile(self) -> None:
        """Called while a device computes. A stream that reads ahead does so now."""

    def _collated(self, samples: list[Any], places: Sequence[int], draw: int) -> Any:
        if self._collate_fn is None:
            return default_collate(samples)
        reseed(self._seed + draw, "collate", places[0])
        return self._collate_fn(samples)

    def _permutation(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._shuffler.seed(divmod(derive_seed(self._seed, "epoch", epoch), 2**32))
            self._epoch, self._order = epoch, self._shuffler.permutation(self._length)
        return self._order


def pieces(places: range, size: int | None) -> list[range]:
    """`places` cut into runs of at most `size`."""
    if size is None:
        return [places] if places else []
    return [places[start : start + size] for start in range(0, len(places), size)]


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch with every tensor in it on `device`, in containers of the same types."""
    if isinstance(batch, torch.Tensor):
        # Not waiting lets a GPU finish the last update meanwhile. Reading the loss waits for the copy.
        return batch if batch.device == device else batch.to(device, non_blocking=device.type == "cuda")
    if type(batch) in (list, tuple):
        return type(batch)([to_device(item, device) for item in batch])
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(to_device(item, device) for item in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, to_device(getattr(batch, field.name), device))
        return record
    return batch
