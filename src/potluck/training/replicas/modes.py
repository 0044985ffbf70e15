"""Eval mode for a model that is a mirror of a device's, where changing the mode may change the weights.

loralib's layers merge their adapters in `eval()` and take them out in `train()`, through `.data`.
"""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from potluck.training.models import evaluating
from potluck.training.parallel.data_writes import DataWrites
from potluck.weights.quantized import QuantizedTensor

_ONLY_FLAGS = ("torch.", "transformers.", "peft.")  # Their `train` and `eval` touch no tensor.


@contextlib.contextmanager
def evaluating_mirror(
    model: nn.Module, download: Callable[[], None], upload: Callable[[], None]
) -> Iterator[None]:
    """`download` makes the mirror current, and `upload` sends the tensors whose versions have risen."""
    methods = (method for module in model.modules() for method in (module.train, module.eval))
    if all(f"{getattr(method, '__module__', '')}.".startswith(_ONLY_FLAGS) for method in methods):
        with evaluating(model):
            yield
        return
    download()
    with contextlib.ExitStack() as stack:
        with _counting_writes(model):
            stack.enter_context(evaluating(model))
        upload()
        yield
        with _counting_writes(model):
            stack.close()
    upload()


@contextlib.contextmanager
def _counting_writes(model: nn.Module) -> Iterator[None]:
    tensors = (
        each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, QuantizedTensor)
    )
    with contextlib.closing(DataWrites(tensors)) as writes:
        writes.begin()
        yield
        writes.end()
