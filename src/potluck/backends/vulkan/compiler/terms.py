"""A term is element-wise work not yet launched: straight-line steps over strided views of one shape."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from potluck.backends.vulkan.compiler.dispatch import CODES
from potluck.backends.vulkan.compiler.views import Shape, View
from potluck.ir.sizes import Varying, VaryingFloat, marked_like

INPUT, FETCH, REDUCED, CONSTANT = (CODES[f"OP_{name}"] for name in ("INPUT", "FETCH", "REDUCED", "CONSTANT"))
_MAX_STEPS, _MAX_INPUTS = CODES["MAX_STEPS"], CODES["MAX_INPUTS"]


class Step(NamedTuple):
    op: int
    args: tuple[int, ...] = ()  # Earlier steps.
    word: int = 0
    whole: bool = False  # The arguments are integers.
    view: View | None = None  # What an INPUT reads, or what a FETCH's offset counts from.


class Term(NamedTuple):
    """Its value is its last step's, at every position of `space`, in row-major order.

    That order is all that ties it to a tensor's shape, so a reshape costs nothing until it must be undone.
    Every REDUCED step runs over `axes`. A `collapsed` term has one value for each row that those leave.
    """

    steps: tuple[Step, ...]
    space: Shape
    axes: tuple[int, ...] = ()
    collapsed: bool = False

    @staticmethod
    def load(view: View) -> "Term":
        return Term((Step(INPUT, (), 0, False, view),), view.shape)

    @staticmethod
    def constant(value: float, space: Shape) -> "Term":
        if isinstance(value, float):
            finite = abs(value) < 3.4028235677973366e38 or math.isnan(value)
            bits = struct.unpack("i", struct.pack("f", value if finite else value * math.inf))[0]
            return Term((Step(CONSTANT, word=Varying(bits) if type(value) is VaryingFloat else bits),), space)
        low = Step(CONSTANT, word=marked_like(value, value & 0xFFFFFFFF))
        high = () if -(1 << 31) <= value < 1 << 31 else (Step(CODES["OP_HIGH"], (0,), value >> 32),)
        return Term((low, *high), space)

    @property
    def shape(self) -> Shape:
        if not self.collapsed:
            return self.space
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.space))

    @property
    def views(self) -> list[View]:
        return [step.view for step in self.steps if step.view]

    @property
    def bare(self) -> View | None:
        """The view, if the term only reads one."""
        return self.steps[0].view if len(self.steps) == 1 else None

    @property
    def fits(self) -> bool:
        if len(self.steps) <= _MAX_INPUTS and not self.axes:
            return True
        reductions = [step.op for step in self.steps].count(REDUCED)
        return len(self.steps) <= _MAX_STEPS and len(self.views) <= _MAX_INPUTS and reductions <= 2

    def move(self, move: Callable[[View], View], space: Shape) -> "Term":
        steps = [
            Step(INPUT, (), 0, False, move(s.view)) if s.view and s.op == INPUT else s for s in self.steps
        ]
        return Term(tuple(steps), space, self.axes, self.collapsed)

    def reshape(self, shape: Shape) -> "Term | None":
        if shape == self.shape:
            return self
        if self.axes:
            return None
        steps = []
        for step in self.steps:
            if step.view and step.op == INPUT:
                view = step.view.reshape(shape)
                if view is None:
                    return None
                step = Step(INPUT, (), 0, False, view)
            steps.append(step)
        return Term(tuple(steps), shape)

    def conform(self, model: "Term") -> "Term | None":
        """This term over the same positions as `model`, which has as many values."""
        if self.axes:
            same = (self.space, self.axes, self.collapsed) == (model.space, model.axes, model.collapsed)
            return self if same else None
        term = self.reshape(model.shape)
        return (
            term.move(lambda view: view.expand(model.space), model.space)
            if term and model.collapsed
            else term
        )


def align(terms: Sequence[Term], shape: Shape) -> Sequence[Term] | None:
    """The terms over one space, if some space suits them all. `shape` is the one that they stand for."""
    if all([term.space == shape and not term.axes for term in terms]):
        return terms
    plain = Term((), shape)
    reducing = [term for term in terms if term.axes]
    for model in reducing[:1] or [plain, *(term for term in terms if term.space != shape)]:
        aligned = [conformed for term in terms if (conformed := term.conform(model))]
        if len(aligned) == len(terms):
            return aligned
    return None


def merge(terms: Sequence[Term]) -> tuple[Term, tuple[int, ...]]:
    """The steps of aligned terms, each once, and where each term's value is among them."""
    if len(terms) == 1:
        return terms[0], (len(terms[0].steps) - 1,)
    steps = list(terms[0].steps)
    results = [len(steps) - 1]
    for term in terms[1:]:
        moved: list[int] = []
        for step in term.steps:
            if step.args:
                step = Step(step.op, tuple([moved[arg] for arg in step.args]), *step[2:])
            if step not in steps:  # Programs are short, and comparing steps is quicker than hashing them.
                steps.append(step)
            moved.append(steps.index(step))
        results.append(moved[-1])
    model = next((term for term in terms if term.axes), terms[0])
    return Term(tuple(steps), model.space, model.axes, model.collapsed), tuple(results)


def apply(
    op: int, terms: Sequence[Term], word: int = 0, whole: bool = False, view: View | None = None
) -> Term:
    merged, args = merge(terms)
    return Term(
        (*merged.steps, Step(op, args, word, whole, view)), merged.space, merged.axes, merged.collapsed
    )


def offset(indices: Sequence[Term], strides: Shape) -> tuple[View, Term | None]:
    """The sum of aligned indices times strides: a part that is linear in the position, and the rest."""
    space = indices[0].space
    linear, rest = View(None, torch.int64, space, (0,) * len(space)), None
    for index, stride in zip(indices, strides, strict=True):
        view = index.bare
        if view and view.storage is None:
            summed = [own + stride * other for own, other in zip(linear.strides, view.strides, strict=True)]
            linear = linear.restride(space, summed, stride * view.offset)
            continue
        if stride != 1:
            index = apply(CODES["OP_MUL"], [index, Term.constant(stride, space)])
        rest = apply(CODES["OP_ADD"], [rest, index]) if rest else index
    return linear, rest
