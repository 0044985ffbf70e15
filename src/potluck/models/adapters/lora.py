"""Give a language model a new LoRA adapter."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from potluck.devices.generators import fork_rng
from potluck.errors import Error
from potluck.models.pretrained import import_transformers
from potluck.waiting import waiting_for


def import_peft() -> Any:
    import_transformers()
    try:
        with waiting_for("loading peft"):
            import peft
    except ImportError:
        raise Error('Adapters need the peft package. Install potluck with its "text" extra.') from None
    return peft


def linear_layers(model: Any) -> list[str]:
    """Those of the part that reads text, without the output layer, and without routers."""
    from transformers.pytorch_utils import Conv1D

    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = {each for each in inside if isinstance(each, nn.Linear | Conv1D)}
    kept = {each for each in linear if "Router" not in type(each).__name__}
    return [name for name, module in model.named_modules() if module in kept]


def layers_named(model: Any, targets: Collection[str] | None) -> list[str]:
    """The layers whose names end in one of `targets`. None, as peft's "all-linear", means `linear_layers`."""
    usual = linear_layers(model)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    layers = usual + [name for name, module in model.named_modules() if module in ends]
    chosen = set()
    for target in targets or ["all-linear"]:
        if not (found := usual if target == "all-linear" else _matching(layers, [target])):
            raise ValueError(f"The model has no layer {target} to adapt. It has {', '.join(short(layers))}.")
        chosen.update(found)
    return sorted(chosen)


def short(layers: Collection[str]) -> list[str]:
    """The distinct last parts of layers' names, such as q_proj."""
    return sorted({name.rpartition(".")[2] for name in layers})


def with_lora(model: Any, layers: list[str], *, rank: int, alpha: float, dropout: float, seed: int) -> Any:
    """A peft model around `model`, whose own weights are frozen. It begins with the same outputs."""
    peft, modules = import_peft(), dict(model.named_modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=dropout,
        target_modules=short(layers) if sorted(_matching(modules, short(layers))) == layers else layers,
        fan_in_fan_out=any(type(modules[name]).__name__ == "Conv1D" for name in layers),
    )
    with fork_rng():
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, config).eval()


def adapted_layers(model: Any) -> list[str]:
    """Of a peft model, by the names that they have in its base."""
    modules = model.get_base_model().named_modules()
    return sorted(name for name, each in modules if hasattr(each, "base_layer"))


def _matching(names: Collection[str], targets: Collection[str]) -> list[str]:
    return [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
