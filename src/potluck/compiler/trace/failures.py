"""Why code cannot be traced, as an error that names the user's line."""

import contextlib
import io
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from potluck import torch_private
from potluck.errors import CaptureError, Error

_PACKAGE = str(Path(__file__).parents[2])
_OURS = (str(Path(torch.__file__).parent), _PACKAGE, "<frozen", "<eval_with_key")
_ON_VALUES = (*torch_private.READS_VALUES, GuardOnDataDependentSymNode)
_LOGGERS = ("_subclasses.fake_tensor", "fx.experimental.symbolic_shapes", "fx.experimental.recording")


class Wording(NamedTuple):
    subject: str  # What was traced.
    on_values: str  # The remedy for code that reads a tensor's values.
    otherwise: str


@contextlib.contextmanager
def explained(wording: Wording) -> Iterator[None]:
    """A failure that the same code would not have on real tensors becomes a `CaptureError`."""
    try:
        with quietly():
            yield
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        # torch has no types of its own for these failures, so their texts choose the advice.
        if isinstance(error, Error) or (
            isinstance(error, TypeError) and not ("Fake" in reason or "Sym" in reason or "subclass" in reason)
        ):
            raise
        advice = wording.otherwise
        if isinstance(error, _ON_VALUES) or "data-dependent" in reason or "tensor subclasses" in reason:
            reason, advice = "a branch, a number or a shape depends on a tensor's values", wording.on_values
        raise CaptureError(
            f"{wording.subject} cannot be captured{_place(error)}: {reason}. {advice}"
        ) from error


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code, or else of a library's."""
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_OURS)]
    frames = [f for f in frames if not f.filename.endswith("contextlib.py")]
    frames = [f for f in frames if not f.filename.startswith(libraries)] or frames
    if not frames:
        return ""
    line = f" ({frames[-1].line.strip()})" if frames[-1].line else ""
    return f' at File "{frames[-1].filename}", line {frames[-1].lineno}{line}'


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch logs and prints a failure before it raises, which would bury our message. Our warnings pass."""
    with contextlib.ExitStack() as stack:
        for logger in (logging.getLogger(f"torch.{name}") for name in _LOGGERS):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    for warning in caught:
        if warning.filename.startswith(_PACKAGE):
            warnings.warn(warning.message, stacklevel=1)
