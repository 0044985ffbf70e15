"""Compile a forward pass, or a step of generation, for a layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from potluck.compiler.compile import compile_graph, unchanged
from potluck.compiler.passes.caches import with_caches
from potluck.compiler.passes.masks import fixed_masks, without_plain_masks
from potluck.compiler.passes.resident import with_resident_inputs
from potluck.compiler.passes.simplify import simplify
from potluck.compiler.planning.layouts import BatchAxes, CompiledGraph, Layout
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes
from potluck.compiler.planning.schedule import DoesNotFit
from potluck.compiler.trace.capture import Capture, capture
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.forward import Forward, Signature
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.errors import CaptureError
from potluck.ir.graph import Graph, with_own_outputs
from potluck.ir.symbols import Binding
from potluck.weights.sources import Sources

# A step is traced as if for this many tokens and slots, so that the model takes its paths for long contexts,
# which are right for short ones too.
_MANY_TOKENS, _MANY_SLOTS = 2_000_003, 7_000_003


@dataclass(frozen=True)
class Compiler:
    """What a program's graphs have in common."""

    machine: Machine
    layout: Layout
    sources: Sources
    dtype: torch.dtype | None = None

    def call(
        self,
        captures: Captures,
        model: Callable[..., Any],
        spec: TreeSpec,
        tensors: Sequence[torch.Tensor],
        resident: tuple[int, ...] = (),
    ) -> tuple[Graph, Signature]:
        """`resident` has the positions of the tensors that stay on the devices between calls."""
        captured, binding = captures.find(None, Forward(model, self.sources, self.dtype), spec, tensors)
        if "masks" not in captured.compiled:
            captured.compiled["masks"] = fixed_masks(captured.graph)
        masks = captured.compiled["masks"]
        kinds = tuple(mask.kind(binding) for mask in masks)
        graph = compile_graph(
            captured,
            binding,
            self.machine,
            ("call", kinds, resident),
            first=lambda graph: without_plain_masks(graph, masks, kinds),
            before=lambda graph: with_resident_inputs(simplify(graph), resident),
            # Several devices mean that memory is short, so they hold only the part of a table that is read.
            sized=simplify if self.machine.asked > 1 else unchanged,
        )
        return graph, captured.signature

    def step(self, known: list[Capture], step: torch.nn.Module, batch: int, tokens: int, slots: int) -> Graph:
        """The graph of a `DecodingStep`, whose caches stay on the devices. `known` keeps its captures."""
        example = [(max(batch, 2), _MANY_TOKENS)] * 2 + [(_MANY_TOKENS,), (max(batch, 2), _MANY_SLOTS)]
        exact = [(batch, *shape[1:]) if len(shape) == 2 else shape for shape in example]
        captured = next(
            (each for each in known if each.binding(exact if _fixes_batch(each) else example)), None
        )
        if captured is None:
            captured = self._capture_step(step, example)
            if batch == 1 and _fixes_batch(captured):  # That capture holds only for the example's two rows.
                captured = self._capture_step(step, exact)
            known.append(captured)
        (rows, count), (_, length) = captured.graph.inputs[0].shape, captured.graph.inputs[3].shape
        symbols = {count: tokens, length: slots} | ({} if isinstance(rows, int) else {rows: batch})
        binding = Binding(symbols, varying=(rows, length))

        def prepare(graph: Graph) -> Graph:
            # Pins name the model's own submodules, not the step's.
            ops = tuple(replace(op, module=op.module.partition(".")[2]) for op in graph.ops)
            return with_caches(simplify(replace(graph, ops=ops)))

        return compile_graph(captured, binding, self.machine, "step", before=prepare, guarded=False)

    def _capture_step(self, step: torch.nn.Module, shapes: Sequence[tuple[int, ...]]) -> Capture:
        dtypes = (torch.int64, torch.int64, torch.int64, torch.bool)
        examples = tuple(
            torch.zeros((), dtype=dtype).expand(shape) for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        tensors, spec = flatten((examples, {}))
        varying = {
            (i, axis): size for i, shape in enumerate(shapes) for axis, size in enumerate(shape) if size > 1
        }
        captured = capture(Forward(step, self.sources, self.dtype), spec, tensors, varying)
        if captured.signature.changed:
            raise CaptureError("The model changes its own buffers in each step.")
        lengths = (*captured.graph.inputs[2].shape, captured.graph.inputs[3].shape[1])
        if any(captured.equalities[symbol] != symbol for symbol in lengths):
            raise CaptureError("The model turns a length into a Python number.")
        return captured

    def arrange(self, graph: Graph, axes: BatchAxes | None, homes: Homes) -> CompiledGraph:
        graph = with_own_outputs(graph)
        try:
            return self.layout.arrange(graph, axes, self.machine, homes)
        except DoesNotFit as error:
            error.plan = CompiledGraph(graph, error.schedule).describe(self.machine)
            error.add_note(error.plan.table())
            raise


def _fixes_batch(captured: Capture) -> bool:
    rows = captured.graph.inputs[0].shape[0]
    return isinstance(rows, int) or captured.equalities[rows] != rows
