# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""`penalize` and `sample`, in two launches each. To sample, many programs summarize blocks of scores, and
then one picks each row's token.

ir/sampling.py explains the method. A summary is four fp32 numbers: the block's highest score (+inf if one is
NaN), the bits of the first token that has it, and the score and the noise of the block's winner. That is the
token that would be drawn if the block were the whole row and nothing were filtered.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from potluck.ir import sampling

_SUMMARIZED, _TILE, _WARPS = 1024, 8192, 16  # Scores to a program; and for picking, scores read at once.
_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_MOST_HALVINGS = tl.constexpr(320)  # More than it takes to get from the range of floats to their least step.
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _scaled(score, best, temperature):
    """The device may divide by multiplying with an inverse, which is infinite for a tiny temperature."""
    return tl.where(score == best, 0.0, (score - best) / temperature)


@triton.jit
def _gumbel(seed, token):
    """From the numbers of `keyed_uniform`."""
    word = token.to(tl.uint32) * 0x9E3779B1 + seed.to(tl.uint32)
    word = (word ^ word >> 16) * 0x7FEB352D ^ (seed >> 32).to(tl.uint32)
    word = (word ^ word >> 15) * 0x846CA68B
    uniform = ((word ^ word >> 16) >> 8).to(tl.float32) * 2.0**-24
    return -tl.log(-tl.log(tl.maximum(uniform, 2.0**-25)))


@triton.jit
def _summarize(scores, settings, seeds, summaries, vocabulary, SPAN: tl.constexpr, BLOCKS: tl.constexpr):
    row, count = tl.program_id(1).to(tl.int64), tl.cdiv(vocabulary, SPAN)
    blocks = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    tokens, inside = blocks[:, None] * SPAN + tl.arange(0, SPAN)[None, :], blocks < count
    scores += row * vocabulary
    summaries += row * 4 * count
    temperature, seed = tl.load(settings + 4 * row), tl.load(seeds + row)
    x = tl.load(scores + tokens, tokens < vocabulary, -_INF).to(tl.float32)
    x = tl.where(x == x, x, _INF)
    peak = tl.max(x, 1)
    first = tl.min(tl.where(x == peak[:, None], tokens, _LAST), 1)
    tl.store(summaries + blocks, peak, inside)
    tl.store(summaries + count + blocks, first.to(tl.float32, bitcast=True), inside)
    if temperature > 0:
        noisy = _scaled(x, peak[:, None], temperature) + _gumbel(seed, tokens)
        winner = blocks * SPAN + tl.argmax(noisy, 1)
        score = tl.load(scores + winner, winner < vocabulary, -_INF).to(tl.float32)
        tl.store(summaries + 2 * count + blocks, score, inside)
        tl.store(summaries + 3 * count + blocks, _gumbel(seed, winner), inside)


