"""Keep a subject's captures, and choose which sizes of a new one are symbols."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from potluck.compiler.trace.capture import Axes, Capture, Subject, capture
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.interrupts import shielded
from potluck.ir.symbols import Binding

_KEPT = 64  # Kinds of call, and captures of each.
_TOO_MANY = 16


@dataclass
class _Kind:
    """Calls that differ only in their tensors' sizes."""

    shapes: list[list[tuple[int, ...]]] = field(default_factory=list)  # Of those that were captured.
    captures: list[Capture] = field(default_factory=list)
    symbolic: bool = True


class Captures:
    def __init__(self) -> None:
        self.count = 0
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()

    def find(
        self, key: Hashable, subject: Subject, spec: TreeSpec, tensors: Sequence[Tensor]
    ) -> tuple[Capture, Binding]:
        """A capture that holds for these arguments. Subjects with equal keys must do the same."""
        key = (key, spec, tuple((tensor.dtype, tensor.dim()) for tensor in tensors))
        kind = self._kinds.setdefault(key, _Kind())
        self._kinds.move_to_end(key)
        if len(self._kinds) > _KEPT:
            self._kinds.popitem(last=False)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        for captured in kind.captures:
            if binding := captured.binding(shapes):
                return captured, binding
        varying = _varying(tensors, kind.shapes) if kind.symbolic else {}
        try:
            captured = shielded(capture, subject, spec, tensors, varying)
        except Exception:
            if not varying:
                raise
            # Some code takes only plain integers for sizes. Any other fault shows again.
            captured, kind.symbolic = shielded(capture, subject, spec, tensors, {}), False
        kind.shapes, kind.captures = [*kind.shapes[-_KEPT:], shapes], [*kind.captures[-_KEPT:], captured]
        self.count += 1
        if self.count == _TOO_MANY:
            warnings.warn(
                f"{subject.wording.subject} has been captured {_TOO_MANY} times, which is slow. Either its "
                "inputs hold changing things that are no tensors, such as ints, or the code turns a changing "
                "size into a Python number, as len(x) and range(n) do. Make those tensors, or use "
                "x.shape[0].",
                stacklevel=2,
            )
        binding = captured.binding(shapes)
        assert binding is not None, "a capture holds for its own sizes"
        return captured, binding


def _varying(tensors: Sequence[Tensor], earlier: Sequence[Sequence[tuple[int, ...]]]) -> Axes:
    """The axes that look like a batch or a length, and any that has been seen to change.

    Every axis could be a symbol, but those of an image make tracing slow. Sizes that have always been equal
    on the same axis, as those of tokens and labels are, share a symbol.
    """
    names = {
        (i, axis): (axis, *(seen[i][axis] for seen in earlier), size)
        for i, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if size > 1
    }
    likely = {
        name
        for (i, axis), name in names.items()
        if axis == 0 or not tensors[i].is_floating_point() or (axis, tensors[i].dim()) == (1, 3)
    }
    return {place: name for place, name in names.items() if name in likely or len(set(name[1:])) > 1}
