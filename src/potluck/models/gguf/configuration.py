"""A transformers configuration, to and from a file's keys.

A key that cannot be applied is an error. So is a field that would not come back from the keys written for it.
"""

import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from potluck.errors import Error
from potluck.models.gguf.architectures import ARCHITECTURES, BY_MODEL_TYPE, Architecture
from potluck.models.gguf.keys import REQUIRED, Keys
from potluck.models.gguf.rope import read_rope, write_rope
from potluck.models.pretrained import has_window, import_transformers

# Fields that leave inference as it is, or that the tensors' shapes or `write_rope` answer for.
_NOT_COMPARED = re.compile(
    r".*(dropout|pdrop|_token_id)|summary_.*|_.*|initializer_range|use_cache|pretraining_tp|reorder_and_upcast_attn"
    r"|output_router_logits|router_aux_loss_coef|router_jitter_noise"
    r"|head_dim|n_inner|rope_parameters|original_max_position_embeddings"
)
_WINDOWS = {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"}
_SAME_FUNCTION = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "swish": "silu"}


def architecture_of_file(subject: str, metadata: Mapping[str, Any]) -> Architecture:
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model":
        raise Error(
            f"{subject} holds no language model: its general.type is {kind!r}. Give the model's file."
        )
    named = [each for each in ARCHITECTURES if each.name == name]
    if not named:
        raise Error(
            f"{subject} is of the architecture {name!r}, and potluck opens GGUF files of "
            f"{', '.join(dict.fromkeys(each.name for each in ARCHITECTURES))}. "
            "Use the model's Hugging Face folder or name instead."
        )
    has_experts = bool(metadata.get(f"{name}.expert_count"))
    return next((each for each in named if each.has_experts == has_experts), named[0])


def architecture_of_model(config: Any) -> Architecture:
    if config.model_type not in BY_MODEL_TYPE:
        raise Error(
            f"potluck cannot write a {config.model_type} model as GGUF, only {', '.join(BY_MODEL_TYPE)}. "
            "Save it to a folder instead."
        )
    return BY_MODEL_TYPE[config.model_type]


