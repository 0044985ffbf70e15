"""The few primitives that ATen operations are rewritten into, with operators to write that as mathematics.

Arithmetic broadcasts, and works in fp32 or int64 whatever the dtypes. A node's dtype is how it is stored.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from potluck.backends.vulkan.compiler.dispatch import CODES, TYPES, ceil_div
from potluck.backends.vulkan.compiler.views import Shape, View, count_of, dense_strides
from potluck.ir.sizes import Varying, VaryingFloat, marked_like

_serials = itertools.count()
_MAX_RANK = CODES["MAX_RANK"]
_STEPS = {name[3:]: code for name, code in CODES.items() if name.startswith("OP_")}


class Unsupported(Exception):
    """The operation has no Vulkan form with these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Node:
    """One primitive, which never changes. `fusion.py` has a method for each `kind`, which says what `detail`
    holds.
    """

    __slots__ = ("args", "count", "detail", "dtype", "is_float", "kind", "serial", "shape")

    def __init__(
        self, kind: str, args: Sequence["Node"], shape: Shape, count: int, dtype: torch.dtype, detail: Any
    ) -> None:
        self.kind, self.args, self.shape, self.dtype, self.detail = kind, args, shape, dtype, detail
        self.count = count  # `numel` as a plain integer.
        self.is_float = dtype.is_floating_point
        self.serial = next(_serials)  # Program order, which writes depend on.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: "Operand") -> "Node":
        return arithmetic("ADD", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return arithmetic("SUB", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return arithmetic("SUB", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        if self.is_float and other == 0:  # Lavapipe takes infinity times a constant 0 for 0.
            return where(real("ABS", self) < math.inf, 0.0, math.nan)
        return self if isinstance(other, int) and other == 1 else arithmetic("MUL", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return real("DIV", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return real("DIV", other, self)

    def __neg__(self) -> "Node":
        return arithmetic("NEG", self)

    def __lt__(self, other: "Operand") -> "Node":
        return compare("LT", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return compare("LT", other, self)

    def __and__(self, other: "Operand") -> "Node":
        return arithmetic("AND", self, other).retype(self.dtype)

    __radd__, __rmul__ = __add__, __mul__

    def retype(self, dtype: torch.dtype) -> "Node":
        """The same values, to be stored as another dtype of the same kind."""
        return self if dtype == self.dtype else node("retype", [self], self.shape, dtype)

    def to(self, dtype: torch.dtype, *, rounded: bool = True) -> "Node":
        """torch's cast. Unless `rounded`, a float keeps its extra precision until it is stored."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return compare("NE", self, 0)
        x = self
        if x.is_float != dtype.is_floating_point:
            x = step("CONVERT", [x], torch.int64 if x.is_float else torch.float32)
        wider = dtype in (torch.float32, torch.int64) or x.dtype == torch.bool
        if wider or (x.is_float and not rounded):
            return x.retype(dtype)
        return step("NARROW", [x], dtype, TYPES[dtype])

    def reshape(self, shape: Sequence[int]) -> "Node":
        return self if tuple(shape) == self.shape else node("reshape", [self], shape, self.dtype)

    def expand(self, shape: Sequence[int]) -> "Node":
        if (shape := tuple(shape)) == self.shape:
            return self
        if self.kind == "constant":
            return node("constant", (), shape, self.dtype, self.detail)
        if count_of(shape) == self.count:
            return self.reshape(shape)
        return node("expand", [self], shape, self.dtype)

    def permute(self, order: Sequence[int]) -> "Node":
        if list(order) == sorted(order):
            return self
        return self._move([self.shape[axis] for axis in order], lambda view: view.permute(order))

    def swap(self, first: int, second: int) -> "Node":
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "Node":
        if (size, step) == (self.shape[axis], 1):
            return self
        return self._move(resized(self.shape, axis, size), lambda view: view.slice(axis, start, size, step))

    def _move(self, shape: Sequence[int], move: Callable[[View], View]) -> "Node":
        return node("move", [self], shape, self.dtype, move)


Operand = Node | float


def node(
    kind: str, args: Sequence[Node], shape: Sequence[int], dtype: torch.dtype, detail: Any = None
) -> Node:
    count = count_of(shape := tuple(shape))
    if dtype not in TYPES or count >= 1 << 31 or len(shape) - shape.count(1) - shape.count(0) > _MAX_RANK:
        raise Unsupported
    if not count:  # Nothing reads an empty tensor, so nothing needs to compute one.
        return Node("constant", (), shape, 0, dtype, 0)
    return Node(kind, args, shape, count, dtype, detail)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with one axis replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) == 1:
        return distinct.pop()
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(max(sizes) if min(sizes) else 0 for sizes in columns)[::-1]


def constant(value: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Node:
    require(isinstance(value, int | float) and (dtype.is_floating_point or math.isfinite(value)))
    exact = bool(value) if dtype == torch.bool else value
    number = float(exact) if dtype.is_floating_point else int(exact)
    if type(value) in (Varying, VaryingFloat):
        number = VaryingFloat(number) if dtype.is_floating_point else Varying(number)
    return node("constant", [], shape, dtype, number)


def position(shape: Shape, strides: Sequence[int] | None = None, offset: int = 0) -> Node:
    """Each element's coordinates times `strides`, plus `offset`: by default, its place in row-major order."""
    view = View(None, torch.int64, shape, (), offset).restride(
        shape, dense_strides(shape) if strides is None else strides
    )
    return node("position", [], shape, torch.int64, view)


def coordinate(shape: Shape, axis: int) -> Node:
    return position(shape, [int(index == axis % len(shape)) for index in range(len(shape))])


def step(op: str, args: Sequence[Node], dtype: torch.dtype, word: int = 0) -> Node:
    """One step of a program: `OP_` and `op` name it in codes.glsl."""
    shape = broadcast(*[arg.shape for arg in args])
    return node("step", [arg.expand(shape) for arg in args], shape, dtype, (_STEPS[op], word))


def _alike(operands: Sequence[Operand], floats: bool = False) -> tuple[list[Node], torch.dtype]:
    for x in operands:
        floats = floats or (x.is_float if isinstance(x, Node) else isinstance(x, float))
    dtype = torch.float32 if floats else torch.int64
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    return [x if x.is_float == floats else x.to(dtype) for x in nodes], dtype


def arithmetic(op: str, *operands: Operand) -> Node:
    return step(op, *_alike(operands))


def real(op: str, *operands: Operand) -> Node:
    return step(op, *_alike(operands, floats=True))


def compare(op: str, left: Operand, right: Operand) -> Node:
    return step(op, _alike([left, right])[0], torch.bool)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    choices, dtype = _alike([yes, no])
    return step("WHERE", [condition, *choices], dtype)


def checked(index: Node, size: int, *, negative: bool) -> Node:
    """An index that is safe to use, after reporting any that is out of range."""
    require(size > 0 and index.dtype in (torch.int64, torch.int32))
    return step("WRAP" if negative else "CHECK", [index], torch.int64, size)


def gather(source: Node, indices: Sequence[Node]) -> Node:
    """`source[indices]`, with one index for each axis, all in range."""
    shape = broadcast(*(index.shape for index in indices))
    return node("gather", [source, *(index.expand(shape) for index in indices)], shape, source.dtype)


def scatter(
    base: Node, indices: Sequence[Node], values: Node, *, add: bool = False, in_place: bool = False
) -> Node:
    """`base` after `base[indices] = values`, or `+=`."""
    shape = broadcast(values.shape, *(index.shape for index in indices))
    if 0 in shape:
        return base
    if add and base.dtype != torch.float32:  # Only 32-bit floats are added atomically.
        require(base.is_float and not in_place)
        return scatter(base.retype(torch.float32), indices, values, add=True).retype(base.dtype)
    args = [
        base,
        values.to(base.dtype, rounded=False).expand(shape),
        *(index.expand(shape) for index in indices),
    ]
    return node("update" if in_place else "scatter", args, base.shape, base.dtype, add)


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    pieces = [piece for piece in pieces if piece.count]
    first = pieces[0]
    shape = resized(first.shape, axis, sum(piece.shape[axis] for piece in pieces))
    if len(pieces) == 2 and first.shape == pieces[1].shape and sum(size > 1 for size in shape) < _MAX_RANK:
        # Two halves are a choice along a new axis, which fuses: rotary embeddings are made of these.
        one, two = (resized(shape, axis, n, first.shape[axis]) for n in (1, 2))
        return (
            where(coordinate(two, axis), pieces[1].reshape(one), first.reshape(one))
            .retype(first.dtype)
            .reshape(shape)
        )
    return first if len(pieces) == 1 else node("concatenate", pieces, shape, first.dtype, axis)


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """ADD, MUL, MAX or MIN over some axes, which stay with size 1."""
    axes = sorted({axis % x.rank for axis in axes if x.shape and x.shape[axis] != 1})
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dtype = torch.float32 if x.is_float else torch.int64
    if not axes:
        return x.retype(dtype)
    if not x.count:
        return constant(op == "MUL", dtype, shape)
    rows, length = math.prod(shape), math.prod([x.shape[axis] for axis in axes])
    across = math.prod(x.shape[axes[-1] + 1 :]) >= 32
    part = 128 if across else 4096
    # Sums over a batch, such as a bias's gradient, are in parts whatever its size, so that one kernel serves.
    long = length >= 8 * part or (across and type(length) is Varying and type(rows) is not Varying)
    if not long or rows >= (16384 if across else 256):
        return node("reduce", [x], shape, dtype, (_STEPS[op], tuple(axes)))
    # A few long rows would leave most of the device idle, so they are reduced in parts first.
    parts = marked_like(length, max(ceil_div(length, part), 2))
    partial = node("reduce_parts", [x], (rows, parts), dtype, (_STEPS[op], tuple(axes), part))
    return node("reduce", [partial], (rows, 1), dtype, (_STEPS[op], (1,))).reshape(shape)
