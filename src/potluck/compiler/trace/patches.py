"""What Python code can do to sizes and tensors without an operation, so that the tape would not see it.

While a trace runs, torch's classes are changed so that each of these does what it does on real tensors, or
raises.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.compiler.trace.draws import Draws
from potluck.compiler.trace.tape import Untraceable

_KNOW_SYMBOLS = ("torch.", "potluck.", "sympy.", "logging.")


@contextlib.contextmanager
def patched() -> Iterator[None]:
    tracer, data = threading.get_ident(), Tensor.data

    def set_data(tensor: Tensor, new: Tensor) -> None:
        if threading.get_ident() != tracer:
            data.__set__(tensor, new)  # type: ignore[attr-defined]
        elif new is not tensor:  # `module.to` assigns each parameter to itself, if it is there already.
            raise Untraceable("it assigns to a tensor's .data, where it could use .data.copy_")

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(Tensor, "data", property(data.__get__, set_data)))  # type: ignore[attr-defined]
        stack.enter_context(_passing_for(torch.SymInt, int))
        stack.enter_context(_passing_for(torch.SymFloat, float))
        stack.enter_context(replaced(*torch_private.causal_mask_detector, _said_to_be_causal))
        yield


def _said_to_be_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch's transformers read a mask's values to see whether they may skip it. Applying it is the same."""
    return is_causal is True


@contextlib.contextmanager
def rewinding(draws: Draws) -> Iterator[None]:
    """Restoring torch's generator restores `draws` too. That is how checkpointing repeats dropout's masks."""
    get, put = torch.get_rng_state, torch.set_rng_state
    counts: dict[int, tuple[Tensor, int]] = {}  # By the id of a state, which is held so that the id lasts.
    tracer = threading.get_ident()

    def get_state() -> Tensor:
        state = get()
        if threading.get_ident() == tracer:
            counts[id(state)] = state, draws.count
        return state

    def set_state(state: Tensor) -> None:
        put(state)
        _, draws.count = counts.get(id(state), (state, draws.count))

    with replaced(torch, "get_rng_state", get_state), replaced(torch, "set_rng_state", set_state):
        yield


@contextlib.contextmanager
def _passing_for(symbolic: type, plain: type) -> Iterator[None]:
    """To the model, a size is an `int` for `isinstance`, and prints as its number, which fixes it."""
    own_repr: Any = symbolic.__repr__

    def attribute(size: Any, name: str) -> Any:
        return plain if name == "__class__" and _model_asks() else object.__getattribute__(size, name)

    def text(size: Any) -> str:
        return repr(plain(size)) if _model_asks() else own_repr(size)

    with replaced(symbolic, "__getattribute__", attribute), replaced(symbolic, "__repr__", text):
        yield


def _model_asks() -> bool:
    """Whether the caller's caller knows nothing of symbols."""
    return not f"{sys._getframe(2).f_globals.get('__name__')}.".startswith(_KNOW_SYMBOLS)


@contextlib.contextmanager
def replaced(owner: object, name: str, new: Any) -> Iterator[None]:
    old = vars(owner).get(name)
    setattr(owner, name, new)
    try:
        yield
    finally:
        delattr(owner, name) if old is None else setattr(owner, name, old)
