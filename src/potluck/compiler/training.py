"""Compile a loss and its gradients for one device, with the CPU for what that device lacks."""

from collections.abc import Collection, Mapping, Sequence

from potluck.backends.interface import Backend
from potluck.compiler.compile import compile_graph
from potluck.compiler.passes.attention.fuse import fuse_attention
from potluck.compiler.passes.attention.masks import with_spans
from potluck.compiler.passes.attention.widths import with_narrow_attention
from potluck.compiler.passes.experts import fuse_experts, with_narrow_experts
from potluck.compiler.passes.quantized import with_blocks
from potluck.compiler.passes.sections import in_sections
from potluck.compiler.passes.training.adapters import simplify_adapters
from potluck.compiler.passes.training.backward import simplify_backward
from potluck.compiler.passes.training.loss import fuse_losses
from potluck.compiler.passes.training.products import narrow_products
from potluck.compiler.passes.training.recompute import recompute
from potluck.compiler.passes.training.stores import (
    adding_gradients,
    fetching_for_the_host,
    storing_first_output,
    storing_gradients,
    storing_outputs,
    with_loads,
)
from potluck.compiler.passes.training.tiles import tile_products
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.compiler.trace.capture import Capture
from potluck.devices.eager import is_eager
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value, blocks_in
from potluck.ir.symbols import Binding


def fuse_step(graph: Graph) -> Graph:
    """The passes that need the operations as autograd made them, before any is decomposed."""
    return fuse_layers(with_spans(fuse_attention(graph, training=True), training=True))


def fuse_layers(graph: Graph) -> Graph:
    """Those of `fuse_step` that leave attention as it is."""
    graph = simplify_adapters(simplify_backward(fuse_losses(graph)))
    return with_blocks(fuse_experts(graph, training=True), training=True)


def step_graph(
    capture: Capture,
    binding: Binding,
    machine: Machine,
    gradients: Sequence[Weight],
    adding: Collection[Weight],
    halves: bool,
    fuses_attention: bool,
    level: int = 0,
) -> Graph:
    """A graph that writes to `gradients`, or adds to those in `adding`.

    `halves` rounds operands to 16 bits, and `level` says how much to compute again.
    """
    example = Binding(capture.shapes.examples)
    in_torch = is_eager(machine.ids[0])  # Its libraries choose their own tiles and operands.
    bf16 = halves and machine.backends[0].multiplies_bf16
    adds_all = bool(gradients) and all(weight in adding for weight in gradients)
    some = () if adds_all else adding

    def narrowed(graph: Graph) -> Graph:
        if in_torch:
            return with_narrow_experts(with_narrow_attention(graph))
        return narrow_products(graph, halves, lambda op: machine.supports(example.op(op), 0), bf16)

    def stored(graph: Graph) -> Graph:
        return storing_gradients(recompute(graph, capture.typical, level), gradients, some)

    def sized(graph: Graph) -> Graph:
        graph = adding_gradients(graph) if adds_all else graph
        return graph if in_torch else tile_products(graph)

    graph = compile_graph(
        capture,
        binding,
        machine,
        ("step", halves, bf16, fuses_attention),
        before=fuse_step if fuses_attention else fuse_layers,
        after=narrowed,
        variant=((level, tuple((weight.source.name, weight in some) for weight in gradients)), stored),
        sized=sized,
    )
    _check_sizes(graph, machine.backends[0])
    return graph


def schedule_step(
    graph: Graph,
    machine: Machine,
    outputs: Sequence[Weight],
    inputs: Mapping[Value, tuple[Weight, Weight]],
    streams: bool = False,
) -> Schedule:
    """A schedule that returns nothing: it stores the graph's outputs, and loads some of its inputs.

    If it `streams`, it is in sections, for a `Streamer`, and stores the first output as soon as it can.
    """
    if streams:
        graph, outputs = storing_first_output(graph, outputs[0]), outputs[1:]
    graph = with_loads(storing_outputs(graph, outputs), inputs)
    graph = fetching_for_the_host(graph, lambda op: machine.supports(op, 0))
    graph, cuts = in_sections(graph) if streams else (graph, [])
    return assemble(graph, dict.fromkeys(graph.ops, 0), machine, parallel=True, cuts=cuts, trains=streams)


def _check_sizes(graph: Graph, backend: Backend) -> None:
    """The device refuses operations on so large a tensor, but a smaller batch serves better than the CPU."""
    ops = [*graph.ops, *(op for block in blocks_in(graph.ops) for op in block.ops)]
    for value in (value for op in ops for value in op.outputs):
        if value.nbytes > backend.largest_block or value.numel >= 1 << 31:
            raise OutOfMemory(
                f"{backend.id} is out of memory: the step needs {format_size(value.nbytes)} in one tensor, "
                "which is more than it allows. Use a smaller batch, or micro_batch_size."
            )
