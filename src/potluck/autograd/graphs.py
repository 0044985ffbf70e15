"""The graphs that `torch.compile` hands over, with gradients.

The compiler looks at the class of each parameter, so those cannot be watched. Each trained one has a twin on
the same memory, which is sent before every use, and its gradient goes back through torch's autograd.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from potluck.autograd.mirrors import Mirrors
from potluck.autograd.runner import Runner
from potluck.autograd.stages import Stages
from potluck.compiler.trace.call import Demand


class Graphs:
    """Those of one compiled model. `owner` is only held, so that no other object takes its id."""

    def __init__(self, stages: Stages, owner: object) -> None:
        self._mirrors, self._owner, self._twins = Mirrors(stages), owner, nn.ParameterDict()
        self._mirrors.roots = [self._twins]

    def program(self, make: Callable[[Sequence[Any]], nn.Module], parameters: Sequence[Any]) -> Runner:
        """Runs the module that `make` builds on these parameters."""
        trained = {id(each): each for each in parameters if each.requires_grad}
        known = {id(mirror.leaf): mirror.tensor for mirror in self._mirrors.by_id.values()}
        twins = {}
        for parameter in trained.values():
            twin = known.get(id(parameter))
            if twin is None or twin.data_ptr() != parameter.data_ptr():
                twin = self._twins[f"parameter{len(self._twins)}"] = nn.Parameter(parameter.detach())
            twins[id(parameter)] = twin
        self._mirrors.stages.use(self._mirrors.adopt)
        mirrors = [self._mirrors.by_id[id(twin)] for twin in twins.values()]
        for mirror, parameter in zip(mirrors, trained.values(), strict=True):
            mirror.leaf = parameter
        module = make([twins.get(id(parameter), parameter) for parameter in parameters])
        demand = Demand(read=None, returned=frozenset(mirror.weight for mirror in mirrors))
        return Runner(self._mirrors, module, module.forward, demand=demand)
