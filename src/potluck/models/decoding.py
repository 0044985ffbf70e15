"""One step of a transformers language model as a function of tensors, and the loop that calls it."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from potluck.errors import Error, NotForTheEngine
from potluck.models.pretrained import context_length, import_transformers

# Takes the tokens that follow those given so far; gives the next one's logits, or if greedy, the token.
Advance = Callable[[torch.Tensor], torch.Tensor]
# Takes the prompts' attention mask, the number of new tokens, and whether plain argmax will do.
Begin = Callable[[torch.Tensor, int, bool], Advance]

_PASSED_ON = {"generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}


class DecodingStep(torch.nn.Module):
    """The last token's logits. Keys and values are written into zeros, which the scheduler makes caches."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not (hasattr(model, "generate") and hasattr(model, "config")):
            raise TypeError(
                f"generate needs a transformers causal language model, not a {type(model).__name__}."
            )
        if model.config.is_encoder_decoder:
            raise NotForTheEngine("the model has an encoder")
        config = model.config.get_text_config()
        self.kinds = set(getattr(config, "layer_types", None) or ())
        self.window = getattr(config, "sliding_window", None)
        accepted = inspect.signature(model.forward).parameters
        if self.kinds - {"full_attention", "sliding_attention"} or "position_ids" not in accepted:
            raise NotForTheEngine(
                f"a {config.model_type} model takes no position_ids, or has layers that are not attention"
            )
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.additive = config._attn_implementation != "sdpa"
        self.model = model

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, real: torch.Tensor
    ) -> torch.Tensor:
        """Tokens and positions are [batch, n], their slots [n], and `real` is [batch, all slots]."""
        every, own = torch.arange(real.shape[1], device=slots.device), slots[:, None]
        # Padding attends to itself, since a softmax over nothing is not a number.
        seen = (real[:, None, None, :] & (every <= own)) | (every == own)
        masks = {"full_attention": seen}
        if self.window:
            masks["sliding_attention"] = seen & (every > own - self.window)
        if self.additive:
            dtype = self.model.dtype
            masks = {
                kind: torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype) for kind, mask in masks.items()
            }
        kinds = self.kinds or {"sliding_attention" if self.window else "full_attention"}
        output = self.model(
            input_ids=tokens,
            attention_mask=masks if len(kinds) > 1 else masks[min(kinds)],
            position_ids=positions,
            past_key_values=_cache(slots, real.shape[1]),
            use_cache=True,
            return_dict=True,
            **self.options,
        )
        return output.logits[:, -1]


def _cache(slots: torch.Tensor, length: int) -> Any:
    class Written(import_transformers().DynamicCache):  # type: ignore[misc]
        def update(
            self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
        ) -> tuple[torch.Tensor, ...]:
            return tuple(
                x.new_zeros(*x.shape[:2], length, x.shape[3]).index_copy(2, slots, x) for x in (keys, values)
            )

    return Written()


def generate(
    model: Any,
    begin: Begin,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None,
    limit: int | None,
    streamer: Any = None,
    **options: Any,
) -> torch.Tensor:
    """transformers reads the options and makes the logits processors and stopping criteria; we loop."""
    transformers = import_transformers()
    _check_prompt(model, input_ids, attention_mask)
    tokenizer, stops = options.pop("tokenizer", None), options.pop("stop_strings", None)
    if stops is not None:
        if tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer. Give tokenizer= too.")
        criteria = [
            *(options.get("stopping_criteria") or ()),
            transformers.StopStringCriteria(tokenizer, stops),
        ]
        options["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
    if unknown := [
        key for key in options if key not in _PASSED_ON and not hasattr(model.generation_config, key)
    ]:
        if set(unknown) <= {*inspect.signature(model.forward).parameters, "assistant_model"}:
            raise NotForTheEngine(f"{unknown[0]} is given")
        raise TypeError(f"generate takes the options of transformers' GenerationConfig, not {unknown[0]}.")

    def loop(
        _: Any,
        tokens: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> torch.Tensor:
        config = generation_config
        if (config.num_beams or 1) > 1 or config.return_dict_in_generate:
            raise NotForTheEngine("beams, or more than the tokens, are asked for")
        prompt, new = tokens.shape[1], config.max_length - tokens.shape[1]
        check_length(model, prompt + new, limit, f"The prompt's {prompt} tokens and {new} new ones")
        mask = inputs.get("attention_mask")
        greedy = not config.do_sample and not logits_processor
        advance = begin(torch.ones_like(tokens) if mask is None else mask, new, greedy)
        pads = config._eos_token_tensor is not None and len(tokens) > 1
        done = torch.zeros(len(tokens), dtype=torch.bool)
        fresh = tokens
        if streamer is not None:
            streamer.put(tokens)
        while not done.all():
            chosen = advance(fresh)
            if not greedy:
                scores = logits_processor(tokens, chosen.float())
                chosen = (
                    torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
                )
            if pads:
                chosen = torch.where(done, config._pad_token_tensor, chosen)
            fresh = chosen[:, None]
            tokens = torch.cat([tokens, fresh], dim=1)
            if streamer is not None:
                streamer.put(chosen)
            done |= stopping_criteria(tokens, None)
        return tokens

    if attention_mask is not None:
        options["attention_mask"] = attention_mask.cpu()
    try:
        with warnings.catch_warnings():  # The model itself never runs, so its device does not matter.
            warnings.filterwarnings("ignore", message=".*on a device type different than your model's device")
            return model.generate(input_ids.cpu().long(), custom_generate=loop, **options).to(
                input_ids.device
            )
    except NotForTheEngine:
        streamer = None
        raise
    finally:
        if streamer is not None:  # Also on failure, or a thread that reads the stream would wait for ever.
            streamer.end()


def check_length(model: Any, length: int, limit: int | None, subject: str) -> None:
    limits = {"the model's context": context_length(model.config), "this program's max_length": limit}
    for what, most in limits.items():
        if most and length > most:
            raise ValueError(
                f"{subject} are too long for {what} of {most}. "
                "Shorten the prompt, or ask for fewer new tokens."
            )


def can_generate(model: Any) -> bool:
    try:
        DecodingStep(model)
    except (TypeError, Error):
        return False
    return True


def _check_prompt(model: Any, input_ids: Any, mask: Any) -> None:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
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
