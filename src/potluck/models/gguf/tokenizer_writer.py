"""Describe a transformers tokenizer in GGUF's keys, or refuse.

GGUF can say less than tokenizer.json. So each step of the tokenizer must be one that llama.cpp has, and
the result is read back and must give the same ids. A few differences are allowed, each with a warning:
those that llama.cpp has for every file of a family of models, which could otherwise not be written at all.
"""

import json
import random
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from potluck.errors import Error
from potluck.models.gguf.tokenizer_reader import build_tokenizer, byte_level_splitter
from potluck.models.gguf.tokenizer_splits import CONTRACTIONS, DIGIT, GPT2, PRE_TOKENIZERS
from potluck.models.gguf.tokenizer_vocabulary import (
    BYTE,
    CONTROL,
    KEY,
    NORMAL,
    ROLES,
    SPACE,
    TEMPLATE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
    read_vocabulary,
)

Spec = dict[str, Any]  # The contents of tokenizer.json, or a part of them.

_LOWEST_SCORE = -1e9
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_SPELL_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREFIX_SPACE = {"type": "Prepend", "prepend": SPACE}
_AWKWARD = (
    *(" ", " ", "  ", "   ", " " * 9, " " * 37, "\n", "\n\n", "\r\n", "\t", "\t\t", "\u00a0", "\u3000"),
    *("a", "the", "The", "HTTPServer", "camelCase", "don't", "I'LL", "we've", "'s", "x_1", "path/to/"),
    *("7", "42", "2024", "1234567", "3.14", "½", "٣٤", ".", "...", "?!", "()", "==", "$", "~", "<", '"'),
    *("é", "e\u0301", "Ärger", "Привет", "你好", "こんにちは", "한국어", "नमस्ते", "🙂", "👩\u200d💻", SPACE),
)


