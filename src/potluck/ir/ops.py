"""Values, and the operations between them.

An operation is one of ATen's, over values of known shape and dtype. A value has no strides: `view` means
"reshape", and a backend lays out its own temporaries as it likes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from potluck import torch_private

aten = torch.ops.aten

# The only operations that write. The first argument is a persistent tensor, such as a key-value
# cache; the output is the same memory, and no later operation reads the first argument itself.
IN_PLACE = frozenset({aten.index_copy_.default, aten.copy_.default})


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Values compare by identity."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Op:
    """`outputs = target(*args, **kwargs)`, where a tensor argument is a `Value`, alone or in a list.

    Arguments left at their defaults may be missing; `arguments` fills them in. A `device` argument
    means nothing. An output that nothing reads (a norm's mean, a pool's indices) need not be computed.
    """

    target: Any  # An ATen overload such as aten.add.Tensor, a `Block`, or something a backend may refuse.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    module: str = ""  # The submodule that it came from, such as "transformer.h.0.attn".
    recomputed: bool = False  # Whether it repeats an earlier operation on purpose, to save memory.

    @property
    def name(self) -> str:
        return str(self.target)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(values_in([*self.args, *self.kwargs.values()]))

    @property
    def written(self) -> tuple[Value, ...]:
        """The inputs that it changes."""
        if type(self.target) is Block:
            return tuple(self.args[place] for place in self.target.written)
        return self.args[:1] if self.target in IN_PLACE else ()

    def reading(
        self,
        new: Mapping[Value, Value],
        other: Callable[[Any], Any] | None = None,
        outputs: tuple[Value, ...] | None = None,
    ) -> "Op":
        """A copy that reads `new[value]` where there is one, and has `other(x)` for its other arguments."""

        def convert(item: Any) -> Any:
            kind = type(item)
            if kind is Value:
                return new.get(item, item)
            if kind is list or kind is tuple:
                return kind([each if type(each) is int else convert(each) for each in item])
            return other(item) if other else item

        kwargs = {key: convert(item) for key, item in self.kwargs.items()}
        outputs = self.outputs if outputs is None else outputs
        return Op(self.target, convert(self.args), kwargs, outputs, self.module, self.recomputed)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Every argument by its name in the schema, in the schema's order."""
        return {
            argument.name: self.args[i]
            if i < len(self.args)
            else self.kwargs.get(argument.name, argument.default_value)
            for i, argument in enumerate(torch_private.schema(self.target).arguments)
        }


def values_in(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if type(item) is Value:
            yield item
        elif isinstance(item, list | tuple):
            yield from values_in(item)


@dataclass(frozen=True, eq=False)
class Block:
    """Operations that a graph runs several times, as a model does its layers, and that are lowered once.

    It is the target of a call: an `Op` whose arguments stand for `inputs`, and its outputs for `outputs`.
    Only an `IN_PLACE` operation may change an input. Each output is made here, and is no `IN_PLACE` result.
    Blocks do not nest.
    """

    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The places of the inputs that it changes."""
        changed = {value for op in self.ops for value in op.written}
        return tuple(place for place, value in enumerate(self.inputs) if value in changed)


def unrolled(ops: Iterable[Op]) -> Iterator[Op]:
    """What runs, for counting: each call gives its block's operations, which have their own values."""
    for op in ops:
        yield from op.target.ops if type(op.target) is Block else (op,)


def blocks_in(ops: Iterable[Op]) -> list[Block]:
    return list(dict.fromkeys(op.target for op in ops if type(op.target) is Block))
