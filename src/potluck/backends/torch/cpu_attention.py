"""The results of `potluck.attention` and `paged_attention` on the CPU, a run of queries at a time.

Each run reads only the keys that some span of it holds, so memory is linear in the length.
"""

import numpy as np
import torch
from torch import Tensor

from potluck.ir.attention import PAGE

RUN = 256  # Queries.


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
) -> list[Tensor]:
    results, keys = [], key.shape[2]
    for start in range(0, query.shape[2], RUN):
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
        operands = query[:, :, rows], key[:, :, first:stop], value[:, :, first:stop]
        if softcap:
            results.append(_capped(*operands, seen, scale, softcap))
        else:
            attend = torch.nn.functional.scaled_dot_product_attention
            results.append(attend(*operands, seen, scale=scale, enable_gqa=True))
    return results if len(results) == 1 else [torch.cat(results, 2)]


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> list[Tensor]:
    """Neighbouring pages are read in place, and others are gathered."""
    (_, heads, tokens, depth), tables, bounds = query.shape, pages.numpy(), spans.numpy()
    result, length = query.new_zeros(1, tokens, heads, values.shape[3]).transpose(1, 2), tokens // len(tables)
    for row, table in enumerate(tables):
        own = slice(row * length, (row + 1) * length)
        if not len(seeing := bounds[own][bounds[own, 0] < bounds[own, 1]]):
            continue
        first, stop = int(seeing[:, 0].min()), int(seeing[:, 1].max())
        used = table[first // PAGE : (stop - 1) // PAGE + 1]
        slots: slice | Tensor = slice(start := int(used[0]) * PAGE + first % PAGE, start + stop - first)
        # Unless the spans leave a gap between them, every slot from `first` to `stop` is seen.
        gaps = len(seeing) > 1 and (np.sort(seeing[:, 0])[1:] > np.sort(seeing[:, 1])[:-1]).any()
        if len(used) > 1 and (np.diff(used) != 1).any():
            places = np.arange(first, stop)
            slots = torch.from_numpy(table[places // PAGE].astype(np.int64) * PAGE + places % PAGE)
        key, value = keys[:, :, slots], values[:, :, slots]
        if length == 1 and not softcap:
            # The heads of a group become the rows of one query, so its keys are read once.
            rows = query[0, :, row].reshape(1, key.shape[1], -1, depth)
            found = torch.nn.functional.scaled_dot_product_attention(rows, key, value, scale=scale)
            result[0, :, row] = found.reshape(heads, -1)
            continue
        within = (spans[None, own] - first).clamp(min=0)
        if gaps:
            every = torch.arange(stop - first, device="cpu")
            unseen = ~((every >= within[0, :, :1]) & (every < within[0, :, 1:])).any(0)[:, None]
            key, value = key.masked_fill(unseen, 0), value.masked_fill(unseen, 0)
        (result[:, :, own],) = attention(query[:, :, own], key, value, None, within, scale, softcap)
    return [result]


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
