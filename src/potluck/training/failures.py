"""Failures that every worker learns of at one point, so that together they can save the last good step."""

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.errors import Error


class Diverged(Error):
    """A step's loss is not finite."""


class DivergedAtOnce(Diverged):
    """It is so before any update, so a lower learning rate cannot help these weights."""


class SharedFailure(Exception):
    """All workers raise this together, with the model as the last step left it. Its cause is the error."""


def raise_shared(group: ProcessGroup, failed: Sequence[float]) -> None:
    """Raise if any worker failed. `failed` has each one's flag, and `group.failure` this one's error."""
    error, group.failure = group.failure, None
    for rank, flag in enumerate(failed):
        if flag:
            raise SharedFailure from error or LinkError(f"Worker {rank} failed, so training ended.")


@contextmanager
def together(group: ProcessGroup) -> Iterator[None]:
    """A block that all workers run. If it raises on one, it raises a `SharedFailure` on all."""
    try:
        yield
    except LinkError:
        raise
    except Exception as error:
        group.failure = error
    raise_shared(group, [flag for (flag,) in group.gather([group.failure is not None])])


def release_frames(error: BaseException | None) -> None:
    """An error's traceback, and those of its causes, hold the tensors of the work that failed."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
    gc.collect()


def with_result(error: BaseException, result: object) -> BaseException:
    """The error, with the result so far as its `result` attribute."""
    with suppress(AttributeError):  # A caller's own class may be frozen.
        error.result = result  # type: ignore[attr-defined]
    return error
