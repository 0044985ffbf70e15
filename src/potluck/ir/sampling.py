"""Choosing the next token from a row of scores, as one operation.

The reference sorts each row. The kernels find the same token without a sort:

- Top-k's least score is found by narrowing a range: with histograms on Vulkan, and by halves in Triton.
- Top-p's is never found. A token is drawn as if there were no top-p, and is refused if the higher scores
  already hold that much probability. Then only those take part in the next draw, which has the same noise.
  On average that takes no more than 1 - ln(top-p) draws.
- A GPU first summarizes each block of a row, all at once: its highest score, and which of its tokens is
  highest with noise. One workgroup then does the above, and the summaries tell it which blocks to skip.
"""

import torch
from torch import Tensor

from potluck.ir.library import define
from potluck.ir.random import KEYED_UNIFORM

NO_TOKEN = -1  # For a row that holds NaN or +inf, or only -inf.
MOST_BLOCKS = 2048


def block_span(vocabulary: int) -> int:
    """The tokens in each block that a GPU summarizes: a power of two."""
    return max(128, 1 << ((vocabulary - 1) // MOST_BLOCKS).bit_length())


def gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(min=2.0**-25).log()).log()


def sample(scores: Tensor, settings: Tensor, seeds: Tensor) -> Tensor:
    """An int64 token for each row of `scores`, which is [rows, vocabulary].

    `settings` is fp32 [rows, 4]: a temperature, top-k, top-p and min-p, which apply in that order. A top-k
    of 0 keeps every token, and each filter keeps the tokens that tie with its last. A temperature of 0 takes
    the first of the highest scores. Otherwise the token is the highest after adding Gumbel noise, which
    depends only on the row's int64 seed and on the token. Seeds that share their low 32 bits give related
    noise, so a counter must not go in the high ones alone.
    """
    temperature, top_k, top_p, min_p = settings[:, :, None].unbind(1)
    best = scores.float().amax(-1, keepdim=True)
    scaled = (scores.float() - best) / torch.where(temperature > 0, temperature, 1)
    ordered = scaled.sort(-1, descending=True).values
    last = torch.where(top_k > 0, top_k, torch.inf).clamp(max=scores.shape[1]).long() - 1
    chances = torch.where(ordered >= ordered.gather(1, last), ordered, -torch.inf).softmax(-1)
    kept = (chances > 0) & ((chances.cumsum(-1) - chances < top_p) | (top_p >= 1))
    least = torch.where(kept, ordered, 0).amin(-1, keepdim=True).maximum(min_p.log())
    noise = gumbel(KEYED_UNIFORM(seeds, scores.shape))
    drawn = torch.where(scaled >= least, scaled + noise, -torch.inf)
    tokens = torch.where(temperature > 0, drawn, scaled).argmax(-1)
    return torch.where(best[:, 0].isfinite(), tokens, NO_TOKEN)


SAMPLE = define(
    "(Tensor scores, Tensor settings, Tensor seeds) -> Tensor",
    sample,
    lambda scores, *_: scores.new_empty(scores.shape[0], dtype=torch.int64),
)
