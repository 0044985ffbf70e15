"""From a capture to the graph of one call, doing as little as possible for each new shape.

The passes that need a whole model run once, on symbols, and their result is folded and kept on disk. Each
shape then costs only the passes over one copy of each distinct layer.
"""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator

from potluck.compiler.graph_cache import Prepared, cached
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.fold import fold
from potluck.compiler.passes.oversized import divide_weights
from potluck.compiler.passes.quantized import with_blocks
from potluck.compiler.planning.machine import Machine
from potluck.compiler.trace.capture import Capture
from potluck.ir.builder import VIEWS, each_block
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, aten, blocks_in
from potluck.ir.symbols import Binding, specialize
from potluck.system.garbage import age_new_objects
from potluck.waiting import waiting_for

Pass = Callable[[Graph], Graph]


def unchanged(graph: Graph) -> Graph:
    return graph


def compile_graph(
    capture: Capture,
    binding: Binding,
    machine: Machine,
    options: Hashable,
    *,
    first: Pass = unchanged,
    before: Pass = unchanged,
    after: Pass = unchanged,
    variant: tuple[Hashable, Pass] = ((), unchanged),
    sized: Pass = unchanged,
    guarded: bool = True,
) -> Graph:
    """`options` names all that the passes depend on, in numbers, strings and tuples.

    `first` gets the trace as it is. `before` and `after` get its canonical form, around the decomposition
    of what the devices lack. `sized` gets each block, and the graph that calls them, at the call's sizes.
    `variant` is a pass that follows `after`, with its own options: its variants share the work before it.
    Unless `guarded`, the call's sizes may be outside the trace's guards, so nothing may add to those.
    """
    largest = min(backend.largest_block for backend in machine.backends[: machine.asked])

    def accepts(op: Op) -> bool:
        # Later passes know only the canonical kinds of view, and windows.
        odd_view = getattr(op.target, "is_view", False) and op.target not in (*VIEWS, aten.unfold.default)
        return not odd_view and machine.all_support(op)

    def common(decomposed: bool) -> Prepared:
        graph = before(specialize(first(capture.graph), Binding(capture.equalities)))
        if decomposed:
            example = Binding(capture.shapes.examples)
            graph = decompose(graph, lambda op: accepts(example.op(op)), capture.shapes)
        return Prepared(after(graph), capture.shapes.guards if decomposed else ())

    def prepare(decomposed: bool, folded: bool) -> Prepared:
        graph, guards = shared = capture.compiled.get((options, decomposed)) or common(decomposed)
        if variant[0]:
            capture.compiled[options, decomposed] = shared
        graph = divide_weights(with_blocks(variant[1](graph)), largest)
        return Prepared(fold(graph, capture.typical) if folded else graph, guards)

    def prepared(decomposed: bool, folded: bool) -> Prepared:
        if (key := (options, variant[0], decomposed, folded)) not in capture.compiled:
            devices = [backend.name for backend in machine.backends if backend.id != "cpu"]
            whole = (key, devices, largest, list(map(int, capture.typical.symbols.values())))
            capture.compiled[key] = cached(capture, repr(whole), lambda: prepare(decomposed, folded))
        return capture.compiled[key]

    # A block runs whole on one device, so layouts of several place the operations themselves.
    for folded in (machine.asked == 1, False):
        graph, guards = prepared(guarded, folded)
        if not all(map(binding, guards)):
            graph, _ = prepared(False, folded)
        graph = each_block(specialize(graph, binding), lambda part: sized(decompose(part, accepts)))
        if all(machine.all_support(op) for block in blocks_in(graph.ops) for op in block.ops):
            break
    return graph


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so the collector would only cost time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with waiting_for("compiling the model"):
            yield
    finally:
        if collecting:
            age_new_objects()
            gc.enable()
