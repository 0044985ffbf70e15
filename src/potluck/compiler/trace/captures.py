"""Which sizes to capture as symbols: those that have been seen to change."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from potluck.compiler.trace.gradients import Capture, Function, capture
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.graph import Graph, Weight
from potluck.weights.sources import Sources

_KEPT = 64  # Kinds of batch, and captures of each.
_TOO_MANY = 16


@dataclass
class _Kind:
    shapes: list[list[tuple[int, ...]]] = field(default_factory=list)  # Of the batches that were captured.
    captures: list[Capture] = field(default_factory=list)
    symbolic: bool = True


class Captures:
    """The first capture is of fixed sizes, which is quickest. Most runs then need one more, with symbols."""

    def __init__(self, model: nn.Module, resident: Mapping[int, Weight]) -> None:
        self.count = 0
        self._model, self._resident, self._sources = model, resident, Sources()
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()

    def graph(
        self, function: Function, form: TreeSpec, tensors: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> tuple[Capture, Graph]:
        modes = tuple(module.training for module in self._model.modules())
        key = (function, form, tuple((t.dtype, t.dim()) for t in tensors), modes, bool(parameters))
        kind = self._kinds.setdefault(key, _Kind())
        self._kinds.move_to_end(key)
        if len(self._kinds) > _KEPT:
            self._kinds.popitem(last=False)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        for captured in kind.captures:
            if graph := captured.fitted(shapes):
                return captured, graph
        # Sizes that have always been equal, as those of tokens and labels are, share a symbol.
        histories = {
            (i, axis): (*(seen[i][axis] for seen in kind.shapes), size)
            for i, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
        }
        varying = {at: sizes for at, sizes in histories.items() if len(set(sizes)) > 1 and sizes[-1] > 1}
        given = function, self._model, form, tensors
        try:
            captured = capture(
                *given, varying if kind.symbolic else {}, parameters, self._resident, self._sources
            )
        except Exception:
            if not (varying and kind.symbolic):
                raise
            # Some code takes only plain integers for sizes. Any other fault shows again.
            captured = capture(*given, {}, parameters, self._resident, self._sources)
            kind.symbolic = False
        kind.shapes = [*kind.shapes[-_KEPT:], shapes]
        kind.captures = [*kind.captures[-_KEPT:], captured]
        self.count += 1
        if self.count == _TOO_MANY:
            warnings.warn(
                f"loss_fn has been captured {_TOO_MANY} times, which is slow. Either batches hold changing "
                "things that are no tensors, such as ints, or the code turns a changing size into a Python "
                "number, as len(x) and range(n) do. Make those tensors, or use x.shape[0].",
                stacklevel=2,
            )
        graph = captured.fitted(shapes)
        assert graph is not None, "a capture holds for its own sizes"
        return captured, graph
