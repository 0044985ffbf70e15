"""Element-wise operations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from potluck.backends.vulkan.compiler.nodes import (
    Node,
    Operand,
    arithmetic,
    compare,
    constant,
    real,
    require,
    where,
)
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.ir.ops import Value


def _simple(names: str, function: Callable[..., Node]) -> None:
    rule(names)(lambda out, *arguments: function(*arguments))


def _tensor(x: Operand) -> Node:
    return x if isinstance(x, Node) else constant(x, torch.float32 if isinstance(x, float) else torch.int64)


def _float(x: Operand) -> Node:
    return _tensor(x).to(torch.float32)


def _truth(x: Operand) -> Node:
    return _tensor(x).to(torch.bool)


def _logical(op: str, a: Node, b: Node) -> Node:
    return arithmetic(op, _truth(a), _truth(b)).retype(torch.bool)


def _sigmoid(x: Node) -> Node:
    return real("QUICK_INVERSE", 1.0 + real("EXP", -_float(x)))


def _clamp(x: Operand, low: Operand | None, high: Operand | None) -> Node:
    x = _tensor(x) if low is None else arithmetic("MAX", x, low)
    return x if high is None else arithmetic("MIN", x, high)


def _rounding(op: str) -> Callable[[Node], Node]:
    return lambda x: real(op, x) if x.is_float else x


def _comparison(op: str, swapped: bool) -> Callable[[Node, Operand], Node]:
    def compared(a: Node, b: Operand) -> Node:
        if a.is_float and not (isinstance(b, Node) and b.is_float and (b.shape or not a.shape)):
            b = _float(b).to(a.dtype)  # As torch does: a half is compared with the half nearest to 0.1.
        return compare(op, b, a) if swapped else compare(op, a, b)

    return compared


for _name in ["exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf"]:
    _simple(_name, partial(real, _name.upper()))
for _name in ["floor", "ceil", "trunc", "round"]:
    _simple(_name, _rounding(_name.upper()))
for _name, _op in {"eq": "EQ", "ne": "NE", "lt": "LT", "le": "LE", "gt": "LT", "ge": "LE"}.items():
    _simple(f"{_name}.Tensor {_name}.Scalar", _comparison(_op, swapped=_name[0] == "g"))
for _name in ["and", "or", "xor"]:
    _simple(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", partial(arithmetic, _name.upper()))
    _simple(f"logical_{_name}", partial(_logical, _name.upper()))

_simple("add.Tensor add.Scalar", lambda a, b, alpha: _tensor(a) + _tensor(b) * alpha)
_simple("sub.Tensor sub.Scalar", lambda a, b, alpha: _tensor(a) - _tensor(b) * alpha)
_simple("mul.Tensor mul.Scalar", lambda a, b: _tensor(a) * b)
_simple("div.Tensor div.Scalar", lambda a, b: real("DIV", a, b))
_simple("maximum", lambda a, b: arithmetic("MAX", a, b))
_simple("minimum", lambda a, b: arithmetic("MIN", a, b))
_simple("clamp clamp.Tensor hardtanh", _clamp)
_simple("where.self", where)
_simple("neg", lambda x: -x)
_simple("abs", lambda x: arithmetic("ABS", x))
_simple("sign", lambda x: (x > 0) - (x < 0))
_simple("reciprocal", lambda x: 1.0 / x)
_simple("logical_not", lambda x: compare("EQ", x, 0))
_simple("bitwise_not", lambda x: compare("EQ", x, 0) if x.dtype == torch.bool else -1 - x)
_simple("isnan", lambda x: compare("NE", x, x))
_simple("isinf", lambda x: compare("EQ", real("ABS", x), math.inf))
_simple("exp2", lambda x: real("POW", 2.0, x))
_simple("tan", lambda x: real("SIN", x) / real("COS", x))
_simple("relu", lambda x: arithmetic("MAX", x, 0))
_simple("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
_simple("sigmoid", _sigmoid)
_simple("silu", lambda x: x * _sigmoid(x))
_simple("elu", lambda x, alpha, scale, inner: where(x > 0, x, real("EXPM1", x * inner) * alpha) * scale)


@rule("gelu")
def gelu(out: Value, x: Node, approximate: str) -> Node:
    if approximate == "tanh":  # 0.5 * (1 + tanh(y)) is sigmoid(2 y).
        return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1.0 + real("ERF", x * math.sqrt(0.5)))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(out: Value, x: Operand, exponent: Operand) -> Node:
    if isinstance(x, Node) and not isinstance(exponent, Node):
        x = _float(x) if out.dtype.is_floating_point else x
        if exponent in (0.5, -0.5):
            return real("SQRT" if exponent > 0 else "RSQRT", x)
        if exponent in range(-4 * x.is_float, 9):
            product = math.prod([x] * abs(int(exponent)), start=1)
            return 1.0 / _tensor(product) if exponent < 0 else _tensor(product)
    require(out.dtype.is_floating_point)
    return real("POW", x, exponent)


@rule("fmod.Tensor fmod.Scalar")
def truncated_remainder(out: Value, a: Operand, b: Operand) -> Node:
    return real("FMOD", a, b) if out.dtype.is_floating_point else a - arithmetic("QUOTIENT", a, b) * b


def _overshoots(rest: Node, b: Operand) -> Node:
    """Whether truncating the quotient rounded it up."""
    return compare("NE", rest, 0) & compare("NE", rest < 0, _tensor(b) < 0)


@rule("remainder.Tensor remainder.Scalar")
def remainder(out: Value, a: Operand, b: Operand) -> Node:
    rest = truncated_remainder(out, a, b)
    return where(_overshoots(rest, b), rest + b, rest)


@rule("div.Tensor_mode div.Scalar_mode floor_divide")
def divide(out: Value, a: Operand, b: Operand, mode: str | None = "floor") -> Node:
    if mode is None:
        return real("DIV", a, b)
    if mode == "trunc":
        return (
            real("TRUNC", real("DIV", a, b)) if out.dtype.is_floating_point else arithmetic("QUOTIENT", a, b)
        )
    rest = truncated_remainder(out, a, b)
    if not out.dtype.is_floating_point:
        return arithmetic("QUOTIENT", a, b) - _overshoots(rest, b)
    return where(compare("EQ", b, 0), real("DIV", a, b), real("ROUND", (a - rest) / b) - _overshoots(rest, b))


@rule("_to_copy")
def cast(out: Value, x: Node, *_: Any) -> Node:
    return x.to(out.dtype)
