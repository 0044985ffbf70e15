"""transformers models on the meta device: building one, and finding its weights without loading them."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from potluck import torch_private
from potluck.devices.generators import fork_rng
from potluck.models.pretrained import auto_class, import_transformers, load_config, opening


def meta_model(name: str, dtype: torch.dtype | None = None) -> Any:
    """A language model from its configuration alone. With no dtype it has its stored one."""
    config, transformers = load_config(name, encoder=True), import_transformers()
    with opening("model", name):
        model = skeleton(config, dtype or config.dtype or torch.float32)
    try:
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        model.generation_config = transformers.GenerationConfig.from_model_config(config)
    return model


def skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """In eval mode, with a copy of the configuration."""
    with torch.device("meta"):
        return (
            auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False).eval()
        )


def weights_folder(name: str) -> Path | None:
    """The folder with the model's safetensors, which are fetched if need be. None if it has none."""
    if Path(name).is_dir():
        return Path(name) if any(Path(name).glob("model*.safetensors")) else None
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    with opening("model", name):
        found = cached_file(name, "model.safetensors", _raise_exceptions_for_missing_entries=False)
        if found is None:
            found = cached_file(
                name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
            )
            if found is not None:
                get_checkpoint_shard_files(name, found)
    return None if found is None else Path(found).parent


def is_converted(model: Any) -> bool:
    """Whether transformers may make its tensors from others as it loads, as it stacks a mixture's experts."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    return not all(isinstance(rule, WeightRenaming) for rule in get_model_conversion_mapping(model))


def model_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """Map each of the model's tensor names to the stored one, which may be older or lack a prefix."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    own = model.state_dict()
    return {rename_source_key(key, renamings, [], model.base_model_prefix, own)[0]: key for key in stored}


def rebuilt_buffers(model: torch.nn.Module) -> dict[int, torch.Tensor]:
    """Meta buffers that no checkpoint holds, such as rotary frequencies, made as the model would make them.

    They are keyed by the id of the meta tensor. One that the model does not set is left out.
    """
    rebuilt: dict[int, torch.Tensor] = {}

    def visit(module: torch.nn.Module, initialise: Any) -> None:
        initialise = getattr(module, "_init_weights", initialise)
        unsaved = torch_private.unsaved_buffers(module)
        wanted = {n: b for n, b in torch_private.own_buffers(module).items() if n in unsaved}
        wanted = {name: buffer for name, buffer in wanted.items() if buffer is not None and buffer.is_meta}
        if wanted and initialise:
            # Fill with zeros, then with ones: a buffer that comes out the same both times was really set.
            first, second = (_initialised(module, wanted, filling, initialise) for filling in (0, 1))
            rebuilt.update({id(wanted[n]): first[n] for n in wanted if torch.equal(first[n], second[n])})
        for child in module.children():
            visit(child, initialise)

    visit(model, None)
    return rebuilt


def _initialised(
    module: torch.nn.Module, wanted: dict[str, Any], filling: int, initialise: Any
) -> dict[str, Any]:
    """The buffers of a copy of `module` after `initialise`, with the `wanted` ones filled beforehand."""
    twin = torch_private.copy_with_own_tensors(module)
    buffers = torch_private.own_buffers(twin)
    buffers |= {name: torch.full_like(buffer, filling, device="cpu") for name, buffer in wanted.items()}
    with torch.no_grad(), fork_rng():
        initialise(twin)
    return torch_private.own_buffers(twin)
