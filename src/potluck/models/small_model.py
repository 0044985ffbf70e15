"""A small transformer in plain PyTorch, to train from scratch.

It has Llama's architecture and parameter names, so transformers opens what it saves.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

_ROPE_BASE = 10_000.0
_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Shape:
    """The model's sizes. `context` is in tokens, and `hidden` is the width inside a feed-forward block."""

    vocabulary: int
    context: int = 128
    width: int = 128
    hidden: int = 320
    layers: int = 3
    heads: int = 4


class SmallTransformer(nn.Module):
    """Tokens (batch, length) to logits (batch, length, vocabulary). The weights depend only on `seed`.

    >>> SmallTransformer(Shape(vocabulary=257))(torch.tensor([[104, 105]])).shape
    torch.Size([1, 2, 257])
    """

    def __init__(self, shape: Shape, *, seed: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, _NORM_EPS)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.5 * shape.width**-0.5, generator=generator)

    def forward(self, tokens: Tensor) -> Tensor:
        half = self.shape.width // self.shape.heads // 2
        frequencies = _ROPE_BASE ** (-torch.arange(half, device=tokens.device) / half)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * frequencies
        cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return functional.linear(self.norm(x), self.embed_tokens.weight)

    def save(self, folder: Path, *, end_token: int) -> None:
        """Write what `AutoModelForCausalLM.from_pretrained` opens."""
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.shape.vocabulary,
            "max_position_embeddings": self.shape.context,
            "hidden_size": self.shape.width,
            "intermediate_size": self.shape.hidden,
            "num_hidden_layers": self.shape.layers,
            "num_attention_heads": self.shape.heads,
            "rms_norm_eps": _NORM_EPS,
            "rope_theta": _ROPE_BASE,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "eos_token_id": end_token,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        weights = {f"model.{name}": weight.contiguous() for name, weight in self.state_dict().items()}
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, hidden = shape.width, shape.hidden
        self.heads = shape.heads
        self.input_layernorm = nn.RMSNorm(width, _NORM_EPS)
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(width, width, bias=False) for name in "qkvo"}
        )
        self.post_attention_layernorm = nn.RMSNorm(width, _NORM_EPS)
        sizes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.input_layernorm(x)
        q, k, v = (self.self_attn[f"{name}_proj"](h).unflatten(-1, (self.heads, -1)) for name in "qkv")
        q, k = (t * cos.to(t.dtype) + t.roll(t.shape[-1] // 2, -1) * sin.to(t.dtype) for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](functional.silu(self.mlp["gate_proj"](h)) * self.mlp["up_proj"](h))
