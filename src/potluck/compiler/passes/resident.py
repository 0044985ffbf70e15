"""Leave some of a graph's inputs on the devices between calls, so that they need not travel each time."""

from collections.abc import Collection

from potluck.ir.builder import begin_copy
from potluck.ir.graph import DeviceState, Graph, Weight
from potluck.ir.ops import Value, aten


def state_of(position: int) -> DeviceState:
    """What stands for the input at this position. The caller fills it."""
    return DeviceState(f"input {position}")


def with_resident_inputs(graph: Graph, positions: Collection[int]) -> Graph:
    """The inputs at these positions are no longer read. Each is replaced by state on the devices.

    An `index_copy` into one writes to that state. Where the graph returned its whole result, it now returns
    only the rows that were written.
    """
    if not positions:
        return graph
    builder, new = begin_copy(graph)
    resident = {graph.inputs[position]: state_of(position) for position in positions}
    for value, state in resident.items():
        new[value] = builder.weight(Weight(state, value.shape, value.dtype))
    rows: dict[Value, Value] = {}
    for op in graph.ops:
        if op.target is aten.index_copy.default and op.args[0] in resident:
            (out,), builder.module = op.outputs, op.module
            new[out] = builder.one(aten.index_copy_.default, op.reading(new).args, out.shape, out.dtype)
            rows[out] = op.args[3]
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[rows.get(value, value)] for value in graph.outputs])
