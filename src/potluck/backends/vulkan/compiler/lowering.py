"""From a split of ATen operations to levels of dispatches. Nothing here touches a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.backends.interface import Lowering, Split, Temporary
from potluck.backends.vulkan.compiler.dispatch import TYPES, Dispatch
from potluck.backends.vulkan.compiler.fusion import fuse
from potluck.backends.vulkan.compiler.nodes import Node, Unsupported, constant, node, require
from potluck.backends.vulkan.compiler.ops import RULES
from potluck.backends.vulkan.compiler.ordering import levels
from potluck.backends.vulkan.compiler.views import Storage
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import IN_PLACE, Op, Value


@dataclass(frozen=True)
class Code:
    levels: Sequence[Sequence[Dispatch]]
    boundary: Mapping[Storage, Value]  # The split's inputs and outputs.
    temporaries: Sequence[Storage]


def supports(op: Op, limits: Limits) -> bool:
    values = (*op.inputs, *op.outputs)
    if op.name not in RULES or any(
        v.dtype not in TYPES or v.nbytes > limits.allocation_bytes for v in values
    ):
        return False
    try:
        _rewrite(op, lambda value: node("input", [], value.shape, value.dtype))
    except Unsupported:
        return False
    return True


def lower(split: Split, limits: Limits) -> Lowering:
    storages = {value: Storage(value.nbytes) for value in (*split.inputs, *split.outputs)}
    nodes: dict[Value, Node] = {}

    def node_of(value: Value) -> Node:
        if value not in nodes:
            nodes[value] = node("input", [], value.shape, value.dtype, storages[value])
        return nodes[value]

    for op in split.ops:
        nodes.update(zip(op.outputs, _rewrite(op, node_of), strict=True))
    outputs: dict[Node, list[Storage]] = {}
    for value in split.outputs:
        if value.numel:
            outputs.setdefault(nodes[value], []).append(storages[value])
    writes = [nodes[op.outputs[0]] for op in split.ops if op.target in IN_PLACE]
    ordered = levels(fuse(outputs, writes, limits))

    # A level's dispatches run together, so a temporary lives through whole levels.
    boundary = {storage: value for value, storage in storages.items()}
    lives: dict[Storage, Temporary] = {}
    steps = 0
    for level in ordered:
        first, steps = steps, steps + len(level)
        for dispatch in level:
            for view in dispatch.operands.values():
                if (storage := view.storage) and storage not in boundary:
                    lives[storage] = Temporary(
                        storage.nbytes, lives[storage].first if storage in lives else first, steps - 1
                    )
    return Lowering(split, steps, tuple(lives.values()), code=Code(ordered, boundary, tuple(lives)))


def _rewrite(op: Op, node_of: Callable[[Value], Node]) -> list[Node]:
    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [convert(item) for item in argument]
        require(not isinstance(argument, complex))
        return node_of(argument) if isinstance(argument, Value) else argument

    arguments = [convert(argument) for argument in op.arguments.values()]
    if not any(value.numel for value in op.outputs):
        return [constant(0, value.dtype, value.shape) for value in op.outputs]
    results = RULES[op.name](op.outputs[0], *arguments)
    results = results if isinstance(results, tuple) else (results,)
    return [_as(result, value) for result, value in zip(results, op.outputs, strict=True)]


def _as(result: Node, value: Value) -> Node:
    if not value.numel:
        return constant(0, value.dtype, value.shape)
    return result.to(value.dtype, rounded=False).expand(value.shape)
