"""What a model computes, beyond the shapes of its tensors, for the handshake to compare."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

# Settings that leave a trained model's outputs as they are, or that its tensors' shapes imply.
_IGNORED = re.compile(
    r"_.*|.*(drop|dtype|label).*|.*_(version|features|token_id|path|dir|implementation)"
    r"|output_(attentions|hidden_states)|return_dict|architectures|auto_map"
    r"|training|inplace|momentum|use_cache|gradient_checkpointing|initializer_range|task_specific_params"
)
_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu"}
_ACTIVATIONS |= {"tanh", "hardtanh", "sigmoid", "hardsigmoid", "hardswish", "softplus", "softsign"}


def layers(model: nn.Module) -> dict[str, str]:
    """Each module's class."""
    return {name or "the top module": type(module).__name__ for name, module in model.named_modules()}


def layer_settings(model: nn.Module) -> dict[str, str]:
    """Such as a slope, a stride or a number of heads. Which ones exist varies with the libraries' releases.

    >>> layer_settings(nn.Sequential(nn.LeakyReLU(0.2), nn.Dropout(0.5)))
    {'0.negative_slope': '0.2'}
    """
    found = {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.named_modules()
        for key, value in _settings(module)
        if not _IGNORED.fullmatch(key)
    }
    if hasattr(config := getattr(model, "config", None), "to_dict"):
        found |= _flattened("config", config.to_dict())  # type: ignore[union-attr]
    return {
        key: json.dumps(value, sort_keys=True, default=lambda odd: type(odd).__name__)
        for key, value in found.items()
    }


def _settings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Only torch's layers are known to hold nothing but settings. Another may count calls, or name a path."""
    package = type(module).__module__.partition(".")[0]
    for key, value in vars(module).items():
        if inspect.isfunction(value) or inspect.isbuiltin(value):  # Such as activation=F.gelu.
            if not hasattr(type(module), key):  # Else a hook has wrapped a method.
                yield key, value.__name__
        elif package == "torch" and isinstance(value, int | float | str | tuple):
            if "Dropout" not in type(module).__name__:
                yield key, value
        elif package == "peft" and key == "scaling":
            yield key, value
    if package in ("torch", "transformers", "peft"):
        return
    if type(module).extra_repr.__module__ == type(module).__module__:
        yield "extra_repr", module.extra_repr()
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code and (called := _ACTIVATIONS.intersection(code.co_names) - set(dir(module))):
        yield "activations", sorted(called)


def _flattened(prefix: str, table: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if not _IGNORED.fullmatch(str(key)):
            yield from (
                _flattened(f"{prefix}.{key}", value)
                if isinstance(value, dict)
                else [(f"{prefix}.{key}", value)]
            )
