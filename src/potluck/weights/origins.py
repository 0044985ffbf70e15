"""Whether a weight is as it was read from a file, and so can be read from there again."""

from collections.abc import Iterable

from torch import Tensor

from potluck import torch_private
from potluck.weights.mappings import Mappings
from potluck.weights.quantized import QuantizedTensor

_MARK = "potluck_as_read"


def mark_as_read(weights: Iterable[Tensor]) -> None:
    """For weights that were cast or rearranged on their way from a file, which then does not map them."""
    for weight in (weight for weight in weights if not isinstance(weight, QuantizedTensor)):
        setattr(weight, _MARK, _state(weight))


def is_from_file(weight: Tensor, mappings: Mappings) -> bool:
    """A quantized weight always counts, since nothing can have written to it."""
    if isinstance(weight, QuantizedTensor) or getattr(weight, _MARK, None) == _state(weight):
        return True
    return mappings.find(weight) is not None


def _state(weight: Tensor) -> tuple[int, ...]:
    return 0 if weight.is_inference() else torch_private.version(weight), *weight.shape
