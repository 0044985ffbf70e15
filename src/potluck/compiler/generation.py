"""Compile the steps of generation: some tokens of many requests go in, and a token for each comes out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from potluck.compiler.compile import compile_graph, compiling
from potluck.compiler.inference import Compiler
from potluck.compiler.passes.attention.caches import TracedInputs, with_caches
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.lookups import with_tables_mapped
from potluck.compiler.passes.picking import picking
from potluck.compiler.passes.quantized import rounds_activations
from potluck.compiler.passes.simplify import simplify
from potluck.compiler.trace.capture import Capture, capture
from potluck.compiler.trace.forward import Forward
from potluck.compiler.trace.tree_spec import flatten
from potluck.errors import CaptureError, NotForTheEngine
from potluck.interrupts import shielded
from potluck.ir.attention import PAGE
from potluck.ir.builder import begin_copy
from potluck.ir.graph import DeviceState, Graph, Weight
from potluck.ir.ops import Value, aten
from potluck.ir.penalties import PENALIZE
from potluck.ir.sampling import SAMPLE
from potluck.ir.sizes import Varying
from potluck.ir.symbols import Binding

_EXAMPLE = 37  # Tokens in the traced step.


class StepShape(NamedTuple):
    rows: int
    row_length: int  # Tokens in a row, all from one request. 1 for decoding, in which every token is picked.
    picks: int
    penalized: int = 0  # The tokens in each request's table for `penalize`, or 0 to leave that out.
    gives_scores: bool = False  # Whether the picked tokens' scores are a second output.


class StepInputs(NamedTuple):
    """`TracedInputs` explains the first seven, `sample` the next two, and `penalize` the last three."""

    tokens: Any
    positions: Any
    lengths: Any
    slots: Any
    spans: Any
    pages: Any
    picks: Any
    settings: Any
    seeds: Any
    sources: Any  # [tokens]: a place among the kept tokens, whose content is added to `tokens`.
    targets: Any  # [picks]: where each chosen token is kept. Place 0 always holds 0, and 1 is for padding.
    penalties: Any
    penalized: Any
    amounts: Any


@dataclass(frozen=True, eq=False)
class StepCompiler:
    """`step` takes the first four of `TracedInputs`, and gives logits for every token."""

    compiler: Compiler
    step: torch.nn.Module
    context: int  # The most tokens that the model reads.
    has_window: bool  # Whether the model's own cache would forget old keys.

    @cached_property
    def capture(self) -> Capture:
        """Traced at the context's end, since a model's code for long texts is right for short ones too."""
        count = max(2, min(_EXAMPLE, self.context // 2))
        sizes = {"count": count, "past": max(2, self.context - count), "pool": 4 * PAGE}
        sizes |= {"rows": 3, "width": 5, "picks": 7}
        row = (1, "count")
        axes = TracedInputs(
            row, row, row, ("past",), ("pool",), ("count",), ("count", 2), ("rows", "width"), ("picks",)
        )
        dtypes = TracedInputs(*[torch.int64] * len(axes))._replace(spans=torch.int32, pages=torch.int32)
        examples = tuple(
            torch.zeros((), dtype=dtype).expand([sizes.get(axis, axis) for axis in own])
            for own, dtype in zip(axes, dtypes, strict=True)
        )
        tensors, spec = flatten((examples, {}))
        varying = {(i, j): axis for i, own in enumerate(axes) for j, axis in enumerate(own) if axis in sizes}
        subject = Forward(self.step, self.compiler.sources, self.compiler.dtype)
        try:
            captured = shielded(capture, subject, spec, tensors, varying)
        except (CaptureError, ValueError, LookupError, AttributeError) as error:
            # The model may not know this cache. Any other fault shows again on the general path.
            raise NotForTheEngine("its code takes no plain cache of keys and values") from error
        if captured.signature.changed:
            raise NotForTheEngine("it changes its own buffers in each step")
        if any(symbol != equal for symbol, equal in captured.equalities.items()):
            raise NotForTheEngine("it turns a length into a Python number")
        return captured

    def check(self) -> None:
        """Raises `NotForTheEngine` if the model's step cannot serve many requests over a paged cache."""
        with compiling():
            self.graph(StepShape(1, 1, 1), 2, keeps_tokens=False)

    @property
    def vocabulary(self) -> int:
        return self.capture.graph.outputs[0].shape[-1]

    def width(self, pages: int) -> int:
        """Of the table of pages, for a cache of so many."""
        return max(2, min(pages, -(-self.context // PAGE)))

    def graph(self, shape: StepShape, pages: int, keeps_tokens: bool) -> Graph:
        """A graph of `StepInputs`. With `keeps_tokens`, a step can start before the host has its input."""
        traced, machine = TracedInputs(*self.capture.graph.inputs), self.compiler.machine
        symbols = [*traced.slots.shape, *traced.pages.shape, *traced.picks.shape, *traced.pool.shape]
        sizes = [shape.rows * shape.row_length, shape.rows, self.width(pages), shape.picks, pages * PAGE]
        binding = Binding(dict(zip([*symbols, *traced.past.shape], [*sizes, 0], strict=True)), symbols)
        options = ("generation", self.has_window, self.context)
        graph = compile_graph(self.capture, binding, machine, options, before=self._prepare, guarded=False)
        graph = decompose(_choosing(graph, shape, pages + 1 if keeps_tokens else 0), machine.all_support)
        return with_tables_mapped(graph) if machine.asked == 1 and machine.backends[0].reads_host else graph

    def _prepare(self, graph: Graph) -> Graph:
        # Pins name the model's own submodules, not the step's.
        ops = tuple(replace(op, module=op.module.partition(".")[2]) for op in graph.ops)
        # A CPU computes no faster in 16 bits.
        halves = rounds_activations(graph) and set(self.compiler.machine.ids) != {"cpu"}
        graph = with_caches(simplify(replace(graph, ops=ops)), self.context, halves, self.has_window)
        return picking(graph, 1, TracedInputs(*graph.inputs).picks)


def _choosing(graph: Graph, shape: StepShape, places: int) -> Graph:
    """From the logits on to tokens, which are also kept on the devices if there are `places` for them."""
    traced, (builder, new) = TracedInputs(*graph.inputs), begin_copy(graph)
    (picks,), table = traced.picks.shape, Varying(shape.penalized)

    def given(dtype: torch.dtype, *sizes: int) -> Value:
        return Value("", sizes, dtype)

    inputs = StepInputs(
        *traced[:3],
        *traced[5:],
        settings=given(torch.float32, picks, 4),
        seeds=given(torch.int64, picks),
        sources=replace(traced.slots),
        targets=replace(traced.picks),
        penalties=given(torch.float32, picks, 4),
        penalized=given(torch.int64, picks, table),
        amounts=given(torch.float32, picks, 2, table),
    )

    def like(x: Value, target: Any, *arguments: Any) -> Value:
        return builder.one(target, arguments, x.shape, x.dtype)

    def picked(x: Value, indices: Value) -> Value:
        return like(indices, aten.index_select.default, x, 0, indices)

    tokens, decoding = inputs.tokens, shape.row_length == 1
    if places:
        kept = builder.weight(Weight(DeviceState("tokens"), (Varying(places),), torch.int64))
        if decoding:
            new[tokens] = tokens = like(tokens, aten.add.Tensor, tokens, picked(kept, inputs.sources))
    for op in graph.ops:
        if decoding and inputs.picks in op.inputs:
            new[op.outputs[0]] = new[op.args[0]]
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    scores = builder.view(new[graph.outputs[0]], graph.outputs[0].shape[1:])
    if shape.penalized:
        tokens = builder.view(tokens, inputs.slots.shape)
        arguments = (scores, tokens if decoding else picked(tokens, inputs.picks), *inputs[-3:])
        scores = builder.one(PENALIZE, arguments, scores.shape, torch.float32)
    chosen = like(inputs.picks, SAMPLE, scores, inputs.settings, inputs.seeds)
    if places:
        # After scores that overflowed, the step that is already queued must still read a real token.
        like(
            kept,
            aten.index_copy_.default,
            kept,
            0,
            inputs.targets,
            like(chosen, aten.clamp.default, chosen, 0),
        )
    return builder.graph(inputs, [chosen, *[scores] * shape.gives_scores])
