"""The operations of `potluck.ir.attention`, as launches of the kernels in `triton.tiles`.

No kernel is compiled for a length, and nothing waits for the device, so a CUDA graph can record any call.
Results are laid out by token and then by head, as the linear layer that follows attention reads them.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from potluck.backends.torch.cuda_attention import BLOCKS, PARTS
from potluck.backends.torch.triton import tiles as kernels
from potluck.backends.torch.triton.vectors import strided
from potluck.ir.attention import PAGE

_ARRIVED: dict[torch.cuda.Stream | None, Tensor] = {}


class Card(NamedTuple):
    shared_bytes: int  # Of shared memory, for one block.
    has_tf32: bool


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type == "cpu":  # Triton's interpreter.
        return Card(64 << 10, False)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    ampere = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return Card(properties["max_shared_mem"], ampere)


def _tiles(
    kernel: Any, query: Tensor, value: Tensor, mask: Tensor | None = None, paged: bool = False
) -> dict[str, Any]:
    """A kernel's constants and options."""
    card, depths = _card(query.device), (query.shape[3], value.shape[3])
    precision, mask_bytes = _precision(query.dtype, card), 0 if mask is None else mask.itemsize
    kept, step, stages = _sizes(kernel.__name__, card, max(depths), query.itemsize, mask_bytes, precision)
    return {
        "GROUP": query.shape[1] // value.shape[1],
        "DEPTH": depths[0],
        "VALUE_DEPTH": depths[1],
        "PRECISION": precision,
        "M": step if kernel is kernels.key_gradients else kept,
        "N": kept if kernel is kernels.key_gradients else step,
        "num_stages": 2 * stages - 1 if paged else stages,  # Reading the table takes half of them.
    }


