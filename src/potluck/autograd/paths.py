"""Results of one call that were computed from each other, as a loss is from logits.

To torch's autograd a call is one step, so the gradient that it would give of the logits lacks what reaches
them inside the model. Parameters and inputs get all of theirs. So each such path gets an edge of its own,
which marks the gradient at its end as partial. Only the call itself may take one that is marked.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.errors import Error
from potluck.ir.ops import aten

PARTIAL = (
    "The gradient of one result of a wrapped model, as autograd.grad, a hook or retain_grad gives it, would "
    "miss what reaches it through another result, inside the model. Call the model's parts one by one, or "
    "potluck.unwrap it."
)


def linked(results: Sequence[Tensor], feeders: Mapping[int, Sequence[int]]) -> list[Tensor]:
    """`feeders` has, for a result's number, those that it was computed from. Earlier ones come first."""
    results = list(results)
    for number, earlier in feeders.items():
        results[number] = _After.apply(results[number], *(results[i] for i in earlier))
    return results


def outer_part(gradient: Tensor | None) -> Tensor | None:
    """What has reached a result from outside the model."""
    return gradient.outside if isinstance(gradient, _Partial) else gradient


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *earlier: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.earlier = [(each.shape, each.dtype) for each in earlier]
        return result.data  # Not a view, so that the caller may write to it.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None or torch_private.accumulates_everywhere():
            return gradient, *[None] * len(ctx.earlier)
        made: list[weakref.ref[Tensor]] = []

        def check() -> None:
            if any(each() is not None for each in made):  # The engine has kept it, to return it.
                raise Error(PARTIAL)

        torch_private.after_backward(check)
        return gradient, *(_Partial(shape, dtype, None, made) for shape, dtype in ctx.earlier)


class _Partial(Tensor):
    """It can only be added to, as the engine does where paths meet. `made` gets each that comes of it."""

    __torch_function__ = torch_private.no_torch_function
    outside: Tensor | None
    made: list[weakref.ref[Tensor]]

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, outside: Tensor | None, made: Any
    ) -> "_Partial":
        self = torch_private.wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.outside, self.made = outside, made
        made.append(weakref.ref(self))
        return self

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is not aten.add.Tensor or kwargs or not all(map(torch.is_tensor, args)):
            raise Error(PARTIAL)
        marked = next(each for each in args if isinstance(each, cls))
        terms = [term for term in map(outer_part, args) if term is not None]
        return cls(marked.shape, marked.dtype, sum(terms[1:], terms[0]) if terms else None, marked.made)
