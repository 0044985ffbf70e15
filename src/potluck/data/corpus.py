"""A corpus: the files under a path, read as a stream of passages and examples in constant memory."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from potluck.data.files import detect_encoding, read_lines, read_text
from potluck.data.records import KEYS, Chat, Completion, Document, parse_record, weighted
from potluck.errors import Error

PIECE = 1 << 14  # characters in a passage, at most: a tokenizer needs a hundred times its input in memory
# The version of the rules for what is read. Under 1, backups, descriptions, tables and replies of weight 0
# were trained on. A run keeps the rules that it began under.
RULES = 2

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".json"}
_JSON_START = re.compile(rf'\s*\{{(?:\s*|\s*"[^\n]*?,\s*)"(?:{"|".join(KEYS)})"\s*:', re.IGNORECASE)
_CLUTTER = re.compile(r"\..*|.*~|__MACOSX|__pycache__|desktop\.ini|thumbs\.db", re.IGNORECASE | re.DOTALL)
# Editors' backups, and what describes a data set.
_NOT_DATA = re.compile(
    r"#.*#|~\$.*|.*\.bak\.\w+|.*\.(bak|backup|orig|old|rej|(auto)?save|sw[op]|tmp|crdownload)\.?\d*"
    r"|(readme([-_.][a-z]{2}([-_][a-z]{2})?)?|licen[cs]e(-(mit|apache|bsd|cc[-\w]*))?|copying|citation)"
    r"(\.(md|markdown|txt|rst|rtf|html|cff|bib))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE | re.DOTALL,
)
_TABLE_HEADER = re.compile(rf'\s*(.*[,;\t])?[ "]*({"|".join(KEYS)})[ "]*([,;\t\n]|$)', re.IGNORECASE)
# Where to cut a long document without changing its tokens: before the space between two words, or else
# before a line.
_SEAMS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))
_BLANK_LINES = re.compile(r"\s*\n")


@dataclass(frozen=True)
class Passage:
    """A part of a document, of at most PIECE characters. `last` says that the document ends with it."""

    text: str
    last: bool


@dataclass(frozen=True)
class CorpusFile:
    """A text file, and how to read it."""

    path: Path
    encoding: str
    json_lines: bool


@dataclass(frozen=True)
class Corpus:
    """Files that have been read through once and found sound."""

    files: tuple[CorpusFile, ...]
    skipped: tuple[Path, ...]  # in the folder, but not text
    unwanted: tuple[Path, ...]  # in the folder, but backups or descriptions of the data
    rules: int
    records: int
    has_chats: bool
    digest: str  # of the content, whatever the files' names, encodings and line endings

    def __iter__(self) -> Iterator[tuple[str, Passage | Completion | Chat]]:
        """Pairs of a place, such as "a.jsonl, line 3", for error messages, and the record found there."""
        return _read(self.files, self.rules)


def open_corpus(
    path: Path,
    *,
    encoding: str | None = None,
    exclude: Callable[[Path], bool] = lambda path: False,
    rules: int = RULES,
) -> Corpus:
    """Find a file, or a folder's files, and check every line.

    `encoding` overrules the one detected in each text file. `exclude` leaves out parts of a folder.
    """
    unwanted: list[Path] = []

    def leaves_out(inner: Path) -> bool:
        if exclude(inner):
            return True
        if rules > 1 and _NOT_DATA.fullmatch(inner.name):
            unwanted.append(inner)
        return unwanted[-1:] == [inner]

    if path.is_dir():
        found = {file: file.is_file() and detect_encoding(file) for file in _walk(path, leaves_out, set())}
    elif path.is_file():
        found = {path: encoding or detect_encoding(path)}
        if not found[path]:
            raise Error(
                f"{path} is not a text file. Give plain text or JSON Lines, or a folder of them. "
                "If it is text, name its --encoding."
            )
    elif path.exists():
        raise Error(f"{path} is a pipe or a device, and the data is read more than once. Save it to a file.")
    else:
        raise Error(f"{path} does not exist. Give a text file, a JSON Lines file, or a folder of them.")
    files = tuple(
        _corpus_file(file, encoding or detected, rules) for file, detected in found.items() if detected
    )
    digest, records, has_chats = hashlib.sha256(), 0, False
    for _, record in _read(files, rules):
        if isinstance(record, Passage):  # UTF-8 has no 0xfe or 0xff, so those can divide records.
            digest.update(record.text.encode() + b"\xff" * record.last)
        else:
            digest.update(b"\xfe" + json.dumps(vars(record), sort_keys=True).encode() + b"\xff")
        records += 1
        has_chats |= isinstance(record, Chat)
    if not records:
        but = f" but {unwanted[0].name}, which is read only if it is named" if unwanted else ""
        raise Error(f"{path} holds no text{but}. Give a text file, a JSON Lines file, or a folder of them.")
    skipped = tuple(file for file in found if not found[file])
    return Corpus(files, skipped, tuple(unwanted), rules, records, has_chats, digest.hexdigest())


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


def _walk(folder: Path, exclude: Callable[[Path], bool], seen: set[str]) -> Iterator[Path]:
    seen.add(os.path.realpath(folder))  # Links may form a loop.
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.lower(), path.name)):
        if _CLUTTER.fullmatch(path.name) or exclude(path):
            continue
        if not path.is_dir():
            yield path
        elif os.path.realpath(path) not in seen:
            yield from _walk(path, exclude, seen)


def _corpus_file(path: Path, encoding: str, rules: int) -> CorpusFile:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES:
        return CorpusFile(path, encoding, json_lines=True)
    start = next(read_text(path, encoding))[:PIECE]
    if rules > 1 and suffix in (".csv", ".tsv") and _TABLE_HEADER.match(start):
        raise Error(
            f"{path} is a table, and as text its header, its commas and every column would be trained on. "
            "Save it as JSON Lines, or rename it to .txt if that is what you want."
        )
    # Editors and downloads turn data.jsonl into data.jsonl.txt or data.
    return CorpusFile(path, encoding, bool(_JSON_START.match(start)))


def _read(files: Sequence[CorpusFile], rules: int) -> Iterator[tuple[str, Passage | Completion | Chat]]:
    for file in files:
        if not file.json_lines:
            for passage in _passages(read_text(file.path, file.encoding)):
                yield str(file.path), passage
            continue
        for number, line in read_lines(file.path, file.encoding):
            line = line.removeprefix("\ufeff")  # Files joined by `cat` each keep a byte-order mark.
            if not line.strip():
                continue
            place = f"{file.path}, line {number}"
            try:
                record = parse_record(line)
                if rules > 1 and isinstance(record, Chat):
                    record = weighted(record)
            except ValueError as error:
                raise Error(f"{place}: {error}") from None
            if isinstance(record, Document):
                yield from ((place, passage) for passage in _passages([record.text]))
            else:
                yield place, record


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
