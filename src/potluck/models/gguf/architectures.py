"""Each architecture's names and layout in GGUF and in transformers. Reading and writing both follow these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    name: str  # In GGUF.
    model_type: str  # In transformers.
    keys: Mapping[str, str]  # A key after the architecture's name: its field of the configuration.
    tensors: Mapping[str, str]  # A module or tensor of the model, with {} for its layer: its name in GGUF.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Fields that no key gives.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # llama.cpp's, for keys that a file may lack.
    biases: Mapping[str, str] = field(
        default_factory=dict
    )  # A field that is true if the file has this tensor.
    ropes: tuple[str, ...] = ("default", "linear", "yarn")  # The kinds of rotary embedding.
    permuted: bool = False  # Whether the two halves of each query and key head are interleaved.
    flipped: bool = False  # Whether the layers' matrices are transposed.
    norms_plus_one: bool = False
    fits_fp16: bool = True  # Whether its activations do.
    window_period: int = 0  # Every so many layers, one has no sliding window. With 0, none has a window.
    window_rope: bool = False  # Whether layers with a window have a rotary embedding of their own.
    # In a model of so many layers, llama.cpp scales attention by width / heads, not by a head's size.
    scaled_by_width_at: int = 0

    @property
    def has_experts(self) -> bool:
        return "expert_count" in self.keys


def _in_layers(names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    return {f"{prefix}.{{}}.{own}": f"blk.{{}}.{name}" for own, name in names.items()}


_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_KEYS = _SIZES | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ANY_HEAD = _KEYS | {"attention.key_length": "head_dim"}
_GEMMA_KEYS = _ANY_HEAD | {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}

_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
_OUTPUT = {"lm_head": "output"}
_NORMS = _in_layers({"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
_ATTENTION = _in_layers(
    {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"} | {"self_attn.o_proj": "attn_output"}
)
_HEAD_NORMS = _in_layers({f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"})
_MLP = _in_layers({f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")})
_EXPERTS = _in_layers(
    {
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_exps+blk.{}.ffn_up_exps",  # One tensor here, and two there.
        "mlp.experts.down_proj": "ffn_down_exps",
    }
)
_GEMMA_NORMS = _in_layers(
    {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
_WITHOUT_MLP = _ENDS | _OUTPUT | _NORMS | _ATTENTION

_LLAMA = Architecture(
    "llama",
    "llama",
    _ANY_HEAD,
    _WITHOUT_MLP | _MLP,
    biases={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
    ropes=("default", "linear", "yarn", "llama3", "longrope"),
    permuted=True,
)

# A file opens as the first that has its name, and has experts if the file does.
ARCHITECTURES = (
    _LLAMA,
    replace(_LLAMA, model_type="mistral", biases={}),
    replace(
        _LLAMA,
        model_type="mixtral",
        keys=_ANY_HEAD | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
        tensors=_WITHOUT_MLP | _EXPERTS,
        biases={},
    ),
    Architecture("qwen2", "qwen2", _KEYS, _WITHOUT_MLP | _MLP),
    Architecture("qwen3", "qwen3", _ANY_HEAD, _WITHOUT_MLP | _HEAD_NORMS | _MLP),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        _ANY_HEAD
        | {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
        | {"expert_feed_forward_length": "moe_intermediate_size"},
        _WITHOUT_MLP | _HEAD_NORMS | _EXPERTS,
        fixed={"norm_topk_prob": True},
    ),
    Architecture(
        "gemma2",
        "gemma2",
        _GEMMA_KEYS | {"attn_logit_softcapping": "attn_logit_softcapping"},
        _ENDS | _GEMMA_NORMS | _ATTENTION | _MLP,
        fixed={"attn_implementation": "eager"},  # The usual one leaves out the cap on attention's scores.
        defaults={
            "attention.sliding_window": 4096,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        ropes=("default", "linear"),
        norms_plus_one=True,
        fits_fp16=False,
        window_period=2,
        scaled_by_width_at=46,
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        _GEMMA_KEYS,
        _ENDS | _OUTPUT | _GEMMA_NORMS | _ATTENTION | _HEAD_NORMS | _MLP,
        defaults={"attention.sliding_window": None, "final_logit_softcapping": None},
        ropes=("default", "linear"),
        norms_plus_one=True,
        fits_fp16=False,
        window_period=6,
        window_rope=True,
        scaled_by_width_at=62,
    ),
    Architecture(
        "phi3",
        "phi3",
        _KEYS,
        _ENDS
        | _OUTPUT
        | _NORMS
        | _in_layers({"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"})
        | _in_layers({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}),
        ropes=("default", "partial", "longrope"),
    ),
    Architecture(
        "gpt2",
        "gpt2",
        _SIZES | {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"},
        {
            "transformer.wte": "token_embd",
            "transformer.wpe": "position_embd",
            "transformer.ln_f": "output_norm",
        }
        | _OUTPUT
        | _in_layers(
            {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}, "transformer.h"
        )
        | _in_layers({"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}, "transformer.h"),
        ropes=(),
        flipped=True,
    ),
)
BY_MODEL_TYPE = {each.model_type: each for each in ARCHITECTURES}
