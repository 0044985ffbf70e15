"""The engine of generation: it takes one step for any set of requests, over a paged cache on each replica."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from potluck.compiler.generation import StepCompiler
from potluck.compiler.planning.layouts import CompiledGraph
from potluck.compiler.planning.plan import Plan
from potluck.compiler.planning.schedule import DoesNotFit
from potluck.inference.generation.kv_cache import PagePool, pages_for
from potluck.inference.generation.requests import (
    ROW,
    Piece,
    Request,
    pack,
    power_of_two,
    shape_of,
    step_shape,
)
from potluck.inference.generation.steps import Shapes, Steps
from potluck.ir.attention import PAGE
from potluck.ir.sampling import NO_TOKEN
from potluck.runtime.session import Session

LARGEST_CHUNK = 4096  # Tokens of prompts in one step. More would be no faster.
_SMALLEST_CHUNK = 16
_FEWEST_PAGES = 4
_SCORED = 2 * ROW  # Tokens of prompts in one step whose scores go to the host.

Work = list[list[Piece]]  # For each replica.


class Engine:
    """Where a request grows past one of `boundaries`, the model computes all of its keys again."""

    def __init__(self, compiler: StepCompiler, session: Session, boundaries: Sequence[int]) -> None:
        self.compiler, self._session, self._boundaries = compiler, session, boundaries
        self.steps: Steps | None = None
        self.tokens_read = 0  # By all steps so far, without padding.
        self.has_decoded = False  # With this cache, so that a step of decoding is quick to queue.
        self._pools: list[PagePool] = []
        self._leased: set[Request] = set()
        self._chunk = LARGEST_CHUNK
        self._least: tuple[list[int], list[int]] = [], []  # The pages and rows that were last asked for.

    def make_room(self, requests: Sequence[Request], length: int | None = None) -> None:
        """A cache for all of these at once, of `length` tokens each if that is given. None may be running.

        Otherwise it doubles as needed, since each size has its own steps. It keeps what the requests can use.
        """
        needs, rows = ([0] * self.compiler.compiler.layout.replicas for _ in range(2))
        for request in requests:
            needs[request.replica] += pages_for(length or request.limit)
            rows[request.replica] += 1
        old, self._least = self.steps, (needs, rows)
        if old and all(need < size or not need for need, size in zip(needs, old.pages, strict=True)):
            return
        roomy = [need and max(_FEWEST_PAGES, power_of_two(need)) for need in needs]
        if old:
            roomy = [max(own, size - 1) for own, size in zip(roomy, old.pages, strict=True)]
        try:
            steps = self._sized(needs if length else roomy, rows)
        except DoesNotFit:
            steps = self._sized(needs, rows)
        self._change_to(steps, keeping=bool(old) and any(map(self._known, requests)))

    def fix_cache(self, pages: int, rows: int) -> None:
        """An empty cache of one size for a single replica, on which `rows` requests will decode at most."""
        self._least = [pages], [rows]
        self._change_to(self._sized(*self._least), keeping=False)

    @property
    def pages_in_use(self) -> int:
        return sum(pool.size - 1 - pool.free for pool in self._pools)

    def _change_to(self, steps: Steps, keeping: bool) -> None:
        """Another size of cache. With `keeping`, a larger one gets what the old one holds."""
        old, saved, self.steps = self.steps, None, None
        if old:
            grows = all(map(int.__le__, old.pages, steps.pages))
            if keeping and grows and old.intact():
                saved = old.save()
            old.close()
        if saved and steps.restore(saved):
            for pool, size in zip(self._pools, steps.pages, strict=True):
                pool.grow(size)
        else:
            self._pools = list(map(PagePool, steps.pages))
        self.steps, self._chunk, self.has_decoded = steps, LARGEST_CHUNK, False

    def _sized(self, pages: Sequence[int], rows: Sequence[int]) -> Steps:
        rows = [count or int(size > 0) for size, count in zip(pages, rows, strict=True)]
        steps = Steps(self.compiler, self._session, [size + 1 for size in pages], rows)
        steps.compiled(steps.decoding)
        return steps

    def plan(self, rows: Sequence[int], length: int) -> Plan:
        """One decoding step's, with the peak of the largest chunk that fits. Nothing is allocated."""
        steps = self._sized([count * pages_for(length) for count in rows], rows)
        chunk = min(LARGEST_CHUNK, power_of_two(max(rows) * length))
        while True:
            try:
                steps.fastest(_reading(steps, chunk))
                return self._described(steps, chunk)
            except DoesNotFit:
                if (chunk := chunk // 2) < _SMALLEST_CHUNK:
                    raise

    def plan_fixed(self, pages: int, rows: int, chunk: int) -> Plan:
        """As `plan`, for what `fix_cache` would make and for this chunk."""
        return self._described(self._sized([pages], [rows]), chunk)

    def _described(self, steps: Steps, chunk: int) -> Plan:
        reading = _reading(steps, chunk)
        first, second = (
            steps.compiled(shapes).describe(self._session.machine) for shapes in (reading, steps.decoding)
        )
        peaks, notes = (
            map(max, first.peak_bytes, second.peak_bytes),
            dict.fromkeys([*second.notes, *first.notes]),
        )
        return replace(second, peak_bytes=list(peaks), notes=list(notes))

    def reserve(self, requests: Sequence[Request]) -> None:
        """Compile and allocate for the first step of these, and for decoding, once there is room for them."""
        assert self.steps
        self.forget()
        self._prepare(requests, LARGEST_CHUNK)
        self.steps.reserve(self.steps.compiled(self.steps.decoding))
        self.forget()

    def step(self, requests: Sequence[Request], chunk: int = LARGEST_CHUNK) -> Callable[[], None]:
        """Queue a chunk of the prompts, and a new token for the others. The function returned waits for that.

        A request for which the cache has no room is left as it is, and so are the new ones after it. Steps
        are waited for in their order.
        """
        started = [self._start(work, compiled) for work, compiled in self._prepare(requests, chunk)]

        def finish() -> None:
            for each in started:
                each()

        return finish

    def release(self, request: Request) -> None:
        """Give its pages back. What they hold stays, for requests that begin alike."""
        if request.lease:
            self._pools[request.replica].release(request.lease, keep=not request.overflowed)
        self._leased.discard(request)
        request.lease, request.computed = None, 0

    def forget(self) -> None:
        """Take the cache for empty. Running requests are read again."""
        for request in self._leased:
            request.lease, request.computed = None, 0
        self._leased, self._pools = set(), [PagePool(pool.size) for pool in self._pools]

    def _prepare(self, requests: Sequence[Request], chunk: int) -> list[tuple[Work, CompiledGraph]]:
        assert self.steps
        while True:
            works = [work for work in self._schedule(requests, min(chunk, self._chunk)) if any(work)]
            try:
                compiled = [self.steps.fastest(tuple(shape_of(p) if p else None for p in w)) for w in works]
                if not works or self.steps.reserve(*compiled):
                    return list(zip(works, compiled, strict=True))
            except DoesNotFit:
                shapes = [shape_of(pieces) for pieces in works[0] if pieces]
                largest = min(self._chunk, max(shape.rows * shape.row_length for shape in shapes))
                if largest > _SMALLEST_CHUNK:
                    self._chunk = largest // 2
                elif sum(self.steps.pages) > sum(need + 1 for need in self._least[0]):
                    self._change_to(self._sized(*self._least), keeping=False)
                else:
                    self._chunk = LARGEST_CHUNK  # Smaller requests may follow.
                    raise
            self.forget()

    def _schedule(self, requests: Sequence[Request], chunk: int) -> tuple[Work, Work]:
        """The pieces of prompts, and the single tokens. From here on they count as computed."""
        assert self.steps
        prompts: Work = [[] for _ in self._pools]
        singles: Work = [[] for _ in self._pools]
        used, unread = [0] * len(self._pools), [0] * len(self._pools)
        crowded, scored = [False] * len(self._pools), 0
        reading = [request for request in requests if request.lease and request.unread > 1]
        for request in requests:
            unread[request.replica] += _in_rows(request.unread)
        for request in requests:
            replica = request.replica
            unread[replica] -= _in_rows(request.unread)
            if request.overflowed or request.scores is not None:
                continue
            new = not request.lease
            if new and (crowded[replica] or used[replica] >= chunk or self._follows(request, reading)):
                continue
            if not self._admit(request):
                crowded[replica] |= request.crowded_out
                continue
            count = request.unread
            if count > 1:
                room = min(chunk, _chunk_for(used[replica] + _in_rows(count) + unread[replica]))
                count = min(count, room - used[replica])
                if request.scorer:
                    count = min(count, _SCORED - scored)
                    scored += _in_rows(count, least=1)
                used[replica] += _in_rows(count, least=1)
            if count > 0:
                piece = Piece(request, request.computed, request.computed + count)
                single = request.unread == 1
                (singles if single else prompts)[replica].append(piece)
                request.computed += count
                if not single:
                    _record(request)
            if new and request.unread:
                reading.append(request)
        # Single tokens run after the prompts, so none of these may find them in the cache.
        for pieces in singles:
            for piece in pieces:
                _record(piece.request)
        return prompts, singles

    def _follows(self, request: Request, reading: Sequence[Request]) -> bool:
        """Whether one of those is yet to read the first page that this request lacks, which then waits."""
        others = [other for other in reading if other.unread and other.replica == request.replica]
        if request.scorer or not others:
            return False
        end = (self._known(request) // PAGE + 1) * PAGE
        return end < len(request.tokens) and any(
            other.computed < end and other.tokens[:end] == request.tokens[:end] for other in others
        )

    def _admit(self, request: Request) -> bool:
        """Whether it has pages, and its unread tokens are known on the host or kept on the devices."""
        assert self.steps
        kind = self._kind(request.length)
        if request.lease and request.lease.kind == kind and request.length <= request.lease.capacity:
            return not request.pending or (self.steps.keeps_tokens and not request.wants_scores)
        if request.pending:
            return False
        self.release(request)
        # The last token is always read, for its logits.
        shared = [] if request.scorer else request.tokens[:-1]
        capacity = min(request.limit, request.length + (request.ahead or request.limit))
        request.lease = self._pools[request.replica].lease(shared, capacity, kind)
        request.crowded_out = request.lease is None
        if request.lease:
            self._leased.add(request)
            request.computed = request.lease.recorded
            if request.length == request.prompt:
                request.found = request.computed
        return request.lease is not None

    def _kind(self, length: int) -> int:
        return sum(length > boundary for boundary in self._boundaries)

    def _known(self, request: Request) -> int:
        return self._pools[request.replica].known(request.tokens[:-1], self._kind(request.length))

    def _start(self, work: Work, compiled: CompiledGraph) -> Callable[[], None]:
        assert self.steps
        session, compiler = self._session, self.compiler
        inputs: list[torch.Tensor] = []
        busy = [
            (pieces, shape_of(pieces), pages)
            for pieces, pages in zip(work, self.steps.pages, strict=True)
            if pieces
        ]
        for pieces, shape, pages in busy:
            inputs += pack(pieces, shape, compiler.width(pages), compiler.vocabulary)
        wait = session.driving(lambda: session.start(compiled.schedule, inputs))
        self.has_decoded |= all(shape.row_length == 1 for _, shape, _ in busy)
        # Only a piece that reaches its request's end chooses a token.
        ending = [
            [p.request if p.stop == p.request.length else None for p in pieces] for pieces, _, _ in busy
        ]
        for request in (request for own in ending for request in own if request):
            request.pending += 1
        scored = [
            [(i, piece, piece.request.scorer) for i, piece in enumerate(own) if piece.scored]
            for own, _, _ in busy
        ]
        self.tokens_read += sum(stop - start for pieces in work for _, start, stop in pieces)

        def finish() -> None:
            results = iter(session.driving(lambda: [result.cpu() for result in wait()]))
            for own, scoring, (_, shape, _) in zip(ending, scored, busy, strict=True):
                tokens, scores = next(results).tolist(), next(results) if shape.gives_scores else None
                picked = len(own)
                for i, (_, start, stop), scorer in scoring:
                    assert scorer and scores is not None
                    rows = [*range(picked, picked := picked + stop - start - 1), *[i] * (not own[i])]
                    scorer(start + 1, scores[rows])
                for i, request in enumerate(own):
                    if request:
                        _receive(request, tokens[i], None if scores is None else scores[i])

        return finish


def _reading(steps: Steps, chunk: int) -> Shapes:
    return tuple(shape and step_shape([chunk])._replace(picks=shape.picks) for shape in steps.decoding)


def _receive(request: Request, token: int, scores: torch.Tensor | None) -> None:
    request.pending -= 1
    if request.wants_scores:
        request.scores, request.drawn = scores, token
    elif token == NO_TOKEN or request.overflowed:
        request.overflowed = True
    else:
        request.tokens.append(token)
        _record(request)


def _record(request: Request) -> None:
    """Let later requests find its computed tokens, as far as the host knows them."""
    if request.lease:
        request.lease.record(request.tokens, min(request.computed, len(request.tokens)))


def _in_rows(count: int, least: int = 2) -> int:
    """The room that so many tokens take among a step's prompts. A single one is decoded, and takes none."""
    return -(-count // ROW) * ROW if count >= least else 0


def _chunk_for(tokens: int) -> int:
    """A power of two: the next one if little of it would be padding, and else the one before."""
    chunk = power_of_two(tokens)
    return chunk if chunk - tokens <= max(ROW, chunk // 8) else chunk // 2
