"""Have transformers read the options of `generate`, and tell those that devices can apply from the rest."""

import inspect
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from potluck.errors import NotForTheEngine
from potluck.models.decoding import without_adapters
from potluck.models.pretrained import import_transformers

_PASSED_ON = {"generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}


@dataclass(frozen=True)
class Options:
    prompts: Tensor  # Each repeated `num_return_sequences` times.
    mask: Tensor
    new_tokens: int
    ends: frozenset[int]
    pad: int | None  # What follows a row's end. With None, every row goes on until all have ended.
    sampling: dict[str, Any]  # For the devices, by the names of the engine's `Sampling`.
    processors: Any  # For the host, after the devices' penalties. If there are any, the host chooses.
    criteria: Any  # Beyond the length and `ends`.


class OptionsReader:
    """transformers takes milliseconds to read options, so those that a chat repeats are read once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._latest: tuple[str, Options] | None = None  # Only if it would be the same for other prompts.

    def read(self, input_ids: Any, mask: Any, options: dict[str, Any]) -> Options:
        _check_prompt(self._model, input_ids, mask)
        config, new = vars(self._model.generation_config), options.get("max_new_tokens")
        if not (type(new) is int and new > 0 and all(map(_is_plain, options.values()))):
            return _read(self._model, input_ids, mask, options)
        key, prompts = repr([options | {"max_new_tokens": 1}, config]), input_ids.cpu().long()
        pad = options.get("pad_token_id", config.get("pad_token_id"))
        guesses_mask = mask is None and pad is not None and bool((prompts == pad).any())
        if self._latest and self._latest[0] == key and not guesses_mask:
            mask = torch.ones_like(prompts) if mask is None else mask.cpu()
            return replace(self._latest[1], prompts=prompts, mask=mask.bool(), new_tokens=new)
        found = _read(self._model, input_ids, mask, options)
        by_length = (config | options).get("min_length") or (config | options).get("min_new_tokens")
        if not (by_length or found.processors or found.criteria) and found.prompts.shape == prompts.shape:
            self._latest = key, found
        return found


def _is_plain(option: Any) -> bool:
    """Whether its `repr` says all of it."""
    return (
        all(map(_is_plain, option)) if type(option) is list else type(option) in (int, float, bool, NoneType)
    )


def _read(model: Any, input_ids: Tensor, attention_mask: Any, options: dict[str, Any]) -> Options:
    transformers, options = import_transformers(), dict(options)
    tokenizer, stops = options.pop("tokenizer", None), options.pop("stop_strings", None)
    configs = options.get("generation_config"), model.generation_config
    if configured := next((each.stop_strings for each in configs if each and each.stop_strings), None):
        stops, options["stop_strings"] = stops or configured, None
    if stops is not None:
        if tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer. Give tokenizer= too.")
        own = options.get("stopping_criteria") or ()
        options["stopping_criteria"] = transformers.StoppingCriteriaList(
            [*own, transformers.StopStringCriteria(tokenizer, stops)]
        )
    if unknown := [
        key for key in options if key not in _PASSED_ON and not hasattr(model.generation_config, key)
    ]:
        base = without_adapters(model)
        known = {*inspect.signature(base.forward).parameters, *inspect.signature(base.generate).parameters}
        if wrong := [key for key in unknown if key not in {*known, "past_key_values"}]:
            raise TypeError(f"generate takes the options of transformers' GenerationConfig, not {wrong[0]}.")
        if given := [key for key in unknown if options.pop(key) is not None]:
            raise NotForTheEngine(f"it is given {given[0]}")
    vocabulary = range(model.config.get_text_config().vocab_size)
    found: list[Options] = []

    def instead_of_decoding(
        _: Any,
        tokens: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        config, mask = generation_config, inputs.get("attention_mask")
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise NotForTheEngine(f"it is asked for {mode.replace('_', ' ')}")
        if config.return_dict_in_generate:
            raise NotForTheEngine("it is asked for more than the tokens")
        if mask is not None and not mask[:, -1].all():  # Without a mask, transformers guesses one.
            raise NotForTheEngine("a prompt ends in the padding token, and no attention_mask is given")
        sampling, processors = _divided(
            logits_processor, options.get("logits_processor") or (), tokens.shape[1], vocabulary
        )
        plain = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
        own, ends = options.get("stopping_criteria") or (), config._eos_token_tensor
        criteria = [each for each in stopping_criteria if each in own or type(each) not in plain]
        found.append(
            Options(
                prompts=tokens,
                mask=torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool(),
                new_tokens=config.max_length - tokens.shape[1],
                ends=frozenset(() if ends is None else (end for end in ends.tolist() if end in vocabulary)),
                pad=None if ends is None else int(config._pad_token_tensor),
                sampling={"temperature": float(bool(config.do_sample))} | sampling,
                processors=transformers.LogitsProcessorList(processors),
                criteria=transformers.StoppingCriteriaList(criteria),
            )
        )
        return tokens

    if "generation_config" not in options:
        options["use_cache"] = False  # Making a cache of its own would take transformers a millisecond.
    if attention_mask is not None:
        options["attention_mask"] = attention_mask.cpu()
    with warnings.catch_warnings():  # The model itself never runs, so its device does not matter.
        warnings.filterwarnings("ignore", message=".*on a device type different than your model's device")
        model.generate(inputs=input_ids.cpu().long(), custom_generate=instead_of_decoding, **options)
    return found[0]


def _divided(
    processors: Sequence[Any], own: Sequence[Any], width: int, vocabulary: range
) -> tuple[dict[str, Any], list[Any]]:
    """The settings that stand for the first processors, and the other processors. `own` are the user's."""
    settings: dict[str, Any] = {}
    names = ["" if each in own else type(each).__name__ for each in processors]
    for i, (name, each) in enumerate(zip(names, processors, strict=True)):
        if name == "SequenceBiasLogitsProcessor" and all(
            len(ids) == 1 and bias < math.inf for ids, bias in each.sequence_bias.items()
        ):
            settings["logit_bias"] = {int(token): bias for (token,), bias in each.sequence_bias.items()}
        elif name == "RepetitionPenaltyLogitsProcessor":
            settings["repetition_penalty"] = each.penalty
        elif name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):
            least = each.min_new_tokens if "New" in name else each.min_length - width
            settings["min_new_tokens"] = max(least, settings.get("min_new_tokens", 0))
        elif name == "SuppressTokensLogitsProcessor":
            hidden = {token: -math.inf for token in each.suppress_tokens.tolist() if token in vocabulary}
            settings["logit_bias"] = settings.get("logit_bias", {}) | hidden
        elif all(later in _WARPERS for later in names[i:]):
            settings[_WARPERS[name]] = getattr(each, _WARPERS[name])
        else:
            return settings, list(processors[i:])
    return settings, []


def _check_prompt(model: Any, input_ids: Any, mask: Any) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            'input_ids must be a tensor of token ids, as from tokenizer(text, return_tensors="pt").'
        )
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [batch, length] and not empty, but is {list(input_ids.shape)}.")
    size = model.config.get_text_config().vocab_size
    if input_ids.min() < 0 or input_ids.max() >= size:
        raise ValueError(f"input_ids holds tokens outside the model's {size}. Use the model's own tokenizer.")
    if mask is not None and getattr(mask, "shape", None) != input_ids.shape:
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {list(input_ids.shape)}.")
    if mask is not None and not mask[:, -1].all():
        raise ValueError('A prompt ends in padding. Pad on the left, with padding_side="left".')
