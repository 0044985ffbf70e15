"""Show a model's growing cache to its forward pass as one of fixed length, so that steps have one shape.

`generate` keeps the `DynamicCache` that it made, and may reorder, crop or return it. For the length of a
forward pass, that cache's layers are replaced by ones with spare slots. The devices keep their own copy of
those slots, so only the new rows travel, until `generate` replaces a tensor.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from potluck.models.pretrained import context_length, has_window, import_transformers

_FEWEST_SLOTS = 128


class FixedCaches:
    """The slots of the caches of one call of `generate`."""

    def __init__(self) -> None:
        # By the id of a tensor that a cache was given: that tensor, and the slots that it is a view of.
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def shown(self, model: Any, inputs: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[Tensor]]]:
        """The inputs for a forward pass, and those of their tensors that may stay on the devices.

        The pass must leave in each layer only its new keys and values.
        """
        cache: Any = inputs.get("cache", inputs.get("past_key_values"))
        own = getattr(cache, "self_attention_cache", cache)
        cross = getattr(getattr(cache, "cross_attention_cache", None), "layers", ())
        resident = [x for layer in cross for x in (layer.keys, layer.values) if x is not None]
        prefix = "" if own is cache else "decoder_"
        tokens, mask = inputs.get(f"{prefix}input_ids"), inputs.get(f"{prefix}attention_mask")
        if inputs.get("output_attentions") or tokens is None or not _can_be_fixed(model, own):
            yield inputs, resident
            return
        layers, old = own.layers, own.get_seq_length()
        length = old + tokens.shape[-1]
        if mask is None and not prefix:
            mask = tokens.new_ones(len(tokens), length)
        if mask is not None and getattr(mask, "shape", None) != (len(tokens), length):
            yield inputs, resident
            return
        capacity = max(_FEWEST_SLOTS, 1 << (length - 1).bit_length())
        capacity = max(length, min(capacity, context_length(model.config) or capacity))
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, capacity - length))
            inputs = inputs | {f"{prefix}attention_mask": mask}
        slots = [[self._widened(x, old, capacity) for x in (layer.keys, layer.values)] for layer in layers]
        filled = torch.tensor(old, device=tokens.device)
        own.layers = fixed = [_fixed_layer()(*pair, filled) for pair in slots]
        try:
            yield inputs, [*resident, *(x for pair in slots for x in pair)]
        finally:
            own.layers = layers
        self._slots = {}
        for layer, written, pair in zip(layers, fixed, slots, strict=True):
            first = max(0, length - layer.sliding_window + 1) if layer.is_sliding else 0
            for name, whole in zip(("keys", "values"), pair, strict=True):
                whole[:, :, old:length] = getattr(written, name)
                setattr(layer, name, view := whole[:, :, first:length])
                self._slots[id(view)] = view, whole
            if layer.is_sliding:
                layer.cumulative_length = length

    def _widened(self, tensor: Tensor, end: int, capacity: int) -> Tensor:
        """Slots in which the tensor's rows come just before `end`. A sliding layer has lost the first."""
        _, whole = self._slots.get(id(tensor), (None, None))
        if whole is None or whole.shape[2] != capacity:
            whole = torch.nn.functional.pad(tensor, (0, 0, end - tensor.shape[2], capacity - end))
        return whole


def _can_be_fixed(model: Any, cache: Any) -> bool:
    """A model declares that it takes a cache of fixed length. One that does not may silently go wrong."""
    kinds = import_transformers().cache_utils
    if type(cache) is not kinds.DynamicCache or not getattr(model, "_can_compile_fullgraph", False):
        return False
    # A sliding layer forgets its first keys, so the model's mask must hide their slots.
    known = (kinds.DynamicLayer, *[kinds.DynamicSlidingWindowLayer] * has_window(model.config))
    return bool(cache.layers) and all(
        type(layer) in known
        and not getattr(layer, "record_past", False)
        and layer.get_seq_length() == cache.get_seq_length() > 0
        and layer.keys.ndim == layer.values.ndim == 4
        for layer in cache.layers
    )


@functools.cache
def _fixed_layer() -> Any:
    class FixedLayer(import_transformers().StaticLayer):  # type: ignore[misc]
        """Unlike its base, it writes to none of the tensors that it was given."""

        def __init__(self, keys: Tensor, values: Tensor, filled: Tensor) -> None:
            self.keys, self.values, self.cumulative_length = keys, values, filled
            self.is_initialized = True

        @property
        def max_cache_len(self) -> int:
            return self.keys.shape[2]

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            slots = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
            self.cumulative_length = self.cumulative_length + keys.shape[2]
            self.keys = self.keys.index_copy(2, slots, keys.to(self.keys.dtype))
            self.values = self.values.index_copy(2, slots, values.to(self.values.dtype))
            return self.keys, self.values

    return FixedLayer
