# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""The Triton kernels of attention, which `triton.attention` launches.

A block holds a tile of M queries by N keys at a time, so the scores never exist whole. A tile's queries are
pairs of a token and a head, for all the heads that share one key-value head, whose keys are thus read once.
"""

import triton
import triton.language as tl

from potluck.backends.torch.triton.vectors import address, alignment, load_vectors, padded, store_vectors
from potluck.ir import attention, random

PAGE = tl.constexpr(attention.PAGE)
KEY_STEP, QUERY_STEP, HEAD_STEP = (tl.constexpr(step) for step in random.STEPS[:3])
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(2**30)  # Past every position.
SCAN = tl.constexpr(1024)  # Spans that a block reads at once.


@triton.jit
def _load_run(x, batch, head, first, wanted, DEPTH: tl.constexpr):
    """The vectors of consecutive tokens."""
    steps = tl.arange(0, wanted.shape[0]) * (x[3] // 16) * alignment(DEPTH)
    return load_vectors(address(x, batch, head, tl.cast(first, tl.int32), DEPTH) + steps, wanted, DEPTH)


@triton.jit
def _place(tiles, heads):
    """This block's batch, key-value head and tile."""
    block = tl.program_id(0)
    return block // tiles // heads, block // tiles % heads, block % tiles


@triton.jit
def _query_tile(queries, heads, GROUP: tl.constexpr, M: tl.constexpr):
    """The batch, the key-value head, and each query's head and token. Late tiles, the longest, go first."""
    tiles = tl.cdiv(queries * GROUP, M)
    batch, shared, tile = _place(tiles, heads)
    pairs = (tiles - 1 - tile) * M + tl.arange(0, M)
    last_batch = tl.num_programs(0) // tiles // heads - 1
    return last_batch - batch, shared, shared * GROUP + pairs % GROUP, pairs // GROUP


@triton.jit
def _spans(spans, row, token, queries, keys):
    """Each token's first key and one past its last, within the keys that exist."""
    if spans is None:
        first, end = tl.zeros_like(token), tl.where(token < queries, keys, 0)
    else:
        first = tl.maximum(tl.load(spans + 2 * (row + token), token < queries, 0), 0)
        end = tl.minimum(tl.load(spans + 2 * (row + token) + 1, token < queries, 0), keys)
    return first, end


@triton.jit
def _bounds(first, end):
    """The keys that any of the spans holds, then those that all of them hold. Empty spans do not count."""
    sees = first < end
    low, high = tl.min(tl.where(sees, first, FAR)), tl.max(tl.where(sees, end, 0))
    common_low, common_high = tl.max(tl.where(sees, first, 0)), tl.min(tl.where(sees, end, FAR))
    return tl.minimum(low, high), high, common_low, tl.minimum(common_high, high)


@triton.jit
def _tanh(x):
    """The series keeps the small values' digits, which the quotient loses."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.02, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _scores(products, scale, softcap):
    """The scores, and their derivatives by the scaled products."""
    if softcap is None:
        scores, slope = products * scale, 1.0
    else:
        capped = _tanh(products * (scale / softcap))
        scores, slope = capped * softcap, 1 - capped * capped
    return scores, slope


@triton.jit
def _masked(scores, mask, batch, head, token, position, queries, keys):
    """`head`, `token` and `position` broadcast to the tile. The mask's rows have a rounded length."""
    if mask is not None:
        inside = (token < queries) & (position < _rounded(keys))
        given = tl.load(address(mask, batch, head, token, 16) + position, inside, 0)
        if given.dtype == tl.uint8:
            scores = tl.where(given != 0, scores, -INF)
        else:
            scores += given.to(tl.float32)
    return scores


@triton.jit
def _kept(seed, head, token, position, threshold):
    """Whether 2^24 times `keyed_uniform` is at least `threshold`, with few operations for each weight."""
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    word = low + head.to(tl.uint32) * HEAD_STEP + token.to(tl.uint32) * QUERY_STEP
    word += position.to(tl.uint32) * KEY_STEP
    word = (word ^ word >> 16) * 0x7FEB352D
    word = (word ^ word >> 15 ^ (high ^ high >> 15)) * 0x846CA68B
    return (word ^ word >> 16) > (threshold.to(tl.uint32) << 8) - 1


