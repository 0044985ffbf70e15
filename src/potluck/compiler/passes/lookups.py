"""Leave large tables in host memory, where a device only looks up rows: each token then reads a few KB."""

from dataclasses import replace

from potluck.ir.graph import Graph, readers
from potluck.ir.ops import aten

_LARGE = 32 << 20  # Bytes.


def with_tables_mapped(graph: Graph) -> Graph:
    """A table that the output layer shares stays on the device."""
    read_by = readers(graph.ops)
    tables = {
        value: replace(weight, mapped=True)
        for value, weight in graph.weights.items()
        if value.nbytes >= _LARGE
        and not weight.is_cache
        and all(op.target is aten.embedding.default and op.args[0] is value for op in read_by.get(value, ()))
    }
    return replace(graph, weights={**graph.weights, **tables}) if tables else graph
