"""The pre-tokenizers that `tokenizer.ggml.pre` names: how byte-level BPE cuts text into words.

A GGUF file holds only the name. Adding one is a row of `PRE_TOKENIZERS`.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each in turn cuts the pieces that the last one left.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    add_bos: bool = False  # Holds for a file that does not say.
    original: tuple[str, ...] | None = None  # The model's own patterns, where llama.cpp's only come close.


CONTRACTIONS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> tuple[str, ...]:
    return (rf"{CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str, upper: str, lower: str) -> tuple[str, ...]:
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# llama.cpp knows the case of ASCII letters only, and does not count combining marks as letters.
_ASCII_CASE = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_UNICODE_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

# Of the names in a row, the first is the one that is written.
_ROWS = {
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        _by_letters(_THREE_DIGITS), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer(_by_letters(_THREE_DIGITS)),  # Phi-4 uses it too.
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan": PreTokenizer(_by_letters(DIGIT)),
    "tekken": PreTokenizer(
        _by_case(DIGIT, "", *_ASCII_CASE),
        whole_words=True,
        add_bos=True,
        original=_by_case(DIGIT, "", *_UNICODE_CASE),
    ),
    "gpt-4o llama4": PreTokenizer(
        _by_case(_THREE_DIGITS, f"{CONTRACTIONS}?", *_ASCII_CASE),
        original=_by_case(_THREE_DIGITS, f"{CONTRACTIONS}?", *_UNICODE_CASE),
    ),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
