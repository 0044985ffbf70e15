"""Find the fewest fast paths to turn off, so that a device passes every check."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from potluck.checks.cases import Check
from potluck.checks.trials import Outcome
from potluck.devices.verdicts import Verdict
from potluck.storage.cache import code_digest

Off = tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    check: str
    first: Outcome  # Before anything was turned off.
    last: Outcome  # With those of the verdict off.


def diagnose(
    checks: Sequence[Check], kind: str, attempt: Callable[[str, Off], Outcome], off: Off = ()
) -> tuple[Verdict, list[Finding]]:
    """What takes a fast path's place is checked too, so all the checks run again once one is off."""
    attempt = functools.cache(attempt)

    def remedy(check: Check, off: Off) -> Off:
        """`off`, and as little more as makes the check pass, if anything does."""

        def passes(more: Sequence[str]) -> bool:
            return attempt(check.name, tuple(sorted([*off, *more]))).right

        suspects = [str(path) for path in check.paths(kind) if path not in off]
        more = next((suspects[:n] for n in range(len(suspects) + 1) if passes(suspects[:n])), [])
        for path in more[:-1]:
            if passes(fewer := [each for each in more if each != path]):
                more = fewer
        return tuple(sorted([*off, *more]))

    first = {check.name: attempt(check.name, off) for check in checks}
    while (larger := functools.reduce(lambda off, check: remedy(check, off), checks, off)) != off:
        off = larger
    findings = [Finding(name, outcome, attempt(name, off)) for name, outcome in first.items()]
    # A kernel that does not run at all fails a job by itself, and only a job that needs it.
    hopeless = tuple(each.check for each in findings if not (each.last.right or each.last.fault))
    return Verdict(off, hopeless, code_digest().hex()), findings
