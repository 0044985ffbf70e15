"""A term and its destination, as the specialization constants that shaders/program.glsl interprets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from potluck.backends.vulkan.dispatch import CODES, TYPES, Dispatch, Kernel
from potluck.backends.vulkan.terms import FETCH, INPUT, REDUCED, Term
from potluck.backends.vulkan.views import View, coalesce

_OUTPUT, _MAX_RANK = CODES["OUTPUT"], CODES["MAX_RANK"]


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
        table = [0] * CODES["FIRST_STEP"]
        table[: len(sizes) - 1] = sizes[:0:-1]
        for (slot, view), own in zip(slots.items(), strides, strict=True):
            whole_runs = slot != _OUTPUT or (self.target is None and not self.accumulate and not self.term.collapsed)
            aligned = view.storage and view.dtype.itemsize <= 4 and view.restride(sizes, own).run(-1) >= 4
            at = CODES["FIRST_OPERAND"] + slot * CODES["OPERAND_WORDS"]
            table[at : at + len(own)] = own[::-1]
            table[at + _MAX_RANK] = TYPES[view.dtype] if view.storage else CODES["POSITION"]
            table[at + _MAX_RANK + 1] = int(bool(width == 4 and aligned and whole_runs))

        inputs, passes = 0, 0
        for step in self.term.steps:
            word = step.word
            if step.op == INPUT:
                word, inputs = inputs, inputs + 1
            elif step.op == FETCH and step.view:
                word = len(slots) - 1 | TYPES[step.view.dtype] << 3
                slots[len(slots) - 1] = step.view
            elif step.op == REDUCED:
                word, passes = passes | word << 1, passes + 1
            table += [step.op | step.whole << 6 | sum(arg << 8 * i for i, arg in enumerate(step.args, 1)), word]

        write = "WRITE_ACCUMULATE" if self.accumulate else "WRITE_PLAIN" if self.target is None else "WRITE_SCATTER"
        used = sum({1 << step.op for step in self.term.steps})
        common = {
            "USED_LOW": used & 0xFFFFFFFF,
            "USED_HIGH": used >> 32,
            "RANK": len(sizes),
            "INPUTS": inputs,
            "STEPS": len(self.term.steps),
            "WIDTH": width,
            "RESULT": self.result,
            "WRITE": CODES[write],
            "TARGET": self.target or 0,
        }
        slots |= dict(enumerate(operands, CODES["OPERANDS"]))
        kernel = Kernel(shader, threads, (*common.items(), *constants.items()), tuple(table))
        return Dispatch(kernel, slots, groups, count, self.piece_of)
