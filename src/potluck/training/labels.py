"""A transformers model's own loss: the batches that it takes, and what it is a mean over."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from potluck.data.lengths import rounded_length
from potluck.devices.eager import typed_memory_errors
from potluck.models.pretrained import context_length
from potluck.training.models import evaluating
from potluck.training.randomness import preserved_randomness

_IGNORED = -100
_PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": _IGNORED}
_STOCK = ("torch", "transformers", "peft", "potluck")
_ROUTING = re.compile("moe|expert|router|gating", re.IGNORECASE)
_PADDED_KEYS = {"input_ids", "attention_mask", "labels"}
UNFUSED = (
    "A label that follows padding on the left is scored. With eager attention that prediction sees the whole "
    "text, so attention is not fused, which takes more time and memory. Pad on the right, or give each "
    f"text's first token the label {_IGNORED}."
)


def is_transformers_model(model: nn.Module) -> bool:
    """True also for a wrapper that forwards attributes, such as an adapter library's."""
    return hasattr(getattr(model, "config", None), "model_type")


def is_stock_and_dense(model: nn.Module) -> bool:
    """Whether all its layers are those of known libraries, and none routes tokens to experts."""
    kinds = {type(module) for module in model.modules()}
    return all(
        kind.__module__.partition(".")[0] in _STOCK and not _ROUTING.search(kind.__name__) for kind in kinds
    )


def has_eager_attention(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "_attn_implementation", "") == "eager"


def scores_padding(batch: Any) -> bool:
    """Whether a language model predicts a label from a position that has only padding before it."""
    mask, labels = (
        map(batch.get, ("attention_mask", "labels")) if isinstance(batch, Mapping) else (None, None)
    )
    if not (
        torch.is_tensor(mask) and torch.is_tensor(labels) and mask.dim() == 2 and mask.shape == labels.shape
    ):
        return False
    return bool(((mask.cumsum(1) == 0)[:, :-1] & (labels[:, 1:] != _IGNORED)).any())


@dataclass(frozen=True)
class _Reduction:
    """How a model's loss adds up over a batch."""

    over: Literal["samples", "labels", "sum"]  # a mean over either, or no mean at all
    shifted: bool = False  # A causal model never scores a row's first label.
    ignored: int = _IGNORED

    def scored(self, labels: torch.Tensor) -> torch.Tensor:
        return labels[..., 1:] if self.shifted else labels

    def count(self, batch: Any) -> Any:
        if self.over == "labels":
            return (self.scored(batch["labels"]) != self.ignored).sum()
        return _rows(batch)


