"""Sizes that change from call to call, such as a batch's size and a sequence's length."""

from collections.abc import Callable
from typing import Any


class Varying(int):
    """A size of this call that the next call may change. Arithmetic on it gives another.

    It equals the plain integer, and results never depend on the difference. A backend that compiles kernels
    keeps such a number out of their code, so that a new length needs no new kernel.

    >>> type(Varying(7) * 64 + 1).__name__, Varying(7) == 7
    ('Varying', True)
    """

    __slots__ = ()

    def __neg__(self) -> int:
        return self * -1


class VaryingFloat(float):
    """A float that is computed from a `Varying`, such as the 1 / n of a mean.

    >>> type(1 / Varying(8) * 3).__name__
    'VaryingFloat'
    """

    __slots__ = ()


def marked_like(model: int, number: int) -> int:
    """The number, as a `Varying` if `model` is one. `max`, `range` and bit operations lose the mark."""
    return Varying(number) if type(model) is Varying else number


def _keeping_mark(name: str, base: type) -> Callable[[Any, Any], Any]:
    own, of_floats = getattr(base, name), getattr(float, name)

    def method(self: Any, other: Any) -> Any:
        result = own(self, other)
        if type(result) is int:
            return Varying(result)
        if result is NotImplemented and isinstance(other, float):
            result = of_floats(float(self), other)
        return result if result is NotImplemented else VaryingFloat(result)

    return method


for _marked, _base in ((Varying, int), (VaryingFloat, float)):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        for _method in (f"__{_name}__", f"__r{_name}__"):
            setattr(_marked, _method, _keeping_mark(_method, _base))
