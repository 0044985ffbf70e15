"""Where each of a model's tensors is in a GGUF file, and in what order and type."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from potluck.models.contents import Contents
from potluck.models.gguf.architectures import Architecture
from potluck.weights.mixes import MixFacts, format_for


class Place(NamedTuple):
    names: tuple[str, ...]  # Two for the experts' gate and up matrices, which the model joins.
    shape: tuple[int, ...]  # Of each, in the file.
    heads: int  # If not 0, the rows are of so many heads, whose halves the file interleaves.
    flipped: bool
    plus_one: bool

    def model_order(self, rows: Tensor) -> Tensor:
        """A view of the file's [rows, any], with the row axis split."""
        return rows.unflatten(0, (self.heads, -1, 2)).transpose(1, 2) if self.heads else rows

    def file_order(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.heads, 2, -1)).transpose(1, 2) if self.heads else rows


def place_of(architecture: Architecture, config: Any, name: str, shape: tuple[int, ...]) -> Place | None:
    """None for a tensor that the architecture does not have."""
    module, kind = re.findall(r"^(.*?)(\.weight|\.bias)?$", name)[0]
    layers = re.findall(r"\.(\d+)\.", module)
    if (pattern := architecture.tensors.get(re.sub(r"\.\d+\.", ".{}.", module))) is None:
        return None
    names = tuple(each.format(*layers) + (kind or ".weight") for each in pattern.split("+"))
    role = pattern.rpartition(".")[2]
    heads = 0
    if architecture.permuted and role in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if role == "attn_q" else config.num_key_value_heads
    flipped = architecture.flipped and bool(layers) and len(shape) == 2
    if len(names) == 2:
        shape = (shape[0], shape[1] // 2, *shape[2:])
    plus_one = architecture.norms_plus_one and role.endswith("norm")
    return Place(names, shape[::-1] if flipped else shape, heads, flipped, plus_one)


def type_in_file(
    architecture: Architecture, contents: Contents, name: str, place: Place, mix: str | None
) -> str:
    """Without a mix, a matrix keeps its type."""
    config, own = contents.config, contents.tensors[name].type or "F32"
    if len(place.shape) == 1:
        return "F32"
    facts = MixFacts(
        config.num_hidden_layers,
        config.num_attention_heads,
        getattr(config, "num_key_value_heads", config.num_attention_heads),
        getattr(config, architecture.keys["expert_count"]) if architecture.has_experts else 0,
        config.tie_word_embeddings,
    )
    chosen = format_for(mix or "F16", place.names[0], place.shape[-1], facts)
    return chosen if mix or chosen == "F32" else own  # Routers and positions are F32 in every file.