class LabelLoss:
    """`model(**batch).loss` as a total and a count.

    A class's name does not tell how its loss adds up: BartForCausalLM does not shift its labels, and a CTC
    model sums or averages as its configuration says. So the first call finds out by trying the model.
    """

    def __init__(self, pad_token: int | None = None, floats: torch.dtype = torch.float32) -> None:
        self._reduction: _Reduction | None = None
        self._padding = _PADDING | {"input_ids": pad_token or 0}
        self._floats = floats

    @property
    def summed(self) -> bool:
        """Whether a batch's loss is the total itself. The count is then the samples."""
        return self._reduction is not None and self._reduction.over == "sum"

    def collate(self, samples: list[Any]) -> Any:
        """As torch's default, but it takes a tokenizer's lists, and pads tokens of unequal lengths."""
        if not all(isinstance(sample, Mapping) for sample in samples):
            return default_collate(samples)
        columns = {key: [self._tensor(sample[key]) for sample in samples] for key in samples[0]}
        if "attention_mask" not in columns and _ragged(columns.get("input_ids", [])):
            columns["attention_mask"] = [torch.ones_like(tokens) for tokens in columns["input_ids"]]
        return {key: self._stack(key, column) for key, column in columns.items()}

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, list | tuple | float):
            with suppress(TypeError, ValueError):
                tensor = torch.as_tensor(np.array(value))
                return tensor.to(self._floats) if tensor.is_floating_point() else tensor
        return (
            torch.as_tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
        )

    def _stack(self, key: str, column: list[Any]) -> Any:
        if not _ragged(column):
            return default_collate(column)
        if key not in self._padding or any(value.dim() != 1 for value in column):
            raise ValueError(f"The samples' {key} differ in shape. Give a collate_fn that pads them.")
        return pad_sequence(column, batch_first=True, padding_value=self._padding[key])

    def keeps_rows_apart(self, model: Any) -> bool:
        """Whether this is a stock causal model's mean over its labels. Experts' balancing loss mixes rows."""
        return bool(self._reduction and self._reduction.shifted) and is_stock_and_dense(model)

    def guess_reduction(self, model: Any, batch: Any) -> None:
        """For a plan, which may not run the model. Its memory hardly depends on the guess."""
        if isinstance(batch, Mapping):
            causal = _is_text(batch) and getattr(model, "can_generate", bool)()
            shifted = causal and not getattr(model.config, "is_encoder_decoder", False)
            self._reduction = _Reduction("labels" if _classes(batch) else "samples", shifted)

    def for_capture(self, model: Any, batch: Any) -> Any:
        """A batch with the same loss. A causal model's, if it has a mask, is padded to one of few lengths."""
        if self._reduction is None and isinstance(batch, Mapping):
            self._reduction = _find_reduction(model, batch)  # now, since traced tensors have no values
        causal = self._reduction and self._reduction.shifted and hasattr(model.config, "get_text_config")
        if not (causal and _PADDED_KEYS <= batch.keys() <= _PADDING.keys()):
            return batch
        shape = batch["labels"].shape
        if len(shape) != 2 or any(getattr(value, "shape", None) != shape for value in batch.values()):
            return batch
        extra = rounded_length(shape[1], context_length(model.config)) - shape[1]
        return {key: functional.pad(value, (0, extra), value=_PADDING[key]) for key, value in batch.items()}

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"With no loss_fn, a batch is the model's keyword arguments, not a {type(batch).__name__}. "
                'Make each sample a dict such as {"input_ids": ..., "labels": ...}.'
            )
        if self._reduction is None:
            with _CrossEntropies() as watched:
                loss, logits = _own_loss(model, batch)
            self._reduction = watched.reduction(batch) or _find_reduction(model, batch)
        else:
            loss, logits = _own_loss(model, batch)
        if self._reduction.over == "samples" and not _classes(batch):
            return loss
        reduction, count = self._reduction, self._reduction.count(batch)
        if reduction.over == "labels":
            loss = _in_full_precision(loss, logits, reduction.scored(batch["labels"]))
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return loss if self.summed else loss * count, count


def _own_loss(model: nn.Module, batch: Any) -> tuple[torch.Tensor, Any]:
    """The loss, and the logits if the output has any."""
    output = model(**batch)
    loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    if loss is None or loss.numel() != 1:
        raise ValueError(
            f"{type(model).__name__} returned no loss for a batch with {', '.join(batch)}. "
            'Add "labels" to each sample, or give loss_fn.'
        )
    return loss, getattr(output, "logits", None)


def _ragged(column: list[Any]) -> bool:
    return all(map(torch.is_tensor, column)) and len({value.shape for value in column}) > 1


def _rows(batch: Any) -> int:
    tensors = [value for value in (batch.get("labels"), *batch.values()) if torch.is_tensor(value)]
    return next((tensor.shape[0] for tensor in tensors if tensor.dim()), 1)


def _classes(batch: Any) -> bool:
    """Whether the labels are whole numbers, which can be counted."""
    labels = batch.get("labels")
    return isinstance(labels, torch.Tensor) and labels.dim() > 0 and not labels.is_floating_point()


def _rows_of(batch: Any, rows: list[int]) -> dict[str, Any]:
    size = _rows(batch)
    return {k: v[rows] if getattr(v, "shape", ())[:1] == (size,) else v for k, v in batch.items()}


def _one_sample(batch: Any) -> dict[str, Any]:
    """The first sample, with made-up labels in place of ignored ones, so that each label shows."""
    sample = _shortened(_rows_of(batch, [0]), 16)
    if _classes(sample):
        sample["labels"] = sample["labels"].masked_fill(sample["labels"] == _IGNORED, 1)
    if _is_text(sample) and "attention_mask" in sample:
        sample["attention_mask"] = torch.ones_like(sample["attention_mask"])
    return sample


def _is_text(batch: Any) -> bool:
    """Whether the batch is rows of tokens and nothing else, so that it can be cut either way."""
    if not (isinstance(batch, Mapping) and _classes(batch) and batch.keys() <= {*_PADDING, "position_ids"}):
        return False
    return batch["labels"].dim() == 2 and all(
        getattr(value, "shape", None) == batch["labels"].shape for value in batch.values()
    )


