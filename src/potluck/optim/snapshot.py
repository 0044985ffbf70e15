"""What prepared launches rely on, checked at each step, since frameworks move tensors and replace state.

With many small tensors this check is most of a step's time, so it loops by `map`, which runs in C.
"""

from collections.abc import Callable, Sequence
from operator import getitem, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private

State = dict[str, Any]


class Snapshot:
    """`keys` names each parameter's two state tensors. No gradient or state tensor is kept alive."""

    def __init__(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[State],
        keys: Sequence[tuple[str, str]],
        every_state: dict[Tensor, State],
    ) -> None:
        self._params, self._states = params, states
        self._owners = [*every_state, *every_state.values()]
        self._keys = [first for first, _ in keys], [second for _, second in keys]
        self._addresses = self._read_addresses()
        self._same_layouts = layout_check([*params, *grads])
        self.steps: list[int] = list(map(itemgetter("step"), states))

    def holds(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], every_state: dict[Tensor, State]
    ) -> bool:
        try:
            return (
                _identical(params, self._params)
                and _identical([*every_state, *every_state.values()], self._owners)
                and self._same_layouts(*params, *grads)
                and self._addresses == self._read_addresses()
                and self.steps == list(map(itemgetter("step"), self._states))
            )
        except (KeyError, RuntimeError, TypeError):  # Foreign state. Preparing again raises a clear error.
            return False

    def count_step(self) -> None:
        self.steps = [step + 1 for step in self.steps]
        for state, step in zip(self._states, self.steps, strict=True):
            state["step"] = step

    def _read_addresses(self) -> list[int]:
        firsts, seconds = (map(getitem, self._states, keys) for keys in self._keys)
        return list(map(Tensor.data_ptr, [*self._params, *firsts, *seconds]))


def _identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that as many other tensors have these types, dtypes, devices, shapes and strides."""
    try:  # The compiler's guard is several times faster, but is no public part of torch.
        return torch_private.tensor_guard(tensors)
    except (AttributeError, TypeError):
        return plain_layout_check(tensors)


def plain_layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    def layouts(*tensors: Tensor) -> list[object]:
        return [
            (type(t), t.dtype, t.device, t.shape, t.layout == torch.strided and t.stride()) for t in tensors
        ]

    expected = layouts(*tensors)
    return lambda *others: layouts(*others) == expected
