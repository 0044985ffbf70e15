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


def _keeping_type(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = operation(*operands)
        return result if result is NotImplemented else Varying(result)

    return method


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "rfloordiv", "mod", "rmod", "neg"):
    setattr(Varying, f"__{_name}__", _keeping_type(getattr(int, f"__{_name}__")))
