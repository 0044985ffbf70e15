"""Importing this module makes Triton's kernels the CUDA implementation of `potluck.ir.attention`.

Triton itself is imported at the first call. Where its kernels cannot run, the references do, with a warning.
"""

import math
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from potluck.backends.torch.fusion import DTYPES, has_triton
from potluck.backends.torch.memory import ATTENTIONS, plain_attention_bytes
from potluck.ir import attention as plain
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.ops import Op, Value

BLOCKS, PARTS = 1024, 32  # Decoding divides each context into at most `PARTS`, and all into `BLOCKS`.
_DEEPEST = 256
_PLAIN_BYTES = 256 << 20  # What the paged reference may take at once, unless one row needs more.


def _has_kernel(*operands: Tensor | Value) -> bool:
    """For these queries, keys and values."""
    return all(
        x.dtype == operands[0].dtype and x.dtype in DTYPES and x.shape[-1] <= _DEEPEST and all(x.shape)
        for x in operands
    )


def has_kernel_for(op: Op, device: torch.device) -> bool:
    """For an operation that begins with its queries, keys and values."""
    return _has_kernel(*op.args[:3]) and has_triton(device)


def workspace_bytes(op: Op, device: torch.device) -> int:
    """What an operation holds while it runs, beside its inputs and outputs. 0 unless it is attention."""
    if op.target not in ATTENTIONS:
        return 0
    query, key, value = op.args[3:6] if op.target is ATTENTION_BACKWARD else op.args[:3]
    batch, heads, queries, _ = query.shape
    has_kernel = _has_kernel(query, key, value) and has_triton(device)
    if op.target is PAGED_ATTENTION:
        pages = op.arguments["pages"]
        if not has_kernel:
            return _plain_rows(query, value, pages)[1]
        rows = pages.shape[0]
        partials = heads * min(rows * PARTS, BLOCKS // key.shape[1]) if rows == queries else 0
        return partials * (2 * value.shape[3] + 20) * 4  # Their depth is padded to a power of two.
    if not has_kernel:
        return plain_attention_bytes(op, queries)
    mask, notes = op.arguments["mask"], 2 * batch * heads * (queries + 15) * 4
    padded_mask = math.prod(mask.shape[:3]) * (key.shape[2] + 15) * mask.dtype.itemsize if mask else 0
    return padded_mask + (notes if op.target is ATTENTION_BACKWARD else 0)


def _plain_rows(query: Tensor | Value, values: Tensor | Value, pages: Tensor | Value) -> tuple[int, int]:
    """How many rows the paged reference takes at once, and its bytes then. It gathers a row's whole table."""
    (_, heads, tokens, depth), (rows, width) = query.shape, pages.shape
    for_each_slot = 3 * (depth + values.shape[-1]) + 4 * tokens // max(rows, 1)
    row_bytes = max(1, heads * width * PAGE * for_each_slot * max(query.dtype.itemsize, 4))
    at_once = max(1, min(rows, _PLAIN_BYTES // row_bytes))
    return at_once, at_once * row_bytes


def plain_paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> Tensor:
    """The reference, a few rows at a time."""
    result = query.new_empty(*query.shape[:-1], values.shape[-1])
    rows, _ = _plain_rows(query, values, pages)
    length = query.shape[2] // max(1, len(pages))
    for row in range(0, len(pages), rows):
        some = slice(row * length, (row + rows) * length)
        result[:, :, some] = plain.paged_attention(
            query[:, :, some], keys, values, pages[row : row + rows], spans[some], scale, softcap
        )
    return result


def _register(target: Any, name: str, fallback: Callable[..., Any], query_at: int) -> None:
    def run(*arguments: Any) -> Any:
        query, *others = arguments[query_at : query_at + 3]
        if not _has_kernel(query, *others):
            if all(x.numel() for x in (query, *others)):
                warnings.warn(
                    f"Attention on {query.device} is slower and takes more memory: its kernels need one of "
                    f"fp32, fp16 and bf16 throughout, and heads of at most {_DEEPEST} numbers.",
                    stacklevel=2,
                )
        elif has_triton(query.device):
            with torch.cuda.device(query.device):
                return getattr(import_module("potluck.backends.torch.triton.attention"), name)(*arguments)
        return fallback(*arguments)

    torch.library.register_kernel(target, "cuda", run)


_register(ATTENTION, "attention", plain.attention, 0)
_register(ATTENTION_BACKWARD, "attention_backward", plain.attention_backward, 3)
_register(PAGED_ATTENTION, "paged_attention", plain_paged_attention, 0)
