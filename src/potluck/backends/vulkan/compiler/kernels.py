"""Which threads do what in the element-wise, reduction, scan and attention shaders."""

import math
from dataclasses import dataclass, replace

from potluck.backends.vulkan.compiler.dispatch import CODES, TYPES, Dispatch, Kernel, ceil_div, power_of_two
from potluck.backends.vulkan.compiler.nodes import resized
from potluck.backends.vulkan.compiler.program import Program
from potluck.backends.vulkan.compiler.terms import REDUCED
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits

_TILE = 32


def fitting_threads(wanted: int, limits: Limits) -> int:
    """A power of two, and whole subgroups."""
    return max(min(wanted, power_of_two(limits.threads + 1) // 2), limits.subgroup)


def elementwise(program: Program, limits: Limits) -> Dispatch:
    program = _in_tiles(program)
    threads, width = fitting_threads(256, limits), program.width(4)
    groups = ceil_div(program.numel, threads * width)
    return program.launch("elementwise", {}, threads=threads, width=width, groups=groups, count=program.numel)


def _in_tiles(program: Program) -> Program:
    """Where a large input is transposed, a workgroup takes a square, and so uses all that it reads."""
    space = program.term.space
    if program.numel < 1 << 16 or space[-1] % _TILE:
        return program
    turned = [view for view in program.strided[:-1] if view.storage and abs(view.strides[-1]) > 1]
    axis = next((view.strides.index(1) for view in turned if 1 in view.strides), None)
    if axis is None or space[axis] % _TILE:
        return program
    shape = resized(resized(space, -1, space[-1] // _TILE, _TILE), axis, space[axis] // _TILE, _TILE)
    term, output = program.term.reshape(shape), program.output.reshape(shape)
    assert term and output, "strides can always split an axis"
    outer = [each for each in range(len(shape) - 1) if each != axis + 1]
    return replace(program, term=term, output=output).permute([*outer, axis + 1, len(shape) - 1])


def reduction(program: Program, limits: Limits) -> Dispatch:
    space, axes = program.term.space, program.term.axes
    kept = [axis for axis in range(len(space)) if axis not in axes]
    program = program.permute([*kept, *axes])
    length = math.prod(space[axis] for axis in axes)
    rows = program.numel // length
    # Neighbouring threads should read neighbouring memory, which may lie across the rows.
    loads = [view for view in program.strided[:-1] if view.storage and view.strides[-1]]
    across = bool(loads) and rows >= 32 and all(view.strides[-1] != 1 for view in loads)
    width = 1 if across else program.width(length)
    few = rows < 256
    threads = fitting_threads(1024 if few and length >= 8192 else 256, limits)
    spacing = 32 if across else 1
    members = min(power_of_two(ceil_div(length, width * (1 if few else 16 // width))), threads // spacing)
    if few and not across:
        threads = fitting_threads(max(members, 64), limits)
    steps = [step for step in program.term.steps if step.op == REDUCED]
    constants = {
        "LENGTH": length,
        "MEMBERS": members,
        "SPACING": spacing,
        "COLLAPSED": program.term.collapsed,
        "PASSES": len(steps),
        "FIRST_OP": steps[0].word,
        "FIRST_WHOLE": steps[0].whole,
        "SECOND_OP": steps[-1].word,
        "SECOND_WHOLE": steps[-1].whole,
    }
    groups = ceil_div(rows, threads // members)
    return program.launch("reduce", constants, threads=threads, width=width, groups=groups, count=rows)


def scan(source: View, target: View, axis: int, product: bool, limits: Limits) -> Dispatch:
    length, gap = source.shape[axis], math.prod(source.shape[axis + 1 :])
    constants = {"LENGTH": length, "GAP": gap, "TYPE": TYPES[source.dtype], "PRODUCT": product}
    kernel = Kernel(
        "scan", fitting_threads(min(256, power_of_two(math.isqrt(length))), limits), tuple(constants.items())
    )
    rows = math.prod(source.shape) // length
    return Dispatch(kernel, {CODES["OPERANDS"]: source, CODES["OUTPUT"]: target}, rows, rows)


@dataclass(frozen=True)
class Attention:
    """Queries, keys, values and perhaps a mask, each as [batch, heads, rows, columns]."""

    operands: tuple[View, ...]
    scale: float
    causal: bool

    def launch(self, program: Program, limits: Limits) -> Dispatch:
        batch, heads, queries, depth = self.operands[0].shape
        keys, value_depth = self.operands[2].shape[2:]
        threads, rows = self.shape(limits)
        lanes, loads = power_of_two(ceil_div(value_depth, 4)), 1 if limits.software else 16
        constants: dict[str, float] = {
            "HEADS": heads,
            "KEYS": keys,
            "DEPTH": depth,
            "VALUE_DEPTH": value_depth,
            "ROWS": rows,
            "LANES": lanes,
            "KEY_LOADS": math.gcd(ceil_div(depth, 4), loads),
            "VALUE_LOADS": min(lanes, loads, 8),
            "SCALE": self.scale,
            "CAUSAL": self.causal,
            "MASKED": len(self.operands) == 4,
        }
        for name, view in zip("QKVM", self.operands, strict=False):
            layout = dict(zip(["BATCH", "HEAD", "ROW", "COLUMN"], view.strides, strict=True))
            layout |= {"TYPE": TYPES[view.dtype], "SHARING": heads // view.shape[1], "WIDE": view.run(3) >= 4}
            constants |= {f"{name}_{key}": value for key, value in layout.items()}
        groups, width = batch * heads * ceil_div(queries, rows), program.width(value_depth)
        return program.launch(
            "attention", constants, self.operands, threads=threads, width=width, groups=groups, count=queries
        )

    def shape(self, limits: Limits) -> tuple[int, int]:
        """Threads, and queries to a workgroup. More share each read of a key, but make fewer groups."""
        batch, heads, queries, depth = self.operands[0].shape
        keys, value_depth = self.operands[2].shape[2:]
        lanes = power_of_two(ceil_div(value_depth, 4))
        few = batch * heads * queries <= 256
        if limits.software:  # Where barriers cost the most, and so do threads with no key.
            threads = fitting_threads(max(lanes, min(4 * lanes * power_of_two(queries), 32)), limits)
            return threads, min(threads // lanes, power_of_two(queries), 8)
        threads = fitting_threads(max(lanes, min(512, power_of_two(keys)) if few else 128, 64), limits)
        rows = min(threads // lanes, power_of_two(queries), 8, power_of_two(batch * heads * queries // 512))
        while (
            rows > 1
            and 4 * (rows * (depth + 3 + threads + threads // limits.subgroup) + 8 * threads)
            > limits.shared_bytes
        ):
            rows //= 2
        return threads, rows
