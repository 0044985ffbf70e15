"""A few numbers for each sample, by which a resumed run tells that it was given other data.

`fingerprints` are of a few samples, however slow they are to read. A `survey` covers all that is quick.
"""

import math
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from potluck.data.packing import PackedRows
from potluck.data.samples import StoreSubset
from potluck.training.randomness import preserved_randomness, reseed

_SAMPLES = 64
_SLICES = 1024  # into which a survey cuts an array, at most
_SECONDS = 0.5  # that a run's first survey may take. A later one gets ten times that to cover the same.
_TOLERANCE = 1e-3  # Data that is computed anew on another machine differs by rounding.

# A checksum of a sample's whole numbers and text, and a signature of its floats. None if it cannot be had.
Fingerprint = tuple[int, float] | None


def fingerprints(data: Any, seed: int) -> list[Fingerprint]:
    """Of evenly spaced samples. There are none for data that does not repeat itself under one seed."""
    count = min(len(data), _SAMPLES)
    indices = [place * (len(data) - 1) // max(count - 1, 1) for place in range(count)]
    with preserved_randomness():
        first, again = ([_fingerprint(data, index, seed) for index in indices] for _ in range(2))
    _direction.cache_clear()
    return first if first == again else []


def survey(data: Any, seed: int, known: int) -> list[Fingerprint]:
    """Of every sample, or slice of an array, in an order whose beginning is spread over all the data.

    It ends when time is up, or with as many as an earlier survey has made `known`.
    """
    if len(data) <= _SAMPLES or isinstance(data, StoreSubset | PackedRows):  # Their corpus has a digest.
        return []
    sliced = type(data) in (TensorDataset, torch.Tensor, np.ndarray)
    size = -(-len(data) // _SLICES) if sliced else 1
    count = -(-len(data) // size)
    # Steps of the golden ratio leave no large gap, and with no common divisor they meet every index once.
    stride = next(step for step in range(round(count * 0.618), count) if math.gcd(step, count) == 1)
    found: list[Fingerprint] = []
    deadline = time.monotonic() + _SECONDS * (10 if known else 1)
    with preserved_randomness():
        while len(found) < (known or count) and time.monotonic() < deadline:
            index = len(found) * stride % count * size
            found.append(_fingerprint(data, slice(index, index + size) if sliced else index, seed))
    _direction.cache_clear()
    return found


def count_changed(theirs: list[Fingerprint], ours: list[Fingerprint]) -> int:
    pairs = [(a, b) for a, b in zip(theirs, ours, strict=False) if a and b]
    return sum(a[0] != b[0] or abs(a[1] - b[1]) > _TOLERANCE for a, b in pairs)


def _fingerprint(data: Any, index: int | slice, seed: int) -> Fingerprint:
    if isinstance(index, int) and type(data) is not list:  # A list draws nothing, and seeding is slow.
        reseed(seed, "fingerprint", index)
    checksum, signature = 0, 0.0
    try:
        for number, array in enumerate(_arrays(data[index])):
            if array.dtype.kind != "f":
                checksum = zlib.crc32(array.astype("<i8").tobytes(), checksum)
                continue
            values = array[np.isfinite(array)].astype(np.float64)
            if norm := math.sqrt(np.square(values).sum()):  # its size, and its part along a fixed direction
                signature += math.log(norm) + (values * _direction(len(values), number)).sum() / norm
    except Exception:  # A sample that cannot be read is reported by the step that needs it.
        return None
    return checksum, float(signature)


@lru_cache(maxsize=4)
def _direction(length: int, number: int) -> np.ndarray:
    return np.cos(np.arange(length) + number)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """The numbers and the text in a sample. Objects of other kinds are passed over."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, list) and value and set(map(type, value)) == {int}:  # A tokenizer's, in one piece.
        yield np.array(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, torch.Tensor):
        value = torch.view_as_real(value) if value.is_complex() else value
        yield (value.float() if value.is_floating_point() else value).to_dense().numpy(force=True)
    elif (array := np.asarray(value)).dtype.kind in "biuf":  # a number, an array or a picture
        yield array
