"""Prepare a language-model job: check everything, tokenize the data, and settle the defaults."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from potluck.data.corpus import RULES, Corpus, CorpusFile, open_corpus
from potluck.data.files import encoding_note
from potluck.data.samples import StoreSubset, collate
from potluck.data.store import TokenStore, tokenize
from potluck.data.tokenizers import Tokenizer
from potluck.devices.eager import is_eager
from potluck.errors import Error
from potluck.recipes import demo
from potluck.recipes.base_model import BaseModel, byte_base, pretrained_base
from potluck.recipes.folder import RunFolder, is_run_folder
from potluck.recipes.optimizer import RateSchedule, Scheduler, build_optimizer
from potluck.recipes.options import JobOptions
from potluck.training.parallel.choice import choose_layout
from potluck.waiting import waiting_for

_HELD_OUT = 64  # samples at most, by default: each evaluation should cost a few steps
# AMD's architectures that have matrix units for bf16.
_AMD_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class Listener(Protocol):
    """Shows the user what happens while a job is prepared."""

    def note(self, text: str) -> None: ...

    def tokenizing(self, done: int, total: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that training needs. With no `folder`, nothing is kept."""

    options: JobOptions
    base: BaseModel
    data_name: str
    files: tuple[CorpusFile, ...]  # that --data came to
    data: StoreSubset
    eval_data: StoreSubset | None
    has_chats: bool
    folder: RunFolder | None
    devices: list[str]
    precision: str
    batch_size: int
    epochs: int | None
    schedule: RateSchedule

    def files_read(self) -> Iterator[str]:
        """A phrase for each way in which files were read."""
        for json_lines, kind in ((False, "text"), (True, "JSON Lines")):
            if paths := tuple(file.path for file in self.files if file.json_lines == json_lines):
                yield f"as {kind}: {_some(paths, most=10)}"

    def train_options(self) -> dict[str, Any]:
        """Keyword arguments for `potluck.train`, to follow the model, the data and `next_token_loss`."""
        options, steps = self.options, self.schedule.steps
        eval_every = options.eval_every or min(max(-(-steps // 8), 10), 500)
        on_vulkan = not all(map(is_eager, self.devices))  # Rounded lengths let it reuse compiled steps.
        chosen = {"epochs": self.epochs} if self.epochs else {"steps": steps}
        return {
            **chosen,
            "batch_size": self.batch_size,
            "micro_batch_size": options.micro_batch_size,
            "devices": options.devices,
            "shares": options.shares,
            "optimizer": partial(build_optimizer, name=options.optimizer, weight_decay=options.weight_decay),
            "scheduler": partial(Scheduler, schedule=self.schedule),
            "max_norm": options.max_norm or None,
            "precision": "bf16" if self.precision == "bf16" else None,
            "seed": options.seed,
            "collate_fn": partial(collate, round_up_to=self.base.seq_len if on_vulkan else None),
            "eval_data": self.eval_data,
            "eval_first": bool(self.eval_data),
            "eval_every": eval_every if self.eval_data else None,
            "checkpoint_dir": self.folder.checkpoints if self.folder else None,
            "checkpoint_every": options.checkpoint_every,
        }


@contextmanager
def prepare_job(options: JobOptions, listener: Listener) -> Iterator[Job]:
    """The job, with its folder claimed. Quick checks come first, and the folder is made after them."""
    devices = list(choose_layout(options.devices, options.shares, say=lambda text: None).devices)
    folder = RunFolder(options.out) if options.out else None
    marker = folder.check() if folder else {}
    rules = marker.get("reading", 1) if folder and folder.has_checkpoint else RULES
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="potluck-")))
        if options.data:
            corpus = _open(options.data, options, rules, listener)
        else:
            corpus = open_corpus(demo.write_manual(scratch), encoding="utf-8")
        eval_corpus = _open(options.eval_data, options, rules, listener) if options.eval_data else None
        if options.model is None:
            base = byte_base(options.seq_len, options.seed)
        else:
            base = pretrained_base(options.model, options.seq_len)
        if corpus.has_chats and not base.tokenizer.end_of_turn():
            listener.note(
                "The chat template ends a reply with no special token, so generation cannot stop there."
            )
        batch_size = options.batch_size or base.batch_size
        names = {"model": base.name, "data": str(options.data or demo.NAME)}
        if folder:
            run = {
                "model": base.digest,
                "data": corpus.digest,
                "--seq-len": base.seq_len,
                "--batch-size": batch_size,
                "--seed": options.seed,
                "--optimizer": options.optimizer,
                "--held-out": 0 if eval_corpus else "auto" if options.held_out is None else options.held_out,
            }
            stack.enter_context(folder.claimed())
            folder.check_same_run(run, names)
            folder.mark(run=run, names=names, reading=rules)
        tokens = (folder.path if folder else scratch) / "tokens"
        build = partial(_store, tokenizer=base.tokenizer, seq_len=base.seq_len, listener=listener)
        store = build(corpus, tokens / "data")
        held = 0 if eval_corpus else _held_out(options.held_out, len(store))
        if eval_corpus:
            eval_data = StoreSubset(build(eval_corpus, tokens / "eval"), 0, held_out=False)
        else:
            eval_data = StoreSubset(store, held, held_out=True)
        data = StoreSubset(store, held, held_out=False)
        steps = options.steps or (None if options.data or options.epochs else demo.STEPS)
        epochs = None if steps else options.epochs or 1
        steps = steps or -(-(epochs or 1) * len(data) // batch_size)
        warmup = min(100, steps // 10) if options.warmup_steps is None else options.warmup_steps
        yield Job(
            options=options,
            base=base,
            data_name=names["data"],
            files=corpus.files if options.data else (),
            data=data,
            eval_data=eval_data or None,
            has_chats=corpus.has_chats,
            folder=folder,
            devices=devices,
            precision=best_precision(devices) if options.precision == "auto" else options.precision,
            batch_size=batch_size,
            epochs=epochs,
            schedule=RateSchedule(options.lr or base.lr, warmup, steps),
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


def best_precision(devices: list[str]) -> str:
    """bf16 where every device has matrix units for it."""

    def native(device: str) -> bool:
        if not device.startswith("cuda"):
            return False
        if torch.version.hip:
            return torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_BF16)
        return torch.cuda.get_device_capability(device) >= (8, 0)

    return "bf16" if all(map(native, devices)) else "fp32"