def read_configuration(
    architecture: Architecture,
    keys: Keys,
    names: Collection[str],
    tables: Mapping[str, Tensor],
    vocabulary: int,
) -> Any:
    """`names` are those of the file's tensors, and `tables` are its rotary embedding's."""
    width, heads = keys.take("embedding_length", int), keys.take("attention.head_count", int)
    defaults = {"embedding_length": width, "attention.head_count": heads, "attention.head_count_kv": heads}
    defaults |= {"attention.key_length": width // heads, **architecture.defaults}
    fields = {
        field: keys.take(
            key, float if key.endswith(("epsilon", "softcapping")) else int, defaults.get(key, REQUIRED)
        )
        for key, field in architecture.keys.items()
    }
    layers, context = fields["num_hidden_layers"], fields["max_position_embeddings"]
    head, kv_heads = fields.get("head_dim", width // heads), fields.get("num_key_value_heads", heads)
    if f"blk.{layers - 1}.attn_norm.weight" not in names or layers > len(names):
        raise Error(
            f"{keys.subject} counts {layers} layers, but lacks their tensors. Download or make it again."
        )
    if head < 1 or (architecture.ropes and head % 2):
        raise keys.refusal("attention.key_length", head)
    if heads % kv_heads:
        raise keys.refusal("attention.head_count_kv", kv_heads)
    if fields.get("num_experts_per_tok", 0) > fields.get(architecture.keys.get("expert_count", ""), 0):
        raise keys.refusal("expert_used_count", fields["num_experts_per_tok"])
    implied = {"attention.key_length": head, "attention.value_length": head, "vocab_size": vocabulary}
    for key, value in (implied | {"attention.head_count_kv": kv_heads}).items():
        keys.expect(key, value)

    fields |= {field: name in names for field, name in architecture.biases.items()}
    fields |= {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in names}
    if architecture.ropes:
        rope = fields["rope_parameters"] = read_rope(keys, tables, architecture.ropes, head, context)
        if architecture.name == "phi3":  # Its own field overrides the one among the rope's.
            fields["original_max_position_embeddings"] = rope.get("original_max_position_embeddings", context)
        if architecture.window_rope:
            own = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", float, 1e4)}
            fields["rope_parameters"] = {"full_attention": rope, "sliding_attention": own}
        else:
            keys.expect("rope.freq_base_swa", rope["rope_theta"])
    if architecture.window_period:
        period = keys.take("attention.sliding_window_pattern", int, architecture.window_period)
        slides = [fields["sliding_window"] and (layer + 1) % period for layer in range(layers)]
        fields["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        fields["sliding_window"] = fields["sliding_window"] or context
    else:
        keys.take("attention.sliding_window", int, None)  # llama.cpp attends to the whole context regardless.
    if architecture.scaled_by_width_at:
        fields["query_pre_attn_scalar"] = (
            width // heads if layers == architecture.scaled_by_width_at else head
        )
    keys.finish()
    fields |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | dict(architecture.fixed)
    return import_transformers().AutoConfig.for_model(architecture.model_type, **fields)


def write_configuration(
    architecture: Architecture, config: Any, names: Collection[str]
) -> tuple[dict[str, Any], dict[str, Tensor], Any]:
    """The metadata, the rotary embedding's tables, and the configuration that a reader would make of them."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own: dict[str, Any] = {key: getattr(config, field, None) for key, field in architecture.keys.items()}
    own = {key: float(value) if "softcapping" in key else value for key, value in own.items() if value}
    own.setdefault("feed_forward_length", 4 * config.hidden_size)
    if "attention.key_length" in architecture.keys:
        own |= {"attention.key_length": head, "attention.value_length": head}
    elif head != config.hidden_size // config.num_attention_heads:
        raise _unwritable("head_dim", head)
    tables: dict[str, Tensor] = {}
    if architecture.ropes:
        rope = config.rope_parameters
        if architecture.window_rope:
            rope, sliding = rope["full_attention"], rope["sliding_attention"]
            if sliding["rope_type"] != "default":
                raise _unwritable("rope_parameters", config.rope_parameters)
            own["rope.freq_base_swa"] = float(sliding["rope_theta"])
        if (written := write_rope(rope, architecture.ropes, head, own["context_length"])) is None:
            raise _unwritable("rope_parameters", rope)
        own, tables = own | written[0], written[1]
    if architecture.window_period:
        period = [*config.layer_types, "full_attention"].index("full_attention") + 1
        if period != architecture.window_period:
            own["attention.sliding_window_pattern"] = period

    metadata: dict[str, Any] = {"general.architecture": architecture.name, "general.type": "model"}
    metadata |= {f"{architecture.name}.{key}": value for key, value in own.items()}
    again = read_configuration(architecture, Keys("The model", metadata), names, tables, config.vocab_size)
    _compare(config, again, set() if architecture.window_period else _WINDOWS)

    window = config.sliding_window if has_window(config) else math.inf
    if window < own["context_length"] and not architecture.window_period:
        metadata[f"{architecture.name}.context_length"] = window
        warnings.warn(
            f"llama.cpp has no sliding window for a {config.model_type} model, so the file's context is the "
            f"window's {window} tokens, not {own['context_length']}. Up to there, results are the model's.",
            stacklevel=2,
        )
    return metadata, tables, again


def _compare(config: Any, again: Any, skipped: set[str]) -> None:
    fields = type(config)().to_dict().keys() - import_transformers().PreTrainedConfig().to_dict().keys()
    for field in sorted(fields - skipped):
        if not _NOT_COMPARED.fullmatch(field) and not _same(getattr(config, field), getattr(again, field)):
            raise _unwritable(field, getattr(config, field))
    if getattr(config, "is_causal", True) is False:
        raise _unwritable("is_causal", False)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, str):
        return _SAME_FUNCTION.get(a, a) == _SAME_FUNCTION.get(b, b)
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)
    return a == b or not (a or b)


def _unwritable(field: str, value: Any) -> Error:
    return Error(
        f"The model has {field} = {value!r:.200}, which llama.cpp would not apply. "
        "Save it to a folder instead of a GGUF file."
    )
