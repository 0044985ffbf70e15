"""Whether a model keeps the examples of a packed row apart. Its class does not tell, so it is tried.

transformers masks attention wherever `position_ids` start again, but only in the families that pass them to
its masks. A convolution or a recurrent state carries one example into the next, whatever the mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from potluck.data.samples import next_token_logits
from potluck.models.meta import rebuilt_buffers, skeleton
from potluck.models.pretrained import opening

_LENGTHS = (5, 1, 11)  # of the examples in the row that is tried
_TOLERANCE = 1e-4
# Settings by which attention depends on a token's place in its row, once the row is longer than they are.
# Falcon's `alibi`, true or false, rounds that place to 16 bits.
_BY_PLACE = ("attention_chunk_size", "floor_scale", "keep_window_size", "alibi")


def keeps_examples_apart(config: Any, width: int) -> bool:
    """Whether each example in a row of `width` tokens gets the logits that it gets alone.

    The trial is of the model's own code, with made-up weights: none is read, and its size hardly matters.
    """
    if any(0 < (getattr(config.get_text_config(), name, None) or 0) < width for name in _BY_PLACE):
        return False
    examples = torch.arange(3, 3 + sum(_LENGTHS))[None].split(_LENGTHS, dim=1)
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    try:
        with opening("model", config.model_type), torch.no_grad():
            weights = _MadeUpWeights(model := skeleton(config))
            with weights:
                alone = torch.cat([next_token_logits(model, each) for each in examples], dim=1)
                packed = next_token_logits(model, torch.cat(examples, dim=1), positions)
    except Exception:  # A model that takes no positions may raise anything.
        return False
    return bool((packed - alone).norm() < _TOLERANCE * alone.norm())


class _MadeUpWeights(TorchFunctionMode):
    """Gives a model on the meta device weights that are all views of one short vector.

    While it is entered, a product with such a matrix only shuffles and scales each token's own numbers.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if "experts" in "".join(name for name, _ in model.named_modules()):
            model.set_experts_implementation("eager")  # The others take all experts' weights at once.
        tensors = [*model.parameters(), *model.buffers()]
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(max(sum(each.shape) for each in tensors) + 1, generator=generator) / 2
        buffers = rebuilt_buffers(model)
        for module in model.modules():
            for name, each in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                made = buffers.get(id(each)) if each.is_meta else each
                if made is None:
                    made = self._pool.as_strided(each.shape, [1] * each.dim())
                    made = made if each.is_floating_point() else torch.ones_like(each, device="cpu")
                delattr(module, name)
                setattr(module, name, made)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.embedding:
            return args[1][args[0]]  # torch's own would first copy the whole table.
        if func is functional.linear and self._holds(args[1]):
            return self._product(args[0], len(args[1]))
        if func in (torch.matmul, Tensor.matmul, torch.addmm) and self._holds(args[-1]):
            return self._product(args[-2], args[-1].shape[1])
        return func(*args, **kwargs or {})

    def _holds(self, matrix: Tensor) -> bool:
        return matrix.dim() == 2 and matrix.untyped_storage().data_ptr() == self._pool.data_ptr()

    def _product(self, x: Tensor, outputs: int) -> Tensor:
        places = torch.arange(outputs)
        first, second = (x[..., (places * step + 1) % x.shape[-1]] for step in (1, 7))
        return first * self._pool[:outputs] + second * self._pool[1 : outputs + 1]
