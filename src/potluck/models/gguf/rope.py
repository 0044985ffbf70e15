"""Rotary embeddings: transformers' `rope_parameters`, to and from keys and tables of divisors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.models.gguf.keys import Keys

DIVISORS, SHORT, LONG = TABLES = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None, "mscale_all_dim": None}


def read_rope(
    keys: Keys, tables: Mapping[str, Tensor], kinds: Sequence[str], head: int, context: int
) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", float, 1e4)}
    rotated = keys.take("rope.dimension_count", int, head)
    if rotated != head:
        if "partial" not in kinds or rotated > head or int(head * (rotated / head)) != rotated:
            raise keys.refusal("rope.dimension_count", rotated)
        rope["partial_rotary_factor"] = rotated / head
    kind = keys.take("rope.scaling.type", str, "linear")
    factors = [keys.take(key, float, None) for key in ("rope.scaling.factor", "rope.scale_linear")]
    factor = 1.0 if kind == "none" else factors[0] or factors[1] or 1.0
    original = keys.take("rope.scaling.original_context_length", int, None) or context
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal("rope.scaling.type", kind)
    if factor != 1 and (tables or kind == "longrope" or kind not in kinds):
        raise keys.refusal("rope.scaling.factor", factor)
    if tables:
        return rope | _from_tables(keys, tables, kinds, rope["rope_theta"], rotated, original, context)
    if factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = original
        if (louder := keys.take("rope.scaling.attn_factor", float, 1.0)) != 1:
            rope["attention_factor"] = louder * _yarn_loudness(factor)
    return rope


def _from_tables(
    keys: Keys,
    tables: Mapping[str, Tensor],
    kinds: Sequence[str],
    theta: float,
    rotated: int,
    original: int,
    context: int,
) -> dict[str, Any]:
    known = [{DIVISORS}] * ("llama3" in kinds) + [{SHORT, LONG}] * ("longrope" in kinds)
    for name, table in tables.items():
        if set(tables) not in known or table.shape != (rotated // 2,) or not (table > 0).all():
            raise Error(f"{keys.subject} has a tensor {name} that does not fit its rotary embedding.")
    louder = keys.take("rope.scaling.attn_factor", float, 1.0)
    short, long = (tables.get(name, tables.get(DIVISORS)) for name in (SHORT, LONG))
    assert short is not None and long is not None
    if DIVISORS in tables and louder == 1:
        llama3 = {"rope_type": "llama3", "factor": long.max().item(), **_LLAMA3}
        if torch.allclose(long, _llama3_divisors(llama3, theta, rotated), rtol=1e-4):
            return llama3
    # Long rope takes any divisors.
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "attention_factor": louder,
        "factor": max(1.0, context / original),
        "original_max_position_embeddings": original,
    }


def write_rope(
    rope: Mapping[str, Any], kinds: Sequence[str], head: int, context: int
) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """Keys and tables, or None if llama.cpp has no such rotary embedding for the architecture."""
    kind, theta = rope["rope_type"], float(rope["rope_theta"])
    rotated = int(head * rope.get("partial_rotary_factor", 1.0))
    if kind not in kinds or (rotated != head and "partial" not in kinds):
        return None
    keys: dict[str, Any] = {"rope.freq_base": theta, "rope.dimension_count": rotated}
    if kind == "default":
        return keys, {}
    if kind == "llama3":
        return keys, {DIVISORS: _llama3_divisors(rope, theta, rotated)}
    keys["rope.scaling.type"] = kind
    if kind == "linear":
        return keys | {"rope.scaling.factor": float(rope["factor"])}, {}
    original = keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    factor, louder = float(rope.get("factor") or context / original), rope.get("attention_factor")
    if kind == "yarn":
        if factor <= 1 or any(rope.get(key) not in (usual, None) for key, usual in _USUAL_YARN.items()):
            return None
        if louder is not None:
            keys["rope.scaling.attn_factor"] = louder / _yarn_loudness(factor)
        return keys | {"rope.scaling.factor": factor}, {}
    if louder is None:
        louder = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    tables = {SHORT: rope["short_factor"], LONG: rope["long_factor"]}
    keys["rope.scaling.attn_factor"] = float(louder)
    return keys, {name: torch.tensor(table, dtype=torch.float32) for name, table in tables.items()}


def _yarn_loudness(factor: float) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _llama3_divisors(rope: Mapping[str, Any], theta: float, rotated: int) -> Tensor:
    """1 for a frequency that turns often in the original context, the factor for a slow one, and a ramp."""
    frequencies = theta ** -(torch.arange(0, rotated, 2, dtype=torch.float64) / rotated)
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).float()
