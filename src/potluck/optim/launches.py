"""A step's tensors, sorted into kernel launches that can be reused for as long as no tensor moves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck.optim.kernels import reference
from potluck.optim.kernels.choice import Kernel, Launch
from potluck.optim.noise import salt
from potluck.optim.ranges import read_range, write_range
from potluck.optim.state import KEYS, form_of, ranges, state_range
from potluck.optim.work import Piece, Rule

_STAGED_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 22}  # elements


class Entry(NamedTuple):
    """A parameter that has a gradient."""

    param: Tensor
    state: dict[str, Any]
    position: int
    codes: str  # its group's format
    rule: int


class _Batch(NamedTuple):
    """What the tensors of one launch have in common."""

    kernel: Kernel
    device: torch.device
    dtype: torch.dtype
    codes: str


class Launches:
    """Keeps addresses, but no gradient and no state tensor, so that it holds no memory alive.

    Tensors that are not contiguous, or have no kernel, are "staged": updated in short contiguous pieces.
    """

    def __init__(
        self, entries: Sequence[Entry], grads: Sequence[Tensor], choose: Callable[[Tensor, Tensor], Kernel]
    ) -> None:
        self._entries = entries
        self._staged: dict[_Batch, list[int]] = defaultdict(list)
        direct: dict[_Batch, list[int]] = defaultdict(list)
        seen = set()
        for index, (entry, grad) in enumerate(zip(entries, grads, strict=True)):
            param = entry.param
            if param.numel() == 0 or id(param) in seen:
                continue
            seen.add(id(param))
            batch = _Batch(choose(param, grad), param.device, param.dtype, entry.codes)
            in_place = batch.kernel.prepare and param.is_contiguous() and grad.is_contiguous()
            (direct if in_place else self._staged)[batch].append(index)
        self._launches: list[tuple[Launch, list[int]]] = [
            (batch.kernel.prepare([_whole(entries[i], grads[i]) for i in indices], batch.codes), indices)
            for batch, indices in direct.items()
            if batch.kernel.prepare
        ]

    def run(self, grads: Sequence[Tensor], rules: Sequence[Rule]) -> None:
        for launch, indices in self._launches:
            own = grads if len(indices) == len(grads) else map(grads.__getitem__, indices)
            launch(list(map(Tensor.data_ptr, own)), rules)
        for batch, indices in self._staged.items():
            for held in self._stage(indices, grads, _STAGED_AT_ONCE.get(batch.device.type, 0)):
                pieces = [piece for piece, _, _ in held]
                if batch.kernel.prepare:
                    batch.kernel.prepare(pieces, batch.codes)([p.grad.data_ptr() for p in pieces], rules)
                else:
                    for piece in pieces:
                        reference.update(piece, rules[piece.rule])
                for piece, param, start in held:
                    write_range(param, start, piece.param)

    def _stage(
        self, indices: Sequence[int], grads: Sequence[Tensor], enough: int
    ) -> Iterator[list[tuple[Piece, Tensor, int]]]:
        """Short contiguous pieces, a few at a time, each with the parameter and offset that it came from."""
        held, size = [], 0
        for index in indices:
            param, state, position, codes, rule = self._entries[index]
            form = form_of(param, codes)
            for start, stop in ranges(param):
                values, grad = read_range(param, start, stop), read_range(grads[index], start, stop)
                first, second = state_range(state, form, start, stop)
                held.append(
                    (Piece(values, grad, first, second, form, salt(position, start), rule), param, start)
                )
                size += stop - start
                if size >= enough:
                    yield held
                    held, size = [], 0
        if held:
            yield held


def _whole(entry: Entry, grad: Tensor) -> Piece:
    form = form_of(entry.param, entry.codes)
    first, second = (entry.state[key] for key in KEYS[form])
    return Piece(entry.param, grad, first, second, form, salt(entry.position), entry.rule)
