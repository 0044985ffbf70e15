"""Choosing tokens from scores."""

import torch

from potluck.backends.vulkan.compiler.dispatch import ceil_div
from potluck.backends.vulkan.compiler.nodes import Node, node, require
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.sampling import pick_tokens, summarize_blocks
from potluck.ir.ops import Value
from potluck.ir.sampling import block_span


@rule("potluck.sample")
def sample(out: Value, scores: Node, settings: Node, seeds: Node) -> Node:
    require(scores.is_float and scores.count)
    rows, vocabulary = scores.shape
    inputs, blocks = [scores, settings, seeds], ceil_div(vocabulary, block_span(vocabulary))
    summaries = node("dispatch", inputs, (rows, blocks, 4), torch.float32, summarize_blocks)
    return node("dispatch", [*inputs, summaries], (rows,), torch.int64, pick_tokens)
