"""Find the matrices of any module, and what a GGUF file would call each, so that a mix can choose its format.

Roles are read from the names that models usually give their layers. A matrix whose role is missed only gets
the mix's usual format.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from potluck.weights.mixes import MixFacts

_ATTENTION = r"(?:attn|attention)\w*\.(?:\w+\.)?"
_ROLES = {  # The first that matches the end of a layer's name.
    "ffn_gate_inp": r"router(\.\w+)?|(moe|mlp|feed_forward)\.gate|shared_expert_gate",
    "attn_qkv": r"(to_|w)?qkv(_proj)?|c_attn|query_key_value|in_proj",
    "attn_v": r"(to_|w)?v(_proj|_lin)?|value(_proj)?|kv_b_proj",
    "attn_k": r"(to_|w)?k(_proj|_lin)?|key(_proj)?",
    "attn_output": rf"o_proj|out_proj|out_lin|to_out(\.0)?|\w*{_ATTENTION}(w?o|(c_)?proj|projection|dense)",
    "ffn_down": r"down(_proj)?|(fc|w|lin|linear)_?2|wo|c_proj|dense_4h_to_h|fc_out|output\.dense",
    "output": r"(lm_)?head|classifier|score|embed_out",
}
_SMALL_TABLE = r"pos|wpe|type|relative|bias"  # Not a table of tokens.
_ADAPTER = r"(^|\.)(lora_\w+|modules_to_save)\."


class Matrix(NamedTuple):
    name: str  # In the model.
    tensor: Tensor
    flipped: bool  # Whether products sum over its last axis but one.
    role: str  # Such as "blk.3.ffn_down.weight".
    facts: MixFacts


def matrices(model: nn.Module) -> list[Matrix]:
    """Those of linear layers, embeddings and stacks of experts. A tied one is here for each of its uses."""
    found = [each for each in _weights(model) if not re.search(_ADAPTER, each[0])]
    tables = {id(tensor) for _, module, tensor, _ in found if isinstance(module, nn.Embedding)}
    # The name of the list of layers that each is in, and its index there.
    places = {name: re.match(r"(.*?)\b(\d+)\.", name) for name, *_ in found}
    depths: Counter[str] = Counter()
    for stack, index in (each.groups() for each in places.values() if each):
        depths[stack] = max(depths[stack], int(index) + 1)
    config = getattr(model, "config", None)
    heads, kv_heads = (getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        heads = kv_heads = 1
    experts = max((len(tensor) for _, _, tensor, _ in found if tensor.ndim == 3), default=0)

    result = []
    for name, module, tensor, flipped in found:
        layer = re.sub(r"(\.base_layer)?[._]weight$", "", name).lower()
        if isinstance(module, nn.Embedding):
            role = "position_embd" if re.search(_SMALL_TABLE, layer.rpartition(".")[2]) else "token_embd"
        else:
            known = (role for role, names in _ROLES.items() if re.search(rf"(^|\.)({names})$", layer))
            role = "output" if id(tensor) in tables else next(known, "other")
        place = places[name]
        facts = MixFacts(depths[place[1]] if place else 1, heads, kv_heads, experts, tied=False)
        result.append(Matrix(name, tensor, flipped, f"blk.{place[2] if place else 0}.{role}.weight", facts))
    return result


def _weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor, bool]]:
    for prefix, module in model.named_modules():
        kind = type(module).__name__
        for key, tensor in module.named_parameters(recurse=False):
            if tensor.ndim == 3:
                chosen = "expert" in f"{prefix} {kind}".lower() and "bias" not in key
            elif isinstance(module, nn.MultiheadAttention):
                chosen = key.endswith("proj_weight")
            elif isinstance(module, nn.Embedding):
                chosen = key == "weight" and module.max_norm is None  # With one, a lookup writes to it.
            else:
                chosen = key == "weight" and (isinstance(module, nn.Linear) or kind == "Conv1D")
            if chosen and tensor.ndim in (2, 3) and tensor.is_floating_point() and tensor.numel():
                flipped = kind == "Conv1D" or getattr(module, "is_transposed", False) is True
                yield f"{prefix}.{key}".removeprefix("."), module, tensor, flipped
