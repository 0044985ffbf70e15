"""The loss of a transformers model, with the number of labels that it is a mean over."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from potluck.data.lengths import rounded_length
from potluck.models.pretrained import context_length
from potluck.training.models import evaluating

_IGNORED = -100
_PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": _IGNORED}
_PADDED_KEYS = {"input_ids", "attention_mask", "labels"}


def is_transformers_model(model: nn.Module) -> bool:
    """True also for a wrapper that forwards attributes, such as an adapter library's."""
    return hasattr(getattr(model, "config", None), "model_type")


class LabelLoss:
    """`model(**batch).loss` as a total and a count.

    A causal model never scores a row's first label, and class names do not tell which models shift
    (BartForCausalLM does not). So the first call watches which targets reach cross-entropy.
    """

    def __init__(self) -> None:
        self._shifts: bool | None = None

    def for_capture(self, model: Any, batch: Any) -> Any:
        """A batch with the same loss. A causal model's, if it has a mask, is padded to one of few lengths."""
        self._watch_ahead(model, batch)
        causal = self._shifts and hasattr(model.config, "get_text_config")
        if not (causal and _PADDED_KEYS <= batch.keys() <= _PADDING.keys()):
            return batch
        shape = batch["labels"].shape
        if len(shape) != 2 or any(getattr(value, "shape", None) != shape for value in batch.values()):
            return batch
        extra = rounded_length(shape[1], context_length(model.config)) - shape[1]
        return {key: functional.pad(value, (0, extra), value=_PADDING[key]) for key, value in batch.items()}

    def _watch_ahead(self, model: nn.Module, batch: Any) -> None:
        """Learn whether the model shifts labels from one eager call, since traced tensors have no values."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if self._shifts is None and isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            row = int((labels != _IGNORED).reshape(len(labels), -1).any(1).int().argmax())
            sample = {
                key: value[row : row + 1] if getattr(value, "shape", ())[:1] == labels.shape[:1] else value
                for key, value in batch.items()
            }
            # If the whole batch has no label, made-up ones show the shift as well.
            if not (sample["labels"] != _IGNORED).any():
                sample["labels"] = torch.zeros_like(sample["labels"])
                sample["labels"][..., 0] = _IGNORED if labels.dim() > 1 else 0
            with evaluating(model):
                self(model, _shortened(sample))

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"With no loss_fn, a batch is the model's keyword arguments, not a {type(batch).__name__}. "
                'Make each sample a dict such as {"input_ids": ..., "labels": ...}.'
            )
        labels = batch.get("labels")
        countable = isinstance(labels, torch.Tensor) and not labels.is_floating_point()
        if countable and self._shifts is None:
            with _Targets() as targets:
                output = model(**batch)
            self._shifts = _shifts(model, batch["labels"], targets.seen)
        else:
            output = model(**batch)
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        if loss is None or loss.numel() != 1:
            raise ValueError(
                f"{type(model).__name__} returned no loss for a batch with {', '.join(batch)}. "
                'Add "labels" to each sample, or give loss_fn.'
            )
        if not countable:
            return loss
        scored = batch["labels"][..., 1:] if self._shifts else batch["labels"]
        count = (scored != _IGNORED).sum()
        loss = _in_full_precision(loss, getattr(output, "logits", None), scored)
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * count, count


def _shortened(sample: dict[str, Any]) -> dict[str, Any]:
    """A few tokens around a text's first label. The whole of a long text would take the CPU seconds."""
    labels = sample["labels"]
    alike = all(getattr(value, "shape", None) == labels.shape for value in sample.values())
    if not (alike and labels.dim() == 2 and sample.keys() <= {*_PADDING, "position_ids"}):
        return sample
    start = max(0, int((labels[0] != _IGNORED).int().argmax()) - 1)
    return {key: value[:, start : start + 16] for key, value in sample.items()}


class _Targets(TorchFunctionMode):
    """Notes the targets of each call of `cross_entropy`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.cross_entropy and len(args) > 1:
            self.seen.append(args[1])
        return func(*args, **(kwargs or {}))


def _shifts(model: nn.Module, labels: torch.Tensor, targets: list[torch.Tensor]) -> bool | None:
    """Whether cross-entropy saw the labels shifted by one place. None if these labels cannot tell."""
    if labels.dim() < 2:
        return False
    if not (labels != _IGNORED).any():
        return None
    if not targets:  # A fused loss kernel hides its targets.
        return type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return not any(torch.equal(target.flatten(), labels.flatten()) for target in targets)


def _in_full_precision(loss: torch.Tensor, logits: Any, scored: torch.Tensor) -> torch.Tensor:
    """transformers rounds float64 logits to float32, which would make the loss depend on the layout."""
    if loss.dtype == torch.float64 or getattr(logits, "dtype", None) != torch.float64:
        return loss
    if logits.dim() != 3 or scored.dim() != 2 or logits.shape[1] - scored.shape[1] not in (0, 1):
        return loss
    exact = functional.cross_entropy(logits[:, : scored.shape[1]].flatten(0, 1), scored.flatten())
    # They differ where the model adds a term of its own, and then the model's loss stands.
    return exact if torch.isclose(exact, loss.double(), rtol=1e-5, atol=1e-6) else loss
