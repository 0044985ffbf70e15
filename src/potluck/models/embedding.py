"""Models that turn a text into a vector: those of sentence-transformers, and plain encoders."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.models.pretrained import (
    HUB_NAME,
    context_length,
    forget_code,
    import_transformers,
    load_tokenizer,
    opening,
)

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken", "max_tokens": "max"}


class Pooling(NamedTuple):
    mode: str
    longest: int | None  # The most tokens that the model was made for, if its files say.


class Embedder(torch.nn.Module):
    """Rows that are padded on the right go in, and a unit vector for each comes out."""

    def __init__(self, model: Any, mode: str, longest: int) -> None:
        super().__init__()
        self.model, self.mode, self.longest = model, mode, longest

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        real = mask[..., None]
        if self.mode == "cls":
            pooled = states[:, 0]
        elif self.mode == "max":
            pooled = states.masked_fill(real == 0, -torch.inf).amax(1)
        elif self.mode == "lasttoken":
            pooled = (states * (real * real.cumsum(1) == real.sum(1, keepdim=True))).sum(1)
        else:
            pooled = (states * real).sum(1)  # It has the mean's direction.
        return torch.nn.functional.normalize(pooled, dim=-1)


def pooling_of(name: str) -> Pooling | None:
    """None unless this names an embedding model."""
    path = Path(name)
    if not (path.is_dir() or (HUB_NAME.fullmatch(name) and not path.exists() and path.suffix != ".gguf")):
        return None
    with opening("model", name):
        if (modules := _file(name, "modules.json")) is None:
            classes = (_file(name, "config.json") or {}).get("architectures") or [""]
            masked = (
                import_transformers().models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()
            )
            encoders = {*masked, *(each.replace("ForMaskedLM", "Model") for each in masked)}
            plain = classes[0] in encoders and classes[0].endswith(("Model", "ForMaskedLM"))
            return Pooling("mean", None) if plain else None
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise Error(f"{name} has a {others[0]} module. Choose a model that only pools and normalizes.")
        settings = _file(name, f"{paths['Pooling']}/config.json")
        mode = settings.get("pooling_mode") or "+".join(
            _MODES.get(key.removeprefix("pooling_mode_"), key)
            for key, on in settings.items()
            if key.startswith("pooling_mode_") and on
        )
        if mode not in _MODES.values():
            raise Error(f"{name} pools by {mode}. Choose a model that pools by {', '.join(_MODES.values())}.")
        return Pooling(mode, (_file(name, "sentence_bert_config.json") or {}).get("max_seq_length"))


def load_embedder(name: str, pooling: Pooling, dtype: torch.dtype | None) -> tuple[Embedder, Any]:
    """With the tokenizer."""
    transformers, tokenizer = import_transformers(), load_tokenizer(name)
    with opening("model", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        forget_code(config)
        config.use_cache = False
        model = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=dtype or "auto", trust_remote_code=False, weights_only=True
        )
    limits = (pooling.longest, context_length(config), tokenizer.model_max_length)
    return Embedder(model, pooling.mode, min(filter(None, limits))).eval(), tokenizer


def _file(name: str, path: str) -> Any:
    """One of the model's JSON files, or None if it lacks that."""
    from transformers.utils.hub import cached_file

    found = cached_file(
        name, path, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return found and json.loads(Path(found).read_bytes())