@triton.jit
def _list_blocks(places, chosen):
    """Write the numbers of the chosen blocks to `places`, and return how many they are."""
    ones = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(places + tl.cumsum(ones, 0) - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@triton.jit
def _tile(source, start, listed, SPAN: tl.constexpr, BLOCKS: tl.constexpr):
    """The scores and the tokens of some listed blocks, with -inf where there is none."""
    scores, vocabulary, places = source
    at = start + tl.arange(0, BLOCKS)[:, None]
    tokens = tl.load(places + at, at < listed, 0) * SPAN + tl.arange(0, SPAN)[None, :]
    return tl.load(scores + tokens, (at < listed) & (tokens < vocabulary), -_INF).to(tl.float32), tokens


@triton.jit
def _middle(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _below_top_k(peaks, k, best):
    """A number that at least k of the blocks' peaks reach, and about 2 k at most."""
    low, high, halvings = tl.full((), _LOWEST, tl.float32), best, 0
    while (low < high) & (halvings < _MOST_HALVINGS):
        middle = _middle(low, high)
        reached = tl.sum((peaks >= middle).to(tl.int32), 0)
        if reached < k:
            high = tl.max(tl.where(peaks >= middle, -_INF, peaks), 0)
        else:
            low = tl.min(tl.where(peaks >= middle, peaks, _INF), 0)
            high = tl.where(reached <= 2 * k, low, high)
        halvings += 1
    return low


@triton.jit
def _kth_highest(source, listed, k, low, high, SPAN: tl.constexpr, BLOCKS: tl.constexpr):
    halvings = 0
    while (low < high) & (halvings < _MOST_HALVINGS):
        middle, counts = _middle(low, high), tl.zeros((BLOCKS, SPAN), tl.int32)
        above, below = tl.full((BLOCKS, SPAN), _INF, tl.float32), tl.full((BLOCKS, SPAN), -_INF, tl.float32)
        start = 0
        while start < listed:
            x, _ = _tile(source, start, listed, SPAN, BLOCKS)
            start += BLOCKS
            counts += (x >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= middle, x, _INF))
            below = tl.maximum(below, tl.where(x >= middle, -_INF, x))
        reached = tl.sum(counts)
        if reached < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
            high = tl.where(reached == k, low, high)
        halvings += 1
    return low


@triton.jit
def _allowed(score, best, temperature, known):
    """Whether the filters may keep a score, by what is known of them so far."""
    least, refused, least_scaled = known
    return (score >= least) & (score > refused) & (_scaled(score, best, temperature) >= least_scaled)


@triton.jit
def _draw(source, listed, seed, best, temperature, known, SPAN: tl.constexpr, BLOCKS: tl.constexpr):
    """The allowed token of the listed blocks that is highest after scaling and noise."""
    highest, token = tl.full((), -_INF, tl.float32), 0
    start = 0
    while start < listed:
        x, tokens = _tile(source, start, listed, SPAN, BLOCKS)
        start += BLOCKS
        noisy = _scaled(x, best, temperature) + _gumbel(seed, tokens)
        noisy = tl.where(_allowed(x, best, temperature, known), noisy, -_INF)
        top = tl.max(noisy)
        if top > highest:
            highest, token = top, tl.min(tl.where(noisy == top, tokens, _LAST))
    return token


@triton.jit
def _share_above(source, listed, score, least, best, temperature, SPAN: tl.constexpr, BLOCKS: tl.constexpr):
    """Of the probability of the scores from `least` up."""
    total, above = tl.zeros((BLOCKS, SPAN), tl.float32), tl.zeros((BLOCKS, SPAN), tl.float32)
    start = 0
    while start < listed:
        x, _ = _tile(source, start, listed, SPAN, BLOCKS)
        start += BLOCKS
        masses = tl.where(x >= least, tl.exp(_scaled(x, best, temperature)), 0.0)
        total += masses
        above += tl.where(x > score, masses, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _pick(
    scores,
    settings,
    seeds,
    summaries,
    places,
    tokens,
    vocabulary,
    SPAN: tl.constexpr,
    BLOCKS: tl.constexpr,
    ALL: tl.constexpr,
):
    row, count, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, SPAN), tl.arange(0, ALL)
    scores += row * vocabulary
    settings += 4 * row
    summaries += row * 4 * count
    places += row * count
    source, inside, temperature = (scores, vocabulary, places), blocks < count, tl.load(settings)
    peaks = tl.load(summaries + blocks, inside, -_INF)
    firsts = tl.load(summaries + count + blocks, inside, 0.0).to(tl.int32, bitcast=True)
    best = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == best, firsts, _LAST), 0)
    if tl.abs(best) == _INF:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 0:
        k, top_p, seed = tl.floor(tl.load(settings + 1)), tl.load(settings + 2), tl.load(seeds + row)
        least_scaled = tl.minimum(tl.log(tl.load(settings + 3)), 0.0)
        winners = tl.load(summaries + 2 * count + blocks, inside, -_INF)
        bounds = _scaled(winners, best, temperature) + tl.load(summaries + 3 * count + blocks, inside, 0.0)
        least, refused = tl.full((), _LOWEST, tl.float32), tl.full((), -_INF, tl.float32)
        if (k > 0) & (k < vocabulary):
            if k <= count:
                least = _below_top_k(peaks, k, best)
            least = _kth_highest(source, _list_blocks(places, peaks >= least), k, least, best, SPAN, BLOCKS)
        while refused < best:
            known = least, refused, least_scaled
            leader = tl.max(tl.where(_allowed(winners, best, temperature, known), bounds, -_INF), 0)
            listed = _list_blocks(places, _allowed(peaks, best, temperature, known) & (bounds >= leader))
            token = _draw(source, listed, seed, best, temperature, known, SPAN, BLOCKS)
            score, refused = tl.load(scores + token).to(tl.float32), best
            if (top_p < 1) & (score < best):
                listed = _list_blocks(places, peaks >= least)
                if _share_above(source, listed, score, least, best, temperature, SPAN, BLOCKS) >= top_p:
                    refused = score
    tl.store(tokens + row, token)


