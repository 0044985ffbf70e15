"""Build the tokenizer that gives llama.cpp's ids for a GGUF vocabulary."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from potluck.models.gguf.tokenizer_vocabulary import KEY, ROLES, SPACE, Vocabulary, damaged
from potluck.models.pretrained import import_transformers


def build_tokenizer(vocabulary: Vocabulary) -> Any:
    transformers = import_transformers()
    from tokenizers import AddedToken, Tokenizer, models

    # The constructor copies what it is given, which is slow for a real vocabulary. So it gets an empty one.
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), clean_up_tokenization_spaces=False
    )
    backend = tokenizer.backend_tokenizer
    (_make_byte_level if vocabulary.pre else _make_sentencepiece)(backend, vocabulary)
    backend.add_tokens(
        [
            AddedToken(text, special=control, normalized=False, rstrip=text in vocabulary.stripping)
            for text, control in vocabulary.added.items()
        ]
    )
    for name, role in ROLES.items():
        if role in vocabulary.roles:
            setattr(tokenizer, f"{name}_token", vocabulary.tokens[vocabulary.roles[role]])
    tokenizer.add_bos_token, tokenizer.add_eos_token = vocabulary.add_bos, vocabulary.add_eos
    templates = vocabulary.templates
    tokenizer.chat_template = dict(templates) if templates.keys() - {"default"} else templates.get("default")
    return tokenizer


def byte_level_splitter(patterns: Sequence[str]) -> Any:
    from tokenizers import Regex, pre_tokenizers

    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def _make_byte_level(backend: Any, vocabulary: Vocabulary) -> None:
    from tokenizers import decoders, models

    assert vocabulary.pre
    ids, merges = vocabulary.ids, []
    for merge in dict.fromkeys(vocabulary.merges):  # Of a merge that is listed twice, the first counts.
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(f"{KEY}merges holds {merge!r}, which is not two tokens that make a third")
        merges.append((left, right))
    backend.model = models.BPE(ids, merges, ignore_merges=vocabulary.pre.whole_words)
    backend.pre_tokenizer = byte_level_splitter(vocabulary.pre.patterns)
    backend.decoder = decoders.ByteLevel()


def _make_sentencepiece(backend: Any, vocabulary: Vocabulary) -> None:
    from tokenizers import decoders, models, normalizers

    unknown = vocabulary.tokens[vocabulary.roles["unknown"]] if "unknown" in vocabulary.roles else None
    merges = merges_by_score(vocabulary.tokens, _scores(vocabulary))
    backend.model = models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    spell: list[Any] = [normalizers.Replace(" ", SPACE)]
    read = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.space_prefix:
        # A normalizer sees each stretch between added tokens, so each of them gets the prefix.
        spell.insert(0, normalizers.Prepend(SPACE))
        read.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(spell), decoders.Sequence(read)


def _scores(vocabulary: Vocabulary) -> list[float]:
    scored = zip(vocabulary.tokens, vocabulary.scores, strict=True)
    if len({score for token, score in scored if token not in vocabulary.added}) != 1:
        return vocabulary.scores
    warnings.warn(
        "The GGUF file's tokens all have one score, so they are merged in the order of their ids, and "
        "llama.cpp may give other ids. Convert the model again to restore the scores.",
        stacklevel=2,
    )
    return [-float(i) for i in range(len(vocabulary.tokens))]


def merges_by_score(tokens: list[str], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best token, so every cut of a token is a merge.

    Among equal scores it takes the leftmost pair, which ranks cannot say. Tokens tie where they are runs of
    one character, and there putting the longer left part first does the same: a run grows from its start.
    """
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, tokens), np.int64)
    owner = np.repeat(np.arange(len(tokens)), lengths)
    # The tokens on either side of a cut after each character.
    left = _prefix_tokens(characters, lengths)[:-1]
    right = _prefix_tokens(characters[::-1], lengths[::-1])[::-1][1:]
    cuts = np.flatnonzero((left >= 0) & (right >= 0) & (owner[:-1] == owner[1:]))
    cuts = cuts[np.lexsort((-lengths[left[cuts]], -np.array(scores)[owner[cuts]]))]
    texts = np.array(tokens, dtype=object)
    return list(zip(texts[left[cuts]], texts[::-1][right[cuts]], strict=True))


def _prefix_tokens(characters: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each character of tokens laid end to end: which token spells its own up to there, or -1.

    A large vocabulary has millions of prefixes, so they are compared as 64-bit hashes, all at once.
    """
    ends = np.cumsum(lengths)
    starts = np.repeat(ends - lengths, lengths)
    factors = np.random.default_rng(0).integers(2**64, size=lengths.max(), dtype=np.uint64)
    terms = (characters + 1) * factors[np.arange(len(characters)) - starts]
    sums = np.cumsum(terms)
    hashes = sums - (sums - terms)[starts]
    order = np.argsort(hashes[ends - 1])
    known = hashes[ends - 1][order]
    nearest = np.searchsorted(known[:-1], hashes)
    return np.where(known[nearest] == hashes, order[nearest], -1)
