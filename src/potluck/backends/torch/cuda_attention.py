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
from potluck.ir import attention as plain
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.ops import Value

_DEEPEST = 256
_PLAIN_BYTES = 256 << 20  # What the paged reference may take at once, unless one row needs more.


def _has_kernel(*operands: Tensor | Value) -> bool:
    """For these queries, keys and values."""
    return all(
        x.dtype == operands[0].dtype and x.dtype in DTYPES and x.shape[-1] <= _DEEPEST and all(x.shape)
        for x in operands
    )


def _plain_row_bytes(query: Tensor | Value, values: Tensor | Value, pages: Tensor | Value) -> int:
    """The paged reference gathers every slot of a row's table for each head, and holds its scores 4 times."""
    _, heads, tokens, depth = query.shape
    rows, width = pages.shape
    each = 3 * (depth + values.shape[-1]) + 4 * math.ceil(tokens / max(rows, 1))
    return heads * width * PAGE * each * max(query.dtype.itemsize, 4)


def plain_paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> Tensor:
    """The reference, a few rows at a time."""
    result = query.new_empty(*query.shape[:-1], values.shape[-1])
    rows = max(1, _PLAIN_BYTES // max(1, _plain_row_bytes(query, values, pages)))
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
                return getattr(import_module("potluck.backends.torch.triton_attention"), name)(*arguments)
        return fallback(*arguments)

    torch.library.register_kernel(target, "cuda", run)


_register(ATTENTION, "attention", plain.attention, 0)
_register(ATTENTION_BACKWARD, "attention_backward", plain.attention_backward, 3)
_register(PAGED_ATTENTION, "paged_attention", plain_paged_attention, 0)
