"""Take a `DataLoader` or a stream apart, into data and options from which potluck makes the batches."""

import warnings
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate

from potluck.system.processes import FORKS
from potluck.training.randomness import preserved_randomness, reseed
from potluck.training.reading.sources import UNKNOWN_LENGTH, Sampled, Streamed
from potluck.training.samples import Collated, check_data
from potluck.training.settings import Settings

_MOST_HELD_OUT = 100_000  # samples of a stream, which is read into memory


@dataclass(frozen=True)
class Readers:
    """A `DataLoader`'s worker processes."""

    count: int
    prefetch_factor: int | None
    init: Callable[[int], None] | None


def resolve_data(data: Any, options: Mapping[str, Any]) -> tuple[Any, Settings, Readers | None]:
    """`options` are `Settings`' own, but None for `batch_size` or `shuffle` leaves that to the data."""
    options, sampler, readers = dict(options), None, None
    if isinstance(loader := data, DataLoader):
        data, sampler = loader.dataset, _own_sampler(loader, "data")
        _take(options, "batch_size", loader.batch_size)
        if loader.collate_fn is not default_collate:
            _take(options, "collate_fn", loader.collate_fn)
        if not isinstance(data, IterableDataset):
            _take(options, "shuffle", type(loader.sampler) is not torch_data.SequentialSampler)
            if loader.num_workers and not FORKS:
                warnings.warn(
                    "The DataLoader's num_workers is used only on Linux. Here each training worker makes its "
                    "own batches, so prepare slow samples beforehand.",
                    stacklevel=2,
                )
            elif loader.num_workers:
                readers = Readers(loader.num_workers, loader.prefetch_factor, loader.worker_init_fn)
    if streamed := isinstance(data, IterableDataset):
        _check_stream(data, options)
    for name, default in ("batch_size", 32), ("shuffle", not streamed):
        if options[name] is None:
            options[name] = default
    held_out = options["eval_data"]
    # The options are checked, with stand-ins for the held-out sets, before any stream is read.
    settings = Settings(**options | {"eval_data": _each_set(held_out, lambda *_: [None])})
    settings = replace(settings, eval_data=_each_set(held_out, partial(_held_out, settings=settings)))
    if streamed:
        data = Streamed(data, settings.seed, settings.batch_size)
    else:
        check_data(data)
        data = data if sampler is None else Sampled(data, sampler, settings.seed)
    if not len(data):
        raise ValueError("data is empty. Give it at least one sample.")
    if len(data) == UNKNOWN_LENGTH and settings.patience and not settings.eval_every:
        raise ValueError("A stream with no len() has no epochs for patience= to count. Give eval_every=.")
    return data, settings, readers


def _take(options: dict[str, Any], name: str, value: Any) -> None:
    if options[name] not in (None, value):
        raise ValueError(f"The DataLoader has its own {name}, and {name}= differs from it. Leave that out.")
    options[name] = value


def _own_sampler(loader: DataLoader[Any], name: str) -> Any:
    """None if it gives each sample once, in order or shuffled, which potluck does itself."""
    sampler: Any = loader.sampler
    if loader.batch_size is None:
        raise ValueError(
            f"The DataLoader in {name} has no batch_size, but potluck makes the batches, so that it can "
            "divide them. Give it batch_size= in place of a batch_sampler, or give its .dataset."
        )
    if isinstance(sampler, torch_data.DistributedSampler):
        raise ValueError(f"potluck divides {name} among the workers. Leave the DistributedSampler out.")
    if isinstance(loader.dataset, IterableDataset) or type(sampler) is torch_data.SequentialSampler:
        return None
    if not isinstance(sampler, Sized):
        raise TypeError(f"The sampler of {name} must have len(), which is the number of samples in an epoch.")
    shuffles = type(sampler) is torch_data.RandomSampler and not sampler.replacement
    return None if shuffles and len(sampler) == len(loader.dataset) else sampler  # type: ignore[arg-type]


def _check_stream(stream: Any, options: Mapping[str, Any]) -> None:
    if options["shuffle"]:
        raise ValueError(
            "potluck cannot shuffle a stream. Leave shuffle= out, and have the stream shuffle itself, as "
            "one from `datasets` does after .shuffle(seed=0)."
        )
    if options["epochs"] is not None and not isinstance(stream, Sized):
        raise ValueError("A stream with no len() has no known end. Give steps= in place of epochs=.")


def _each_set(eval_data: Any, change: Callable[[Any, str], Any]) -> Any:
    if isinstance(eval_data, Mapping) and all(isinstance(name, str) for name in eval_data):
        return {name: change(data, f"eval_data[{name!r}]") for name, data in eval_data.items()}
    return None if eval_data is None else change(eval_data, "eval_data")


def _held_out(data: Any, name: str, settings: Settings) -> Any:
    """With `len()` and `[i]`, so that every evaluation and every worker has the same samples."""
    loader = data if isinstance(data, DataLoader) else None
    if loader is None and not isinstance(data, IterableDataset):
        return data
    with preserved_randomness():
        reseed(settings.seed, "held out")
        if loader is not None:
            data, sampler = loader.dataset, _own_sampler(loader, name)
            data = data if sampler is None else torch_data.Subset(data, list(sampler))
        if (
            isinstance(data, IterableDataset)
            and len(data := [*islice(data, _MOST_HELD_OUT + 1)]) > _MOST_HELD_OUT
        ):
            raise ValueError(
                f"{name} is a stream of over {_MOST_HELD_OUT:,} samples. Give a part of it, such as "
                ".take(1000), or a data set with len() and [i]."
            )
    if loader is None or (loader.collate_fn is default_collate and settings.collate_fn is None):
        return data
    return Collated(data, loader.collate_fn)
