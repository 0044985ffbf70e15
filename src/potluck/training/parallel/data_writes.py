"""Writes through a tensor's `.data`, which torch does not count in the tensor's version.

Comparing all values in every step would be slow. So while several workers train, `Tensor.data` is a property
that tells of its use, and only the tensors on which it is used are copied and compared.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private

_OPEN: list["DataWrites"] = []
_OPENING = threading.Lock()
_PLAIN: Any = Tensor.data


class DataWrites:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors if tensor.layout == torch.strided}
        self._copies: dict[int, tuple[int, Tensor]] = {}  # by id: the version and values at the first use
        self.watching = False
        if self._tensors:
            with _OPENING:
                _OPEN.append(self)
                Tensor.data = property(_get, _set)  # type: ignore[assignment]

    def begin(self) -> None:
        self._copies, self.watching = {}, True

    def end(self) -> None:
        """Raise the version of each tensor that was written since `begin`. Autograd must be done with it."""
        self.watching = False
        for key, (_, values) in self._copies.items():
            if not torch.equal(self._tensors[key], values):
                torch.autograd.graph.increment_version(self._tensors[key])

    def values_at(self, tensor: Tensor, version: int) -> Tensor | None:
        """What the tensor held at that version, if it was copied then."""
        copied, values = self._copies.get(id(tensor), (None, None))
        return values if copied == version else None

    def note_use(self, tensor: Tensor) -> None:
        if self.watching and id(tensor) in self._tensors and id(tensor) not in self._copies:
            self._copies[id(tensor)] = torch_private.version(tensor), tensor.detach().clone()

    def close(self) -> None:
        with _OPENING:
            if self in _OPEN:
                _OPEN.remove(self)
                if not _OPEN and "data" in vars(Tensor):
                    del Tensor.data


def _get(tensor: Tensor) -> Tensor:
    _note_use(tensor)
    return _PLAIN.__get__(tensor)


def _set(tensor: Tensor, new: Tensor) -> None:
    _note_use(tensor)
    _PLAIN.__set__(tensor, new)


def _note_use(tensor: Tensor) -> None:
    for writes in tuple(_OPEN):
        writes.note_use(tensor)
