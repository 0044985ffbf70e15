"""Changing tokens' scores by a bias, and by how often they have occurred, as one operation."""

import torch
from torch import Tensor

from potluck.ir.library import define

IN_PROMPT = (
    0.25  # Added to the count of a token that the prompt holds. Each time that it is generated adds 1.
)


def penalize(scores: Tensor, latest: Tensor, penalties: Tensor, tokens: Tensor, amounts: Tensor) -> Tensor:
    """Scores [rows, vocabulary] in fp32, after the bias and then the three penalties.

    `tokens` is [rows, n]: distinct ones, padded with the vocabulary's size. `amounts` is [rows, 2, n]: their
    counts, and their biases. The counts leave out each row's `latest` token, which the host may not know yet.
    `penalties` is [rows, 4]: for repetition, presence and frequency, and what `latest` adds to its count.
    The first applies to the prompt's tokens too, and the other two only to generated ones.
    """
    rows, size = scores.shape
    repetition, presence, frequency, step = penalties[:, :, None].unbind(1)
    table = amounts.new_zeros(rows, 2, size + 8).scatter(2, tokens[:, None].expand(-1, 2, -1), amounts)
    counts, bias = table[..., :size].unbind(1)
    counts = counts + (torch.arange(size, device=scores.device) == latest[:, None]) * step
    scores = scores.float() + bias
    scores = torch.where(
        counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores
    )
    return scores - counts.floor() * frequency - (counts >= 1) * presence


PENALIZE = define(
    "(Tensor scores, Tensor latest, Tensor penalties, Tensor tokens, Tensor amounts) -> Tensor",
    penalize,
    lambda scores, *_: scores.new_empty(scores.shape, dtype=torch.float32),
)
