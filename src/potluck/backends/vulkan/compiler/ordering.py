"""Group dispatches into levels that run together, since a barrier costs more than a small dispatch."""

from collections.abc import Sequence

from potluck.backends.vulkan.compiler.dispatch import Dispatch
from potluck.backends.vulkan.compiler.views import Storage

_REACH = 4  # Levels that a dispatch may move ahead. Further, its result would hold memory for long.
_LARGE = (
    16 << 20
)  # Bytes of a result that gains too little by moving ahead for the memory that it would hold.


def levels(dispatches: Sequence[Dispatch]) -> list[list[Dispatch]]:
    result: list[list[Dispatch]] = []
    read: dict[Storage, int] = {}  # The last level that reads each storage, or writes it.
    written: dict[Storage, int] = {}
    assembling: dict[Storage, object] = {}
    for dispatch in dispatches:
        reads, target = dispatch.reads, dispatch.writes
        after = [
            *(read.get(storage, -1) for storage in dispatch.changes),
            *(written.get(storage, -1) for storage in reads),
        ]
        if dispatch.piece_of is None or assembling.get(target) is not dispatch.piece_of:
            after.append(written.get(target, -1))
        level = max(max(after) + 1, len(result) - (1 if int(target.nbytes) >= _LARGE else _REACH))
        if level == len(result):
            result.append([])
        result[level].append(dispatch)
        for storage in reads:
            read[storage] = max(level, read.get(storage, -1))
        for storage in dispatch.changes:
            written[storage], assembling[storage] = max(level, written.get(storage, -1)), dispatch.piece_of
    return result
