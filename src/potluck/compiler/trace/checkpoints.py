"""Find what `torch.utils.checkpoint` and its kin drop, in a trace of both passes.

Their backward pass repeats part of the forward pass. A compiler merges such repeats, which undoes the saving
but lets it fuse attention as in any other graph. So the originals are marked, for `recompute` to repeat.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from potluck.ir.builder import frozen
from potluck.ir.ops import Op, Value, aten

CHECKPOINTED = "a checkpoint"  # In the place of an operation's module.
_ALIASES = (aten.detach.default, aten.alias.default)


def with_checkpoints_marked(forward: Sequence[Op], backward: Sequence[Op]) -> list[Op]:
    """Marks the operations that the backward pass repeats, and whose own results it does not read."""
    first: dict[Value, Value] = {}  # The earliest value that is computed in the same way.
    known: dict[Any, Op] = {}
    bases: dict[Value, Value] = {}  # What a value is a view of.
    repeated: set[Op] = set()
    read: set[Value] = set()
    for index, op in enumerate([*forward, *backward]):
        same = op.reading(first)
        original = known.setdefault((op.target, frozen(same.args), frozen(dict(same.kwargs))), op)
        first.update(zip(op.outputs, same.args if op.target in _ALIASES else original.outputs, strict=False))
        if getattr(op.target, "is_view", False):
            bases.update(dict.fromkeys(op.outputs, bases.get(op.inputs[0], op.inputs[0])))
        elif index >= len(forward):
            repeated.add(original)
            read.update(bases.get(value, value) for value in op.inputs)
    marked = [
        replace(op, module=CHECKPOINTED) if op in repeated and read.isdisjoint(op.outputs) else op
        for op in forward
    ]
    return [*marked, *backward]
