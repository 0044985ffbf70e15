"""A tiny model of each architecture that GGUF files may hold, with every setting that changes its results."""

import copy
import functools

import torch
import transformers
from models.tiny_models import byte_pair_tokenizer, prose

from potluck.weights import gguf

CONTEXT = 512
_FACTORS = {"short_factor": [1 + i / 20 for i in range(12)], "long_factor": [1.0 + i for i in range(12)]}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 24}
_ORIGINAL = "original_max_position_embeddings"

CASES = {
    "llama": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True},
    ),
    "llama3": (
        "llama",
        {"rope_parameters": _LLAMA3 | {"factor": 32.0, _ORIGINAL: 8192}, "max_position_embeddings": 1 << 17},
    ),
    "llama3, unusual": ("llama", {"rope_parameters": _LLAMA3 | {"factor": 8.0, _ORIGINAL: 64}}),
    "llama, long rope": (
        "llama",
        {
            "head_dim": 24,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "factor": 2.0,
                _ORIGINAL: 256,
                **_FACTORS,
            },
        },
    ),
    "mistral": (
        "mistral",
        {
            "sliding_window": None,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 4.0},
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, _ORIGINAL: 128}},
    ),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 2.0,
                _ORIGINAL: 256,
                "attention_factor": 1.3,
            },
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
            "head_dim": 64,
        },
    ),
    "gemma2": (
        "gemma2",
        _GEMMA
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "attn_implementation": "eager"},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "gemma3, six layers": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6}),
    "phi3": (
        "phi3",
        {
            _ORIGINAL: 256,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                **_FACTORS,
            },
        },
    ),
    "gpt2": ("gpt2", {}),
}

tokenizer = functools.cache(byte_pair_tokenizer)


def text(tokens):
    return tokenizer().decode(tokenizer()(prose(tokens)).input_ids[:tokens])


def tiny(case, width=128, **changes):
    kind, own = CASES[case]
    fields = {"hidden_size": width, "num_attention_heads": width // 32, "num_hidden_layers": 2}
    fields |= {"vocab_size": len(tokenizer()), "max_position_embeddings": CONTEXT, "initializer_range": 0.08}
    fields |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    if kind != "gpt2":
        fields |= {"intermediate_size": width, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(fields | own | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # Biases and norms begin uniform, which would hide a wrong order.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


@torch.no_grad()
def logits(model, tokens=40):
    ids = tokenizer()(text(tokens)).input_ids if isinstance(tokens, int) else tokens
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def llama_results(llama_cpp, out, *flags):
    """llama.cpp's tokens for a prompt, and its logits at each. They pass through the file `out`."""
    llama_cpp("llama-results", "-o", out, *flags)
    results = gguf.read(out)[1]
    ids = results["tokens"].rows().view(torch.int32).tolist()
    return ids, results["logits"].rows().view(torch.float32).view(len(ids), -1).clone()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def rewrite(path, keys=(), tensors=()):
    """Change a file's keys, and its tensors, each to (type, shape, bytes). None removes one."""
    metadata, stored = gguf.read(path)
    metadata = {key: value for key, value in (metadata | dict(keys)).items() if value is not None}
    new = {name: (each.type, each.shape, each.rows()) for name, each in stored.items()} | dict(tensors)
    new = {name: each for name, each in new.items() if each is not None}
    gguf.write(
        path, metadata, {name: each[:2] for name, each in new.items()}, [each[2] for each in new.values()]
    )
