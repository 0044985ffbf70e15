"""Trace a model's forward pass in eval mode, and leave the model as it was."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.failures import Wording
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.tape import Tape, Untraceable
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value, aten
from potluck.weights.sources import Sources

_ADVICE = 'torch.compile(model, backend="potluck", options={"devices": ...}) runs such code between graphs.'


class Signature(NamedTuple):
    """The graph's inputs are the arguments' tensors, then `buffers`. Its first outputs fill `result`."""

    result: TreeSpec
    buffers: tuple[Tensor, ...]  # The model's own tensors that a call changes.
    changed: tuple[int, ...]  # The inputs whose new contents are the last outputs.


@dataclass(frozen=True, eq=False)
class Forward:
    """`model(*args, **kwargs)`, with its weights and floating-point inputs cast to `dtype`."""

    model: Callable[..., Any]
    sources: Sources
    dtype: torch.dtype | None = None
    wording = Wording(
        "The model", _ADVICE, f"Check that the model itself takes these inputs. If it does, {_ADVICE}"
    )

    def trace(
        self, shapes: Shapes, spec: TreeSpec, inputs: Sequence[Value], like: Sequence[Tensor]
    ) -> tuple[Graph, Signature]:
        try:
            return self._trace(shapes, spec, inputs, like, autograd=False)
        except _UsesAutograd:
            return self._trace(shapes, spec, inputs, like, autograd=True)

    def _trace(
        self, shapes: Shapes, spec: TreeSpec, inputs: Sequence[Value], like: Sequence[Tensor], autograd: bool
    ) -> tuple[Graph, Signature]:
        """Without autograd, operations such as `linear` and attention reach the tape whole."""
        owner = getattr(self.model, "__self__", self.model)
        root = owner if isinstance(owner, nn.Module) else nn.Module()
        home = next((tensor.device for tensor in (*root.parameters(), *root.buffers())), None)
        inputs = [replace(value, dtype=self._cast(value.dtype)) for value in inputs]
        weights: dict[int, Weight] = {}
        tape = (Tape if autograd else _ForwardTape)(shapes, weights, self.sources, constants_have_values=True)
        tape.substitutes = {aten.dropout.default: _dropout}
        # Libraries have paths for `torch.export` that avoid what no graph can hold.
        with (
            torch_private.compiler_flag("exporting"),
            Effects(root).undone(),
            _naming_modules(root, tape.modules),
        ):
            originals = self._stand_in(root, shapes, weights)
            effects = Effects(root)
            fakes = [
                tape.input(value, _real(home or t.device)) for value, t in zip(inputs, like, strict=True)
            ]
            whole = contextlib.nullcontext() if autograd else torch_private.below_autograd()
            with torch.no_grad(), whole, shapes.mode, tape:
                args, kwargs = spec.fill(fakes)
                returned, result = flatten(self.model(*args, **kwargs))
                outputs = [tape.value(tensor) for tensor in returned]
                written = {i: tape.contents(fake) for i, fake in enumerate(fakes) if tape.was_written(fake)}
                buffers = dict(effects.changed(tape, inputs=fakes))
                for name in effects.carried(tape):
                    warnings.warn(
                        f"The model changes {name} in every call, but a program starts each call from what "
                        "that held when it was captured. If results depend on it, make it a buffer.",
                        stacklevel=1,
                    )
        if any(isinstance(x, torch.Generator) for op in tape.ops for x in op.kwargs.values()):
            raise Untraceable("it draws from a generator of its own, which a graph would not seed again")
        # A buffer that changes travels with each call, as an input does.
        for buffer, new in buffers.items():
            written[len(inputs)] = new
            inputs.append(tape.as_input(buffer))
        graph = Graph(tuple(inputs), tape.weights, tuple(tape.ops), (*outputs, *written.values()))
        return graph, Signature(result, tuple(originals[id(buffer)] for buffer in buffers), tuple(written))

    def _cast(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype if self.dtype and dtype.is_floating_point else dtype

    def _stand_in(self, root: nn.Module, shapes: Shapes, weights: dict[int, Weight]) -> dict[int, Tensor]:
        """Put fakes in the place of tensors that are on the meta device or to be cast, and fill `weights`.

        Gives the model's own tensor for the id of each that it now holds.
        """
        current: dict[int, Any] = {}
        originals: dict[int, Tensor] = {}
        for prefix, module in root.named_modules():
            module.training = False
            for table in (torch_private.own_parameters(module), torch_private.own_buffers(module)):
                for name, tensor in table.items():
                    if tensor is None:
                        continue
                    if id(tensor) not in current:
                        # As in transformers, tables that a model computes for itself keep their precision.
                        exact = name in torch_private.unsaved_buffers(module) and "inv_freq" in name
                        dtype, held = tensor.dtype if exact else self._cast(tensor.dtype), tensor
                        if tensor.is_meta or dtype != tensor.dtype:
                            held = shapes.empty(tensor.shape, dtype, _real(tensor.device))
                            if isinstance(tensor, nn.Parameter):
                                held = nn.Parameter(held, tensor.requires_grad)
                        source = self.sources.of(f"{prefix}.{name}".removeprefix("."), tensor)
                        weights[id(held)] = Weight(source, tuple(tensor.shape), dtype)
                        current[id(tensor)], originals[id(held)] = held, tensor
                    table[name] = current[id(tensor)]
        return originals


class _UsesAutograd(BaseException):
    """The model turns gradients on, as one that computes forces from an energy does."""


class _ForwardTape(Tape):
    def __torch_dispatch__(self, *call: Any, **options: Any) -> Any:
        if torch.is_grad_enabled():
            raise _UsesAutograd
        return super().__torch_dispatch__(*call, **options)


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """Real dropout that is off gives its input, so that a later write reaches that. The fake one copies."""
    return NotImplemented if train and p else x


def _real(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device


@contextlib.contextmanager
def _naming_modules(root: nn.Module, running: list[str]) -> Iterator[None]:
    """Keep the names of the submodules that are running in a list, for `placement`."""
    names = {module: name for name, module in root.named_modules()}

    def enter(module: nn.Module, _: Any) -> None:
        running.append(names.get(module, running[-1]))

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as stack:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
        yield
