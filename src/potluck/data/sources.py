"""Which files a path or a data set's name comes to, and what kind of file each one is."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from potluck.data.columns import KNOWN, Columns
from potluck.data.containers import splits
from potluck.data.containers.delimited import Table, find_table, looks_like_table
from potluck.data.files import detect_encoding, read_text
from potluck.errors import Error

Kind = Literal["text", "JSON Lines", "JSON", "a table", "Parquet", "Arrow"]

_START = 1 << 14  # characters by which a file's kind is told
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".json"}
_COLUMNAR: dict[str, Kind] = {".parquet": "Parquet", ".arrow": "Arrow"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_FIRST_KEYS = ("text", "prompt", "completion", "messages")  # all that rules 1 and 2 know
_GIVE = "Give text, JSON, CSV, TSV or Parquet, or a folder of them."
_CLUTTER = re.compile(r"\..*|.*~|__MACOSX|__pycache__|desktop\.ini|thumbs\.db", re.IGNORECASE | re.DOTALL)
# Editors' backups, and what describes a data set.
_NOT_DATA = re.compile(
    r"#.*#|~\$.*|.*\.bak\.\w+|.*\.(bak|backup|orig|old|rej|(auto)?save|sw[op]|tmp|crdownload)\.?\d*"
    r"|(readme([-_.][a-z]{2}([-_][a-z]{2})?)?|licen[cs]e(-(mit|apache|bsd|cc[-\w]*))?|copying|citation)"
    r"(\.(md|markdown|txt|rst|rtf|html|cff|bib))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE | re.DOTALL,
)
_KEPT_BY_DATASETS = re.compile(r"state\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")


@dataclass(frozen=True)
class CorpusFile:
    """A file, and how to read it."""

    path: Path
    kind: Kind
    encoding: str = "utf-8"
    table: Table | None = None


@dataclass
class Found:
    """The files to read, and those that are left out."""

    files: list[CorpusFile] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)  # in the folder, but of no kind that can be read
    unwanted: list[Path] = field(default_factory=list)  # backups, or descriptions of the data
    split: str | None = None  # that `files` are, if there are several
    other_splits: dict[str, list[CorpusFile]] = field(default_factory=dict)


def find_files(
    path: Path,
    encoding: str | None,
    columns: Columns,
    exclude: Callable[[Path], bool],
    rules: int,
    evaluating: bool,
) -> Found:
    """Of a data set with splits, the files are those to train on, or if `evaluating` those to evaluate on."""
    if path.is_dir():
        found = _in_folder(path, encoding, columns, exclude, rules)
        return _by_split(found, path, evaluating) if rules > 2 else found
    if path.is_file():
        if file := _identify(path, lambda: encoding or detect_encoding(path), columns, rules):
            return Found([file])
        if path.suffix.lower() in _WORKBOOKS:
            raise Error(f'{path} is a workbook. Save the sheet as "CSV UTF-8", and give that file.')
        raise Error(f"{path} is not a text file. {_GIVE} If it is text, name its --encoding.")
    if path.exists():
        raise Error(f"{path} is a pipe or a device, and the data is read more than once. Save it to a file.")
    if not splits.is_hub_name(path):
        raise Error(f"{path} does not exist. {_GIVE}")
    fetched = splits.fetch(path.as_posix())
    files = {split: [CorpusFile(each, "Arrow") for each in paths] for split, paths in fetched.items()}
    chosen = next(iter(files)) if len(files) == 1 else splits.choose_split(files, evaluating)
    if chosen is None:
        raise Error(f"{path} has the splits {', '.join(files)}. Name one, as in {path}:{next(iter(files))}.")
    return Found(files.pop(chosen), split=chosen, other_splits=files)


def _in_folder(
    folder: Path, encoding: str | None, columns: Columns, exclude: Callable[[Path], bool], rules: int
) -> Found:
    found = Found()

    def leaves_out(path: Path) -> bool:
        if exclude(path):
            return True
        if rules > 2 and _KEPT_BY_DATASETS.fullmatch(path.name) and any(path.parent.glob("data-*.arrow")):
            return True
        if rules > 1 and _NOT_DATA.fullmatch(path.name):
            found.unwanted.append(path)
        return found.unwanted[-1:] == [path]

    def encoding_of(path: Path) -> str | None:
        return (detected := detect_encoding(path)) and (encoding or detected)

    for path in _walk(folder, leaves_out, set()):
        if file := path.is_file() and _identify(path, partial(encoding_of, path), columns, rules):
            found.files.append(file)
        else:
            found.skipped.append(path)
    return found


def _by_split(found: Found, folder: Path, evaluating: bool) -> Found:
    """A folder has splits if each file of records names one, and "train" is among several."""
    named: dict[str | None, list[CorpusFile]] = {}
    for file in found.files:
        if file.kind != "text":
            named.setdefault(splits.split_of(file.path.relative_to(folder).as_posix()), []).append(file)
    if None in named or "train" not in named or len(named) < 2:
        return found
    found.split = splits.choose_split(map(str, named), evaluating)
    found.other_splits = {str(split): files for split, files in named.items() if split != found.split}
    texts = [] if evaluating else [file for file in found.files if file.kind == "text"]
    found.files = named[found.split] + texts
    return found


def _walk(folder: Path, exclude: Callable[[Path], bool], seen: set[str]) -> Iterator[Path]:
    seen.add(os.path.realpath(folder))  # Links may form a loop.
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.lower(), path.name)):
        if _CLUTTER.fullmatch(path.name) or exclude(path):
            continue
        if not path.is_dir():
            yield path
        elif os.path.realpath(path) not in seen:
            yield from _walk(path, exclude, seen)


def _identify(
    path: Path, find_encoding: Callable[[], str | None], columns: Columns, rules: int
) -> CorpusFile | None:
    """None for a picture, an archive or the like."""
    if rules > 2 and path.suffix.lower() in _COLUMNAR:
        return CorpusFile(path, _COLUMNAR[path.suffix.lower()])
    if not (encoding := find_encoding()):
        return None
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    start = next(read_text(path, encoding))[:_START]
    keys = _FIRST_KEYS if rules < 3 else (*KNOWN, *(re.escape(column) for _, column in columns.pairs))
    record = rf'\{{(?:\s*|\s*"[^\n]*?,\s*)"(?:{"|".join(keys)})"\s*:'
    # Editors and downloads turn data.jsonl into data.jsonl.txt or data.
    if suffix in _JSON_SUFFIXES or re.match(r"\s*" + r"\[?\s*" * (rules > 2) + record, start, re.IGNORECASE):
        first = start.lstrip().partition("\n")[0].rstrip()
        lines = suffix != ".json" and first[:1] != "[" and not first.endswith(("{", "[", ","))
        return CorpusFile(path, "JSON Lines" if lines or rules < 3 else "JSON", encoding)
    if rules > 2 and not columns.none and start.strip():
        unnamed = suffix in ("", ".txt", ".dat") and looks_like_table(start, columns)
        if suffix in (".csv", ".tsv", ".tab") or unnamed:
            return CorpusFile(path, "a table", encoding, find_table(path, encoding, columns))
    return CorpusFile(path, "text", encoding)
