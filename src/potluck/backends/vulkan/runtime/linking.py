"""Put a program into a shader, as calls to the functions of shaders/program.glsl."""

from collections.abc import Sequence

from potluck.backends.vulkan.compiler.dispatch import CODES, Kernel, Listing, Operand
from potluck.backends.vulkan.compiler.terms import INPUT, REDUCED
from potluck.backends.vulkan.runtime.spirv_module import ADD, DIVIDE, MULTIPLY, REMAINDER, Patch, shipped

_STEP_FUNCTIONS = {code: f"step_{name[3:]}" for name, code in CODES.items() if name.startswith("OP_")}


def link(kernel: Kernel) -> bytes:
    """The kernel's SPIR-V, which still has its specialization constants."""
    patch, listing = Patch(shipped(kernel.shader)), kernel.listing
    if listing is None:
        return patch.code()
    reductions = [i for i, step in enumerate(listing.steps) if step.op == REDUCED]
    for name, last in zip(["first_pass", "second_pass"], reductions, strict=False):
        body = _Body(patch, listing, name)
        for values in body.evaluate(last, listing.width):
            patch.call(f"{name}_add", values[listing.steps[last].args[0]])
    body = _Body(patch, listing, "finish")
    body.write(body.evaluate(len(listing.steps), 1 if listing.collapsed else listing.width))
    return patch.code()


class _Body:
    """A function of an element's row-major index, and perhaps of what the kernel has computed there."""

    def __init__(self, patch: Patch, listing: Listing, name: str) -> None:
        self.patch, self.listing = patch, listing
        index, *self.given = patch.enter(name)
        self.position = []  # Innermost first.
        for size in map(patch.number, listing.sizes):
            self.position.append(patch.compute(REMAINDER, index, size))
            index = patch.compute(DIVIDE, index, size)
        self.position.append(index)

    def offsets(self, operand: Operand, lanes: int) -> list[int]:
        patch, first = self.patch, self.patch.number(0)
        for coordinate, stride in zip(self.position, operand.strides, strict=True):
            first = patch.compute(ADD, first, patch.compute(MULTIPLY, coordinate, patch.number(stride)))
        return [patch.compute(ADD, first, patch.number(lane * operand.strides[0])) for lane in range(lanes)]

    def read(self, slot: int, lanes: int) -> list[int]:
        patch, operand = self.patch, self.listing.inputs[slot]
        place, kind, offsets = patch.number(slot), patch.number(operand.type), self.offsets(operand, lanes)
        if operand.wide and lanes == 4:
            bits = patch.call("read_four", place, kind, offsets[0])
            return [patch.call("take_read", bits, kind, patch.number(lane)) for lane in range(4)]
        if operand.strides[0] == 0:
            return [patch.call("read_one", place, kind, offsets[0])] * lanes
        return [patch.call("read_one", place, kind, offset) for offset in offsets]

    def evaluate(self, count: int, lanes: int) -> list[list[int]]:
        """For each lane, the values of the first `count` steps. Reads come first, so that they overlap."""
        patch, steps, nothing = self.patch, self.listing.steps[:count], self.patch.null("step_ADD")
        inputs = {step.word: self.read(step.word, lanes) for step in steps if step.op == INPUT}
        results: list[list[int]] = [[] for _ in range(lanes)]
        for lane, values in enumerate(results):
            for op, args, word, whole in steps:
                if op == INPUT:
                    values.append(inputs[word][lane])
                elif op == CODES["OP_GIVEN"]:
                    values.append(patch.call("take_given", *self.given, patch.number(lane)))
                else:
                    operands = [*(values[arg] for arg in args), nothing, nothing, nothing][:3]
                    immediates = patch.number(word), patch.number(whole)
                    values.append(patch.call(_STEP_FUNCTIONS[op], *operands, *immediates))
        return results

    def write(self, lanes: Sequence[Sequence[int]]) -> None:
        patch, listing = self.patch, self.listing
        kind, offsets = patch.number(listing.output.type), self.offsets(listing.output, len(lanes))
        if listing.output.wide:
            patch.call("write_four", kind, offsets[0], *(values[listing.result] for values in lanes))
            return
        for offset, values in zip(offsets, lanes, strict=True):
            if listing.target is None:
                patch.call("write_one", kind, offset, values[listing.result])
            else:
                write = "add_at" if listing.accumulate else "write_at"
                patch.call(write, kind, offset, values[listing.result], values[listing.target])
