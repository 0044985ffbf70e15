"""Run a check on a device, with some of its fast paths turned off."""

import contextlib
import warnings
from dataclasses import dataclass

from potluck.backends.interface import Backend
from potluck.backends.registry import open_backend
from potluck.checks.cases import CHECKS
from potluck.devices import verdicts
from potluck.devices.eager import typed_memory_errors
from potluck.errors import Error


@dataclass(frozen=True)
class Outcome:
    right: bool
    difference: float | None = None  # None after a fault, and where the CPU does the work.
    fault: str = ""  # Why it gave no numbers at all.


class Trials:
    """Keeps the device open between checks. Until it is closed, what it turns off is off for all."""

    def __init__(self, device: str) -> None:
        self._device, self._before = device, verdicts.verdict_of(device)
        self._backend: Backend | None = None
        self._off: tuple[str, ...] = ()

    def __call__(self, name: str, off: tuple[str, ...]) -> Outcome:
        """A want of memory says nothing of a kernel, so that is raised."""
        if self._backend is None or off != self._off:
            self._release()
            verdicts.assume(self._device, verdicts.Verdict(off))
            self._backend, self._off = open_backend(self._device), off
        try:
            # The job that follows says for itself which of its kernels are missing.
            with typed_memory_errors(), warnings.catch_warnings(action="ignore"):
                found = CHECKS[name].measure(self._backend)
        except MemoryError:
            raise
        except Exception as error:  # A driver or Triton may fail in any way, and may have lost the device.
            self._release()
            return Outcome(False, fault=f"{type(error).__name__}: {error}")
        return Outcome(found is None or found <= CHECKS[name].tolerance, found)

    def _release(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            with contextlib.suppress(Error, RuntimeError):
                backend.close()

    def close(self) -> None:
        self._release()
        verdicts.assume(self._device, self._before)
