"""A few numbers for each of some samples, by which a resumed run tells that it was given other data."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from potluck.training.randomness import preserved_randomness, reseed

_SAMPLES = 64
_TOLERANCE = 1e-3  # Data that is computed anew on another machine differs by rounding.

# A checksum of a sample's whole numbers and text, and a signature of its floats. None if it cannot be had.
Fingerprint = tuple[int, float] | None


def fingerprints(data: Any, seed: int) -> list[Fingerprint]:
    """Of evenly spaced samples. There are none for data that does not repeat itself under one seed."""
    count = min(len(data), _SAMPLES)
    indices = [place * (len(data) - 1) // max(count - 1, 1) for place in range(count)]
    with preserved_randomness():
        first, again = ([_fingerprint(data, index, seed) for index in indices] for _ in range(2))
    return first if first == again else []


def count_changed(theirs: list[Fingerprint], ours: list[Fingerprint]) -> int:
    pairs = [(a, b) for a, b in zip(theirs, ours, strict=False) if a and b]
    return sum(a[0] != b[0] or abs(a[1] - b[1]) > _TOLERANCE for a, b in pairs)


def _fingerprint(data: Any, index: int, seed: int) -> Fingerprint:
    reseed(seed, "fingerprint", index)
    checksum, signature = 0, 0.0
    try:
        for number, array in enumerate(_arrays(data[index])):
            if array.dtype.kind != "f":
                checksum = zlib.crc32(array.astype("<i8").tobytes(), checksum)
                continue
            values = array[np.isfinite(array)].astype(np.float64)
            if norm := math.sqrt(np.square(values).sum()):  # its size, and its part along a fixed direction
                signature += math.log(norm) + (values * np.cos(np.arange(len(values)) + number)).sum() / norm
    except Exception:  # A sample that cannot be read is reported by the step that needs it.
        return None
    return checksum, float(signature)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """The numbers and the text in a sample. Objects of other kinds are passed over."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, torch.Tensor):
        value = torch.view_as_real(value) if value.is_complex() else value
        yield (value.float() if value.is_floating_point() else value).to_dense().numpy(force=True)
    elif (array := np.asarray(value)).dtype.kind in "biuf":  # a number, an array or a picture
        yield array
