"""Give a replica its cache, measure its speed, and compile its usual steps before the first job."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from potluck.compiler.planning.schedule import DoesNotFit
from potluck.inference.generation.batching import LARGEST_CHUNK, Engine
from potluck.inference.generation.kv_cache import pages_for
from potluck.inference.generation.requests import ROW, Request, power_of_two, step_shape
from potluck.inference.generation.sampling import Sampling
from potluck.inference.serving.messages import Capacity, Sizes
from potluck.ir.attention import PAGE

CHUNK_ALONE = 512  # Tokens of prompts in a step that keeps no reply waiting, at least.
_PAUSE = 0.1  # Seconds for which a chunk may keep the replies waiting.
_TRIES, _WAKING = 20, 1.0  # The most runs of one chunk on a GPU, and the most seconds.
_USUAL_LENGTH = 4096  # Tokens. By default the cache holds a batch of such texts, if memory allows.
# By default a CPU's cache takes the weights' size, within these. A GPU's takes twice it, or the larger one.
_MODEST_BYTES = (256 << 20, 2 << 30)
_FILLED = 0.85  # Of the room that is left. The driver and larger steps need the rest.


def prepare(engine: Engine, sizes: Sizes) -> Capacity:
    context = min(sizes.context or engine.compiler.context, engine.compiler.context)
    pages = pages_for(sizes.cache_tokens) if sizes.cache_tokens else _default_pages(engine, sizes, context)
    engine.fix_cache(pages, sizes.batch)
    context = min(context, pages * PAGE)
    chunk, prompt_seconds = _chunk(engine, sizes, context, pages)
    assert engine.steps
    if engine.steps.keeps_tokens:  # A CPU has no kernels to compile.
        _compile_ahead(engine, sizes.batch, max(chunk, CHUNK_ALONE), context)
    step_seconds = min(_seconds(engine, [1]) for _ in range(3))
    return Capacity(context, sizes.batch, pages * PAGE, chunk, step_seconds, prompt_seconds)


def _default_pages(engine: Engine, sizes: Sizes, context: int) -> int:
    small = engine.plan_fixed(1, 1, 16)
    page_bytes = sum(small.cache_bytes) / 2  # There is a page for padding too.
    on_cpu = any(size for name, size in zip(small.devices, small.cache_bytes, strict=True) if name == "cpu")
    (least, most), weights = _MODEST_BYTES, sum(small.weight_bytes)
    modest = int((min(max(least, weights), most) if on_cpu else max(most, 2 * weights)) / page_bytes)
    wanted = min(modest, max(pages_for(context), sizes.batch * pages_for(min(context, _USUAL_LENGTH))))
    wanted = max(wanted, pages_for(context) if sizes.context else 1)
    for chunk in (CHUNK_ALONE, ROW):  # Smaller chunks leave more for the cache.
        pages = int(wanted / _FILLED) + 1
        while pages > 1:
            try:
                engine.plan_fixed(pages, sizes.batch, chunk)
                break
            except DoesNotFit as error:
                excess = sum(error.schedule.excess(engine.compiler.compiler.machine))
                pages -= max(1, pages // 16, min(pages // 2, int(excess / page_bytes)))
        pages = max(1, int(pages * _FILLED))
        if pages >= min(wanted, pages_for(sizes.context or _USUAL_LENGTH)):
            break
    return min(wanted, pages)


def _chunk(engine: Engine, sizes: Sizes, context: int, pages: int) -> tuple[int, float]:
    """The largest that takes no more than `_PAUSE`, unless one is given, and its seconds for each token."""
    chunk = power_of_two(sizes.chunk + 1) // 2 if sizes.chunk else ROW
    while True:
        lengths = _lengths(min(chunk, pages * PAGE), 1, context)[: sizes.batch]
        is_last = bool(sizes.chunk) or chunk >= min(LARGEST_CHUNK, pages * PAGE)
        assert engine.steps
        seconds = fastest(
            partial(_seconds, engine, lengths), engine.steps.keeps_tokens, _PAUSE / 2 * (not is_last)
        )
        if is_last or 2 * seconds > _PAUSE:
            return chunk, seconds / sum(lengths)
        chunk *= 2


def fastest(measure: Callable[[], float], on_gpu: bool, enough: float) -> float:
    """The least of several times, or the first that is short `enough`.

    A first run compiles. A GPU's second is recorded, and an idle one may take a while to raise its clock.
    """
    times = [measure()]
    if not on_gpu:
        return measure() if times[0] < 10 * _PAUSE else times[0]
    while min(times) > enough and (len(times) < 3 or (len(times) < _TRIES and sum(times[2:]) < _WAKING)):
        times.append(measure())
    return min(times)


def _compile_ahead(engine: Engine, batch: int, chunk: int, context: int) -> None:
    """The largest first, since memory that grows is laid out again."""
    totals = [chunk >> halved for halved in range(chunk.bit_length() - 4)]
    for total in totals:
        for count in (8, 4, 2, 1):
            if count <= min(batch, max(1, total // ROW)):
                engine.reserve(_requests(engine, _lengths(total, count, context)))
    for count in {step_shape([1] * count).rows: count for count in range(batch, 0, -1)}.values():
        engine.reserve(_requests(engine, [1] * count))


def _lengths(total: int, count: int, context: int) -> list[int]:
    """Of `count` prompts, or of more if those would not fit the context."""
    length = min(total // count, power_of_two(context + 1) // 2)
    return [length] * (total // length)


def _requests(engine: Engine, lengths: Sequence[int]) -> list[Request]:
    """Each of another token, so that none finds its pages in the cache."""
    size = engine.compiler.vocabulary
    return [Request([i % size] * length, length, Sampling()) for i, length in enumerate(lengths)]


def _seconds(engine: Engine, lengths: Sequence[int]) -> float:
    requests = _requests(engine, lengths)
    engine.reserve(requests)
    start = time.perf_counter()
    while unread := [request for request in requests if request.length == request.prompt]:
        engine.step([request for request in unread if not request.overflowed])()
        if all(request.overflowed or request.crowded_out for request in unread):
            break
    engine.forget()
    return time.perf_counter() - start
