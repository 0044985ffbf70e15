"""Run a model's Python once, on fake tensors, and keep what it did to them as a graph.

What is traced is a `Subject`: a forward pass in `forward.py`, or a loss with its gradients in `gradients.py`.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from potluck import torch_private
from potluck.compiler.trace.failures import Wording, explained
from potluck.compiler.trace.patches import patched
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.graph import Graph, prune
from potluck.ir.ops import Value
from potluck.ir.symbols import Binding
from potluck.waiting import waiting_for

TRACING = threading.RLock()  # A trace changes torch's flags, and the model, while it runs.

Axes = Mapping[tuple[int, int], Hashable]  # By tensor and axis. Axes of one name share a symbol.


class Subject(Protocol):
    wording: Wording

    def trace(self, shapes: Shapes, spec: TreeSpec, inputs: Sequence[Value], like: Sequence[Tensor]) -> Any:
        """The graph for the arguments `spec.fill(inputs)`, and what the caller must know of its outputs."""


@dataclass(eq=False)
class Capture:
    """A graph whose sizes may be symbols, and the conditions under which it holds."""

    graph: Graph
    signature: Any  # From the subject.
    shapes: Shapes
    equalities: Mapping[Any, Any]  # These two are `shapes`' own, as they were when the trace ended.
    guards: Sequence[Any]
    compiled: dict[Hashable, Any] = field(default_factory=dict)  # What passes have made of the graph.

    @cached_property
    def typical(self) -> Binding:
        """Sizes for the passes to weigh their choices by. They are large, since memory matters most then."""
        return Binding({symbol: max(size, 1024) for symbol, size in self.shapes.examples.items()})

    def binding(self, sizes: Sequence[Sequence[int]]) -> Binding | None:
        """The symbols for inputs of these shapes, if the traced code would do the same with them."""
        symbols: dict[Any, int] = {}
        for value, shape in zip(self.graph.inputs, sizes, strict=False):
            for own, size in zip(value.shape, shape, strict=True):
                # torch takes for granted that a symbol is 2 or more.
                if own != size and (type(own) is int or size < 2 or symbols.setdefault(own, size) != size):
                    return None
        binding = Binding(symbols, varying=symbols)
        return binding if all(map(binding, self.guards)) else None


def capture(subject: Subject, spec: TreeSpec, tensors: Sequence[Tensor], varying: Axes) -> Capture:
    """Only the tensors' shapes, dtypes and devices matter. The axes in `varying` become symbols."""
    with waiting_for("tracing the model"), explained(subject.wording), tracing(), patched():
        shapes = Shapes()
        examples = {name: tensors[i].shape[axis] for (i, axis), name in varying.items()}
        symbols = {name: shapes.symbol(size) for name, size in examples.items()}
        inputs = [
            Value(
                "", tuple(symbols.get(varying.get((i, axis)), n) for axis, n in enumerate(t.shape)), t.dtype
            )
            for i, t in enumerate(tensors)
        ]
        graph, signature = subject.trace(shapes, spec, inputs, tensors)
    return Capture(prune(graph), signature, shapes, shapes.equalities, shapes.guards)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Keeps torch from the CPU's fused kernels, and tells libraries that tensors have no values."""
    mha = torch.backends.mha
    with TRACING, contextlib.ExitStack() as stack:
        stack.enter_context(torch_private.compiler_flag("compiling"))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        mha.set_fastpath_enabled(False)
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch_private.enable_python_dispatcher(),
        ):
            yield
