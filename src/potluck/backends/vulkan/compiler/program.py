"""A term and its destination, as the listing that linking.py puts into a shader."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from potluck.backends.vulkan.compiler.dispatch import (
    CODES,
    OUTPUT,
    TYPES,
    Dispatch,
    Instruction,
    Kernel,
    Listing,
    Operand,
    Sizes,
    inverse,
    operand_slot,
)
from potluck.backends.vulkan.compiler.terms import FETCH, INPUT, REDUCED, Term
from potluck.backends.vulkan.compiler.views import Shape, View, aligned_run, coalesce
from potluck.ir.sizes import Varying


@dataclass(eq=False)
class ShaderProgram:
    """Writes step `result` of a term to `output`, a view of the same space. A scatter adds step `target`."""

    term: Term
    output: View
    result: int
    target: int | None = None
    accumulate: bool = False
    piece_of: object = None

    def permute(self, order: Sequence[int]) -> "ShaderProgram":
        if list(order) == sorted(order):
            return self
        output = self.output.permute(order)
        steps, space, axes, collapsed = self.term.move(lambda view: view.permute(order), output.shape)
        term = Term(steps, space, tuple(map(order.index, axes)), collapsed)
        return ShaderProgram(term, output, self.result, self.target, self.accumulate, self.piece_of)

    @cached_property
    def strided(self) -> list[View]:
        """The inputs, then the output."""
        return [*(step.view for step in self.term.steps if step.view and step.op == INPUT), self.output]

    @cached_property
    def _walk(self) -> tuple[list[int], list[Shape], list[int]]:
        """The fewest axes, and for each of `strided`, its strides and the run that one access can take."""
        views = self.strided
        sizes, strides = coalesce(self.term.space, [view.strides for view in views])
        runs = [
            aligned_run(sizes[-1], [view.offset, *own[:-1]])
            if view.storage and view.dtype.itemsize <= 4 and own[-1] == 1
            else 1
            for view, own in zip(views, strides, strict=True)
        ]
        if self.target is not None or self.term.collapsed:
            runs[-1] = 1
        return sizes, strides, runs

    def width(self, row: int, by_chance: bool) -> int:
        """The neighbours that one thread takes together, in a kernel whose results come in rows of `row`.

        If it is only `by_chance` that 4 divides the rows or not, the kernel gets both widths, and the answer
        is `Varying`.
        """
        sizes, _, runs = self._walk
        width = 1 if (sizes[-1] | row) & 3 else 4
        if not by_chance:
            return width
        varying = [run for run in runs if type(run) is Varying]
        if not varying and max(runs) < 4:  # Nothing could move four at a time.
            return 1
        return Varying(width if min(varying, default=4) >= 4 else 1)

    def launch(
        self,
        shader: str,
        constants: Mapping[str, float],
        sizes: Mapping[str, int],
        operands: Sequence[View] = (),
        *,
        threads: int,
        width: int,
        groups: int,
        count: int,
        flops: int = 0,
    ) -> Dispatch:
        """A dispatch of a shader that ends in this program.

        `constants`, `sizes` and `operands` are the shader's own. It declares the `sizes` with SIZE.
        """
        slots = dict(enumerate(self.strided[:-1]))
        steps, inputs, passes = [], itertools.count(), itertools.count()
        for op, args, word, whole, view in self.term.steps:
            if op in (INPUT, REDUCED):
                word = next(inputs if op == INPUT else passes)
            elif op == FETCH and view:
                word = len(slots) | TYPES[view.dtype] << 3
                slots[len(slots)] = view
            steps.append((op, args, word, whole))
        slots[OUTPUT] = self.output
        slots.update((operand_slot(index), view) for index, view in enumerate(operands))

        codes = Sizes(slots)
        own = codes.constants({"WIDTH": width, **sizes})
        space, strides, runs = self._walk
        both = type(width) is Varying
        layouts = [
            Operand(
                TYPES[view.dtype] if view.storage else CODES["POSITION"],
                tuple([codes.code(stride) if stride else 0 for stride in reversed(jumps)]),
                (run >= 4 or type(run) is Varying) if both else (run >= 4 and width == 4),
            )
            for view, jumps, run in zip(self.strided, strides, runs, strict=True)
        ]
        inner = space[:0:-1]
        listing = Listing(
            tuple(map(codes.code, inner)),
            tuple([codes.code(inverse(size)) if type(size) is Varying else 0 for size in inner]),
            tuple(layouts[:-1]),
            layouts[-1],
            tuple([Instruction(op, args, codes.code(word), whole) for op, args, word, whole in steps]),
            (1, 4) if both else (width,),
            self.term.collapsed,
            self.result,
            self.target,
            self.accumulate,
        )
        kernel = Kernel(shader, threads, (*own, *constants.items()), listing)
        return Dispatch(kernel, slots, groups, count, self.piece_of, codes.table, codes.pushed, flops)
