"""A type such as Q4_K_M is a mix of formats. This gives each tensor the one that llama-quantize gives it."""

import re
from typing import NamedTuple

from potluck.weights.formats import FLOATS, FORMATS

# The format of most of a mix's tensors.
MIXES = {
    **{name: name for name in (*FLOATS, "Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS")},
    **{
        f"Q{bits}_K_{size}": f"Q{bits}_K"
        for bits, sizes in ((5, "MS"), (4, "MS"), (3, "LMS"))
        for size in sizes
    },
    "Q2_K": "Q2_K",
}
_SHORT_NAMES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

# For rows that blocks of 256 do not fill.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}


class MixFacts(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    experts: int
    tied: bool  # Whether the token embedding is the output layer too.


def check_mix(name: str) -> str:
    """The name as llama.cpp writes it, such as "Q4_K_M" for "q4_k_m"."""
    if not isinstance(name, str):
        raise TypeError(f'A quantization type is a name such as "q4_k_m", not {name!r}.')
    mix = _SHORT_NAMES.get(name.upper(), name.upper())
    if mix not in MIXES:
        raise ValueError(
            f"{name!r} is not a type that potluck makes. Choose from {', '.join(MIXES).lower()}."
        )
    return mix


def format_for(mix: str, tensor: str, columns: int, model: MixFacts) -> str:
    """A key of FORMATS or one of FLOATS, for a matrix with a GGUF name such as "blk.3.ffn_down.weight"."""
    mix = check_mix(mix)
    numbered = re.match(r"blk\.(\d+)\.", tensor)
    layer, role = (int(numbered[1]), tensor[numbered.end() :]) if numbered else (0, tensor)
    role = role.removesuffix(".weight").removesuffix("_exps").removesuffix("_shexp")
    if role in ("ffn_gate_inp", "position_embd", "token_types"):  # Small, and every token depends on them.
        return "F32"
    if mix in FLOATS:
        return mix
    format = _preferred(mix, role, layer, model) or MIXES[mix]
    if role == "output" or (role == "token_embd" and model.tied):
        format = "Q8_0" if mix == "Q8_0" else "Q6_K"
    if columns % FORMATS[format].size:
        format = _FALLBACKS.get(format, format)
    return "F16" if columns % FORMATS[format].size else format


def _preferred(mix: str, role: str, layer: int, model: MixFacts) -> str | None:
    """The finer format that a mix has for a tensor to which results are sensitive."""
    eighth = model.layers // 8
    favoured = layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
    finer = dict.fromkeys(["Q4_K_M", "Q5_K_M"] if favoured else [], "Q6_K") | {"Q3_K_L": "Q5_K"}
    finer |= {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}
    if role in ("attn_v", "attn_qkv", "attn_kv_b", "attn_k") and model.experts == 8:
        return "Q8_0"
    if role in ("attn_v", "attn_qkv", "attn_kv_b"):
        if model.heads >= 4 * model.kv_heads:
            finer |= {"Q2_K": "Q4_K", "IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
        if layer < {"Q3_K_M": 2, "Q4_K_S": 4}.get(mix, 0):
            return "Q5_K"
        is_70b = model.layers == 80 and model.heads > model.kv_heads
        return "Q5_K" if is_70b and finer.get(mix, MIXES[mix]) in ("Q3_K", "Q4_K") else finer.get(mix)
    if role == "ffn_down":
        early = {"Q3_K_M": model.layers // 16, "Q4_K_S": eighth, "IQ4_NL": eighth, "IQ4_XS": eighth}
        return "Q5_K" if layer < early.get(mix, 0) else finer.get(mix)
    if role == "attn_output" and model.experts == 8:
        return (
            "Q5_K" if mix != "Q3_K_L" and MIXES[mix] in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "IQ4_XS") else None
        )
    if role == "attn_output" and mix not in ("Q4_K_M", "Q5_K_M"):
        return finer.get(mix)
    return None
