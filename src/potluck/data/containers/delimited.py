"""CSV and TSV as spreadsheets save them. Every cell is text: "NA", "007" and "1e3" stay what they are."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from potluck.data.columns import Columns, find_parts, fold, no_shape, quoted
from potluck.data.files import MAX_LINE, read_lines
from potluck.errors import Error

_DELIMITERS = "\t;,|"
_UNDIVIDED = "\0"  # For a table of one column, whose cells are not quoted for the delimiters of others.
_HEAD = 30  # rows in which the header is looked for, below a title, say
_LOST = ("#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!")  # what spreadsheets make of text such as "=x"


@dataclass(frozen=True)
class Table:
    """How a file is divided. Its rows begin after the line `header_line`."""

    delimiter: str
    padded: bool  # whether spaces follow each delimiter
    header: tuple[str, ...]
    header_line: int


def find_table(path: Path, encoding: str, columns: Columns) -> Table:
    """The delimiter is the one under which an early row names the columns of a record."""
    heads = {delimiter: _head(path, encoding, delimiter) for delimiter in _DELIMITERS}
    found = [table for each in heads for table in _headers(path, each, heads[each], columns)]
    if found and not columns.numbered:  # A title has one cell.
        return min(
            found, key=lambda table: (_filled(table.header) < 2, table.header_line, -len(table.header))
        )
    delimiter = max(heads, key=lambda each: _usual_width(heads[each]))
    width = _usual_width(heads[delimiter])
    numbers = tuple(str(number) for number in range(1, width + 1))
    if columns.numbered and find_parts(numbers, columns):
        return Table(delimiter if width > 1 else _UNDIVIDED, False, numbers, 0)
    first = next((row for _, row in heads[delimiter] if _filled(row) >= min(width, 2)), [])
    raise Error(
        f"{path} is a table: {no_shape(quoted(first) or 'no columns', columns)} If it has no header, give "
        "the columns' numbers, from 1. To train on it as plain text, give --columns none."
    )


def _headers(
    path: Path, delimiter: str, head: list[tuple[int, list[str]]], columns: Columns
) -> Iterator[Table]:
    widest = 0
    for line, row in head:
        padded = len(row) > 1 and all(cell[:1] == " " for cell in row[1:])
        names = tuple(cell.strip(' "') for cell in row) if padded else tuple(row)
        try:
            parts = find_parts(names, columns)
        except ValueError as error:
            raise Error(f"{path}, line {line}: {error}") from None
        # A lone "text" below rows as wide as its own is a cell, and no header.
        if len(parts) > 1 or (parts and _filled(row) > widest):
            yield Table(delimiter if len(row) > 1 else _UNDIVIDED, padded, names, line)
        widest = max(widest, _filled(row))


def looks_like_table(start: str, columns: Columns) -> bool:
    """Whether a file that begins so is one. Excel saves "Unicode text" and tab-delimited text as .txt."""
    for delimiter in _DELIMITERS[:3]:
        rows = list(islice(filter(_filled, csv.reader(io.StringIO(start), delimiter=delimiter)), _HEAD))
        rows = rows[:-1] if len(rows) > 5 else rows  # The last may be cut off.
        if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
            continue
        with suppress(ValueError):
            if any(len(find_parts(tuple(row), columns)) > 1 for row in rows):
                return True
        # Prose has a space after its commas, and code has lines that begin with a tab or end with ";".
        if len(rows) >= 5 and all(cell and not cell[0].isspace() for cell in rows[0]):
            return delimiter == "\t" or not any(cell[:1] == " " for row in rows for cell in row)
    return False


def read_table(path: Path, encoding: str, table: Table) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row by its header. Empty rows are passed over, and so is the header where it comes again."""
    header, line, again = table.header, 1, [fold(name) for name in table.header if table.header_line]
    reader = _reader(path, encoding, table.delimiter, skipinitialspace=table.padded, strict=True)
    try:
        for row in reader:
            first, line = line, reader.line_num + 1
            if first <= table.header_line or not _filled(row):
                continue
            if len(row) == len(again) and all(fold(a[:100]) == b for a, b in zip(row, again, strict=True)):
                continue
            if _filled(row[len(header) :]):
                raise Error(
                    f"{path}, line {first}: {len(row)} cells, but the table has {len(header)} columns. Put "
                    f"double quotes around a cell that holds {table.delimiter!r} or a line break."
                )
            yield f"line {first}", dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        raise Error(
            f"{path}, line {line}: the quotes do not pair up ({error}). A cell that begins with a double "
            'quote must end with one, and one inside it is written "".'
        ) from None


def check_cells(row: dict[str, str], keys: Iterable[str]) -> None:
    """Raise a ValueError if one of these cells has lost its text."""
    for key in keys:
        if row[key] in _LOST:
            raise ValueError(
                f'"{key}" is {row[key]}: a spreadsheet took its text for a formula. Format the column as '
                "text, enter the cell again, and save."
            )


def _reader(path: Path, encoding: str, delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = (line + "\n" for _, line in read_lines(path, encoding))
    return csv.reader(lines, delimiter=delimiter, **options)


def _head(path: Path, encoding: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not empty, each with the number of its last line."""
    reader, head = _reader(path, encoding, delimiter), []
    with suppress(csv.Error):
        for row in islice(filter(_filled, reader), _HEAD):
            head.append((reader.line_num, row))
    return head


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _usual_width(head: list[tuple[int, list[str]]]) -> int:
    """The number of cells that at least four rows in five have, or else 1."""
    widths = [len(row) for _, row in head]
    usual = max(sorted(set(widths), reverse=True), key=widths.count, default=1)
    return usual if widths.count(usual) >= 0.8 * len(widths) - 1 else 1
