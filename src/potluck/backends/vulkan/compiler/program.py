"""A term and its destination, as the listing that linking.py puts into a shader."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from potluck.backends.vulkan.compiler.dispatch import (
    CODES,
    TYPES,
    Dispatch,
    Instruction,
    Kernel,
    Listing,
    Operand,
)
from potluck.backends.vulkan.compiler.terms import FETCH, INPUT, REDUCED, Term
from potluck.backends.vulkan.compiler.views import View, coalesce

_OUTPUT = CODES["OUTPUT"]


@dataclass(frozen=True)
class Program:
    """Writes step `result` of a term to `output`, a view of the same space. A scatter adds step `target`."""

    term: Term
    output: View
    result: int
    target: int | None = None
    accumulate: bool = False
    piece_of: object = None

    @property
    def numel(self) -> int:
        return math.prod(self.term.space)

    def permute(self, order: Sequence[int]) -> "Program":
        output = self.output.permute(order)
        term = self.term.move(lambda view: view.permute(order), output.shape)
        return replace(self, term=replace(term, axes=tuple(map(order.index, term.axes))), output=output)

    @property
    def strided(self) -> list[View]:
        """The inputs, then the output."""
        return [*(step.view for step in self.term.steps if step.view and step.op == INPUT), self.output]

    def width(self, run: int) -> int:
        """The neighbours that one thread takes together, in a kernel whose results come in runs of `run`."""
        sizes, _ = coalesce(self.term.space, [view.strides for view in self.strided])
        return 4 if sizes[-1] % 4 == 0 and run % 4 == 0 else 1

    def launch(
        self,
        shader: str,
        constants: Mapping[str, float],
        operands: Sequence[View] = (),
        *,
        threads: int,
        width: int,
        groups: int,
        count: int,
    ) -> Dispatch:
        """A dispatch of a shader that ends in this program. `operands` are the shader's own."""
        views = self.strided
        sizes, strides = coalesce(self.term.space, [view.strides for view in views])
        slots = dict(zip([*range(len(views) - 1), _OUTPUT], views, strict=True))
        layouts = []
        for (slot, view), own in zip(slots.items(), strides, strict=True):
            whole_runs = slot != _OUTPUT or (self.target is None and not self.term.collapsed)
            aligned = view.storage and view.dtype.itemsize <= 4 and view.restride(sizes, own).run(-1) >= 4
            kind = TYPES[view.dtype] if view.storage else CODES["POSITION"]
            layouts.append(Operand(kind, tuple(own[::-1]), bool(width == 4 and aligned and whole_runs)))

        steps, inputs, passes = [], itertools.count(), itertools.count()
        for step in self.term.steps:
            word = step.word
            if step.op in (INPUT, REDUCED):
                word = next(inputs if step.op == INPUT else passes)
            elif step.op == FETCH and step.view:
                word = len(slots) - 1 | TYPES[step.view.dtype] << 3
                slots[len(slots) - 1] = step.view
            steps.append(Instruction(step.op, step.args, word, step.whole))

        destination = self.term.collapsed, self.result, self.target, self.accumulate
        listing = Listing(
            tuple(sizes[:0:-1]), tuple(layouts[:-1]), layouts[-1], tuple(steps), width, *destination
        )
        slots |= dict(enumerate(operands, CODES["OPERANDS"]))
        kernel = Kernel(shader, threads, (("WIDTH", width), *constants.items()), listing)
        return Dispatch(kernel, slots, groups, count, self.piece_of)
