"""The model that a job starts from, with its tokenizer and the defaults that suit it."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.data.samples import next_token_logits
from potluck.data.tokenizers import ByteTokenizer, Tokenizer
from potluck.errors import Error
from potluck.models import pretrained as models
from potluck.models.adapters.digest import weights_digest
from potluck.models.adapters.folder import Base, write_adapter
from potluck.models.contents import unread_contents
from potluck.models.loading import Source, assembled, find_source, hollow, kept_narrow, with_mix
from potluck.models.meta import skeleton
from potluck.models.small_model import Shape, SmallTransformer
from potluck.recipes import adapter
from potluck.recipes.adapter import Lora
from potluck.recipes.memory import check_all_weights_fit
from potluck.recipes.options import JobOptions
from potluck.waiting import waiting_for
from potluck.weights.dtypes import check_dtype
from potluck.weights.recoding import narrowed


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
    context: int | None  # the most tokens that it reads at once
    lora: Lora | None = None  # None if all the weights are trained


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
        context=shape.context,
    )


@waiting_for("checking the model")
def pretrained_base(
    name: str,
    seq_len: int | None,
    options: JobOptions | None = None,
    devices: Sequence[str] = (),
    *,
    exact: bool = True,
) -> BaseModel:
    """Unless `exact`, a quantized model's products may round their inputs. For a plan it has no weights."""
    options = options or JobOptions()
    source = find_source(name, options.quantize, options.base)
    config = source.contents.config if source.file else models.load_config(source.base.name)
    context = models.context_length(config)
    if seq_len and context and seq_len > context:
        raise ValueError(f"--seq-len is {seq_len}, but {name} reads at most {context} tokens. Lower it.")
    has_adapter = adapter.trains_adapter(source, options)
    tokenizer = models.PretrainedTokenizer(source.tokenizer())
    if not has_adapter:
        with models.opening("model", name):
            shapes = skeleton(config)
        check_all_weights_fit(shapes, options, list(devices))
    model = _frozen(source, exact, options.plan) if has_adapter else _widened(source, options.plan)
    if tokenizer.size > (rows := model.get_input_embeddings().weight.shape[0]):
        raise Error(
            f"The tokenizer of {name} has {tokenizer.size} tokens, but the model has only {rows}. "
            "Save it with its own tokenizer, or after resize_token_embeddings."
        )
    if not options.plan and _looks_ahead(model):
        raise Error(
            f"{name} reads later tokens, as an encoder does, so predicting them would teach it nothing. "
            "Choose a causal language model, such as GPT-2, Llama or Qwen."
        )
    stored = source.contents.dtype if source.file else config.dtype or torch.float32
    dtype = stored if options.save_dtype == "auto" else check_dtype(options.save_dtype)
    lora, write = None, models.save_model
    if has_adapter:
        model, lora = adapter.adapted(model, source, options)
    if options.plan:
        digest = ""
    elif has_adapter:
        base = replace(source.base, digest=source.base.digest or weights_digest(source.base.name))
        parts = (tokenizer.digest(), base.digest, base.quantize, adapter.adapter_digest(source))
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()
        write = partial(_save_adapter, base=base, out=options.out)
    else:
        digest = _digest(model, tokenizer)
    return BaseModel(
        name=name,
        model=model,
        tokenizer=tokenizer,
        digest=digest,
        save=lambda trained, folder, ends: write(_cast(trained, dtype), folder, ends),
        seq_len=seq_len or min(256, context or 256),
        batch_size=8,
        lr=2e-4 if lora else 1e-4,
        context=context,
        lora=lora,
    )


def _frozen(source: Source, exact: bool, for_plan: bool) -> Any:
    """A float32 model whose matrices stay as they are stored: in their file, and in blocks or 16 bits."""
    contents = source.outline() if for_plan else source.contents
    if source.is_quantized:
        return assembled(contents, torch.float32 if exact else None)
    if for_plan or source.file or contents.dtype != torch.float32:
        return assembled(kept_narrow(contents), torch.float32)
    return models.load_model(source.base.name)


def _widened(source: Source, for_plan: bool) -> Any:
    """A float32 model whose weights can all be trained."""
    if for_plan:
        return assembled(hollow(unread_contents(skeleton(source.outline().config))), torch.float32)
    if source.file:
        return assembled(with_mix(source.contents, "F32"), torch.float32)
    return models.load_model(source.base.name)


def _cast(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A copy whose trained weights have that dtype. It shares the others."""
    if dtype in (None, torch.float32):
        return model
    return copy.deepcopy(
        model,
        {
            id(each): nn.Parameter(narrowed(each.detach(), dtype)) if each.requires_grad else each
            for each in model.parameters()
        },
    )


def _save_adapter(model: Any, draft: Path, ends: Sequence[int], *, base: Base, out: Path | None) -> None:
    models.stop_also_at(model.get_base_model(), ends)
    write_adapter(model, base, draft, out or draft)


def _looks_ahead(model: Any) -> bool:
    """Whether the first token's logits depend on the second token, as a causal model's never do.

    transformers also opens encoders such as BERT as causal models, so the class does not tell.
    """
    declared = [each.is_causal for each in model.get_decoder().modules() if hasattr(each, "is_causal")]
    if declared and all(declared) and getattr(model.config, "is_causal", True):
        return False  # Its attention layers say so, which saves reading every weight to try it.
    embedded: list[torch.Tensor] = []

    def watch(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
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
