"""Calls of the loss that are no part of training, and so must leave the model as they found it."""

import math
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from potluck import torch_private
from potluck.data.store import IGNORED
from potluck.training.models import evaluating
from potluck.training.randomness import preserved_randomness
from potluck.training.replicas.buffer_copies import BufferCopies
from potluck.weights.quantized import QuantizedTensor

_TOKENS = 16
_NESTING = 3  # As deep as a module's dict of lists.
_SETTERS = {"__set__", "__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))}


class Trial(TorchFunctionMode):
    """Watches eager calls of the loss. One that goes on for over `seconds` raises TimeoutError."""

    def __init__(self, model: nn.Module, seconds: float = math.inf) -> None:
        super().__init__()
        self._model, self._seconds, self._deadline = model, seconds, math.inf
        self.dtypes = {parameter.dtype for parameter in model.parameters()}  # and all that have occurred
        self.largest = 0  # bytes of the largest tensor that the latest call made
        self._unwritten: dict[int, list[Tensor]] = {}  # the model's tensors, by the address of their memory
        self._written: list[tuple[Tensor, Tensor, Tensor]] = []  # each with its former memory and values

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        """An `undone` call in eval mode, or else with the model's forward pass in `training` mode.

        `loss_fn` finds `model.training` false either way, so it can skip its logging.
        """
        with self.undone(), nullcontext() if training else evaluating(self._model):
            if training:
                _train_only_inside(self._model)
            yield

    @contextmanager
    def undone(self) -> Iterator[None]:
        """One call, without gradients. Afterwards the modules' attributes and tensors are put back.

        BatchNorm is in eval mode, since the workers share it by other means.
        """
        model, self.largest = self._model, 0
        with ExitStack() as stack:
            stack.enter_context(preserved_randomness(next(model.parameters()).device))
            stack.callback(note_attributes(model))
            stack.enter_context(self._tensors_kept())
            stack.enter_context(torch.no_grad())
            for module in model.modules():
                if isinstance(module, torch_private.BatchNorm):
                    module.training = False
            stack.enter_context(warnings.catch_warnings())  # Checkpointed layers would miss their gradients.
            warnings.filterwarnings("ignore", module="torch.utils.checkpoint")
            # Compiling for these few calls would take long. The stance is the whole process's.
            if torch_private.DYNAMO in sys.modules and threading.current_thread() is threading.main_thread():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._deadline = time.monotonic() + self._seconds
            stack.enter_context(self)
            yield

    @contextmanager
    def _tensors_kept(self) -> Iterator[None]:
        """A weight is copied only just before it is written. Fused kernels write buffers unseen."""
        model, self._unwritten, self._written = self._model, {}, []
        loose = [value for module in model.modules() for value in vars(module).values()]
        for tensor in filter(torch.is_tensor, (*model.parameters(), *model.buffers(), *loose)):
            if address := _address(tensor):
                self._unwritten.setdefault(address, []).append(tensor)
        buffers = BufferCopies(model)
        buffers.take()
        try:
            yield
        finally:
            for tensor, memory, values in self._written:
                tensor.data = memory.copy_(values)
            buffers.restore()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for target in _targets(getattr(func, "__name__", ""), args, kwargs):
            for tensor in self._unwritten.pop(_address(target), ()):
                self._written.append((tensor, tensor.data, tensor.data.clone()))
        output = func(*args, **kwargs)
        if isinstance(output, Tensor):
            self.dtypes.add(output.dtype)
            self.largest = max(self.largest, output.numel() * output.element_size())
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"it takes the CPU over {self._seconds:g} s")
        return output


def few_tokens(batch: Any) -> Any:
    """Rows of tokens, from just before the first label. Any other batch stays as it is."""
    rows = list(batch.values()) if isinstance(batch, Mapping) else []
    if not rows or not all(torch.is_tensor(x) and x.dim() == 2 and not x.is_floating_point() for x in rows):
        return batch
    if len({x.shape for x in rows}) > 1:
        return batch
    first = int(torch.stack([(x.long() != IGNORED).any(0) for x in rows]).all(0).int().argmax())
    start = max(0, min(first - 1, rows[0].shape[1] - _TOKENS))
    return {key: value[:, start : start + _TOKENS].contiguous() for key, value in batch.items()}


def _targets(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What a call of one of torch's functions writes to."""
    if name in _SETTERS or (name.endswith("_") and not name.endswith("__")):
        target = args[0] if args else kwargs.get("tensor")
    elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
        target = args[1]
    else:
        target = kwargs.get("out")
    return list(filter(torch.is_tensor, target if isinstance(target, list | tuple) else [target]))


def _address(tensor: Tensor) -> int:
    if isinstance(tensor, QuantizedTensor):  # Nothing can write to it.
        return 0
    with suppress(RuntimeError):  # A sparse tensor, or one inside vmap, has no memory of its own.
        return torch_private.storage_address(tensor)
    return 0


def note_attributes(model: nn.Module) -> Callable[[], None]:
    """What it returns puts back each module's attributes, and what its containers hold, such as hooks."""
    level: list[Any] = [vars(module) for module in model.modules()]
    kept: list[tuple[Any, list[Any]]] = []
    for _ in range(_NESTING):
        found = [(each, _contents(each)) for each in level]
        level = [x for _, contents in found for x in contents if isinstance(x, list | dict | set | deque)]
        kept += found

    def restore() -> None:
        for container, contents in kept:
            if list(map(id, _contents(container))) == list(map(id, contents)):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
            else:
                (container.update if isinstance(container, set) else container.extend)(contents)

    return restore


def _contents(container: Any) -> list[Any]:
    """A dict gives its keys and values in turn."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else [*container]


def _train_only_inside(model: nn.Module) -> None:
    inside, model.training = model.training, False
    model.register_forward_pre_hook(lambda *_: setattr(model, "training", inside), prepend=True)
    model.register_forward_hook(lambda *_: setattr(model, "training", False))
