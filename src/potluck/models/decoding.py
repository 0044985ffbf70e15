"""One step of a transformers language model as a function of tensors, for the generation engine to trace."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from potluck.errors import NotForTheEngine
from potluck.models.pretrained import context_length, has_window, import_transformers

_LONGEST = 1 << 20  # The context of a model that states none.


class DecodingStep(torch.nn.Module):
    """The logits of some tokens that follow others, whose keys and values are zeros in the trace.

    The model makes its own masks. The compiler finds what they are, and puts in a real cache.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not (hasattr(model, "generate") and hasattr(model, "config")):
            raise TypeError(
                f"generate needs a transformers causal language model, not a {type(model).__name__}."
            )
        base = without_adapters(model)
        accepted = inspect.signature(base.forward).parameters
        if model.config.is_encoder_decoder:
            raise NotForTheEngine("it has an encoder")
        if (
            inspect.getattr_static(base, "generate")
            is not vars(import_transformers().GenerationMixin)["generate"]
        ):
            raise NotForTheEngine("it has a generate of its own")
        self._cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), "")
        if not self._cache_name or "position_ids" not in accepted:
            raise NotForTheEngine("it takes no position_ids, or no cache of keys and values")
        self.model, self.context = model, context_length(model.config) or _LONGEST
        self.has_window = (
            has_window(model.config) and model.config.get_text_config().sliding_window < self.context
        )
        self._rotaries = [module for module in model.modules() if _follows_length(module)]
        self.frequencies = torch.nn.ModuleList(tables := list(map(_Frequencies, self._rotaries)))
        # Where a request grows past one of these lengths, all of its keys change.
        self.boundaries: list[int] = sorted({each.boundary for each in tables} - {self.context})

    def forward(self, tokens: Tensor, positions: Tensor, lengths: Tensor, past: Tensor, *_: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            for rotary, frequencies in zip(self._rotaries, self.frequencies, strict=True):
                stack.enter_context(_rotating_by_length(rotary, frequencies, lengths))
            cache = {self._cache_name: _cache(past.shape[0])}
            output = self.model(
                input_ids=tokens, position_ids=positions, use_cache=True, return_dict=True, **cache
            )
        return output.logits


def check_length(model: Any, length: int, limit: int | None, subject: str) -> None:
    limits = {"the model's context": context_length(model.config), "this program's max_length": limit}
    for what, most in limits.items():
        if most and length > most:
            raise ValueError(
                f"{subject} are too long for {what} of {most}. "
                "Shorten the prompt, or ask for fewer new tokens."
            )


def without_adapters(model: Any) -> Any:
    """The model inside peft's wrapper, which must change no more than its layers."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise NotForTheEngine("its adapter adds to the prompt, or depends on it")
    return model.get_base_model()


def _cache(past: int) -> Any:
    class NoLayers(list[Any]):
        def __getitem__(self, _: Any) -> Any:
            raise NotForTheEngine("its cache holds more than keys and values")

    class Zeros(import_transformers().DynamicCache):  # type: ignore[misc]
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
            return tuple(
                torch.cat([x.new_zeros(*x.shape[:2], past, x.shape[3]), x], 2) for x in (keys, values)
            )

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return past

        def get_mask_sizes(self, query_length: int, *_: Any, **__: Any) -> tuple[int, int]:
            return past + query_length, 0

    cache = Zeros()
    cache.layers = NoLayers()
    return cache


def _follows_length(module: torch.nn.Module) -> bool:
    """Whether it is a rotary embedding that rewrites its frequencies by the longest position that it gets."""
    return getattr(module, "rope_type", None) in ("longrope", "dynamic") and hasattr(module, "inv_freq")


class _Frequencies(torch.nn.Module):
    """Those of a rotary embedding for requests of up to `boundary` tokens, and for longer ones."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        config, kinds = rotary.config, importlib.import_module("transformers.modeling_rope_utils")
        self.boundary: int = config.max_position_embeddings  # Dynamic scaling begins beyond the context.
        if rotary.rope_type == "longrope":
            self.boundary = config.rope_parameters["original_max_position_embeddings"]
        for name, length in (("short_inv_freq", self.boundary), ("long_inv_freq", self.boundary + 1)):
            table, _ = kinds.ROPE_INIT_FUNCTIONS[rotary.rope_type](config, seq_len=length)
            self.register_buffer(name, table.to(rotary.inv_freq.dtype), persistent=False)


@contextlib.contextmanager
def _rotating_by_length(rotary: Any, frequencies: Any, lengths: Tensor) -> Iterator[None]:
    """Each token gets the frequencies for its own request's length, whatever else is in the step."""
    kind, table, forward = rotary.rope_type, rotary.inv_freq, rotary.forward

    def both(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        results = []
        for rotary.inv_freq in (frequencies.long_inv_freq, frequencies.short_inv_freq):
            results.append(forward(*args, **kwargs))
        beyond = lengths[..., None] > frequencies.boundary
        return tuple(torch.where(beyond, long, short) for long, short in zip(*results, strict=True))

    rotary.rope_type, rotary.forward = "default", both
    try:
        yield
    finally:
        rotary.rope_type, rotary.inv_freq = kind, table
        del rotary.forward
