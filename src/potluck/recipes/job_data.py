"""A job's data: open what the flags name, tokenize it, hold some out, and say how batches are made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from potluck.data.corpus import RULES, Corpus, open_corpus
from potluck.data.files import encoding_note
from potluck.data.samples import StoreSubset, collate
from potluck.data.store import TokenStore, tokenize
from potluck.data.tokenizers import Tokenizer
from potluck.devices.eager import is_eager
from potluck.errors import Error
from potluck.recipes import demo
from potluck.recipes.base_model import BaseModel
from potluck.recipes.folder import is_run_folder
from potluck.recipes.options import JobOptions
from potluck.waiting import waiting_for

_HELD_OUT = 64  # samples at most, by default: each evaluation should cost a few steps


class Listener(Protocol):
    """Shows the user what happens while a job is prepared."""

    def note(self, text: str) -> None: ...

    def tokenizing(self, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class Sources:
    """What --data and --eval-data came to, read through once and found sound."""

    name: str
    corpus: Corpus
    eval_corpus: Corpus | None

    def files_read(self) -> Iterator[str]:
        """A phrase for each way in which files were read."""
        files = () if self.name == demo.NAME else self.corpus.files
        for json_lines, kind in ((False, "text"), (True, "JSON Lines")):
            if paths := tuple(file.path for file in files if file.json_lines == json_lines):
                yield f"as {kind}: {_some(paths, most=10)}"

    def identity(self, options: JobOptions, base: BaseModel) -> dict[str, Any]:
        """What a resumed run must share with the run that it continues."""
        held_out = "auto" if options.held_out is None else options.held_out
        return {
            "data": self.corpus.digest,
            "--seq-len": base.seq_len,
            "--held-out": 0 if self.eval_corpus else held_out,
        }


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The samples to train and to evaluate on, and what makes a batch of them."""

    data: StoreSubset
    eval_data: StoreSubset | None
    collate_fn: Callable[[Any], Any]
    seq_len: int  # tokens in a row, at most


def open_sources(
    options: JobOptions, marker: dict[str, Any] | None, scratch: Path, listener: Listener
) -> Sources:
    """`marker` is that of the run that is resumed, if one is: it keeps the rules that it began under."""
    rules = RULES if marker is None else marker.get("reading", 1)
    if options.data:
        corpus = _open(options.data, options, rules, listener)
    else:
        corpus = open_corpus(demo.write_manual(scratch), encoding="utf-8", rules=rules)
    eval_corpus = _open(options.eval_data, options, rules, listener) if options.eval_data else None
    return Sources(str(options.data or demo.NAME), corpus, eval_corpus)


def make_samples(
    sources: Sources,
    base: BaseModel,
    options: JobOptions,
    devices: list[str],
    folder: Path,
    listener: Listener,
) -> Samples:
    """Tokenize the sources into `folder`, unless their tokens are there already."""
    if sources.corpus.has_chats and not base.tokenizer.end_of_turn():
        listener.note(
            "The chat template ends a reply with no special token, so generation cannot stop there."
        )
    build = partial(_store, tokenizer=base.tokenizer, seq_len=base.seq_len, listener=listener)
    store = build(sources.corpus, folder / "data")
    held = 0 if sources.eval_corpus else _held_out(options.held_out, len(store))
    if sources.eval_corpus:
        eval_data = StoreSubset(build(sources.eval_corpus, folder / "eval"), 0, held_out=False)
    else:
        eval_data = StoreSubset(store, held, held_out=True)
    on_vulkan = not all(map(is_eager, devices))  # Rounded lengths let it reuse compiled steps.
    return Samples(
        data=StoreSubset(store, held, held_out=False),
        eval_data=eval_data or None,
        collate_fn=partial(collate, round_up_to=base.seq_len if on_vulkan else None),
        seq_len=base.seq_len,
    )


@waiting_for("checking the data")
def _open(path: Path, options: JobOptions, rules: int, listener: Listener) -> Corpus:
    # A data folder may hold earlier runs, or the evaluation data; neither is for training on.
    apart = options.eval_data.resolve() if options.eval_data and path != options.eval_data else None
    corpus = open_corpus(
        path,
        encoding=options.encoding,
        exclude=lambda inner: is_run_folder(inner) or inner.resolve() == apart,
        rules=rules,
    )
    if corpus.skipped:
        listener.note(f"Not text, so left out: {_some(corpus.skipped)}.")
    if corpus.unwanted:
        listener.note(f"Backups or descriptions, so left out: {_some(corpus.unwanted)}.")
    for encoding in sorted({file.encoding for file in corpus.files}):
        paths = tuple(file.path for file in corpus.files if file.encoding == encoding)
        if note := encoding_note(encoding, _some(paths)):
            listener.note(note)
    return corpus


def _some(paths: tuple[Path, ...], most: int = 3) -> str:
    """The first few, and how many more there are."""
    return ", ".join(map(str, paths[:most])) + f" and {len(paths) - most} more" * (len(paths) > most)


def _store(
    corpus: Corpus, folder: Path, *, tokenizer: Tokenizer, seq_len: int, listener: Listener
) -> TokenStore:
    try:
        store = tokenize(corpus, tokenizer, folder, seq_len=seq_len, on_progress=listener.tokenizing)
    except OSError as error:
        raise Error(f"Cannot write tokens in {folder}: {error}. Mend that, then run again.") from error
    if not len(store):
        raise Error(f"{corpus.files[0].path} has no token that follows another. Give more text.")
    if store.divided:
        listener.note(
            f"Examples longer than --seq-len {seq_len} are trained in pieces: {store.divided:,} of them. "
            f"The longest has {store.longest:,} tokens."
        )
    return store


def _held_out(asked: int | None, samples: int) -> int:
    if asked is None:
        return min(_HELD_OUT, max(1, samples // 20), samples // 2)
    if asked > samples // 2:
        raise ValueError(f"--held-out {asked} is more than half of the {samples} samples. Lower it.")
    return asked
