"""Capture a function of a model and a batch, with its gradients, and fit the capture to other sizes."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel

from potluck.compiler.trace.draws import random_substitutes
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.export import ON_VALUES, TRACING, CaptureError, place_of, quietly
from potluck.compiler.trace.substitutes import SUBSTITUTES
from potluck.compiler.trace.tape import Tape
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.errors import Error
from potluck.ir.builder import Builder
from potluck.ir.graph import Graph, Weight, prune
from potluck.ir.ops import Value
from potluck.weights.sources import Sources

Function = Callable[[Any, Any], Sequence[Tensor]]

_ON_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_ELSEWHERE = 'Or train on "cpu" or "cuda:N", which capture nothing.'


@dataclass(frozen=True)
class Capture:
    """The graph's inputs are the batch's tensors, then a seed.

    Its first output is the function's results. Then come the gradients of the parameters that `reached`
    numbers, and the new contents of the weights in `changed`.
    """

    graph: Graph
    reached: tuple[int, ...]
    changed: tuple[Weight, ...]
    guards: tuple[Any, ...]  # What must hold of the symbols for the function to do the same.

    def fitted(self, shapes: Sequence[tuple[int, ...]]) -> Graph | None:
        """The graph for a batch of these shapes, if this capture holds for them."""
        sizes: dict[Any, Any] = {}
        for value, shape in zip(self.graph.inputs, shapes, strict=False):
            for own, size in zip(value.shape, shape, strict=True):
                # A trace takes for granted that a symbol is 2 or more.
                if own != size and (isinstance(own, int) or size < 2 or sizes.setdefault(own, size) != size):
                    return None
        sizes = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        if not all(guard.xreplace(sizes) for guard in self.guards):
            return None
        builder = Builder()
        known: dict[Any, Any] = {
            value: builder.weight(weight) for value, weight in self.graph.weights.items()
        }

        def fit(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [fit(each) for each in item]
            if isinstance(item, sympy.Basic) and item not in known:
                number = item.xreplace(sizes)
                known[item] = (
                    int(number) if number.is_Integer else float(number) if number.is_number else bool(number)
                )
            return known[item] if isinstance(item, Value | sympy.Basic) else item

        known |= {
            value: Value(value.name, tuple(fit(value.shape)), value.dtype) for value in self.graph.inputs
        }
        for op in self.graph.ops:
            results = [(tuple(fit(value.shape)), value.dtype) for value in op.outputs]
            options = {key: fit(item) for key, item in op.kwargs.items()}
            known.update(
                zip(op.outputs, builder.call(op.target, fit(op.args), options, results), strict=True)
            )
        return builder.graph(fit(self.graph.inputs), fit(self.graph.outputs))


def capture(
    function: Function,
    model: nn.Module,
    form: TreeSpec,
    tensors: Sequence[Tensor],
    varying: Mapping[tuple[int, int], Hashable],
    parameters: Sequence[Tensor],
    resident: Mapping[int, Weight],
    sources: Sources,
) -> Capture:
    """Capture `function(model, form.fill(tensors))`, and its first result's gradients for `parameters`.

    `varying` names, by tensor and axis, the sizes that become symbols. Those of one name share a symbol.
    `resident` has the weight of each of the model's tensors, by its id.
    """
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    fakes = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)
    symbols = {name: tensors[i].shape[axis] for (i, axis), name in varying.items()}
    symbols = {name: _symbol(shapes, f"size{i}", size) for i, (name, size) in enumerate(symbols.items())}
    sizes = [
        [symbols[varying[i, axis]] if (i, axis) in varying else n for axis, n in enumerate(tensor.shape)]
        for i, tensor in enumerate(tensors)
    ]
    effects = Effects(function, model)
    with TRACING, _explained(), _tracing(bool(parameters)), fakes:
        batch = [
            torch.empty(size, dtype=t.dtype, device="cpu") for size, t in zip(sizes, tensors, strict=True)
        ]
        seed = torch.empty((), dtype=torch.int64, device="cpu")
        tape = Tape(resident, sources, SUBSTITUTES | random_substitutes(seed))
        inputs = [tape.input(f"batch_{i}", fake) for i, fake in enumerate([*batch, seed])]
        with effects.watching(tape), tape:
            results = function(model, form.fill(batch))
            outputs = [tape.value(torch.stack([result.detach().reshape(()).float() for result in results]))]
            gradients: Sequence[Tensor | None] = ()
            if parameters and results[0].requires_grad:
                gradients = torch.autograd.grad(results[0], parameters, allow_unused=True)
            outputs += [tape.value(gradient) for gradient in gradients if gradient is not None]
            changed = {resident[id(old)]: tape.value(new) for old, new in effects.replaced(tape)}
    if effects.changed_numbers:
        warnings.warn(
            f"loss_fn or the model changes {effects.changed_numbers[0]} in every call, but a Vulkan device "
            "repeats what one call did. If the loss depends on that number, make it a buffer of the model.",
            stacklevel=2,
        )
    changed = {weight: value for weight, value in changed.items() if tape.weights.get(value) != weight}
    graph = Graph(tuple(inputs), tape.weights, tuple(tape.ops), (*outputs, *changed.values()))
    reached = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
    return Capture(prune(graph), reached, tuple(changed), tuple(guard.expr for guard in shapes.guards))


def _symbol(shapes: ShapeEnv, name: str, size: int) -> Any:
    from torch._dynamo.source import ConstantSource  # Seconds of imports, which static shapes never need.

    symbol = shapes.create_symbol(size, ConstantSource(name), dynamic_dim=DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size)


@contextlib.contextmanager
def _tracing(gradients: bool) -> Iterator[None]:
    """Keeps torch from the CPU's fused kernels, and tells libraries that tensors have no values."""
    flags = torch.compiler._is_compiling_flag, torch._C._get_mkldnn_enabled()
    torch.compiler._is_compiling_flag = True
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(gradients),
            torch.autocast("cpu", enabled=False),
            torch.autograd._force_original_view_tracking(True),  # Or writes to views go through as_strided.
            sdpa_kernel(SDPBackend.MATH),
            enable_python_dispatcher(),
        ):
            yield
    finally:
        torch.compiler._is_compiling_flag = flags[0]
        torch._C._set_mkldnn_enabled(flags[1])


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """A failure that the same code would not have on the CPU becomes an error that names the line."""
    try:
        with quietly():
            yield
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if isinstance(error, Error) or (
            isinstance(error, TypeError) and not ("Fake" in reason or "Sym" in reason)
        ):
            raise
        advice = "Change that line."
        if isinstance(error, _ON_VALUES) or "data-dependent" in reason or "tensor subclasses" in reason:
            reason = ON_VALUES
            advice = (
                "Keep counts as tensors, and use torch.where in the place of a branch or a boolean index."
            )
        frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
        place = place_of(frames)
        raise CaptureError(
            f"loss_fn cannot be captured{place}: {reason}. {advice if place else 'Change that.'} {_ELSEWHERE}"
        ) from error
