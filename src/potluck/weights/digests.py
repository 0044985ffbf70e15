"""Digests of weights. Every byte counts, but those of a file are read only once while it stays as it is."""

import hashlib
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.storage.cache import Cache
from potluck.weights.mappings import Mappings
from potluck.weights.quantized import QuantizedTensor

_PIECE = 1 << 22  # Bytes.
_SETTLED_NS = 2 * 10**9  # The coarsest clock of a file system. Within one tick, a file can change unseen.


def digest(weights: Sequence[Tensor], mappings: Mappings) -> str:
    """SHA-256 of the numbers in row-major order, one tensor after another, or of a quantized one's blocks."""
    tensors = [weight.blocks if isinstance(weight, QuantizedTensor) else weight for weight in weights]
    places = [_place(tensor, mappings) for tensor in tensors]
    if not any(places):
        return _sha256(tensors)
    key = repr([place or _sha256([tensor]) for place, tensor in zip(places, tensors, strict=True)]).encode()
    cache = Cache("digests")
    if (known := cache.read(key)) is None:
        cache.write(key, known := _sha256(tensors).encode())
    return known.decode()


def _place(tensor: Tensor, mappings: Mappings) -> object:
    """All that decides a mapped tensor's bytes, or None for any other tensor."""
    where = mappings.find(tensor)
    if where is None or time.time_ns() - where.file.changed_ns < _SETTLED_NS:
        return None
    if tensor.is_contiguous():  # The same bytes have one digest, whatever they are viewed as.
        return where.file, where.start + tensor.storage_offset() * tensor.itemsize, tensor.nbytes
    return where, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _sha256(tensors: Sequence[Tensor]) -> str:
    sha256 = hashlib.sha256()
    for tensor in tensors:
        rows = torch.atleast_1d(tensor.detach().to_dense())
        for piece in rows.split(max(1, _PIECE * len(rows) // max(1, rows.nbytes))):
            # Always a copy: handing memory to NumPy would end its sharing with the caller's model.
            own = piece.to("cpu", memory_format=torch.contiguous_format, copy=True)
            sha256.update(own.view(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()
