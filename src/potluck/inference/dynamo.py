"""`torch.compile(model, backend="potluck", options={"devices": ...})`.

Dynamo hands over a graph for each stretch between graph breaks. They share the devices and their limits.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from potluck.autograd.graphs import Graphs
from potluck.autograd.stages import Stages, chosen_devices
from potluck.backends.allocate import aligned
from potluck.checks.first_use import check_devices
from potluck.compiler.inference import Compiler
from potluck.compiler.planning.layouts import BatchAxes, CompiledGraph, WholeOperations
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes
from potluck.devices.listing import resolve_devices
from potluck.devices.sizes import memory_limits
from potluck.inference.program import Program
from potluck.ir.graph import Graph
from potluck.runtime.session import Session
from potluck.weights.sources import Sources

_OPTIONS = ("devices", "memory", "parallel", "gradients")
_GRAPHS = 256  # How many graphs and shapes of one compiled model stay bound.
# torch.compile passes the same `options` object with each of a model's graphs.
_SHARED: weakref.WeakValueDictionary[int, "_Devices | Graphs"] = weakref.WeakValueDictionary()


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Without the option `gradients`, results carry none, as with `potluck.schedule`."""
    shared = _SHARED.get(id(options)) or _SHARED.setdefault(id(options), _open(options))
    fixed = [isinstance(example, torch.nn.Parameter) for example in example_inputs]
    programs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def run(*args: Any) -> Any:
        # One graph can serve several modules, such as each layer of a stack.
        parameters = [arg for arg, is_fixed in zip(args, fixed, strict=True) if is_fixed]
        key = tuple((parameter.data_ptr(), parameter.requires_grad) for parameter in parameters)
        if key not in programs:
            if len(programs) >= _GRAPHS:
                del programs[next(iter(programs))]
            programs[key] = shared.program(partial(_WithParameters, graph, fixed), parameters)
        return programs[key](*(arg for arg, is_fixed in zip(args, fixed, strict=True) if not is_fixed))

    return run


@dataclass
class _Devices:
    compiler: Compiler
    session: Session

    def program(self, make: Callable[[Sequence[Any]], Any], parameters: Sequence[Any]) -> Program:
        return Program(make(parameters), self.compiler, self.session)


def _open(options: Mapping[str, Any] | None) -> _Devices | Graphs:
    given = options or {}
    if unknown := [key for key in given if key not in _OPTIONS]:
        raise ValueError(f"The potluck backend takes the options {', '.join(_OPTIONS)}, not {unknown[0]!r}.")
    if not isinstance(gradients := given.get("gradients", False), bool):
        raise TypeError(f"The option gradients must be True or False, not {gradients!r}.")
    if gradients:
        return Graphs(Stages(chosen_devices(given.get("devices", "auto"), given.get("memory"))), options)
    ids = resolve_devices(given.get("devices", "auto"), vulkan=True)
    layout = _BesideOtherGraphs({}, given.get("parallel", True), options=options)
    check_devices(ids)
    machine = Machine(ids, memory_limits(given.get("memory"), len(ids)))
    return _Devices(Compiler(machine, layout, Sources()), Session(machine, _GRAPHS))


class _WithParameters(torch.nn.Module):
    """Dynamo passes parameters as arguments. Here they are a module's own again, to be uploaded once."""

    def __init__(self, graph: torch.fx.GraphModule, fixed: Sequence[bool], parameters: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.fixed = graph, fixed
        self.weights = torch.nn.ParameterList(parameters)

    def forward(self, *args: Any) -> Any:
        weights, others = iter(self.weights), iter(args)
        return self.graph(*(next(weights if is_fixed else others) for is_fixed in self.fixed))


@dataclass(frozen=True)
class _BesideOtherGraphs(WholeOperations):
    """Places a graph in the memory that the weights of the model's other graphs leave."""

    options: object = None  # Held, so that no other object takes its id.

    def arrange(self, graph: Graph, axes: BatchAxes | None, machine: Machine, homes: Homes) -> CompiledGraph:
        rest = copy.copy(machine)
        rest.limits = list(machine.limits)
        for weight in homes.keys() - set(graph.weights.values()):
            for device in homes[weight]:
                rest.limits[device] -= aligned(weight.nbytes, machine.backends[device].alignment)
        return super().arrange(graph, axes, rest, homes)
