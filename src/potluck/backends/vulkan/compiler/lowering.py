"""From a split of ATen operations to levels of dispatches. Nothing here touches a device.

A repeated block becomes one routine, however often it is called, and so does each stretch of operations
between calls. `routines.py` then puts the calls in order.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence

from potluck.backends.interface import Lowering, Split
from potluck.backends.vulkan.compiler.fusion import fuse
from potluck.backends.vulkan.compiler.nodes import Node, node
from potluck.backends.vulkan.compiler.ops import has_rule, rewrite
from potluck.backends.vulkan.compiler.ordering import levels
from potluck.backends.vulkan.compiler.routines import Routine, compose, packed, routine
from potluck.backends.vulkan.compiler.views import Storage
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import IN_PLACE, Block, Op, Value

_lowered: weakref.WeakKeyDictionary[Block, dict[Limits, Routine]] = weakref.WeakKeyDictionary()


def supports(op: Op, limits: Limits) -> bool:
    return has_rule(op, limits)


def lower(split: Split, limits: Limits) -> Lowering:
    return compose(split, list(_calls(split, limits)))


def _calls(split: Split, limits: Limits) -> Iterator[tuple[Routine, list[Value]]]:
    """Each routine in program order, with the values whose memory holds its inputs and outputs."""
    last_read = {value: index for index, op in enumerate(split.ops) for value in op.inputs}
    last_read |= dict.fromkeys(split.outputs, len(split.ops))
    owners: dict[Value, Value] = {}  # For the result of an operation in place, the value that it changed.
    end = 0
    for _, group in itertools.groupby(split.ops, lambda op: isinstance(op.target, Block) and op):
        ops = list(group)
        end += len(ops)
        if isinstance(block := ops[0].target, Block):
            known = _lowered.setdefault(block, {})
            if limits not in known:
                known[limits] = packed(_routine(block.ops, block.inputs, block.outputs, limits), limits)
            lowered, values = known[limits], [*ops[0].inputs, *ops[0].outputs]
        else:
            made = dict.fromkeys(value for op in ops for value in op.outputs)
            for op in ops:
                if op.target in IN_PLACE and (owner := owners.get(op.args[0], op.args[0])) not in made:
                    owners[op.outputs[0]] = owner
            inputs = list(dict.fromkeys(value for op in ops for value in op.inputs if value not in made))
            outputs = [value for value in made if last_read.get(value, -1) >= end and value not in owners]
            lowered, values = _routine(ops, inputs, outputs, limits), [*inputs, *outputs]
        yield lowered, [owners.get(value, value) for value in values]


def _routine(ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value], limits: Limits) -> Routine:
    storages = [Storage(value.nbytes) for value in (*inputs, *outputs)]
    given = dict(zip(inputs, storages, strict=False))
    nodes: dict[Value, Node] = {}

    def node_of(value: Value) -> Node:
        if value not in nodes:
            nodes[value] = node("input", [], value.shape, value.dtype, given[value])
        return nodes[value]

    for op in ops:
        nodes.update(zip(op.outputs, rewrite(op, node_of, limits), strict=True))
    stored: dict[Node, list[Storage]] = {}
    for value, storage in zip(outputs, storages[len(inputs) :], strict=True):
        if value.numel:
            stored.setdefault(nodes[value], []).append(storage)
    writes = [nodes[op.outputs[0]] for op in ops if op.target in IN_PLACE]
    return routine(levels(fuse(stored, writes, limits)), storages)
