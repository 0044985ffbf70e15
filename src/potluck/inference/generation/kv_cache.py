"""Which pages of a key-value cache hold which tokens. The numbers themselves are on the devices.

Pages form a tree of prefixes, so requests that begin alike share theirs, and a chat finds its earlier turns.
A page that no request holds keeps its tokens until the room is needed, the least recently used first.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from potluck.ir.attention import PAGE

_TRIED = 64  # The latest pages that a lease may take a part of. Trying all takes a large batch too long.


@dataclass(eq=False)
class _Page:
    number: int
    tokens: list[int] = field(default_factory=list)  # Those whose keys and values it holds.
    parent: "_Page | None" = None  # The page before it, once it holds a token.
    children: list["_Page"] = field(default_factory=list)
    holders: int = 0


@dataclass(eq=False)
class Lease:
    """The pages of one request, with room for tokens that it may come to have."""

    kind: int
    root: _Page
    pages: list[_Page]
    numbers: np.ndarray
    recorded: int  # Tokens.

    @property
    def capacity(self) -> int:
        return len(self.pages) * PAGE

    def record(self, tokens: Sequence[int], count: int) -> None:
        """The first `count` of the tokens are in the pages, or will be before any later step reads them."""
        while self.recorded < count:
            index = self.recorded // PAGE
            page, end = self.pages[index], min(count, (index + 1) * PAGE)
            if page.parent is None:
                page.parent = self.pages[index - 1] if index else self.root
                page.parent.children.append(page)
            page.tokens += tokens[self.recorded : end]
            self.recorded = end


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Page 0 is no request's: padding writes there. Leases of different `kind`s share no page."""

    def __init__(self, size: int) -> None:
        self.size = 1
        self._roots: dict[int, _Page] = {}
        self._empty: list[int] = []  # A heap, so that a request's pages tend to be neighbours.
        self._idle: dict[_Page, None] = {}  # In the order of eviction, where a page comes before its parent.
        self.grow(size)

    def grow(self, size: int) -> None:
        self._empty += range(self.size, size)
        self.size = size

    @property
    def free(self) -> int:
        """The pages that no request holds."""
        return len(self._empty) + len(self._idle)

    def known(self, tokens: Sequence[int], kind: int) -> int:
        """How many of the first tokens a lease would find in the cache."""
        return self._match(tokens, kind)[1]

    def lease(self, tokens: Sequence[int], capacity: int, kind: int) -> Lease | None:
        """Pages for `capacity` tokens that begin with these, or None if too few are free."""
        pages, count = self._match(tokens, kind)
        missing = pages_for(capacity) - len(pages)
        if missing > self.free - sum(page in self._idle for page in pages):
            return None
        for page in pages:
            self._idle.pop(page, None)
        if count % PAGE:
            del pages[-1].tokens[count % PAGE :]
        while len(self._empty) < missing:
            self._evict(next(iter(self._idle)))
        pages += [_Page(heapq.heappop(self._empty)) for _ in range(missing)]
        for page in pages:
            page.holders += 1
        return Lease(kind, self._roots[kind], pages, np.array([page.number for page in pages]), count)

    def release(self, lease: Lease, keep: bool = True) -> None:
        """Unless `keep`, no later request gets the tokens that only this one held."""
        for page in reversed(lease.pages):
            page.holders -= 1
            if not page.holders:
                self._idle[page] = None
                if not (keep and page.tokens):
                    self._evict(page)

    def _evict(self, page: _Page) -> None:
        if page.parent:
            page.parent.children.remove(page)
        doomed = [page]
        while doomed:
            doomed += (page := doomed.pop()).children
            del self._idle[page]
            heapq.heappush(self._empty, page.number)

    def _match(self, tokens: Sequence[int], kind: int) -> tuple[list[_Page], int]:
        """Whole pages are shared. Part of one is taken over, if nothing else depends on it."""
        page = self._roots.setdefault(kind, _Page(0))
        pages: list[_Page] = []
        while True:
            wanted = list(tokens[len(pages) * PAGE : (len(pages) + 1) * PAGE])
            whole = [child for child in page.children if len(wanted) == PAGE and child.tokens == wanted]
            if not whole:
                break
            pages.append(page := whole[-1])
        spare = {
            child: _common(child.tokens, wanted) for child in page.children[-_TRIED:] if _is_spare(child)
        }
        best = max(spare, key=spare.__getitem__, default=None)
        # Taking a page over loses the rest of it, which is another chat's if only the first tokens agree.
        if best and 2 * spare[best] >= len(best.tokens):
            return [*pages, best], len(pages) * PAGE + spare[best]
        return pages, len(pages) * PAGE


def _is_spare(page: _Page) -> bool:
    return not (page.holders or page.children)


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
