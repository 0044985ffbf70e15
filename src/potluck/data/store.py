"""A corpus's tokens on disk, cut into samples. Only the sample in hand is ever in memory."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from potluck.data.corpus import Corpus
from potluck.data.tokenizers import Tokenizer
from potluck.data.tokenizing import encode
from potluck.errors import Error
from potluck.storage.disk import commit, draft_folder

VERSION = 1
IGNORED = -100  # a target that the loss leaves out

_INDEX = "index.json"


@dataclass(frozen=True)
class TokenStore:
    """A data set of (inputs, targets), where the targets are the inputs shifted by one token.

    First come the windows: the documents, joined and cut every `seq_len` tokens. Then come the examples:
    completions and chats, in which a token that is not trained on is stored as its complement, `~id`.
    It holds no open file, so it pickles to a few hundred bytes.
    """

    folder: Path
    seq_len: int
    dtype: str  # of text.bin
    text_tokens: int
    example_tokens: int
    examples: int
    divided: int  # examples that were longer than seq_len
    longest: int  # the seq_len that would hold every example whole
    sha256: str | None = None  # of the counts and the files; release 0.1.0 wrote none

    @property
    def windows(self) -> int:
        return max(0, -(-(self.text_tokens - 1) // self.seq_len))

    @property
    def tokens(self) -> int:
        return self.text_tokens + self.example_tokens

    def __len__(self) -> int:
        return self.windows + self.examples

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        if index < self.windows:
            start = index * self.seq_len
            end = min(start + self.seq_len + 1, self.text_tokens)
            tokens = self._read("text.bin", self.dtype, start, end)
            return tokens[:-1], tokens[1:]
        index -= self.windows
        signed = self._read("examples.bin", "<i4", *self._read("offsets.bin", "<i8", index, index + 2))
        return np.where(signed < 0, ~signed, signed)[:-1], np.where(signed < 0, IGNORED, signed)[1:]

    def lengths(self) -> np.ndarray:
        """Each sample's number of inputs."""
        windows = np.minimum(self.text_tokens - 1 - np.arange(self.windows) * self.seq_len, self.seq_len)
        return np.concatenate([windows, np.diff(self._read("offsets.bin", "<i8", 0, self.examples + 1)) - 1])

    def _read(self, name: str, dtype: str, start: int, end: int) -> np.ndarray:
        # Not a memory map: its pages would count as this process's, and a shortened file would crash it.
        size = np.dtype(dtype).itemsize
        with open(self.folder / name, "rb", buffering=0) as file:
            file.seek(start * size)
            data = file.read((end - start) * size)
        if len(data) != (end - start) * size:
            raise Error(f"{self.folder / name} was cut short. Run the command again to rebuild it.")
        return np.frombuffer(data, dtype).astype(np.int64)

    def _counts(self) -> dict[str, int | str]:
        return {key: value for key, value in asdict(self).items() if key not in ("folder", "sha256")}

    def _checksum(self) -> str:
        digest = hashlib.sha256(json.dumps(self._counts(), sort_keys=True).encode())
        for name in ("text.bin", "examples.bin", "offsets.bin"):
            with open(self.folder / name, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def tokenize(
    corpus: Corpus,
    tokenizer: Tokenizer,
    folder: Path,
    *,
    seq_len: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> TokenStore:
    """The corpus's store in `folder`: the one that is there if it matches, else a new one in its place."""
    folder = folder.absolute()
    source = {"corpus": corpus.digest, "tokenizer": tokenizer.digest()}
    store = open_store(folder, source)
    if store is None or store.sha256 is None or store.seq_len != seq_len:
        shutil.rmtree(folder, ignore_errors=True)  # First, so that the disk need not hold both.
        with draft_folder(folder.with_name(f".{folder.name}.partial")) as draft:
            store = _write(corpus, tokenizer, draft, seq_len, on_progress)
            store = replace(store, folder=folder, sha256=store._checksum())
            index = {"version": VERSION, "source": source, **store._counts(), "sha256": store.sha256}
            (draft / _INDEX).write_text(json.dumps(index))
            commit({draft: folder})
    return store


def open_store(folder: Path, source: dict[str, str]) -> TokenStore | None:
    """The store in `folder`, if it is undamaged and `source` has its corpus's and tokenizer's digests."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if index.pop("version") != VERSION or index.pop("source") != source:
            return None
        store = TokenStore(folder, **index)
        return store if store.sha256 in (None, store._checksum()) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _write(
    corpus: Corpus, tokenizer: Tokenizer, folder: Path, seq_len: int, on_progress: Callable[[int, int], None]
) -> TokenStore:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    text_tokens = example_tokens = count = divided = longest = 0
    with (
        open(folder / "text.bin", "wb") as text,
        open(folder / "examples.bin", "wb") as examples,
        open(folder / "offsets.bin", "wb") as offsets,
    ):
        offsets.write(bytes(8))
        for item in encode(corpus, tokenizer, corpus.rules):
            if item.trained is None:
                text.write(item.tokens.astype(dtype).tobytes())
                text_tokens += len(item.tokens)
            else:
                tokens = item.tokens
                divided += len(tokens) - 1 > seq_len
                longest = max(longest, len(tokens) - 1)
                for piece in _pieces(np.where(item.trained, tokens, ~tokens), seq_len):
                    examples.write(piece.astype("<i4").tobytes())
                    count, example_tokens = count + 1, example_tokens + len(piece)
                    offsets.write(example_tokens.to_bytes(8, "little"))
            on_progress(item.records, corpus.records)
    return TokenStore(folder, seq_len, dtype, text_tokens, example_tokens, count, divided, longest)


def _pieces(signed: np.ndarray, seq_len: int) -> Iterator[np.ndarray]:
    """Cut an example into samples, so that each trained token is a target once. Untrained ones are negative.

    The cuts are counted from the end, so that an answer keeps as much of its question as fits.
    """
    for end in reversed(range(len(signed), 1, -seq_len)):
        piece = signed[max(0, end - seq_len - 1) : end]
        if (piece[1:] >= 0).any():
            yield piece
