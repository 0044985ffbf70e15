"""The short checks, which run by themselves when a device, its driver or potluck is new."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import Future

from potluck.devices import verdicts
from potluck.devices.verdicts import Verdict
from potluck.errors import Error
from potluck.storage.cache import code_digest
from potluck.waiting import waiting_for

_checking = threading.Lock()


def check_devices(devices: Iterable[str]) -> None:
    """Call it before making the backends for a job. It raises if a device is beyond help."""
    if not verdicts.are_heeded():
        return
    for device in dict.fromkeys(devices):
        with _checking:
            verdict = _checked(device)
        if verdict.hopeless:
            raise Error(
                f"{device} computes wrong numbers, with or without its fast paths (in the checks "
                f"{'; '.join(verdict.hopeless)}). Use another device, or update its driver. "
                '"potluck doctor" checks it again, and writes a report.'
            )
        if verdict.off:
            _warn_once(
                f"{device} is slower than it could be: its {' and '.join(verdict.off)} failed a check, and "
                'are turned off. A newer driver may help. "potluck doctor" checks again, and writes a report.'
            )


def _checked(device: str) -> Verdict:
    if (verdict := verdicts.verdict_of(device)).code == code_digest().hex():
        return verdict
    # A new thread has none of the caller's autocast, default device, inference mode or tracing.
    answer: Future[Verdict] = Future()

    def work() -> None:
        try:
            answer.set_result(_check(device, verdict))
        except BaseException as error:
            answer.set_exception(error)

    with waiting_for(f"checking {device}, which is done once"):
        thread = threading.Thread(target=work, name="potluck-checks", daemon=True)
        thread.start()
        thread.join()
    return answer.result()


def _check(device: str, earlier: Verdict) -> Verdict:
    """What an earlier potluck turned off stays off, since it may have crashed the driver."""
    from potluck.checks.cases import CHECKS
    from potluck.checks.diagnosis import diagnose
    from potluck.checks.trials import Trials

    kind = device.partition(":")[0]
    checks = [check for check in CHECKS.values() if kind in check.short or check.name in earlier.hopeless]
    try:
        with contextlib.closing(Trials(device)) as trials:
            verdict, findings = diagnose(checks, kind, trials, earlier.off)
    except MemoryError:
        _warn_once(f"{device} has too little free memory for its kernels to be checked. The next run tries.")
        return earlier
    if fault := next((each.last.fault for each in findings if each.last.fault), None):
        _warn_once(f'{device} could not be checked in full ({fault}). "potluck doctor" writes a report.')
        verdicts.assume(device, verdict)  # The cause may pass, so the next process checks again.
    else:
        verdicts.store(device, verdict)
    return verdict


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
