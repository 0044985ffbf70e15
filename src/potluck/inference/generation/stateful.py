"""Run a method of a model on the devices, and repeat what it does to its arguments and to its modules.

A `Program` takes values and returns values. A step of generation also changes its cache, and some models
keep tensors in their modules from step to step. All of those go into the graph, and come out again.
"""

import types
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from potluck.compiler.inference import Compiler
from potluck.compiler.passes.resident import state_of
from potluck.compiler.planning.layouts import CompiledGraph
from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.forward import Signature
from potluck.compiler.trace.tree_spec import flatten
from potluck.inference.generation.packing import Layout, Packing
from potluck.ir.graph import Source
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor, upload

Function = Callable[..., Any]
_KINDS = 4096  # Of call, whose captures are kept. A model that runs module by module has several for each.


class StatefulCalls:
    """Calls into one model. No call changes an object of a class in `unchanging`."""

    def __init__(
        self, model: nn.Module, compiler: Compiler, session: Session, unchanging: Collection[type]
    ) -> None:
        self._model, self._compiler, self._session, self._unchanging = model, compiler, session, unchanging
        self._modules = [vars(module) for module in model.modules()]
        self._counters: set[str] = set()
        # The modules' attributes that may come to hold state, with what each held at first.
        self._attributes = {
            (number, name): item
            for number, attributes in enumerate(self._modules)
            for name, item in attributes.items()
            if item is None or isinstance(item, Tensor)
        }
        self._captures: dict[Hashable, Captures] = {}
        self._held: dict[DeviceTensor, Tensor] = {}  # The host's tensors that the devices have copies of.
        self.tracing = False

    def forget_copies(self) -> None:
        self._held = {}

    def pack(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Packing, Layout]:
        """Calls with equal layouts differ only in their tensors."""
        state = {
            (number, name): item
            for (number, name), first in self._attributes.items()
            if (item := self._modules[number].get(name)) is not first
        }
        packing = Packing(self._counters, self._unchanging)
        return packing, packing.pack((tuple(args), tuple(kwargs.items()), tuple(state.items())))

    def call(self, function: Function, packing: Packing, layout: Layout, resident: Collection[Tensor]) -> Any:
        """`resident` are arguments to leave on the devices, as `with_resident_inputs` describes."""
        tensors, staying = packing.tensors, set(map(id, resident))
        positions = tuple(i for i, tensor in enumerate(tensors) if id(tensor) in staying)
        kind = (function, layout, positions)
        key = (self, kind, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        signature, compiled = self._session.remembered(key, lambda: self._compile(*kind, tensors))
        inputs = [*tensors, *signature.buffers]

        def run() -> list[Tensor]:
            self._session.reserve(compiled.schedule)
            if positions:
                self._send(compiled.schedule, {state_of(i): tensors[i] for i in positions})
            return self._session.start(compiled.schedule, compiled.scatter(inputs))()

        device = next((tensor.device for tensor in tensors if tensor.numel()), torch.device("cpu"))
        results = compiled.gather(self._session.driving(run), device)
        for i in reversed(signature.changed):
            inputs[i].copy_(results.pop())
        made, result_layout = signature.result.fill(results)
        tensors += made
        result, _, state = packing.unpack(result_layout())
        for (number, name), item in state:
            self._attributes.setdefault((number, name), None)
            self._modules[number][name] = item
        return result

    def _send(self, schedule: Schedule, tensors: dict[Any, Tensor]) -> None:
        """Upload those of the tensors that the devices do not hold since the call before."""
        held, self._held = self._held, {}
        wanted: dict[DeviceTensor, Tensor] = {}
        for memory, needs in zip(self._session.memories, schedule.memory, strict=True):
            own = {memory.tensors[weight]: weight for weight in needs.weights if weight.source in tensors}
            wanted |= {place: tensors[weight.source] for place, weight in own.items()}
            upload(
                (place, replace(weight, source=Source("a cache", wanted[place])).load())
                for place, weight in own.items()
                if held.get(place) is not wanted[place]
            )
        self._held = wanted

    def _compile(
        self, function: Function, layout: Layout, positions: tuple[int, ...], tensors: Sequence[Tensor]
    ) -> tuple[Signature, CompiledGraph]:
        def step(_: nn.Module, *fakes: Tensor) -> tuple[list[Tensor], Callable[[], Layout]]:
            packing = Packing(set(self._counters), self._unchanging)
            packing.tensors += fakes
            args, kwargs, state = packing.unpack(layout)
            for (number, name), item in state:
                self._modules[number][name] = item
            before = [dict(attributes) for attributes in self._modules]
            result = function(*args, **dict(kwargs))
            state = tuple(
                ((number, name), item)
                for number, attributes in enumerate(self._modules)
                for name, item in attributes.items()
                if item is not (was := before[number].get(name))
                and (isinstance(item, Tensor) or isinstance(was, Tensor))
            )
            result_layout = packing.pack((result, (args, kwargs), state))
            for (number, name), _item in state:  # Or the trace would warn that they are not carried.
                self._modules[number][name] = before[number].get(name)
            # A function is a constant to the trace, which so keeps the layout with its signature.
            return packing.tensors[len(fakes) :], lambda: result_layout

        captures = self._captures.setdefault((function, layout), Captures())
        if len(self._captures) > _KINDS:
            del self._captures[next(iter(self._captures))]
        self.tracing = True
        try:
            method, spec = types.MethodType(step, self._model), flatten((tuple(tensors), {}))[1]
            graph, signature = self._compiler.call(captures, method, spec, tensors, positions)
        finally:
            self.tracing = False
        return signature, self._compiler.arrange(graph, None, self._session.homes())