@functools.cache
def _sizes(
    kernel: str, card: Card, depth: int, itemsize: int, mask_bytes: int, precision: str
) -> tuple[int, int, int]:
    """The side of its tile that a block keeps, the side that it steps along, and the steps loaded at once.

    They are from a sweep on an H100, and shrink until they fit the card's shared memory.
    """
    depth = max(64, triton.next_power_of_2(depth))
    backward = kernel in ("query_gradient", "key_gradients")
    kept, step, stages = 64, 64, 3
    if not card.has_tf32:  # Without NVIDIA's recent matrix units, large tiles take long to compile.
        kept, step, stages = 32, 32, 2
    elif itemsize == 4:
        kept, step, stages = 4096 // depth, 32 if depth == 64 else 16, 2
    elif depth > (64 if backward else 128):
        kept, step = 32 if backward and depth > 128 else 64, 32
    elif kernel == "key_gradients":
        stages = 2
    if kernel == "decode":
        kept = 16

    def shared_bytes() -> int:
        vectors = (1 + backward) * kept + 2 * stages * step
        halves = 2 if precision == "tf32x3" else 1
        for_each_score = 4 + stages * mask_bytes
        return halves * vectors * depth * itemsize + for_each_score * kept * step

    while shared_bytes() > card.shared_bytes and stages > 1:
        if stages > 2:
            stages -= 1
        elif max(kept, step) > 16:
            kept, step = (kept // 2, step) if kept > step else (kept, step // 2)
        else:
            kept, stages = 8, 1
    return kept, step, stages


def _precision(dtype: torch.dtype, card: Card) -> str:
    """Three TF32 products, of the operands' high and low bits, are as exact as one in fp32, and faster."""
    if dtype != torch.float32 or not card.has_tf32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _strided_mask(mask: Tensor, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Its rows are padded, so that a thread reads many elements at once whatever the length."""
    mask = mask.expand(shape)
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    if shape[3] % 16:
        mask = torch.nn.functional.pad(mask, (0, -shape[3] % 16))
    return strided(mask.view(torch.uint8) if mask.dtype == torch.bool else mask, 16)


def _by_token(like: Tensor, depth: int) -> Tensor:
    batch, heads, tokens, _ = like.shape
    return like.new_empty_strided(
        (batch, heads, tokens, depth), (tokens * heads * depth, depth, heads * depth, 1)
    )


def _operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
    seeds: Tensor | None,
    dropout: float,
    keys: int | None = None,
) -> tuple[Any, ...]:
    """The arguments that the forward and backward kernels have in common."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2] if keys is None else keys
    drops = seeds is not None and dropout > 0
    return (
        *map(strided, (query, key, value)),
        None if mask is None else _strided_mask(mask, (batch, heads, queries, keys)),
        None if spans is None else spans.contiguous(),
        queries if spans is not None and len(spans) > 1 else 0,
        scale,
        softcap or None,
        seeds.expand(batch).contiguous() if seeds is not None and drops else None,
        math.ceil(float(np.float32(min(dropout, 1))) * 2**24),  # The reference compares in fp32.
        (1 / (1 - dropout) if dropout < 1 else 0.0) if drops else 1.0,
        key.shape[1],
        queries,
        keys,
    )


def _query_grid(query: Tensor, tiles: dict[str, Any], queries: int | None = None) -> tuple[int]:
    batch, heads, queries = *query.shape[:2], queries or query.shape[2]
    return (batch * heads // tiles["GROUP"] * math.ceil(queries * tiles["GROUP"] / tiles["M"]),)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    result = _by_token(query, value.shape[3])
    normalizer = query.new_empty(query.shape[:3], dtype=torch.float32)
    operands, tiles = _operands(query, key, value, mask, *rest), _tiles(kernels.forward, query, value, mask)
    kernels.forward[_query_grid(query, tiles)](strided(result), normalizer, None, *operands, **tiles)
    return result, normalizer


def attention_backward(
    grad: Tensor,
    result: Tensor,
    normalizer: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = (_by_token(x, x.shape[3]) for x in (query, key, value))
    rounded = math.ceil(query.shape[2] / 16) * 16
    notes = normalizer.new_empty(*query.shape[:2], 2, rounded)
    shared = strided(grad.to(query.dtype)), notes, *_operands(query, key, value, mask, *rest)
    tiles = _tiles(kernels.query_gradient, query, value, mask)
    grid = _query_grid(query, tiles, rounded)
    kernels.query_gradient[grid](
        strided(of_query), strided(result), normalizer.contiguous(), *shared, **tiles
    )
    tiles = _tiles(kernels.key_gradients, query, value, mask)
    grid = (len(key) * key.shape[1] * math.ceil(key.shape[2] / tiles["N"]),)
    kernels.key_gradients[grid](strided(of_key), strided(of_value), *shared, **tiles)
    return of_query, of_key, of_value


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> Tensor:
    result, rows, positions = _by_token(query, values.shape[3]), len(pages), pages.shape[1] * PAGE
    query, into = (x[0].unflatten(1, (rows, -1)).transpose(0, 1) for x in (query, result))
    pages, spans = pages.contiguous(), spans.contiguous()
    if query.shape[2] > 1:
        spans = spans.unflatten(0, (rows, -1))
        operands = _operands(query, keys, values, None, spans, scale, softcap, None, 0.0, positions)
        tiles = _tiles(kernels.forward, query, values, paged=True)
        kernels.forward[_query_grid(query, tiles)](strided(into), None, pages, *operands, **tiles)
        return result
    tiles = _tiles(kernels.decode, query, values, paged=True)
    (blocks,) = _query_grid(query, tiles)
    parts = max(1, min(PARTS, BLOCKS // blocks))
    size = max(16, triton.next_power_of_2(values.shape[3])) + 4
    partial = query.new_empty(rows * query.shape[1] * parts * size if parts > 1 else 1, dtype=torch.float32)
    kernels.decode[(blocks * parts,)](
        strided(into),
        partial,
        _arrived(query.device),
        pages,
        *map(strided, (query, keys, values)),
        spans,
        scale,
        softcap or None,
        keys.shape[1],
        positions,
        parts,
        LEAST=PAGE // tiles["N"],
        **tiles,
    )
    return result


def _arrived(device: torch.device) -> Tensor:
    """Counters that each launch leaves at zero. A stream keeps its own, which saves a launch to zero them."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if stream not in _ARRIVED:
        zeros = torch.zeros(BLOCKS, dtype=torch.int32, device=device)
        if stream is not None and torch.cuda.is_current_stream_capturing():  # It belongs to the graph.
            return zeros
        _ARRIVED[stream] = zeros
    return _ARRIVED[stream]
