"""The samples of the quality benchmark, in memory: words for a new model, or a pretrained model's tokens."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from potluck.data.corpus import Corpus, Passage, open_corpus
from potluck.data.samples import collate
from potluck.data.store import tokenize
from potluck.errors import Error
from potluck.recipes.base_model import pretrained_base
from potluck.recipes.demo import write_manual

_WORD = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class Samples:
    """Two arrays of (samples, length). The first `held_out` rows are not trained on."""

    inputs: np.ndarray
    targets: np.ndarray
    held_out: int


def word_samples(path: Path | None, *, vocabulary: int, seq_len: int) -> Samples:
    """Lower-case words and punctuation. All but the commonest share the id 0."""
    with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        words = _words(open_corpus(path or write_manual(Path(scratch))))
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1), start=1)}
    tokens = np.array([ids.get(word, 0) for word in words], np.int32)
    end = max(0, len(tokens) - 1) // seq_len * seq_len
    return _split(tokens[:end].reshape(-1, seq_len), tokens[1 : end + 1].reshape(-1, seq_len), most=1024)


def model_samples(path: Path | None, *, model: str, seq_len: int) -> Samples:
    with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        corpus = open_corpus(path or write_manual(Path(scratch)))
        tokenizer = pretrained_base(model, seq_len).tokenizer
        store = tokenize(corpus, tokenizer, Path(scratch, "tokens"), seq_len=seq_len)
        _require_enough(len(store))
        batch = collate([store[index] for index in range(len(store))])
    return _split(batch["inputs"].int().numpy(), batch["targets"].int().numpy(), most=64)


def _words(corpus: Corpus) -> list[str]:
    words: list[str] = []
    for place, record in corpus:
        if not isinstance(record, Passage):
            raise Error(f"{place}: a new model trains on plain text. Give a text file, or add --model.")
        words += _WORD.findall(record.text.lower())
    return words


def _require_enough(samples: int) -> None:
    if samples < 20:
        raise Error(f"The data makes {samples} samples, and 20 are needed. Give more, or lower --seq-len.")


def _split(inputs: np.ndarray, targets: np.ndarray, *, most: int) -> Samples:
    """With a twentieth of the samples, up to `most`, held out from all over the text."""
    _require_enough(len(inputs))
    order = np.random.RandomState(0).permutation(len(inputs))
    return Samples(inputs[order], targets[order], min(most, len(inputs) // 20))