def sample(scores: Tensor, settings: Tensor, seeds: Tensor, out: Tensor | None = None) -> list[Tensor]:
    rows, vocabulary = scores.shape
    span = sampling.block_span(vocabulary)
    count, together = triton.cdiv(vocabulary, span), max(_SUMMARIZED // span, 1)
    inputs = scores.contiguous(), settings.contiguous(), seeds.contiguous()
    summaries = scores.new_empty(rows, 4, count, dtype=torch.float32)
    places = scores.new_empty(rows, count, dtype=torch.int32)
    tokens = scores.new_empty(rows, dtype=torch.int64) if out is None else out
    _summarize[triton.cdiv(count, together), rows](*inputs, summaries, vocabulary, span, together)
    sizes = span, max(_TILE // span, 1), triton.next_power_of_2(count)
    _pick[(rows,)](*inputs, summaries, places, tokens, vocabulary, *sizes, num_warps=_WARPS)
    return [tokens]


@triton.jit(do_not_specialize=["listed"])
def _penalize(
    scores, latest, penalties, tokens, amounts, y, size, listed, LISTED: tl.constexpr, BLOCK: tl.constexpr
):
    """Every token as if it had no count and no bias, or with `LISTED`, those that have."""
    row, places = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, counts, bias = places, tl.zeros((BLOCK,), tl.float32), 0.0
    if LISTED:
        inside = places < listed
        token = tl.load(tokens + row * listed + places, inside, size).to(tl.int32)
        counts = tl.load(amounts + 2 * row * listed + places, inside, 0.0)
        bias = tl.load(amounts + (2 * row + 1) * listed + places, inside, 0.0)
    penalties += 4 * row
    counts += tl.where(token == tl.load(latest + row), tl.load(penalties + 3), 0.0)
    score, repetition = (
        tl.load(scores + row * size + token, token < size).to(tl.float32) + bias,
        tl.load(penalties),
    )
    score = tl.where(counts > 0, tl.where(score < 0, score * repetition, score / repetition), score)
    score -= tl.floor(counts) * tl.load(penalties + 2) + tl.where(counts >= 1, tl.load(penalties + 1), 0.0)
    tl.store(y + row * size + token, score, token < size)


def penalize(*given: Tensor, out: Tensor | None = None) -> list[Tensor]:
    scores, _, _, tokens, _ = inputs = [x.contiguous() for x in given]
    (rows, size), listed = scores.shape, tokens.shape[1]
    y = torch.empty_like(scores, dtype=torch.float32) if out is None else out
    for count, only_listed in ((size, False), (listed, True)):
        _penalize[triton.cdiv(count, _SUMMARIZED), rows](*inputs, y, size, listed, only_listed, _SUMMARIZED)
    return [y]