@triton.jit
def _softmax_step(scores, peak, total):
    """A running softmax: the weights, the new peak and total, and the factor for what was summed before."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(higher == -INF, 0.0, higher)
    weights = tl.exp2((scores - base[:, None]) * LOG2_E)
    shrink = tl.exp2((peak - base) * LOG2_E)
    return weights, higher, total * shrink + tl.sum(weights, 1), shrink[:, None]


@triton.jit
def _slot(pages, row, keys, position):
    if pages is not None:
        position = tl.load(pages + row * (keys // PAGE) + position // PAGE) * PAGE + position % PAGE
    return position


@triton.jit(
    do_not_specialize=["span_stride", "threshold", "heads", "queries", "keys"],
    do_not_specialize_on_alignment=["pages", "spans", "seeds"],
)
def forward(
    result,
    normalizer,
    pages,
    query,
    key,
    value,
    mask,
    spans,
    span_stride,
    scale,
    softcap,
    seeds,
    threshold,
    boost,
    heads,
    queries,
    keys,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """With `pages`, a batch is a row of the table. `boost` multiplies the weights that dropout keeps."""
    batch, shared, head, token = _query_tile(queries, heads, GROUP, M)
    q = load_vectors(address(query, batch, head, token, DEPTH), token < queries, DEPTH)
    first, end = _spans(spans, batch * span_stride, token, queries, keys)
    low, high, common_low, common_high = _bounds(first, end)
    # Inner tiles of keys are seen whole by every query. The outer ones lie before and after them.
    inner_first = tl.cdiv(common_low, N)
    inner = tl.maximum(common_high // N - inner_first, 0)
    if seeds is not None:
        seed = tl.load(seeds + batch)
    peak, total = tl.full((M,), -INF, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, padded(VALUE_DEPTH)), tl.float32)
    for outer in tl.static_range(2):
        begin = low // N if outer else inner_first
        stop = tl.cdiv(high, N) - inner if outer else inner_first + inner
        for tile in tl.range(begin, stop, num_stages=1 if outer and pages is not None else None):
            start = (tl.where(tile < inner_first, tile, tile + inner) if outer else tile) * N
            position = start + tl.arange(0, N)
            exists = position < high if outer else tl.full((N,), True, tl.int1)
            slot = _slot(pages, batch, keys, start)
            k = _load_run(key, batch, shared, slot, exists, DEPTH)
            v = _load_run(value, batch, shared, slot, exists, VALUE_DEPTH)
            scores, _ = _scores(tl.dot(q, k.T, input_precision=PRECISION), scale, softcap)
            scores = _masked(
                scores, mask, batch, head[:, None], token[:, None], position[None, :], queries, keys
            )
            if outer:
                seen = (position[None, :] >= first[:, None]) & (position[None, :] < end[:, None])
                scores = tl.where(seen, scores, -INF)
                if pages is not None:  # A weight of 0 would not stop a NaN.
                    v = tl.where(tl.max(seen.to(tl.int32), 0)[:, None] != 0, v, tl.zeros_like(v))
            weights, peak, total, shrink = _softmax_step(scores, peak, total)
            if seeds is not None:
                kept = _kept(seed, head[:, None], token[:, None], position[None, :], threshold)
                weights = tl.where(kept, weights, 0.0)
            sums = tl.dot(weights.to(v.dtype), v, sums * shrink, input_precision=PRECISION)
    blind = (first >= end) | (total == 0)
    total = tl.where(blind, 1.0, total)
    sums = tl.where(blind[:, None], 0.0, sums * (boost / total)[:, None])
    store_vectors(address(result, batch, head, token, VALUE_DEPTH), sums, token < queries, VALUE_DEPTH)
    if normalizer is not None:
        at = (batch.to(tl.int64) * heads * GROUP + head) * queries + token
        tl.store(normalizer + at, tl.where(blind, -INF, peak + tl.log(total)), token < queries)


@triton.jit(do_not_specialize=["heads", "keys", "parts"], do_not_specialize_on_alignment=["pages", "spans"])
def decode(
    result,
    partial,
    arrived,
    pages,
    query,
    key,
    value,
    spans,
    scale,
    softcap,
    heads,
    keys,
    parts,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    LEAST: tl.constexpr,
):
    """Paged attention for rows of one token. Up to `parts` blocks share a span, `LEAST` tiles or more each.

    They count themselves in `arrived`. The last to finish combines the `partial` results, and zeroes the
    count.
    """
    row, tile, part = _place(parts, heads * tl.cdiv(GROUP, M))
    shared, members = tile % heads, tile // heads * M + tl.arange(0, M)
    head, token = shared * GROUP + members, tl.zeros_like(row)
    q = load_vectors(address(query, row, head, token, DEPTH), members < GROUP, DEPTH)
    first, end = _spans(spans, row, token, 1, keys)
    tiles = tl.where(first < end, tl.cdiv(end, N) - first // N, 0)
    each = tl.maximum(tl.cdiv(tiles, parts), LEAST)
    used = tl.maximum(tl.cdiv(tiles, each), 1)
    if part >= used:
        return
    peak, total = tl.full((M,), -INF, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, padded(VALUE_DEPTH)), tl.float32)
    for i in range(part * each, tl.minimum(part * each + each, tiles)):
        start = (first // N + i) * N
        position = start + tl.arange(0, N)
        seen = (position >= first) & (position < end)
        slot = _slot(pages, row, keys, start)
        k = _load_run(key, row, shared, slot, seen, DEPTH)
        v = _load_run(value, row, shared, slot, seen, VALUE_DEPTH)
        scores, _ = _scores(tl.dot(q, k.T, input_precision=PRECISION), scale, softcap)
        weights, peak, total, shrink = _softmax_step(tl.where(seen[None, :], scores, -INF), peak, total)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink, input_precision=PRECISION)
    total = tl.where(total == 0, 1.0, total)
    sums /= total[:, None]
    if used == 1:
        store_vectors(address(result, row, head, token, VALUE_DEPTH), sums, members < GROUP, VALUE_DEPTH)
    else:
        # A partial result is a vector, then its log-sum-exp, with room to keep the next one aligned.
        SIZE: tl.constexpr = padded(VALUE_DEPTH) + 4
        own = partial + ((row * heads * GROUP + head) * parts + part) * SIZE
        store_vectors(own, sums, members < GROUP, padded(VALUE_DEPTH))
        tl.store(own + padded(VALUE_DEPTH), peak + tl.log(total), members < GROUP)
        tl.debug_barrier()  # Every thread has stored its share before one of them counts the block.
        count = arrived + tl.program_id(0) // parts
        if tl.atomic_add(count, 1, sem="acq_rel") == used - 1:
            tl.store(count, 0)
            members_left = tile // heads * M + tl.arange(0, min(M, triton.next_power_of_2(GROUP)))
            head_left = shared * GROUP + members_left
            firsts = partial + (row * heads * GROUP + head_left) * parts * SIZE
            combined = _combined(firsts, members_left < GROUP, used, padded(VALUE_DEPTH))
            where = address(result, row, head_left, token, VALUE_DEPTH)
            store_vectors(where, combined, members_left < GROUP, VALUE_DEPTH)


@triton.jit
def _combined(firsts, wanted, used, WIDTH: tl.constexpr):
    """The mean of each head's partial results, weighted by the softmax of their log-sum-exps."""
    HEADS: tl.constexpr = firsts.shape[0]
    AT_ONCE: tl.constexpr = min(32, max(1, 8192 // (HEADS * WIDTH)))
    peak, total = tl.full((HEADS,), -INF, tl.float32), tl.zeros((HEADS,), tl.float32)
    sums = tl.zeros((HEADS, WIDTH), tl.float32)
    for start in tl.range(0, used, AT_ONCE, num_stages=1):
        part = start + tl.arange(0, AT_ONCE)[None, :]
        at, exists = firsts[:, None] + part * (WIDTH + 4), wanted[:, None] & (part < used)
        columns = tl.arange(0, WIDTH)[None, None, :]
        vectors = tl.load(at[:, :, None] + columns, exists[:, :, None], 0.0, cache_modifier=".cg")
        scores = tl.load(at + WIDTH, exists, -INF, cache_modifier=".cg")
        weights, peak, total, shrink = _softmax_step(scores, peak, total)
        sums = sums * shrink + tl.sum(vectors * weights[:, :, None], 1)
    return sums / tl.where(total == 0, 1.0, total)[:, None]


@triton.jit
def _rounded(length):
    """To a multiple of 16, so that a thread can read several neighbours at once."""
    return tl.cdiv(length, 16) * 16


@triton.jit(
    do_not_specialize=["span_stride", "threshold", "heads", "queries", "keys"],
    do_not_specialize_on_alignment=["normalizer", "spans", "seeds"],
)
def query_gradient(
    of_query,
    result,
    normalizer,
    grad,
    notes,
    query,
    key,
    value,
    mask,
    spans,
    span_stride,
    scale,
    softcap,
    seeds,
    threshold,
    boost,
    heads,
    queries,
    keys,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """It also writes `notes` for `key_gradients`: each head's normalizers, then its `sum(grad * result)`."""
    batch, shared, head, token = _query_tile(_rounded(queries), heads, GROUP, M)
    real = token < queries
    q = load_vectors(address(query, batch, head, token, DEPTH), real, DEPTH)
    g = load_vectors(address(grad, batch, head, token, VALUE_DEPTH), real, VALUE_DEPTH)
    y = load_vectors(address(result, batch, head, token, VALUE_DEPTH), real, VALUE_DEPTH)
    row = batch.to(tl.int64) * heads * GROUP + head
    base = tl.load(normalizer + row * queries + token, real, -INF)
    base = tl.where(base == -INF, INF, base)  # A query that sees nothing gets weights of 0.
    mean = tl.sum(g.to(tl.float32) * y.to(tl.float32), 1)
    tl.store(notes + 2 * row * _rounded(queries) + token, base, token < _rounded(queries))
    tl.store(notes + (2 * row + 1) * _rounded(queries) + token, mean, token < _rounded(queries))
    first, end = _spans(spans, batch * span_stride, token, queries, keys)
    low, high, common_low, common_high = _bounds(first, end)
    if seeds is not None:
        seed = tl.load(seeds + batch)
    sums = tl.zeros((M, padded(DEPTH)), tl.float32)
    for tile in range(low // N, tl.cdiv(high, N)):
        start = tile * N
        position = start + tl.arange(0, N)
        k = _load_run(key, batch, shared, start, position < high, DEPTH)
        v = _load_run(value, batch, shared, start, position < high, VALUE_DEPTH)
        scores, slope = _scores(tl.dot(q, k.T, input_precision=PRECISION), scale, softcap)
        of_weights = tl.dot(g, v.T, input_precision=PRECISION)
        scores = _masked(scores, mask, batch, head[:, None], token[:, None], position[None, :], queries, keys)
        weights = tl.exp2((scores - base[:, None]) * LOG2_E)
        if (start < common_low) | (start + N > common_high):
            seen = (position[None, :] >= first[:, None]) & (position[None, :] < end[:, None])
            weights = tl.where(seen, weights, 0.0)
        if seeds is not None:
            kept = _kept(seed, head[:, None], token[:, None], position[None, :], threshold)
            of_weights = tl.where(kept, of_weights, 0.0) * boost
        of_scores = weights * (of_weights - mean[:, None]) * slope
        sums = tl.dot(of_scores.to(k.dtype), k, sums, input_precision=PRECISION)
    store_vectors(address(of_query, batch, head, token, DEPTH), sums * scale, real, DEPTH)


@triton.jit
def _readers(spans, row, queries, keys, start, stop):
    """The range of the tokens that see any of these keys, then a range of tokens that see them all."""
    low, high, common_low, common_high, count = FAR, 0, FAR, 0, 0
    for begin in tl.range(0, queries, SCAN, num_stages=1):
        token = begin + tl.arange(0, SCAN)
        first, end = _spans(spans, row, token, queries, keys)
        some, whole = tl.maximum(first, start) < tl.minimum(end, stop), (first <= start) & (end >= stop)
        low = tl.minimum(low, tl.min(tl.where(some, token, FAR)))
        high = tl.maximum(high, tl.max(tl.where(some, token + 1, 0)))
        common_low = tl.minimum(common_low, tl.min(tl.where(whole, token, FAR)))
        common_high = tl.maximum(common_high, tl.max(tl.where(whole, token + 1, 0)))
        count += tl.sum(whole.to(tl.int32))
    return (
        tl.minimum(low, high),
        high,
        common_low,
        tl.where(count == common_high - common_low, common_high, 0),
    )


@triton.jit(
    do_not_specialize=["span_stride", "threshold", "heads", "queries", "keys"],
    do_not_specialize_on_alignment=["spans", "seeds"],
)
def key_gradients(
    of_key,
    of_value,
    grad,
    notes,
    query,
    key,
    value,
    mask,
    spans,
    span_stride,
    scale,
    softcap,
    seeds,
    threshold,
    boost,
    heads,
    queries,
    keys,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """A block owns N keys and their values, so it needs no atomic sums. Its tiles are keys by tokens."""
    batch, shared, tile = _place(tl.cdiv(keys, N), heads)
    position = tile * N + tl.arange(0, N)
    k = _load_run(key, batch, shared, tile * N, position < keys, DEPTH)
    v = _load_run(value, batch, shared, tile * N, position < keys, VALUE_DEPTH)
    if spans is None:
        low, high = 0, queries
    else:
        low, high, common_low, common_high = _readers(
            spans, batch * span_stride, queries, keys, tile * N, tl.minimum(tile * N + N, keys)
        )
    if seeds is not None:
        seed = tl.load(seeds + batch)
    key_sums = tl.zeros((N, padded(DEPTH)), tl.float32)
    value_sums = tl.zeros((N, padded(VALUE_DEPTH)), tl.float32)
    for member in range(GROUP):
        head = shared * GROUP + member
        noted = notes + 2 * (batch.to(tl.int64) * heads * GROUP + head) * _rounded(queries)
        for step in range(low // M, tl.cdiv(high, M)):
            start = step * M
            token = start + tl.arange(0, M)
            q = _load_run(query, batch, head, start, token < high, DEPTH)
            g = _load_run(grad, batch, head, start, token < high, VALUE_DEPTH)
            base = tl.load(noted + token, token < _rounded(queries), INF)
            mean = tl.load(noted + _rounded(queries) + token, token < _rounded(queries), 0.0)
            scores, slope = _scores(tl.dot(k, q.T, input_precision=PRECISION), scale, softcap)
            of_weights = tl.dot(v, g.T, input_precision=PRECISION)
            scores = _masked(scores, mask, batch, head, token[None, :], position[:, None], queries, keys)
            weights = tl.exp2((scores - base[None, :]) * LOG2_E)
            if spans is not None:  # noqa: SIM102 (this one is decided while compiling)
                if (start < common_low) | (start + M > common_high):
                    first, end = _spans(spans, batch * span_stride, token, queries, keys)
                    seen = (position[:, None] >= first[None, :]) & (position[:, None] < end[None, :])
                    weights = tl.where(seen, weights, 0.0)
            dropped = weights
            if seeds is not None:
                kept = _kept(seed, head, token[None, :], position[:, None], threshold)
                dropped, of_weights = tl.where(kept, weights, 0.0), tl.where(kept, of_weights, 0.0) * boost
            value_sums = tl.dot(dropped.to(g.dtype), g, value_sums, input_precision=PRECISION)
            of_scores = weights * (of_weights - mean[None, :]) * slope
            key_sums = tl.dot(of_scores.to(q.dtype), q, key_sums, input_precision=PRECISION)
    exists = position < keys
    store_vectors(address(of_key, batch, shared, position, DEPTH), key_sums * scale, exists, DEPTH)
    store_vectors(
        address(of_value, batch, shared, position, VALUE_DEPTH), value_sums * boost, exists, VALUE_DEPTH
    )
