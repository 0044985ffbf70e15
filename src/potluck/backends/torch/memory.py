"""Which of a split's tensors share memory when torch runs it, and how much memory they take."""

import itertools
from collections.abc import Callable, Collection, Mapping

from potluck.backends.interface import Split
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION
from potluck.ir.ops import IN_PLACE, Op, Value, aten, blocks_in

ATTENTIONS = (ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION)


def is_view(op: Op) -> bool:
    """Whether the result may share the first argument's memory."""
    return getattr(op.target, "is_view", False) or op.target in IN_PLACE


def peak_bytes(
    split: Split,
    workspace: Callable[[Op], int],
    elsewhere: Collection[Value] = (),
    in_place: Callable[[Split], Mapping[Value, Value]] = lambda split: {},
) -> int:
    """The most that the split's own tensors hold at once, its outputs too, but for those `elsewhere`.

    `workspace` gives the bytes that an operation holds while it runs, beside its inputs and outputs.
    `in_place` gives the results that take an input's memory, each with that input.
    """
    overwritten = in_place(split)
    owner: dict[Value, Value] = {}
    strided: set[Value] = set()
    born: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for i, op in enumerate(split.ops):
        for value in op.inputs:
            last[owner.get(value, value)] = i
        reshapes = op.target is aten.view.default
        copies = reshapes and op.inputs[0] in strided and _long(op.inputs[0]) != _long(op.outputs[0])
        for value in op.outputs:
            if is_view(op) and not copies:
                owner[value] = owner.get(op.inputs[0], op.inputs[0])
                if op.inputs[0] in strided or not (reshapes or op.target in IN_PLACE):
                    strided.add(value)
            elif value not in elsewhere and (earlier := overwritten.get(value)):
                owner[value] = owner.get(earlier, earlier)
            elif value not in elsewhere:
                born[value] = last[value] = i
                if op.target in ATTENTIONS:  # Their kernels lay results out by token.
                    strided.add(value)
    last |= {owner.get(value, value): len(split.ops) for value in split.outputs}
    change = [0] * (len(split.ops) + 2)
    for value, i in born.items():
        change[i] += value.nbytes
        change[last[value] + 1] -= value.nbytes
    inner = {
        block: peak_bytes(Split(block.ops, block.inputs, block.outputs), workspace, in_place=in_place)
        for block in blocks_in(split.ops)
    }
    for i, op in enumerate(split.ops):
        outputs = sum(value.nbytes for value in op.outputs)
        beyond_outputs = max(0, inner[op.target] - outputs) if op.target in inner else workspace(op)
        change[i] += beyond_outputs
        change[i + 1] -= beyond_outputs
    return max(itertools.accumulate(change))


def plain_attention_bytes(op: Op, queries: int) -> int:
    """The workspace of the reference of `attention` or of its backward pass, for so many of the queries."""
    query, value, backward = op.arguments["query"], op.arguments["value"], op.target is ATTENTION_BACKWARD
    (batch, heads, _, depth), (keys, value_depth) = query.shape, value.shape[2:]
    copies_of_scores = 5 + bool(op.arguments["softcap"]) if backward else 3
    copies_of_scores += 7 if op.arguments["dropout"] else 0
    numbers = copies_of_scores * queries * keys + 2 * (queries + keys) * (depth + value_depth)
    return batch * heads * numbers * max(query.dtype.itemsize, 4)


def _long(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def borrowed_outputs(split: Split) -> set[Value]:
    """Outputs that view an input, an earlier output or part of a larger tensor, and so need a copy."""
    root, taken, borrowed = roots(split), set(split.inputs), set()
    for value in split.outputs:
        base = root.get(value, value)
        if base in taken or base.numel != value.numel:
            borrowed.add(value)
        taken.add(base)
    return borrowed


def roots(split: Split) -> dict[Value, Value]:
    """What each view is a view of."""
    root: dict[Value, Value] = {}
    for op in filter(is_view, split.ops):
        root.update(dict.fromkeys(op.outputs, root.get(op.inputs[0], op.inputs[0])))
    return root
