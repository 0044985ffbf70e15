"""A corpus: the files under a path, read as a stream of passages and examples in constant memory."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from potluck.data.columns import Columns
from potluck.data.containers.columnar import read_columnar
from potluck.data.containers.delimited import check_cells, read_table
from potluck.data.containers.json_text import read_json, read_json_lines
from potluck.data.files import read_text
from potluck.data.records import Chat, Completion, Document, NothingToTrain
from potluck.data.shapes import from_cells, parts_in_row, parts_of, to_record
from potluck.data.sources import CorpusFile, Found, find_files
from potluck.errors import Error

PIECE = 1 << 14  # characters in a passage, at most: a tokenizer needs a hundred times its input in memory
# The version of the rules for what is read. A run keeps the rules that it began under.
#   1: backups, descriptions and replies of weight 0 are trained on, and all else is as under 2.
#   2: tables are plain text, Parquet is left out, a folder has no splits, a "system" key is ignored, and
#      tool calls go to the template as they are written.
RULES = 3

# Where to cut a long document without changing its tokens: before the space between two words, or else
# before a line.
_SEAMS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))
_BLANK_LINES = re.compile(r"\s*\n")


@dataclass(frozen=True)
class Passage:
    """A part of a document, of at most PIECE characters. `last` says that the document ends with it."""

    text: str
    last: bool


@dataclass
class Remarks:
    """What reading came across, for the user to know."""

    keys: dict[tuple[tuple[str, str], ...], None] = field(
        default_factory=dict
    )  # each way that parts were named
    beside_text: dict[str, str] = field(default_factory=dict)  # parts of a shape that "text" was preferred to
    left_out: int = 0  # records with nothing to train on
    first_left_out: str = ""  # its place and the reason


@dataclass(frozen=True)
class Corpus:
    """Files that have been read through once and found sound."""

    found: Found
    columns: Columns
    rules: int
    remarks: Remarks
    records: int
    has_chats: bool
    digest: str  # of the content, whatever the files' names, kinds, encodings and line endings

    @property
    def files(self) -> tuple[CorpusFile, ...]:
        return tuple(self.found.files)

    @property
    def skipped(self) -> tuple[Path, ...]:
        return tuple(self.found.skipped)

    @property
    def unwanted(self) -> tuple[Path, ...]:
        return tuple(self.found.unwanted)

    def __iter__(self) -> Iterator[tuple[str, Passage | Completion | Chat]]:
        """Pairs of a place, such as "a.jsonl, line 3", for error messages, and the record found there."""
        return _read(self.files, self.columns, self.rules, Remarks())

    def split(self, name: str) -> "Corpus":
        """One of the data set's other splits."""
        found = Found(self.found.other_splits[name], split=name)
        return _check(found, f"The split {name}", self.columns, self.rules)


def open_corpus(
    path: Path,
    *,
    encoding: str | None = None,
    columns: Columns | None = None,
    exclude: Callable[[Path], bool] = lambda path: False,
    rules: int = RULES,
    evaluating: bool = False,
) -> Corpus:
    """Find a file, a folder's files or a data set on the Hub, and check every record.

    `encoding` overrules the one detected in each text file. `exclude` leaves out parts of a folder. Where
    there are splits, the one to train on is taken, unless it is for `evaluating`.
    """
    columns = columns or Columns()
    return _check(find_files(path, encoding, columns, exclude, rules, evaluating), str(path), columns, rules)


def _check(found: Found, name: str, columns: Columns, rules: int) -> Corpus:
    digest, remarks, records, has_chats = hashlib.sha256(), Remarks(), 0, False
    for place, record in _read(found.files, columns, rules, remarks):
        if isinstance(record, Passage):  # UTF-8 has no 0xfe or 0xff, so those can divide records.
            digest.update(record.text.encode() + b"\xff" * record.last)
        else:
            try:
                digest.update(b"\xfe" + json.dumps(vars(record), sort_keys=True).encode() + b"\xff")
            except TypeError as error:
                raise Error(f"{place}: a message holds what is not text ({error}). Remove that.") from None
        records += 1
        has_chats |= isinstance(record, Chat)
    if not records and remarks.left_out:
        raise Error(f"{remarks.first_left_out} No other record has anything to train on either.")
    if not records:
        but = f" but {found.unwanted[0].name}, which is read only if it is named" if found.unwanted else ""
        raise Error(f"{name} holds no text{but}. Give text, JSON, CSV, TSV or Parquet, or a folder of them.")
    if columns.pairs and not remarks.keys:
        raise Error(f"--columns is for tables and JSON, but {name} is plain text. Name a table *.csv.")
    return Corpus(found, columns, rules, remarks, records, has_chats, digest.hexdigest())


def cut(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in pieces of at most PIECE characters, cut at the same places however it arrives."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PIECE:
            seams = (seam.match(text, start + PIECE // 2, start + PIECE) for seam in _SEAMS)
            end = next((seam.end() for seam in seams if seam), start + PIECE)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _read(
    files: Iterable[CorpusFile], columns: Columns, rules: int, remarks: Remarks
) -> Iterator[tuple[str, Passage | Completion | Chat]]:
    for file in files:
        if file.kind == "text":
            for passage in _passages(read_text(file.path, file.encoding)):
                yield str(file.path), passage
            continue
        for within, value in _values(file, columns):
            place = f"{file.path}, {within}"
            try:
                record = _record(value, file, columns, rules, remarks)
            except NothingToTrain as reason:
                remarks.left_out += 1
                remarks.first_left_out = remarks.first_left_out or f"{place}: {reason}"
                continue
            except ValueError as error:
                raise Error(f"{place}: {error}") from None
            if isinstance(record, Document):
                yield from ((place, passage) for passage in _passages([record.text]))
            else:
                yield place, record


def _values(file: CorpusFile, columns: Columns) -> Iterator[tuple[str, Any]]:
    if file.table:
        return read_table(file.path, file.encoding, file.table)
    if file.kind in ("Parquet", "Arrow"):
        return read_columnar(file.path, columns)
    return (read_json if file.kind == "JSON" else read_json_lines)(file.path, file.encoding)


def _record(
    value: Any, file: CorpusFile, columns: Columns, rules: int, remarks: Remarks
) -> Document | Completion | Chat:
    if file.table:
        parts = parts_in_row(value, columns)
        check_cells(value, parts.values())
        value = from_cells(value, parts)
    else:
        parts = parts_of(value, columns)
    remarks.keys[tuple(parts.items())] = None
    if "text" in parts and not (columns.pairs or remarks.beside_text):
        with suppress(ValueError):
            remarks.beside_text = parts_of(
                {key: value[key] for key in value if key != parts["text"]}, columns
            )
    return to_record(value, parts, rules)


def _passages(blocks: Iterable[str]) -> Iterator[Passage]:
    previous = None
    for piece in cut(_trimmed(blocks)):
        if previous is not None:
            yield Passage(previous, last=False)
        previous = piece
    if previous is not None:
        yield Passage(previous, last=True)


def _trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """Without blank lines at the start, or white space at the end: editors add and remove both."""
    held, begun = "", False
    for block in blocks:
        text = held + block
        if not begun and (blank := _BLANK_LINES.match(text)):
            text = text[blank.end() :]
        body = text.rstrip()
        if len(text) - len(body) > 64 * PIECE:  # A huge run of white space is passed on, not held.
            body = text
        held, begun = text[len(body) :], begun or bool(body)
        yield body
