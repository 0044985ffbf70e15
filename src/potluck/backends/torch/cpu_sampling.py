"""`sample` on the CPU, a row at a time and without a sort. ir/sampling.py explains the method."""

import math

import torch
from torch import Tensor

from potluck.ir.random import KEYED_UNIFORM
from potluck.ir.sampling import NO_TOKEN, gumbel


def sample(scores: Tensor, settings: Tensor, seeds: Tensor) -> list[Tensor]:
    best, tokens = scores.max(-1)
    tokens = torch.where(best.isfinite(), tokens, NO_TOKEN)
    for row, (token, own) in enumerate(zip(tokens.tolist(), settings.tolist(), strict=True)):
        temperature, top_k, top_p, min_p = own
        if temperature > 0 and token != NO_TOKEN:
            scaled = (scores[row].float() - best[row]) / temperature
            tokens[row] = _draw(scaled, int(min(top_k, len(scaled))), top_p, min_p, seeds[row, None])
    return [tokens]


def _draw(scaled: Tensor, top_k: int, top_p: float, min_p: float, seed: Tensor) -> Tensor:
    uniform, tokens = KEYED_UNIFORM(seed, [1, len(scaled)])[0], torch.arange(len(scaled), device="cpu")
    if 0 < top_k < len(scaled):
        tokens = (scaled >= scaled.topk(top_k, sorted=False).values.min()).nonzero()[:, 0]
        scaled, uniform = scaled[tokens], uniform[tokens]
    chances, noisy = scaled.softmax(0), scaled + gumbel(uniform)
    if min_p > 0:
        noisy = torch.where(scaled >= math.log(min_p), noisy, -torch.inf)
    while True:
        winner = noisy.max(0).indices
        if top_p >= 1 or scaled[winner] == 0 or chances @ (higher := scaled > scaled[winner]).float() < top_p:
            return tokens[winner]
        noisy = torch.where(higher, noisy, -torch.inf)
