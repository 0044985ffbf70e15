"""A job's data: open what the flags name, tokenize it, hold some out, and say how batches are made."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, get_args

import numpy as np

from potluck.data.columns import parse_columns, quoted
from potluck.data.containers.splits import choose_split
from potluck.data.corpus import RULES, Corpus, open_corpus
from potluck.data.files import encoding_note
from potluck.data.packing import PackedRows, choose_width, collate_rows, pack
from potluck.data.preview import show_sample
from potluck.data.samples import StoreSubset, collate
from potluck.data.sources import Kind
from potluck.data.store import TokenStore, tokenize
from potluck.data.tokenizers import Tokenizer
from potluck.devices.eager import is_eager
from potluck.errors import Error
from potluck.models.packing import keeps_examples_apart
from potluck.recipes import demo
from potluck.recipes.base_model import BaseModel
from potluck.recipes.folder import is_run_folder
from potluck.recipes.options import JobOptions
from potluck.waiting import waiting_for

_HELD_OUT = 64  # samples at most, by default: each evaluation should cost a few steps
_UNLIMITED = 1 << 30  # tokens, for a model whose context has no end
_SMALL_ROW = 1024  # tokens to which rows may grow past the longest example, so that examples fill them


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
        """A phrase for each way in which files were read, and for the keys or columns that were used."""
        files = () if self.name == demo.NAME else self.corpus.files
        for kind in get_args(Kind):
            if paths := [file.path for file in files if file.kind == kind]:
                yield f"as {kind}: {_some(paths, most=10)}"
        ways = [dict(keys) for keys in self.corpus.remarks.keys]
        for keys in ways:
            obvious = "answer" not in keys and all(part == key for part, key in keys.items())
            if not (obvious or any(keys.items() < other.items() for other in ways)):
                yield ", ".join(f"the {part} from {quoted([key])}" for part, key in keys.items())

    def identity(self, options: JobOptions, base: BaseModel) -> dict[str, Any]:
        """What a resumed run must share with the run that it continues."""
        held_out = "auto" if options.held_out is None else options.held_out
        return {
            "data": self.corpus.digest,
            "--seq-len": "auto" if _follows_data(options, base) else base.seq_len,
            "--held-out": 0 if self.eval_corpus else held_out,
            "--pack": _packs(options, base) or None,  # Runs from before there was packing say nothing.
        }


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The samples to train and to evaluate on, and what makes a batch of them."""

    examples: StoreSubset
    eval_examples: StoreSubset | None
    data: StoreSubset | PackedRows  # the examples, or the rows that they are packed in
    eval_data: StoreSubset | PackedRows | None
    batch_size: int  # of `data`
    collate_fn: Callable[[Any], Any]
    seq_len: int  # tokens in a row, at most

    def show(self, tokenizer: Tokenizer) -> str:
        """The first chat or completion, or else the first window of text, as the model will see it."""
        store = self.examples.store
        return show_sample(store[store.windows if store.examples else 0], tokenizer)


def open_sources(
    options: JobOptions, marker: dict[str, Any] | None, scratch: Path, listener: Listener
) -> Sources:
    """`marker` is that of the run that is resumed, if one is: it keeps the rules that it began under."""
    rules = RULES if marker is None else marker.get("reading", 1)
    if options.data:
        corpus = _open(options.data, options, rules, listener)
    else:
        corpus = open_corpus(demo.write_manual(scratch), encoding="utf-8", rules=rules)
    eval_corpus, others = None, corpus.found.other_splits
    if options.eval_data:
        eval_corpus = _open(options.eval_data, options, rules, listener, evaluating=True)
    elif options.held_out is None and (split := choose_split(others, evaluating=True)):
        with waiting_for("checking the data"):
            eval_corpus = corpus.split(split)
    if others:
        used = eval_corpus and eval_corpus.found.split
        unused = ", ".join(split for split in others if split != used)
        listener.note(
            f"Training on the split {corpus.found.split}"
            + f", and evaluating on {used}" * bool(used)
            + f". Left out: {unused}" * bool(unused)
            + "."
        )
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
    build = partial(_store, tokenizer=base.tokenizer, listener=listener)
    limit = base.seq_len
    if _follows_data(options, base):
        context = base.context or _UNLIMITED
        store = build(sources.corpus, folder / "data", seq_len=context)
        seq_len = min(max(store.longest, base.seq_len if store.text_tokens else 1), context)
        # No example is cut otherwise at this length, and text is cut into windows only as it is read.
        store, limit = replace(store, seq_len=seq_len), max(seq_len, min(_SMALL_ROW, context))
    else:
        store = build(sources.corpus, folder / "data", seq_len=limit)
    if sources.eval_corpus:
        other = build(sources.eval_corpus, folder / "eval", seq_len=store.seq_len)
        # Of a split that nobody asked for, only as much as would have been held out.
        some = 0 if options.eval_data else min(_HELD_OUT, len(other))
        examples, held_out = StoreSubset(store, 0, held_out=False), StoreSubset(other, some, bool(some))
    else:
        other, held = None, _held_out(options.held_out, len(store))
        examples, held_out = StoreSubset(store, held, held_out=False), StoreSubset(store, held, held_out=True)
    for each in (store, other):
        if each and each.divided:
            listener.note(
                f"Examples longer than --seq-len {each.seq_len} are trained in pieces: {each.divided:,} of "
                f"them. The longest has {each.longest:,} tokens."
            )
    # Rounded lengths let a compiled step be used again. Vulkan compiles always, the others to save memory.
    compiled = base.lora or options.memory or options.recompute == "always" or not all(map(is_eager, devices))
    samples = Samples(
        examples=examples,
        eval_examples=held_out or None,
        data=examples,
        eval_data=held_out or None,
        batch_size=options.batch_size or base.batch_size,
        collate_fn=partial(collate, round_up_to=store.seq_len if compiled else None),
        seq_len=store.seq_len,
    )
    if _packs(options, base) and store.examples:
        return _packed(samples, base, limit, len(devices), listener)
    return samples


