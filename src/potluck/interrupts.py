"""Keep Ctrl-C out of work that it would leave half done, such as a submission to a driver.

Python raises KeyboardInterrupt between any two instructions, where no `finally` can mend every case. Inside
`shielded`, the first Ctrl-C is only noted, and is raised at the next `heed` or at the end. A second one is
raised at once, so that work which hangs can still be left.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which take longer than a small call.
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_SIGNALS = [number.value for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGALRM")]
_noted: list[int] = []


def shielded(work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`. Only signals that raise KeyboardInterrupt are held: other handlers stay in charge."""
    held = [number for number in _SIGNALS if _signal.getsignal(number) is signal.default_int_handler]
    if not held or threading.current_thread() is not threading.main_thread():
        return work(*args)  # Or this is inside another shield.
    holding = True

    def note(number: int, frame: object) -> None:
        if _noted or not holding:
            raise KeyboardInterrupt
        _noted.append(number)

    try:
        for number in held:
            _signal.signal(number, note)
        return work(*args)
    finally:
        try:
            for number in held:
                _signal.signal(number, signal.default_int_handler)
        finally:
            holding = False
            if _noted:
                del _noted[:]
                raise KeyboardInterrupt


def heed() -> None:
    """Raise a Ctrl-C that is being held. Call it where any other error would be safe too."""
    if _noted and threading.current_thread() is threading.main_thread():
        _noted.clear()
        raise KeyboardInterrupt
