"""Tokenizers from and to a GGUF file's metadata. Their ids are llama.cpp's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from potluck.models.gguf.tokenizer_reader import build_tokenizer
from potluck.models.gguf.tokenizer_vocabulary import KEY, read_vocabulary
from potluck.models.gguf.tokenizer_writer import describe


def read_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """A transformers tokenizer, with the file's special tokens and chat templates."""
    vocabulary = read_vocabulary(metadata)
    if vocabulary.pre and not metadata.get(KEY + "pre"):
        warnings.warn(
            "The GGUF file does not name its pre-tokenizer. Text is split by llama.cpp's default, which may "
            "make the model's answers worse. Get a newer conversion of the model.",
            stacklevel=2,
        )
    tokenizer = build_tokenizer(vocabulary)
    # Scores and types of tokens have no place in a transformers tokenizer. They are kept to be written again.
    tokenizer.gguf_metadata = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    if vocabulary.stripping:
        tokenizer.gguf_metadata["general.name"] = metadata["general.name"]
    return tokenizer


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """Every token at which llama.cpp stops, with the file's end-of-sequence token first."""
    vocabulary = read_vocabulary(metadata)
    return sorted(vocabulary.ends, key=lambda token: token != vocabulary.roles.get("eos"))


def tokenizer_metadata(tokenizer: Any, vocabulary: int, ends: Sequence[int]) -> dict[str, Any]:
    """The "tokenizer.*" keys for a model that has `vocabulary` embeddings and stops at `ends`.

    For Phi-3's tokenizer there is also "general.name", which the file must keep. llama.cpp strips the white
    space after special tokens if that name holds "phi-3" or "phi3", so no other file's name may.
    """
    return describe(tokenizer, getattr(tokenizer, "gguf_metadata", None), vocabulary, ends)
