"""The result of `potluck.attention` on the CPU, a run of queries at a time.

Each run reads only the keys that some span of it holds, so memory is linear in the length.
"""

import torch
from torch import Tensor

_RUN = 256  # Queries.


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
    for start in range(0, query.shape[2], _RUN):
        rows, first, stop = slice(start, start + _RUN), 0, keys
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
