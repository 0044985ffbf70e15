"""Put a program into a shader, as calls to the functions of shaders/program.glsl."""

from collections.abc import Sequence

from potluck.backends.vulkan.compiler.dispatch import CODES, Kernel, Listing, Operand, varies
from potluck.backends.vulkan.compiler.terms import INPUT, REDUCED
from potluck.backends.vulkan.runtime.spirv_module import (
    ADD,
    DIVIDE,
    MULTIPLY,
    REMAINDER,
    SUBTRACT,
    Patch,
    shipped,
)

_STEP_FUNCTIONS = {code: f"step_{name[3:]}" for name, code in CODES.items() if name.startswith("OP_")}


def link(kernel: Kernel) -> bytes:
    """The kernel's SPIR-V, which still has its specialization constants."""
    patch, listing = Patch(shipped(kernel.shader)), kernel.listing
    if listing is None:
        return patch.code()
    reductions = [i for i, step in enumerate(listing.steps) if step.op == REDUCED]
    for width in listing.widths:
        for name, last in zip(["first_pass", "second_pass"], reductions, strict=False):
            for values in _Body(patch, listing, name, width).evaluate(last):
                patch.call(f"{name}_add", values[listing.steps[last].args[0]])
    for width in (1,) if listing.collapsed else listing.widths:
        body = _Body(patch, listing, "finish", width)
        body.write(body.evaluate(len(listing.steps)))
    return patch.code()


class _Body:
    """A function of the row-major index of `width` neighbours, and perhaps of the kernel's results there."""

    def __init__(self, patch: Patch, listing: Listing, name: str, width: int) -> None:
        self.patch, self.listing, self.width = patch, listing, width
        index, *self.given = patch.enter(f"{name}_wide" if width == 4 else f"{name}_narrow")
        self.position = []  # Innermost first.
        for code, inverse in zip(listing.sizes, listing.inverses, strict=True):
            size = self.size(code)
            if varies(code):
                outer = patch.call("divided", index, size, self.size(inverse))
                self.position.append(patch.compute(SUBTRACT, index, patch.compute(MULTIPLY, outer, size)))
            else:
                outer = patch.compute(DIVIDE, index, size)
                self.position.append(patch.compute(REMAINDER, index, size))
            index = outer
        self.position.append(index)

    def size(self, code: int) -> int:
        number = self.patch.number(code)
        return self.patch.call("size_from", number) if varies(code) else number

    def offsets(self, operand: Operand, lanes: int) -> list[int]:
        patch, offsets = self.patch, [self.patch.number(0)]
        strides = list(map(self.size, operand.strides))
        for coordinate, code, stride in zip(self.position, operand.strides, strides, strict=True):
            if code:
                offsets[0] = patch.compute(ADD, offsets[0], patch.compute(MULTIPLY, coordinate, stride))
        while len(offsets) < lanes:
            offsets.append(patch.compute(ADD, offsets[-1], strides[0]))
        return offsets

    def read(self, slot: int) -> list[int]:
        patch, operand = self.patch, self.listing.inputs[slot]
        place, kind = patch.number(slot), patch.number(operand.type)
        if operand.wide and self.width == 4:
            bits = patch.call("read_four", place, kind, *self.offsets(operand, 1))
            return [patch.call("take_read", bits, kind, patch.number(lane)) for lane in range(4)]
        if operand.strides[0] == 0:
            return [patch.call("read_one", place, kind, *self.offsets(operand, 1))] * self.width
        return [patch.call("read_one", place, kind, offset) for offset in self.offsets(operand, self.width)]

    def evaluate(self, count: int) -> list[list[int]]:
        """For each lane, the values of the first `count` steps. Reads come first, so that they overlap."""
        patch, steps, nothing = self.patch, self.listing.steps[:count], self.patch.null("step_ADD")
        inputs = {step.word: self.read(step.word) for step in steps if step.op == INPUT}
        results: list[list[int]] = [[] for _ in range(self.width)]
        for lane, values in enumerate(results):
            for op, args, word, whole in steps:
                if op == INPUT:
                    values.append(inputs[word][lane])
                elif op == CODES["OP_GIVEN"]:
                    values.append(patch.call("take_given", *self.given, patch.number(lane)))
                else:
                    operands = [*(values[arg] for arg in args), nothing, nothing, nothing][:3]
                    immediates = self.size(word), patch.number(whole)
                    values.append(patch.call(_STEP_FUNCTIONS[op], *operands, *immediates))
        return results

    def write(self, lanes: Sequence[Sequence[int]]) -> None:
        patch, listing = self.patch, self.listing
        kind, offsets = patch.number(listing.output.type), self.offsets(listing.output, len(lanes))
        if listing.output.wide and self.width == 4:
            patch.call("write_four", kind, offsets[0], *(values[listing.result] for values in lanes))
            return
        for offset, values in zip(offsets, lanes, strict=True):
            if listing.target is None:
                patch.call("write_one", kind, offset, values[listing.result])
            else:
                write = "add_at" if listing.accumulate else "write_at"
                patch.call(write, kind, offset, values[listing.result], values[listing.target])
