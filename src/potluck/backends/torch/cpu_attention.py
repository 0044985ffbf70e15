"""The operations of `potluck.ir.attention`, without dropout, on the CPU, a run of queries at a time.

Each run reads only the keys that some span of it holds, so memory is linear in the length.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.ir import attention as plain
from potluck.ir.attention import PAGE
from potluck.ir.ops import Op, Value, aten

RUN = 256  # Queries.
_KERNEL = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD_KERNEL = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_TILE = 64, 512  # The queries and keys that each of its threads takes at once.


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
) -> list[Tensor]:
    results = []
    for rows, columns, seen in _runs(query.shape[2], key.shape[2], mask, spans):
        operands = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        if softcap:
            results.append(_capped(*operands, seen, scale, softcap))
        else:
            attend = torch.nn.functional.scaled_dot_product_attention
            results.append(attend(*operands, seen, scale=scale, enable_gqa=True))
    return results if len(results) == 1 else [torch.cat(results, 2)]


def attention_and_normalizer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
) -> list[Tensor]:
    parts = []
    for rows, columns, seen in _runs(query.shape[2], key.shape[2], mask, spans):
        operands = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        if is_fused(query, value, mask, softcap):
            parts.append(_fused(*operands, seen, scale))
        else:
            parts.append(plain.attention(*operands, seen, None, scale, softcap, None, 0.0))
    return [torch.cat(runs, 2) for runs in zip(*parts, strict=True)]


def attention_backward(
    grad: Tensor,
    result: Tensor,
    normalizer: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
) -> list[Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    of_query, of_key, of_value = (
        torch.empty_like(query),
        *(torch.zeros_like(x, dtype=wide) for x in (key, value)),
    )
    for rows, columns, seen in _runs(query.shape[2], key.shape[2], mask, spans):
        operands: list[Any] = [x[:, :, rows] for x in (grad, result, normalizer, query)]
        operands += [x[:, :, columns].to(wide) for x in (key, value)]
        if is_fused(query, value, mask, softcap):
            parts = _fused_backward(operands, seen, scale)
        else:
            operands += [seen, None, scale, softcap, None, 0.0]
            parts = plain.attention_backward(*operands)
        of_query[:, :, rows] = parts[0]
        of_key[:, :, columns] += parts[1]
        of_value[:, :, columns] += parts[2]
        del operands, parts  # Before the next run's are made.
    return [of_query, of_key.to(key.dtype), of_value.to(value.dtype)]


def is_fused(query: Tensor | Value, value: Tensor | Value, mask: Tensor | Value | None, cap: float) -> bool:
    """Whether training takes torch's kernel. That would misweigh a row that a huge number hides whole."""
    return not cap and query.shape[3] == value.shape[3] and (mask is None or mask.dtype == torch.bool)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    operands = list(map(_wide, (query, key, value)))
    result, normalizer = _KERNEL(*operands, attn_mask=_bias(seen, operands[0]), scale=scale)
    if seen is not None:
        normalizer.masked_fill_(~seen.any(-1), -torch.inf)
    return result.to(query.dtype), normalizer