def _follows_data(options: JobOptions, base: BaseModel) -> bool:
    """Whether the longest example decides --seq-len."""
    return options.seq_len is None and base.lora is not None


def _packs(options: JobOptions, base: BaseModel) -> bool:
    return base.lora is not None if options.pack is None else options.pack


@waiting_for("packing the examples")
def _packed(samples: Samples, base: BaseModel, limit: int, devices: int, listener: Listener) -> Samples:
    """In rows of at most `limit` tokens. A step takes the rows that hold about its number of examples."""
    lengths = samples.examples.lengths()
    width = choose_width(lengths, samples.batch_size, limit)
    rows, seq_len = pack(samples.examples, width), max(width, samples.seq_len)
    if len(rows) == len(lengths):
        return samples
    if not keeps_examples_apart(base.model.config, seq_len):
        listener.note(
            f"{base.name} lets the examples in a row affect each other, so they are not packed. Each is "
            "padded to the longest in its batch, which takes longer."
        )
        return samples
    batch_size = rows.rows_for(samples.batch_size)
    listener.note(
        f"{len(lengths):,} examples are packed into {len(rows):,} rows of {width:,} tokens, "
        f"{np.minimum(lengths, width).sum() / (len(rows) * width):.0%} full. A step has {batch_size} of "
        f"them, or about {batch_size * len(lengths) / len(rows):.0f} examples."
    )
    if batch_size < devices:
        listener.note(f"That is too few rows for {devices} devices. Raise --batch-size, or give --no-pack.")
    return replace(
        samples,
        data=rows,
        eval_data=pack(samples.eval_examples, width) if samples.eval_examples else None,
        batch_size=batch_size,
        collate_fn=partial(collate_rows, width=width, limit=seq_len),
        seq_len=seq_len,
    )


@waiting_for("checking the data")
def _open(
    path: Path, options: JobOptions, rules: int, listener: Listener, evaluating: bool = False
) -> Corpus:
    # A data folder may hold earlier runs, or the evaluation data; neither is for training on.
    apart = options.eval_data.resolve() if options.eval_data and path != options.eval_data else None
    corpus = open_corpus(
        path,
        encoding=options.encoding,
        columns=parse_columns(options.columns),
        exclude=lambda inner: is_run_folder(inner) or inner.resolve() == apart,
        rules=rules,
        evaluating=evaluating,
    )
    if corpus.skipped:
        listener.note(f"Not text, so left out: {_some(corpus.skipped)}.")
    if corpus.unwanted:
        listener.note(f"Backups or descriptions, so left out: {_some(corpus.unwanted)}.")
    if beside := corpus.remarks.beside_text:
        pairs = ",".join(f"{part}={key}" for part, key in beside.items())
        listener.note(f'All of "text" is trained on. To train on replies instead, give --columns {pairs}.')
    if count := corpus.remarks.left_out:
        first = corpus.remarks.first_left_out
        listener.note(f"Records with nothing to train on are left out: {count:,}. The first is {first}")
    for encoding in sorted({file.encoding for file in corpus.files}):
        paths = tuple(file.path for file in corpus.files if file.encoding == encoding)
        if note := encoding_note(encoding, _some(paths)):
            listener.note(note)
    return corpus


def _some(paths: Sequence[Path], most: int = 3) -> str:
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
    return store


def _held_out(asked: int | None, samples: int) -> int:
    if asked is None:
        return min(_HELD_OUT, max(1, samples // 20), samples // 2)
    if asked > samples // 2:
        raise ValueError(f"--held-out {asked} is more than half of the {samples} samples. Lower it.")
    return asked
