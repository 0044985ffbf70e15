"""Whether a job trains an adapter, and which: a new one by its flags, or the one that --model names."""

import hashlib
from dataclasses import dataclass
from typing import Any

from potluck.errors import Error
from potluck.models.adapters.lora import adapted_layers, layers_named, short, with_lora
from potluck.models.loading import Source
from potluck.recipes.options import JobOptions, flag

_RANK = 16
_SETTINGS = ("lora_alpha", "lora_dropout", "lora_targets")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: list[str]

    def __str__(self) -> str:
        return f"LoRA of rank {self.rank} and alpha {self.alpha:g} on {', '.join(short(self.layers))}"


def identity(lora: Lora | None) -> dict[str, Any]:
    """What a resumed run must share with the run that it continues."""
    return {
        "--lora": lora and lora.rank,
        "--lora-alpha": lora and lora.alpha,
        "--lora-targets": lora and f"{','.join(short(lora.layers))} ({len(lora.layers)} layers)",
    }


def trains_adapter(source: Source, options: JobOptions) -> bool:
    if options.lora or source.adapter or source.is_quantized:
        return True
    for name in _SETTINGS:
        if getattr(options, name) is not None:
            raise ValueError(f"{flag(name)} is an adapter's, but all the weights would train. Add --lora 16.")
    if options.quantize:
        raise ValueError(f"--quantize {options.quantize} leaves the model unquantized. Give q4_k_m, say.")
    return False


def adapted(model: Any, source: Source, options: JobOptions) -> tuple[Any, Lora]:
    """The base's model under the adapter that is to be trained."""
    try:
        layers = layers_named(model, options.targets)
    except ValueError as error:
        raise ValueError(f"--lora-targets: {error}") from None
    if source.adapter is None:
        rank = options.lora or _RANK
        lora = Lora(rank, options.lora_alpha or 2.0 * rank, layers)
        settings = {"rank": rank, "alpha": lora.alpha, "dropout": options.lora_dropout or 0.0}
        return with_lora(model, layers, seed=options.seed, **settings), lora  # type: ignore[arg-type]
    dropout = {} if options.lora_dropout is None else {"lora_dropout": options.lora_dropout}
    model = source.adapted(model, **dropout)
    merge = f'To start a new adapter over it, first merge it with "potluck convert {source.adapter} DEST".'
    if (config := model.active_peft_config).peft_type != "LORA":
        raise Error(f"{source.adapter} is not a LoRA adapter, and only those can be trained on. {merge}")
    lora = Lora(config.r, float(config.lora_alpha), adapted_layers(model))
    layers = layers if options.targets else lora.layers
    asked = Lora(options.lora or lora.rank, options.lora_alpha or lora.alpha, layers)
    if asked != lora:
        raise ValueError(
            f"{source.adapter} is a {lora}, and training goes on with that, but the flags ask for a {asked}. "
            f"Leave out --lora, --lora-alpha and --lora-targets. {merge}"
        )
    return model, lora


def adapter_digest(source: Source) -> str:
    """Of the adapter that a job starts from, if there is one."""
    files = sorted(source.adapter.glob("adapter_model.*")) if source.adapter else []
    return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
