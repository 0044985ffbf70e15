"""Compile a forward pass for a layout."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from potluck.compiler.compile import compile_graph, unchanged
from potluck.compiler.passes.attention.masks import (
    fixed_masks,
    masked_in_torch,
    with_spans,
    without_plain_masks,
)
from potluck.compiler.passes.resident import with_resident_inputs
from potluck.compiler.passes.simplify import simplify
from potluck.compiler.planning.layouts import BatchAxes, CompiledGraph, Layout
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes
from potluck.compiler.planning.schedule import DoesNotFit
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.forward import Forward, Signature
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.graph import Graph, with_own_outputs
from potluck.weights.sources import Sources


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
            captured.compiled["masks"] = fixed_masks(captured.graph), masked_in_torch(captured.graph)
        masks, masked = captured.compiled["masks"]
        kinds = tuple(mask.kind(binding) for mask in masks)
        spans = all(backend.reads_spans(binding.op(op)) for op in masked for backend in self.machine.backends)
        structured = with_spans if spans else unchanged
        graph = compile_graph(
            captured,
            binding,
            self.machine,
            ("call", kinds, spans, resident),
            first=lambda graph: without_plain_masks(graph, masks, kinds),
            before=lambda graph: with_resident_inputs(structured(simplify(graph)), resident),
            # Several devices mean that memory is short, so they hold only the part of a table that is read.
            sized=simplify if self.machine.asked > 1 else unchanged,
        )
        return graph, captured.signature

    def arrange(self, graph: Graph, axes: BatchAxes | None, homes: Homes) -> CompiledGraph:
        graph = with_own_outputs(graph)
        with self._describing_failure(graph):
            return self.layout.arrange(graph, axes, self.machine, homes)

    def side_by_side(self, layout: Layout, graphs: Mapping[int, Graph], homes: Homes) -> CompiledGraph:
        with self._describing_failure(graphs[min(graphs)]):
            return layout.side_by_side(graphs, self.machine, homes)

    @contextlib.contextmanager
    def _describing_failure(self, graph: Graph) -> Iterator[None]:
        try:
            yield
        except DoesNotFit as error:
            error.plan = CompiledGraph(graph, error.schedule).describe(self.machine)
            error.add_note(error.plan.table())
            raise
