"""`sample` in two dispatches: many workgroups summarize blocks of scores, then one picks a row's token."""

from potluck.backends.vulkan.compiler.dispatch import (
    OPERANDS,
    OUTPUT,
    TYPES,
    Dispatch,
    Kernel,
    Sizes,
    ceil_div,
)
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sampling import MOST_BLOCKS, block_span


def summarize_blocks(inputs: list[View], summaries: View, limits: Limits) -> Dispatch:
    rows, blocks, _ = summaries.shape
    threads, members = fitting_threads(256, limits), min(limits.subgroup, 32)
    groups = rows * ceil_div(blocks, threads // members)
    return _dispatch("sample_blocks", inputs, summaries, threads, groups, ("MEMBERS", members))


def pick_tokens(inputs: list[View], tokens: View, limits: Limits) -> Dispatch:
    threads = fitting_threads(128 if limits.software else 512, limits)
    return _dispatch("sample", inputs, tokens, threads, tokens.shape[0], ("MOST_BLOCKS", MOST_BLOCKS))


def _dispatch(
    shader: str, inputs: list[View], output: View, threads: int, groups: int, own: tuple[str, int]
) -> Dispatch:
    scores, operands = inputs[0], {**dict(enumerate(inputs, OPERANDS)), OUTPUT: output}
    rows, vocabulary = scores.shape
    codes = Sizes(operands)
    sizes = codes.constants({"VOCABULARY": vocabulary, "RUN": scores.run(1)})
    constants = (*sizes, ("SPAN", block_span(vocabulary)), ("TYPE", TYPES[scores.dtype]), own)
    kernel = Kernel(shader, threads, constants)
    return Dispatch(kernel, operands, groups, rows, table=codes.table, pushed=codes.pushed)