def _fused_backward(operands: list[Tensor], seen: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    grad, result, normalizer, *inputs = map(_wide, operands)
    normalizer = normalizer.masked_fill(normalizer == -torch.inf, 0)
    options = {"attn_mask": _bias(seen, grad), "scale": scale}
    return _BACKWARD_KERNEL(grad, *inputs, result, normalizer, 0.0, False, **options)


def _wide(x: Tensor) -> Tensor:
    """The kernel does not check strides, and in 16 bits it is slow on most processors."""
    return x.contiguous().to(torch.promote_types(x.dtype, torch.float32))


def _bias(seen: Tensor | None, like: Tensor) -> Tensor | None:
    return None if seen is None else like.new_full(seen.shape, -torch.inf).masked_fill_(seen, 0)


def fused_bytes(op: Op) -> int:
    """What a run of torch's kernel holds, forward or backward."""
    query, value, mask, spans = (op.arguments[name] for name in ("query", "value", "mask", "spans"))
    (batch, heads, queries, depth), (_, groups, keys, _) = query.shape, value.shape
    rows, size = min(queries, RUN), max(query.dtype.itemsize, 4)
    backward = op.target is plain.ATTENTION_BACKWARD
    masks = 0 if mask is None and spans is None else batch * (mask.shape[1] if mask else 1) * rows * keys
    copies = batch * depth * ((6 if backward else 2) * heads * rows + (4 if backward else 2) * groups * keys)
    tiles = torch.get_num_threads() * min(rows, _TILE[0]) * (2 * min(keys, _TILE[1]) + depth + 2)
    return (size + 2) * masks + size * (copies + tiles + 3 * batch * heads * rows)


def _runs(
    queries: int, keys: int, mask: Tensor | None, spans: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Each run's queries, the keys that it may see, and its mask over those."""
    for start in range(0, queries, RUN):
        rows, first, stop = slice(start, start + RUN), 0, keys
        seen = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        if spans is not None:
            firsts, stops = spans[:, None, rows].split(1, -1)
            first = min(max(int(firsts.min()), 0), keys - 1)
            stop = min(max(int(stops.max()), first + 1), keys)
            places = torch.arange(first, stop, device="cpu")
            inside = (places >= firsts) & (places < stops)
            if seen is None:
                seen = inside
            else:
                seen = seen.expand(-1, -1, -1, keys)[..., first:stop]
                seen = inside & seen if seen.dtype == torch.bool else seen.where(inside, -torch.inf)
        yield rows, slice(first, stop), seen


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> list[Tensor]:
    """Neighbouring pages are read in place, and others are gathered."""
    (_, heads, tokens, _), tables = query.shape, pages.numpy()
    if tokens == len(tables) and not softcap:
        return [_decoding(query, keys, values, tables, spans.tolist(), scale)]
    bounds = spans.numpy()
    result, length = query.new_zeros(1, tokens, heads, values.shape[3]).transpose(1, 2), tokens // len(tables)
    for row, table in enumerate(tables):
        own = slice(row * length, (row + 1) * length)
        if not len(seeing := bounds[own][bounds[own, 0] < bounds[own, 1]]):
            continue
        first, stop = int(seeing[:, 0].min()), int(seeing[:, 1].max())
        # Unless the spans leave a gap between them, every slot from `first` to `stop` is seen.
        gaps = len(seeing) > 1 and (np.sort(seeing[:, 0])[1:] > np.sort(seeing[:, 1])[:-1]).any()
        key, value = _read(keys, values, table, first, stop)
        within = (spans[None, own] - first).clamp(min=0)
        if gaps:
            every = torch.arange(stop - first, device="cpu")
            unseen = ~((every >= within[0, :, :1]) & (every < within[0, :, 1:])).any(0)[:, None]
            key, value = key.masked_fill(unseen, 0), value.masked_fill(unseen, 0)
        (result[:, :, own],) = attention(query[:, :, own], key, value, None, within, scale, softcap)
    return [result]


def _decoding(
    query: Tensor, keys: Tensor, values: Tensor, tables: np.ndarray, spans: list[list[int]], scale: float
) -> Tensor:
    """Rows of one token, in as few calls as can be: a short row costs what calling costs."""
    (_, heads, tokens, depth), groups, value_depth = query.shape, keys.shape[1], values.shape[3]
    results = []
    for row, (first, stop) in enumerate(spans):
        if first >= stop:
            results.append(query.new_zeros(1, groups, heads // groups, value_depth))
            continue
        # The heads of a group become the rows of one query, so its keys are read once.
        rows = (query if tokens == 1 else query.select(2, row)).reshape(1, groups, -1, depth)
        key, value = _read(keys, values, tables[row], first, stop)
        results.append(torch.nn.functional.scaled_dot_product_attention(rows, key, value, scale=scale))
    if tokens == 1:
        return results[0].reshape(1, heads, 1, value_depth)
    return torch.cat(results).reshape(1, tokens, heads, value_depth).transpose(1, 2)


def _read(keys: Tensor, values: Tensor, table: np.ndarray, first: int, stop: int) -> tuple[Tensor, Tensor]:
    """A row's keys and values at those positions."""
    used = table[first // PAGE : (stop - 1) // PAGE + 1].tolist()
    if used == list(range(used[0], used[0] + len(used))):
        start = used[0] * PAGE + first % PAGE
        return keys.narrow(2, start, stop - first), values.narrow(2, start, stop - first)
    places = np.arange(first, stop)
    slots = torch.from_numpy(table[places // PAGE].astype(np.int64) * PAGE + places % PAGE)
    return keys[:, :, slots], values[:, :, slots]


def _capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, cap: float
) -> Tensor:
    """torch's kernel has no soft cap. The heads that share keys become the rows of one product."""
    batch, heads, rows, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide).reshape(batch, key.shape[1], -1, query.shape[3]) @ key.to(wide).mT
    scores = scores.mul_(scale / cap).tanh_().mul_(cap).view(batch, heads, rows, -1)
    if mask is not None:
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    weights = scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -torch.inf, 0)
    result = weights.view(batch, value.shape[1], -1, value.shape[2]) @ value.to(wide)
    return result.view(batch, heads, rows, -1).to(query.dtype)