def _shortened(batch: Any, length: int) -> Any:
    """A few tokens around a text's first label. The whole of a long text would take the CPU seconds."""
    if not _is_text(batch):
        return batch
    first = int((batch["labels"] != _IGNORED).any(0).int().argmax())
    start = max(0, min(first - 1, batch["labels"].shape[1] - length))
    return {key: value[:, start : start + length].contiguous() for key, value in batch.items()}


def _find_reduction(model: nn.Module, batch: Any) -> _Reduction:
    """Try the model on one short sample. If it cannot run on that, take the loss for the usual mean."""
    sample, device = _one_sample(batch), next(model.parameters()).device
    unfit = suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError)
    with unfit, typed_memory_errors(), evaluating(model), preserved_randomness(device):
        with _CrossEntropies() as watched:
            alone = _own_loss(model, sample)[0].item()
        for targets, ignored in watched.means if _is_text(sample) else ():
            # Virtual tokens in front move the targets, but their number still tells.
            if (unscored := sample["labels"].numel() - int((targets != ignored).sum())) in (0, 1):
                return _Reduction("labels", unscored == 1, ignored)
        return watched.reduction(sample) or _fit_reduction(model, sample, alone)
    return _Reduction("labels" if _classes(batch) else "samples")


def _fit_reduction(model: nn.Module, sample: dict[str, Any], alone: float) -> _Reduction:
    """Judge by the losses of small batches, given the sample's loss `alone`."""
    pair = _rows_of(sample, [0, 0])
    twice = _own_loss(model, pair)[0].item()
    if abs(twice - 2 * alone) < 0.25 * abs(alone):
        return _Reduction("sum")
    if not _classes(sample):
        return _Reduction("samples")
    if sample["labels"].dim() != 2 or sample["labels"].shape[1] < 3:
        return _Reduction("labels" if sample["labels"].dim() > 1 else "samples")
    # The second sample keeps two labels, so that each candidate gives it another weight in the pair.
    pair["labels"][1, 2:] = _IGNORED
    second = _rows_of(pair, [1])
    try:
        other, both = (_own_loss(model, batch)[0].item() for batch in (second, pair))
    except (IndexError, RuntimeError, ValueError):
        return _Reduction("samples")  # It cannot ignore labels.

    def error(reduction: _Reduction) -> float:
        many, few = float(reduction.count(sample)), float(reduction.count(second))
        return abs(both - (alone * many + other * few) / (many + few))

    return min(_Reduction("samples"), _Reduction("labels"), _Reduction("labels", shifted=True), key=error)


class _CrossEntropies(TorchFunctionMode):
    """Notes the targets of each call of `cross_entropy` that takes a mean, and the one that it ignores."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.cross_entropy and len(args) > 1 and kwargs.get("reduction", "mean") == "mean":
            self.means.append((args[1].flatten(), kwargs.get("ignore_index", _IGNORED)))
        return func(*args, **kwargs)

    def reduction(self, batch: Any) -> _Reduction | None:
        """The mean over labels that the calls show, if they show one."""
        if not (_classes(batch) and (batch["labels"] != _IGNORED).any()):
            return None
        labels = batch["labels"]
        for targets, ignored in self.means:
            if torch.equal(targets, labels.flatten()):
                return _Reduction("labels", False, ignored)
            shifts = labels[..., 1:], functional.pad(labels[..., 1:], (0, 1), value=ignored)
            if labels.dim() > 1 and any(torch.equal(targets, shift.flatten()) for shift in shifts):
                return _Reduction("labels", True, ignored)
        return None


def _in_full_precision(loss: torch.Tensor, logits: Any, scored: torch.Tensor) -> torch.Tensor:
    """transformers rounds float64 logits to float32, which would make the loss depend on the layout."""
    if loss.dtype == torch.float64 or getattr(logits, "dtype", None) != torch.float64:
        return loss
    if logits.dim() != 3 or scored.dim() != 2 or logits.shape[1] - scored.shape[1] not in (0, 1):
        return loss
    exact = functional.cross_entropy(logits[:, : scored.shape[1]].flatten(0, 1), scored.flatten())
    # They differ where the model adds a term of its own, and then the model's loss stands.
    return exact if torch.isclose(exact, loss.double(), rtol=1e-5, atol=1e-6) else loss