def describe(tokenizer: Any, source: Mapping[str, Any] | None, size: int, ends: Sequence[int]) -> Spec:
    """`source` is the metadata that the tokenizer was read from, if any. It may have been changed since."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal(f"{type(tokenizer).__name__} has no tokenizer.json")
    spec = _spec(tokenizer)
    if source and _spec(build_tokenizer(original := read_vocabulary(source))) == spec:
        metadata = dict(source)
        _fit(metadata, size)
        _additions(tokenizer)  # A token that is put around texts must still have its role.
        _describe_roles(metadata, tokenizer, ends, original.roles)
        return metadata

    metadata, differences = _describe_steps(spec)
    _describe_tokens(metadata, spec)
    differences += _fit(metadata, size)
    metadata[KEY + "add_bos_token"], metadata[KEY + "add_eos_token"] = _additions(tokenizer)
    _describe_roles(metadata, tokenizer, ends, {})
    differences += _describe_stripping(metadata, spec)
    written = read_vocabulary(metadata)
    if promoted := written.added.keys() - {token["content"] for token in spec["added_tokens"]}:
        differences.append(f"takes {min(promoted)!r} in a text as a control token")
    _check_ids(spec, written)
    if differences:
        warnings.warn(f"Unlike this model's own tokenizer, llama.cpp {'; '.join(differences)}.", stacklevel=2)
    return metadata


def _refusal(reason: str) -> Error:
    return Error(f"A GGUF file cannot hold this tokenizer: {reason}. Save the model as a folder instead.")


def _spec(tokenizer: Any) -> Spec:
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _steps(step: Spec | None) -> list[Spec]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    parts = step["normalizers" if "normalizers" in step else "pretokenizers"]
    return [inner for part in parts for inner in _steps(part)]


def _describe_steps(spec: Spec) -> tuple[Spec, list[str]]:
    """The keys for how text is prepared, and the allowed differences, which are also made in `spec`."""
    model = spec["model"]
    if model["type"] != "BPE":
        raise _refusal(f"it is a {model['type']} tokenizer, and only BPE is written")
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            raise _refusal(f"llama.cpp's BPE has no {option}")
    if any(step["type"] == "ByteLevel" for step in _steps(spec["pre_tokenizer"])):
        return _describe_byte_level(spec)
    return _describe_sentencepiece(spec)


def _describe_byte_level(spec: Spec) -> tuple[Spec, list[str]]:
    differences = []
    for step in _steps(spec["normalizer"]):
        if step["type"] != "NFC":
            raise _refusal(f"llama.cpp has no {step['type']} normalizer")
        differences.append("does not compose letters and their accents (NFC)")
        spec["normalizer"] = None
    patterns = tuple(pattern for step in _steps(spec["pre_tokenizer"]) for pattern in _patterns(step))
    names = [name for name, pre in PRE_TOKENIZERS.items() if patterns in (pre.patterns, pre.original)]
    if not names:
        raise _refusal(f"potluck knows no pre-tokenizer of llama.cpp's that splits by {list(patterns)}")
    name = min(names, key=lambda name: PRE_TOKENIZERS[name].whole_words != spec["model"]["ignore_merges"])
    if patterns != PRE_TOKENIZERS[name].patterns:
        differences.append("splits words otherwise at combining marks and at changes of case outside ASCII")
        spec["pre_tokenizer"] = json.loads(byte_level_splitter(PRE_TOKENIZERS[name].patterns).__getstate__())
    merges = [" ".join(pair) for pair in spec["model"]["merges"]]
    if not merges:
        raise _refusal("it has no merges, which llama.cpp needs")
    return {KEY + "model": "gpt2", KEY + "pre": name, KEY + "merges": merges}, differences


def _patterns(step: Spec) -> list[str]:
    """What a step of a pre-tokenizer splits by, as `PRE_TOKENIZERS` spells it."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
            return [pattern.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", CONTRACTIONS)]
    raise _refusal(f"llama.cpp has no pre-tokenizer with the step {json.dumps(step)}")


def _describe_sentencepiece(spec: Spec) -> tuple[Spec, list[str]]:
    model, differences = spec["model"], []
    spelled = (f"<0x{i:02X}>" in model["vocab"] or (i < 128 and chr(i) in model["vocab"]) for i in range(256))
    if not (model["byte_fallback"] and all(spelled)):
        raise _refusal("it does not have a token for every byte, which llama.cpp needs")
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    match steps:
        case [{"type": "Metaspace", "split": False, "prepend_scheme": scheme}]:
            prefix, exact = scheme != "never", False
        case [first, second] if (first, second) == (_PREFIX_SPACE, _SPELL_SPACES):
            prefix, exact = True, not any(token["normalized"] for token in spec["added_tokens"])
        # Gemma splits at spaces when none is left.
        case [first] | [first, {"type": "Split", "pattern": {"String": " "}}] if first == _SPELL_SPACES:
            prefix, exact = False, True
        case _:
            raise _refusal(f"llama.cpp's SentencePiece does not prepare text by {json.dumps(steps)}")
    if prefix and not exact:
        differences.append("adds a space after every special token, and before a text that starts with one")
        spec["normalizer"] = {"type": "Sequence", "normalizers": [_PREFIX_SPACE, _SPELL_SPACES]}
        spec["pre_tokenizer"] = None
        for token in spec["added_tokens"]:
            token["normalized"] = False
    return {KEY + "model": "llama", KEY + "pre": "default", KEY + "add_space_prefix": prefix}, differences


def _describe_tokens(metadata: Spec, spec: Spec) -> None:
    model, sentencepiece = spec["model"], metadata[KEY + "model"] == "llama"
    added = {token["id"]: token for token in spec["added_tokens"]}
    texts = {i: text for text, i in model["vocab"].items()} | {i: added[i]["content"] for i in added}
    tokens = [texts.get(i, _filler(i)) for i in range(max(texts) + 1)]

    def kind(i: int, text: str) -> int:
        if i in added:
            return UNKNOWN if text == model["unk_token"] else CONTROL if added[i]["special"] else USER_DEFINED
        if sentencepiece and _BYTE_TOKEN.fullmatch(text):
            return BYTE
        return UNUSED if text == _filler(i) else NORMAL

    metadata[KEY + "tokens"] = tokens
    metadata[KEY + "token_type"] = [kind(i, text) for i, text in enumerate(tokens)]
    if sentencepiece:
        scores: dict[str, float] = {}
        for left, right in model["merges"]:
            scores.setdefault(left + right, float(-len(scores)))
        metadata[KEY + "scores"] = [scores.get(text, _LOWEST_SCORE) for text in tokens]


def _filler(i: int) -> str:
    return f"[PAD{i}]"


def _fit(metadata: Spec, size: int) -> list[str]:
    """Make the vocabulary as long as the model's. Added tokens that the model has no row for are left out."""
    tokens = metadata[KEY + "tokens"]
    if NORMAL in metadata.get(KEY + "token_type", [NORMAL] * len(tokens))[size:]:
        raise _refusal(f"it has {len(tokens)} tokens, and the model only {size}")
    extra = range(len(tokens), size)
    fillers: Spec = {
        "tokens": [_filler(i) for i in extra],
        "token_type": [UNUSED] * len(extra),
        "scores": [_LOWEST_SCORE] * len(extra),
    }
    for name, filler in fillers.items():
        if KEY + name in metadata:
            metadata[KEY + name] = metadata[KEY + name][:size] + filler
    return [f"will not know {tokens[size]!r}, for which the model has no embedding"] if tokens[size:] else []


def _additions(tokenizer: Any) -> tuple[bool, bool]:
    """Whether a text gets bos_token before it and eos_token after it. The tokenizer's flags may not say."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    add_bos = whole[:1] == [tokenizer.bos_token_id]
    add_eos = whole[-1:] == [tokenizer.eos_token_id]
    if whole[add_bos : len(whole) - add_eos] != bare:
        raise _refusal("it puts other tokens around a text than its bos_token and eos_token")
    return add_bos, add_eos


def _describe_roles(metadata: Spec, tokenizer: Any, ends: Sequence[int], said: Mapping[str, int]) -> None:
    """Set the keys for named tokens, end tokens and chat templates, but for the roles already `said`."""
    size = len(metadata[KEY + "tokens"])
    named = {role: getattr(tokenizer, f"{name}_token_id") for name, role in ROLES.items()}
    if named["eos"] is None:
        named["eos"] = next(iter(ends), None)
    if named["eos"] is None:
        raise _refusal("it has no eos_token, and llama.cpp would stop at an ordinary token")
    for token in (*named.values(), *ends):
        if token is not None and not 0 <= token < size:
            raise _refusal(f"the special token {token} is not among the model's {size}")
    for role, token in named.items():
        if token is not None and token != said.get(role):
            metadata[f"{KEY}{role}_token_id"] = token

    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else templates
    for name in templates:
        if not re.fullmatch(r"[\w-]+", name):
            raise _refusal(f"the name of its chat template {name!r} is not a plain word")
    written = read_vocabulary(metadata)
    if templates != written.templates:
        for key in [key for key in metadata if key.startswith(TEMPLATE)]:
            del metadata[key]
        for name, text in templates.items():
            metadata[TEMPLATE if name == "default" else f"{TEMPLATE}.{name}"] = text
        if names := [name for name in templates if name != "default"]:
            metadata[TEMPLATE + "s"] = names

    free = [key for key in (KEY + "eot_token_id", KEY + "eom_token_id") if key not in metadata]
    unknown = [token for token in dict.fromkeys(ends) if token not in written.ends]
    if len(unknown) > len(free):
        raise _refusal(f"the model has {len(set(ends))} end tokens, more than llama.cpp has keys for")
    metadata.update(zip(free, unknown, strict=False))


def _describe_stripping(metadata: Spec, spec: Spec) -> list[str]:
    """Added tokens may swallow the white space beside them, which llama.cpp does only for Phi-3."""
    tokens = [t for t in spec["added_tokens"] if t["lstrip"] or t["rstrip"] or t["single_word"]]
    if not tokens:
        return []
    if metadata[KEY + "pre"] == "dbrx":  # Phi-4.
        for token in tokens:
            token["lstrip"] = token["rstrip"] = False
        return [f"keeps the white space beside tokens such as {tokens[0]['content']!r}"]
    phi3 = {"general.name": "Phi-3"}
    written = read_vocabulary(metadata | phi3)
    if (
        any(token["lstrip"] or token["single_word"] for token in tokens)
        or written.stripping != {token["content"] for token in tokens}
        or not {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= written.ids.keys()
    ):
        raise _refusal(f"llama.cpp would not treat the text beside {tokens[0]['content']!r} as it does")
    metadata.update(phi3)
    return ["drops only ASCII white space after special tokens"]


def _check_ids(spec: Spec, written: Vocabulary) -> None:
    from tokenizers import Tokenizer

    ours, theirs = Tokenizer.from_str(json.dumps(spec)), build_tokenizer(written).backend_tokenizer
    added = [token["content"] for token in spec["added_tokens"] if token["content"] in written.ids]
    choose = random.Random(0)
    pieces = [*_AWKWARD, *choose.sample(added, min(len(added), 16))]
    texts = ["".join(choose.choices(pieces, k=8)) for _ in range(300)]
    texts += [f"a {token} b{token}c" for token in added]
    if not written.pre or written.pre.whole_words != spec["model"]["ignore_merges"]:
        # The two merge by different rules. Where they part, they do so within some token.
        words = [token for token in spec["model"]["vocab"] if token not in written.added]
        texts += [
            ours.decoder.decode([word]) if ours.decoder else word
            for word in words
            if [part.id for part in ours.model.tokenize(word)]
            != [part.id for part in theirs.model.tokenize(word)]
        ]
    for text in texts:
        if (
            ours.encode(text, add_special_tokens=False).ids
            != theirs.encode(text, add_special_tokens=False).ids
        ):
            raise _refusal(f"llama.cpp would give other ids for {text!r}")
