"""Models of the real shapes with random weights, so that benchmarks download nothing."""

from typing import Any

import torch

from potluck.models.pretrained import import_transformers

_LLAMA = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "minilm": ("bert", dict(zip(_LLAMA, (30522, 384, 1536, 6, 12), strict=True))),
    "tiny": ("llama", dict(zip(_LLAMA, (512, 64, 128, 2, 4), strict=True), num_key_value_heads=2)),
    "135m": ("llama", dict(zip(_LLAMA, (49152, 576, 1536, 30, 9), strict=True), num_key_value_heads=3)),
    "1b": ("llama", dict(zip(_LLAMA, (128256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8)),
}


def random_model(name: str, dtype: torch.dtype, device: str) -> Any:
    """GPT-2 124M, MiniLM-L6, or a Llama: SmolLM2-135M, Llama 3.2 1B, or a tiny one."""
    if name not in _SHAPES:
        raise ValueError(f"{name!r} is not one of the benchmarks' models: {', '.join(_SHAPES)}.")
    transformers, (kind, shape) = import_transformers(), _SHAPES[name]
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **shape)
    family = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return family.from_config(config, dtype=dtype).eval()
