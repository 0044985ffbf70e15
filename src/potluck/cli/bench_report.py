"""The table, or the JSON, that a benchmark's rows are printed as."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from potluck.bench.harness.rows import Row
from potluck.cli.output import print_json, print_table

_HEADERS = ("device", "case", "unit", "potluck", "rival's", "rival", "ratio", "note", "target", "verdict")


def choose(flag: str, asked: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """The names that a flag was given, each once, or else all that it takes."""
    if unknown := [name for name in asked or () if name not in known]:
        raise ValueError(f"{flag} takes {', '.join(known)}, not {unknown[0]!r}.")
    return list(dict.fromkeys(asked or known))


def report(rows: Iterable[Row], json: bool, keys: Callable[[Row], dict[str, Any]] = lambda row: {}) -> None:
    """Print the rows, with progress on stderr. `keys` gives what else the command's JSON holds."""
    records, table = [], []
    for row in rows:
        line = f"{row.device} {row.case}: {_number(row.ours)} {row.unit}".strip()
        beside = f", {row.ratio:.2f} times {_number(row.theirs)} ({row.rival})" if row.ratio else ""
        print(line + beside, file=sys.stderr, flush=True)
        # Programs that read the JSON know the rival as "peer".
        records.append(asdict(row) | {"peer": row.rival, "ratio": row.ratio} | keys(row))
        table.append(_cells(row))
    if json:
        print_json(records)
    else:
        used = [column for column in range(len(_HEADERS)) if any(cells[column] for cells in table)]
        print_table([_HEADERS[i] for i in used], ([cells[i] for i in used] for cells in table))


def _cells(row: Row) -> list[str]:
    target = row.target or ""
    if not isinstance(target, str):
        target = f"{'at most' if row.lower_is_better else 'at least'} {target:.3g}"
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
    verdict = {True: "met", False: "MISSED", None: ""}[row.met]
    ours, theirs = _number(row.ours), _number(row.theirs)
    return [row.device, row.case, row.unit, ours, theirs, row.rival, ratio, row.detail, target, verdict]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
