"""Open Hugging Face language models and tokenizers, without running any code that comes with them."""

import hashlib
import json
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from potluck.data.records import Chat
from potluck.data.tokenizers import PLAIN_CHAT_TEMPLATE, plain_chat
from potluck.errors import Error
from potluck.waiting import waiting_for
from potluck.weights.origins import mark_as_read

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def import_transformers() -> Any:
    try:
        with waiting_for("loading transformers"):
            import transformers
    except ImportError:
        raise Error(
            'Hugging Face models need the transformers package. Install potluck with its "text" extra.'
        ) from None
    return transformers


def register_unpickled_models() -> None:
    """Do what unpickling skips: a model's constructor registers which outputs its class can record.

    Without that a mixture of experts returns no router logits, and so has no balancing loss.
    """
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    registry = getattr(modeling, "_CAN_RECORD_REGISTRY", None)
    classes = [] if registry is None else [modeling.PreTrainedModel]
    for kind in classes:
        classes += kind.__subclasses__()
        dict.setdefault(modeling._CAN_RECORD_REGISTRY, str(kind), kind._can_record_outputs)


def load_config(name: str, *, encoder: bool = False) -> Any:
    """The configuration of a causal language model, given its folder or its name on the Hugging Face Hub.

    With `encoder`, a model that reads its prompt with an encoder, as T5 does, will do too.
    """
    path = Path(name)
    if path.is_dir():
        if not (path / "config.json").is_file():
            if (path / "adapter_config.json").is_file():  # `potluck.load` never comes here with one.
                raise Error(f'This takes a whole model. Make one with "potluck convert {name} FOLDER".')
            raise Error(f"{name} has no config.json. Give the folder that save_pretrained wrote.")
    elif path.suffix.lower() == ".gguf":  # `potluck.load` never comes here with one.
        raise Error(f'This takes a Hugging Face folder. Make one with "potluck convert {name} FOLDER".')
    elif path.exists():
        raise Error(f"{name} is a file. Give the model's folder, which holds config.json and the weights.")
    elif not HUB_NAME.fullmatch(name):
        raise Error(f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face Hub.")
    transformers = import_transformers()
    with opening("model", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        known = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if encoder else ()
    if type(config) not in known:
        raise Error(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "Choose one that predicts the next token, such as GPT-2, Llama or Qwen."
        )
    if getattr(config, "quantization_config", None):
        raise Error(
            f"{name} has quantized weights of a kind that potluck does not read. Give the model that it "
            "was made from, or a GGUF file of it."
        )
    forget_code(config)
    return config


def auto_class(config: Any) -> Any:
    """What builds the model of a configuration from `load_config`."""
    transformers = import_transformers()
    return (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )


def load_model(name: str, *, dtype: torch.dtype | str = torch.float32, encoder: bool = False) -> Any:
    """A causal language model on the CPU, in eval mode. `dtype="auto"` keeps the stored one."""
    config = load_config(name, encoder=encoder)
    with opening("model", name):
        model, report = auto_class(config).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise Error(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. "
            "Give a whole causal language model."
        )
    mark_as_read(model.parameters())
    return model


def load_tokenizer(name: str) -> Any:
    """The model's transformers tokenizer."""
    with opening("tokenizer of", name):
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Error(f"{name} has no tokenizer. Save one beside the model with tokenizer.save_pretrained.")
    tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer


def context_length(config: Any) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def has_window(config: Any) -> bool:
    """Whether the family has sliding windows, and this model uses one. Another family ignores the setting."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    window = text.sliding_window if hasattr(type(text), "sliding_window") else None
    return bool(window) and "sliding_attention" in kinds


def stop_also_at(model: Any, ends: Sequence[int]) -> None:
    """Generation stops at the tokens `ends`, as well as at those where it did."""
    own = model.generation_config.eos_token_id
    own = [own] if isinstance(own, int) else list(own or [])
    if missing := [token for token in dict.fromkeys(ends) if token not in own]:
        model.generation_config.eos_token_id = own + missing


def save_model(model: Any, folder: Path, ends: Sequence[int] = ()) -> None:
    stop_also_at(model, ends)
    model.generation_config = savable_generation_config(model.generation_config)
    with waiting_for("saving the model"), _quiet():
        model.save_pretrained(folder)


def savable_generation_config(settings: Any) -> Any:
    """transformers loads sampling settings that it then refuses to save, which would lose a trained model."""
    try:
        settings.validate(strict=True)
    except ValueError:
        kept = {key: getattr(settings, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        valid = {key: value for key, value in kept.items() if not isinstance(value, int) or value >= 0}
        return import_transformers().GenerationConfig(**valid)
    return settings


class PretrainedTokenizer:
    """A transformers tokenizer as a `Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def spell(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def render(self, chat: Chat, *, invite_reply: bool, **settings: Any) -> str:
        """`settings` are variables of the template, such as Qwen's `enable_thinking`."""
        if not self._tokenizer.chat_template:
            text = plain_chat(chat, self._tokenizer.eos_token or "", invite_reply=invite_reply)
            return self._start_text() + text
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=invite_reply,
                **settings,
            )
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the model's chat template refuses this chat: {error}") from None

    def end_of_turn(self) -> list[int]:
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            after = self.render(Chat(turns), invite_reply=False).rpartition("Hello")[2]
        except ValueError:
            return []
        added = {token for token, text in self._tokenizer.added_tokens_decoder.items() if str(text).strip()}
        return [token for token in self.encode([after])[0] if token in added][:1]

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        probe = self.encode(["The  Quick brown fox's 1234\n\tjumps, naïvely."])
        parts = [vocabulary, probe, self.start, self.end, self._tokenizer.chat_template]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def save(self, folder: Path, *, chat: bool) -> None:
        own = self._tokenizer.chat_template
        if chat and not own:
            self._tokenizer.chat_template = "{{ bos_token }}" * bool(self.start) + PLAIN_CHAT_TEMPLATE
        try:
            self._tokenizer.save_pretrained(folder)
        finally:
            self._tokenizer.chat_template = own

    def _start_text(self) -> str:
        return self._tokenizer.bos_token if self.start else ""


def forget_code(config: Any) -> None:
    """Remove the names of classes and of kernels on the Hub, which transformers would fetch and run."""
    vars(config).pop("auto_map", None)
    for key, value in vars(config).items():
        if re.fullmatch(r"_?(attn|experts)_implementation(_internal)?", key):
            vars(config)[key] = None
        elif hasattr(value, "sub_configs"):
            forget_code(value)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' warnings, and its progress bars unless they go to a terminal."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()


@contextmanager
def opening(what: str, name: str) -> Iterator[None]:
    """Turn whatever a transformers loader raises into an `Error` with a remedy."""
    try:
        with waiting_for(f"opening the {what} {name}"), _quiet():
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Loaders raise every kind of exception for a damaged or absent file.
        if "trust_remote_code" in str(error) or isinstance(error, pickle.UnpicklingError):
            raise Error(
                f"{name} needs code of its own to open, and potluck never runs a model's code. "
                "Choose a model that transformers supports by itself, with weights in safetensors."
            ) from None
        if refusal := _hub_refusal(error, name):
            raise Error(refusal) from error
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        remedy = "Check the folder's files" if Path(name).is_dir() else "Check the name and the connection"
        remedy = "Download or make it again" if Path(name).is_file() else remedy
        raise Error(f"Could not open the {what} {name}: {reason}. {remedy}.") from error


def _hub_refusal(error: BaseException | None, name: str) -> str | None:
    """What to do, if the Hub has refused this user. transformers wraps the Hub's own errors."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    log_in = 'log in with "hf auth login", or set HF_TOKEN'
    while error is not None:
        if isinstance(error, GatedRepoError):
            return f"{name} is a gated model. Ask for access on its Hugging Face page, then {log_in}."
        if isinstance(error, RepositoryNotFoundError):  # The Hub does not tell private from absent.
            return (
                f"Could not open the model {name}: it is neither a folder nor a public model on the Hub. "
                f"Check the name. If it is private, {log_in}."
            )
        error = error.__cause__
    return None
