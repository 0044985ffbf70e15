"""A model as its configuration and a way to read each tensor, so that one at a time is in memory."""

import copy
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from potluck.errors import Error
from potluck.models.adapters.merging import merged_tensors
from potluck.models.meta import meta_model, model_names, weights_folder
from potluck.models.pretrained import import_transformers, load_config, load_model
from potluck.waiting import waits_shown_by
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.sources import Reader, stored_tensors

# What checkpoints call the matrices of each expert, which a model stacks.
_EXPERTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}


class LazyTensor(NamedTuple):
    type: str | None  # The key of FORMATS or FLOATS to keep it in, if one fits.
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    flipped: bool = False  # Whether it is to be quantized along its last axis but one.
    merged: bool = False  # Whether an adapter has changed it.


class Contents(NamedTuple):
    config: Any
    generation_config: Any
    tensors: Mapping[str, LazyTensor]  # A tied one is here once.
    fits_fp16: bool = True

    @property
    def is_quantized(self) -> bool:
        return any(each.type in FORMATS for each in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """That of most of the numbers, or float32 for a quantized model."""
        sizes: Counter[Any] = Counter()
        for each in self.tensors.values():
            sizes[each.type] += math.prod(each.shape)
        dtype = FLOATS.get(sizes.most_common(1)[0][0], torch.float32)
        return (
            torch.float32 if self.is_quantized or (dtype == torch.float16 and not self.fits_fp16) else dtype
        )


def contents_of(model: Any) -> Contents:
    """Of a transformers causal language model, or of a peft model with its adapter merged."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    kinds, config = import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING, getattr(base, "config", None)
    if type(config) not in kinds or not isinstance(base, kinds[type(config)]):
        raise TypeError(
            f"The model must be a transformers causal language model, not a {type(base).__name__}."
        )
    named, tensors, seen = merged_tensors(model), {}, set()
    for name, (tensor, merge) in named.items():
        if tensor.is_meta:
            raise Error(
                f"{name} is on the meta device, so it has no numbers. Open the model with potluck.load."
            )
        kind = _type_of(tensor)
        if merge:  # Rounding to few bits again would lose much of the adapter's change.
            kind = "Q8_0" if kind in FORMATS else kind
            tensors[name] = LazyTensor(kind, tuple(tensor.shape), merge, merged=True)
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = LazyTensor(kind, tuple(tensor.shape), tensor.detach)
    config = copy.deepcopy(base.config)
    for each in (config, config.get_text_config()):  # An adapter on one of two tied tensors parts them.
        each.tie_word_embeddings = len(tensors) < len(named)
    return Contents(config, base.generation_config, tensors)


def pretrained_contents(name: str) -> Contents:
    """Of a Hugging Face folder or name. transformers opens those whose tensors need more than stacking."""
    load_config(name)  # Refuses a model with an encoder.
    model, folder = meta_model(name), weights_folder(name)
    stored = stored_tensors(folder) if folder else {}
    found = {own: stored[key] for own, key in model_names(model, stored).items()} | stored
    tensors, seen = {}, set()
    for own, tensor in model.state_dict(keep_vars=True).items():
        shape, read = found.get(own) or _stacked_experts(own, len(tensor) if tensor.ndim else 0, found)
        if id(tensor) in seen and read is None:
            continue
        if id(tensor) in seen or shape != tensor.shape or read is None:
            return contents_of(load_model(name, dtype="auto"))
        seen.add(id(tensor))
        tensors[own] = LazyTensor(_type_of(tensor), shape, read)
    return Contents(model.config, model.generation_config, tensors)


def unread_contents(model: Any) -> Contents:
    """Of a model on the meta device."""
    unique = {id(each): (name, each) for name, each in reversed(model.state_dict(keep_vars=True).items())}
    tensors = {
        name: LazyTensor(_type_of(each), tuple(each.shape), each.detach) for name, each in unique.values()
    }
    return Contents(model.config, model.generation_config, tensors)


def _stacked_experts(
    name: str, count: int, found: Mapping[str, tuple[tuple[int, ...], Reader]]
) -> tuple[tuple[int, ...], Reader | None]:
    module, _, own = name.rpartition(".")
    for spelling in _EXPERTS.get(own, ()):
        keys = [f"{module}.{expert}.{each}.weight" for expert in range(count) for each in spelling]
        if all(key in found for key in keys) and len({found[key][0] for key in keys}) == 1:
            rows, *columns = found[keys[0]][0]
            shape = (count, len(spelling) * rows, *columns)
            return shape, lambda: torch.cat([found[key][1]() for key in keys]).view(shape)  # noqa: B023
    return (), None


def _type_of(tensor: Tensor) -> str | None:
    if isinstance(tensor, QuantizedTensor):
        return tensor.format
    return next((name for name, dtype in FLOATS.items() if dtype == tensor.dtype), None)


def with_progress(tensors: Mapping[str, LazyTensor], what: str) -> Iterator[tuple[str, LazyTensor]]:
    """The items, with a bar on a terminal."""
    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    plain = re.sub(r"[\[\]]", "", "".join(filter(str.isprintable, what)))  # Brackets would be markup.
    task = bar.add_task(plain, total=sum(math.prod(each.shape) for each in tensors.values()))
    with waits_shown_by(lambda _: None), bar:
        for name, each in tensors.items():
            yield name, each
            bar.advance(task, math.prod(each.shape))
