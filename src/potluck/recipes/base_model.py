"""The model that a job starts from, with its tokenizer and the defaults that suit it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.data.samples import next_token_logits
from potluck.data.tokenizers import ByteTokenizer, Tokenizer
from potluck.errors import Error
from potluck.models import pretrained as models
from potluck.models.small_model import Shape, SmallTransformer
from potluck.waiting import waiting_for


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    name: str
    model: nn.Module
    tokenizer: Tokenizer
    digest: str  # of the initial weights and the tokenizer, so that a resumed run can tell that they match
    save: Callable[[Any, Path, list[int]], None]  # writes a trained copy, and the tokens that end its output
    seq_len: int
    batch_size: int
    lr: float


def byte_base(seq_len: int | None, seed: int) -> BaseModel:
    tokenizer = ByteTokenizer()
    shape = Shape(tokenizer.size, context=seq_len or 128)
    return BaseModel(
        name="a new byte-level transformer",
        model=SmallTransformer(shape, seed=seed),
        tokenizer=tokenizer,
        digest="bytes",
        save=lambda model, folder, ends: model.save(folder, end_token=ends[0]),
        seq_len=shape.context,
        batch_size=16,
        lr=4e-3,
    )


@waiting_for("checking the model")
def pretrained_base(name: str, seq_len: int | None) -> BaseModel:
    context = models.context_length(models.load_config(name))
    if seq_len and context and seq_len > context:
        raise ValueError(f"--seq-len is {seq_len}, but {name} reads at most {context} tokens. Lower it.")
    tokenizer = models.PretrainedTokenizer(models.load_tokenizer(name))
    model = models.load_model(name)
    if tokenizer.size > (rows := model.get_input_embeddings().weight.shape[0]):
        raise Error(
            f"The tokenizer of {name} has {tokenizer.size} tokens, but the model has only {rows}. "
            "Save it with its own tokenizer, or after resize_token_embeddings."
        )
    if _looks_ahead(model):
        raise Error(
            f"{name} reads later tokens, as an encoder does, so predicting them would teach it nothing. "
            "Choose a causal language model, such as GPT-2, Llama or Qwen."
        )
    return BaseModel(
        name=name,
        model=model,
        tokenizer=tokenizer,
        digest=_digest(model, tokenizer),
        save=models.save_model,
        seq_len=seq_len or min(256, context or 256),
        batch_size=8,
        lr=1e-4,
    )


def _looks_ahead(model: nn.Module) -> bool:
    """Whether the first token's logits depend on the second token, as a causal model's never do.

    transformers also opens encoders such as BERT as causal models, so the class does not tell.
    """
    embedded: list[torch.Tensor] = []

    def watch(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():  # type: ignore[operator]
        first = next_token_logits(model, torch.tensor([[3, 4]]))[0, 0].max()
    if not embedded or embedded[0].shape[:2] != (1, 2):
        return False
    return bool(torch.autograd.grad(first, embedded[0])[0][0, 1].abs().max() > 0)


def _digest(model: nn.Module, tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256(tokenizer.digest().encode())
    for parameter in model.parameters():  # A thousand values of each tell models apart, and are quick.
        flat = parameter.detach().flatten()
        digest.update(repr(tuple(parameter.shape)).encode())
        digest.update(flat[:: max(1, len(flat) // 1021)].float().numpy().tobytes())
    return digest.hexdigest()
