"""A GGUF file's "tokenizer.*" keys, checked, with the meaning and the defaults that llama.cpp gives them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from potluck.errors import Error
from potluck.models.gguf.tokenizer_splits import PRE_TOKENIZERS, PreTokenizer

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SPACE = "▁"  # How SentencePiece spells a space.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# transformers' name for a token with a role, and GGUF's ("seperator" is its spelling).
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}

# llama.cpp knows some tokens by their text, and takes them as control tokens whatever their type.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    ids: dict[str, int]
    added: dict[
        str, bool
    ]  # The tokens that are cut out of a text first, and whether each is a control token.
    stripping: frozenset[str]  # Those of them that swallow the white space after them.
    roles: dict[str, int]  # By GGUF's names, such as "bos".
    ends: list[int]
    add_bos: bool
    add_eos: bool
    templates: dict[str, str]
    pre: PreTokenizer | None  # None means SentencePiece.
    merges: list[str]  # Byte-level BPE only.
    scores: list[float]  # SentencePiece only, as is the next.
    space_prefix: bool


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    pre = _pre_tokenizer(metadata)
    tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(_list(metadata, "tokens", {str}))]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        raise damaged(f"{KEY}tokens holds {Counter(tokens).most_common(1)[0][0]!r} more than once")
    scores = [] if pre else _list(metadata, "scores", {float, int}, len(tokens))
    if any(map(math.isnan, scores)):
        raise damaged(f"{KEY}scores holds NaN")

    roles = _roles(metadata, len(tokens), {} if pre else {"unknown": 0, "bos": 1, "eos": 2})
    added = _added_tokens(metadata, tokens)
    for role, texts in _INFILL.items():
        if role not in roles and (text := next((text for text in texts.split() if text in ids), None)):
            roles[role], added[text] = ids[text], True
    ends = {roles[role] for role in _ENDING_ROLES if role in roles}
    for text in filter(ids.__contains__, _ENDS):
        ends.add(ids[text])
        added[text] = True
    # In chat formats that have these tokens, "<|end|>" closes a part of a reply and not the reply.
    if (
        "<|end|>" in ids
        and {"<|call|>", "<|calls|>"} & ids.keys()
        and {"<|return|>", "<|flush|>"} & ids.keys()
    ):
        ends.remove(ids["<|end|>"])
        added["<|end|>"] = False

    add_bos = _value(metadata, KEY + "add_bos_token", bool, pre.add_bos if pre else True)
    add_eos = _value(metadata, KEY + "add_eos_token", bool, False)
    for role, adds in ("bos", add_bos), ("eos", add_eos):
        if adds and role not in roles:
            raise damaged(f"it adds a token to every text, but {KEY}{role}_token_id is missing")
    # No key says which tokens strip. llama.cpp goes by the model's name.
    phi3 = re.search("phi-?3", _value(metadata, "general.name", str, ""), re.IGNORECASE)
    return Vocabulary(
        tokens=tokens,
        ids=ids,
        added=added,
        stripping=frozenset(added.keys() - {"<unk>", "<s>", "<|endoftext|>"} if phi3 else ()),
        roles=roles,
        ends=sorted(ends),
        add_bos=add_bos,
        add_eos=add_eos,
        templates=_templates(metadata),
        pre=pre,
        merges=_list(metadata, "merges", {str}) if pre else [],
        scores=scores,
        space_prefix=not pre and _value(metadata, KEY + "add_space_prefix", bool, True),
    )


def damaged(fault: str) -> Error:
    return Error(f"The GGUF file's tokenizer is damaged: {fault}. Download or convert the model again.")


def _pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizer | None:
    remedy = "Use the model's Hugging Face folder instead."
    model = _value(metadata, KEY + "model", str, "none")
    if model in ("none", "no_vocab"):
        raise Error(f"The GGUF file has no tokenizer. {remedy}")
    if model not in ("gpt2", "llama"):
        raise Error(
            f"The GGUF file's tokenizer is of the kind {model!r}, and potluck reads only byte-level BPE "
            f"('gpt2') and SentencePiece ('llama'). {remedy}"
        )
    if model == "llama":
        return None
    name = _value(metadata, KEY + "pre", str, "") or "default"
    if name not in PRE_TOKENIZERS:
        raise Error(f"The GGUF file's pre-tokenizer is {name!r}, which potluck does not know. {remedy}")
    return PRE_TOKENIZERS[name]


def _added_tokens(metadata: Mapping[str, Any], tokens: list[str]) -> dict[str, bool]:
    if KEY + "token_type" not in metadata:
        return {}
    types = _list(metadata, "token_type", {int}, len(tokens))
    if strange := set(types) - set(range(BYTE + 1)):
        raise damaged(f"{KEY}token_type holds {min(strange)}, which is not a type of token")
    whole = (UNKNOWN, CONTROL, USER_DEFINED)
    return {token: kind != USER_DEFINED for token, kind in zip(tokens, types, strict=True) if kind in whole}


def _roles(metadata: Mapping[str, Any], size: int, defaults: dict[str, int]) -> dict[str, int]:
    roles = {}
    for role in (*ROLES.values(), "eot", "eom", *_INFILL):
        key = f"{KEY}{role}_token_id"
        token = _value(metadata, key, int, defaults.get(role))
        if token in (None, -1, 2**32 - 1):  # Converters have written "none" as -1, with and without a sign.
            continue
        if not 0 <= token < size:
            raise damaged(f"{key} is {token}, but there are {size} tokens")
        roles[role] = token
    return roles


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {key.removeprefix(TEMPLATE + "."): key for key in metadata if key.startswith(TEMPLATE + ".")}
    for name in keys:
        if not re.fullmatch(r"[\w-]+", name):  # save_pretrained makes a file of this name.
            raise damaged(f"a chat template is named {name!r}, which is not a plain word")
    keys = {"default": TEMPLATE} | keys
    return {name: text for name, key in keys.items() if (text := _value(metadata, key, str, ""))}


def _value(metadata: Mapping[str, Any], key: str, kind: type, default: Any) -> Any:
    if key in metadata and type(metadata[key]) is not kind:
        raise damaged(f"{key} is of type {type(metadata[key]).__name__}, not {kind.__name__}")
    return metadata.get(key, default)


def _list(metadata: Mapping[str, Any], name: str, kinds: set[type], length: int | None = None) -> list[Any]:
    values = _value(metadata, KEY + name, list, None)
    if not values:
        raise damaged(f"{KEY}{name} is missing")
    if strange := set(map(type, values)) - kinds:
        raise damaged(f"{KEY}{name} holds values of type {strange.pop().__name__}")
    if length is not None and len(values) != length:
        raise damaged(f"{KEY}{name} has {len(values)} entries for {length} tokens")
    return values
