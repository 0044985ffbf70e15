"""Which threads do what in the element-wise, reduction and scan shaders.

A choice that depends on a `Varying` size is passed as one, or is the same whatever that size, wherever that
costs little: each other answer is another kernel to compile.
"""

import math

from potluck.backends.vulkan.compiler.dispatch import (
    OPERANDS,
    OUTPUT,
    TYPES,
    Dispatch,
    Kernel,
    Sizes,
    ceil_div,
    power_of_two,
)
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.terms import REDUCED
from potluck.backends.vulkan.compiler.views import View, count_of
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sizes import Varying, marked_like

_TILE = 32
_ACROSS = 32  # Rows that neighbouring threads take, where memory runs across the rows.


def fitting_threads(wanted: int, limits: Limits) -> int:
    """The workgroup size nearest to `wanted`, a power of two, that the device allows in whole subgroups."""
    return max(min(wanted, power_of_two(limits.threads + 1) // 2), limits.subgroup)


def elementwise(program: ShaderProgram, limits: Limits) -> Dispatch:
    space, threads = program.term.space, fitting_threads(256, limits)
    covered = count = count_of(space)
    last = next((size for size in reversed(space) if size > 1), 1)
    sizes = {}
    if (axis := _transposed_axis(program)) is not None:
        *others, final = (each for each in range(len(space)) if each != axis)
        program, sizes = program.permute([*others, axis, final]), {"ROWS": space[axis], "COLUMNS": last}
        covered = _padded(count, (space[axis], last))
    width = program.width(last if sizes else 4, type(last) is Varying)
    groups, constants = ceil_div(covered, threads * int(width)), {"TILED": bool(sizes)}
    return program.launch(
        "elementwise", constants, sizes, threads=threads, width=width, groups=groups, count=count
    )


def _padded(numel: int, sides: tuple[int, int]) -> int:
    return numel // math.prod(sides) * math.prod([size + -size % _TILE for size in sides])


def _transposed_axis(program: ShaderProgram) -> int | None:
    """The axis along which a large input's memory runs, if that is not the last, and squares fit the two."""
    space = program.term.space
    for view in program.strided[:-1]:
        if view.storage and space and abs(view.strides[-1]) > 1 and 1 in view.strides:
            axis = view.strides.index(1)
            sides, numel = (space[axis], space[-1]), math.prod(space)
            large = numel >= 1 << 16 or type(numel) is Varying
            fits = all(type(size) is Varying or size % _TILE == 0 for size in sides)
            return axis if large and fits and _padded(numel, sides) < 1 << 32 else None
    return None


def reduction(program: ShaderProgram, limits: Limits, part: int = 0, parts: int = 1) -> Dispatch:
    """With a `part`, the output is [rows, parts]: one value for each `part` elements of each row."""
    space, axes = program.term.space, program.term.axes
    kept = [axis for axis in range(len(space)) if axis not in axes]
    program = program.permute([*kept, *axes])
    rows, length = (math.prod([space[axis] for axis in each]) for each in (kept, axes))
    # Neighbouring threads should read neighbouring memory, which may lie across the rows.
    loads = [view for view in program.strided[:-1] if view.storage and view.strides[-1]]
    across = bool(loads) and rows >= 32 and all(view.strides[-1] != 1 for view in loads)
    width = 1 if across else program.width(length, type(space[axes[-1]]) is Varying)
    threads, members = _team(rows * parts, part or length, width, across, limits)
    steps = [step for step in program.term.steps if step.op == REDUCED]
    constants = {
        "SPACING": _ACROSS if across else 1,
        "COLLAPSED": program.term.collapsed,
        "PASSES": len(steps),
        "FIRST_OP": steps[0].word,
        "FIRST_WHOLE": steps[0].whole,
        "SECOND_OP": steps[-1].word,
        "SECOND_WHOLE": steps[-1].whole,
        "PART": part,
    }
    sizes = {"LENGTH": length, "MEMBER_BITS": marked_like(members, members.bit_length() - 1), "PARTS": parts}
    groups = ceil_div(rows, threads // members) * parts
    return program.launch("reduce", constants, sizes, threads=threads, width=width, groups=groups, count=rows)


def _team(rows: int, length: int, width: int, across: bool, limits: Limits) -> tuple[int, int]:
    """The threads of a workgroup, and of a row. With few rows, each gets as many as it can keep busy."""
    fixed = type(length) is not Varying
    long = fixed and length >= 8192
    few = rows < 256 and (long or not fixed or type(rows) is not Varying)
    threads = fitting_threads(1024 if few and long else 256, limits)
    wanted = power_of_two(ceil_div(length, width if few else 16))
    members = min(wanted, threads // _ACROSS if across else threads)
    if few and fixed and not across:
        threads = fitting_threads(max(members, 64), limits)
    return threads, marked_like(length, members)


def scan(source: View, target: View, axis: int, product: bool, limits: Limits) -> Dispatch:
    length, gap = source.shape[axis], math.prod(source.shape[axis + 1 :])
    wanted = power_of_two(math.isqrt(length))
    threads = fitting_threads(64 if type(length) is Varying and wanted < 256 else min(256, wanted), limits)
    operands = {OPERANDS: source, OUTPUT: target}
    codes = Sizes(operands)
    sizes = codes.constants({"LENGTH": length, "GAP": gap})
    kernel = Kernel("scan", threads, (*sizes, ("TYPE", TYPES[source.dtype]), ("PRODUCT", product)))
    rows = math.prod(source.shape) // length
    return Dispatch(kernel, operands, rows, rows, table=codes.table, pushed=codes.pushed)
