"""`generate` of a wrapped model, by a `Program`.

On one device that has the room, it runs in the same session, and shares the frozen weights. Otherwise it has
a session of its own over all the devices, and the two take turns in the memory that the trained state leaves.
"""

import copy
import sys
from typing import Any

import torch

from potluck.autograd.mirrors import Mirrors
from potluck.backends.rates import NOMINAL, TYPICAL_GPU
from potluck.compiler.inference import Compiler
from potluck.compiler.planning.layouts import WholeOperations
from potluck.compiler.planning.machine import Machine
from potluck.compiler.trace.reads import Reads
from potluck.inference.program import Program
from potluck.ir.graph import DeviceState
from potluck.runtime.session import Session
from potluck.training.planning.limits import weight_bytes

_KEPT = 4  # Programs, for states of the model's Python such as an adapter on and off.
_FULL = 0.8  # If weights would take more of the devices' room, the CPU takes some layers.


class Generation:
    def __init__(self, mirrors: Mirrors, model: Any) -> None:
        self._mirrors, self._model = mirrors, model
        self._programs: list[tuple[Reads, Any, Program]] = []
        self._own: Session | None = None

    def __call__(self, inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        if generation_config is not None:
            options["generation_config"] = generation_config
        else:  # A program is greedy unless asked, where a model follows its own configuration.
            options.setdefault("do_sample", bool(self._model.generation_config.do_sample))
        given = options.pop("input_ids", None)
        program = self._mirrors.stages.use(self._prepare)
        try:
            return program.generate(given if inputs is None else inputs, **options)
        finally:
            if own := self._own:
                own.use(own.vacate)

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own, self._programs = None, []

    def _session(self) -> Session:
        devices = self._mirrors.stages.devices
        ids = [device.backend.id for device in devices]
        limits: list[Any] = [device.limit - device.memory.reserved for device in devices]
        if "cpu" not in ids and weight_bytes(self._model) > _FULL * sum(limits):
            ids, limits = [*ids, "cpu"], [*limits, None]
        if len(ids) == 1:
            if self._own:
                self.close()
            devices[0].overwrite(range(sys.maxsize))
            return devices[0].session
        for device in devices:
            device.session.vacate()
        count = len(devices)
        if not self._own or (self._own.machine.asked, self._own.machine.limits[:count]) != (
            len(ids),
            limits[:count],
        ):
            self.close()
            self._own = Session(machine := Machine(ids, limits))
            # Measuring would take memory that the trained state may have left no room for.
            machine.measured = [NOMINAL if each == "cpu" else TYPICAL_GPU for each in machine.ids]
        return self._own

    def _prepare(self) -> Program:
        mirrors = self._mirrors
        mirrors.adopt()
        mirrors.send(mirrors.by_id.values())
        # Inference arranges weights in its own way, so it has a copy of those that training changes.
        state = [mirror for mirror in mirrors.by_id.values() if isinstance(mirror.weight.source, DeviceState)]
        mirrors.fetch(state)
        torch.autograd.graph.increment_version([mirror.alias for mirror in state])
        session = self._session()
        machine = copy.copy(session.machine)
        machine.limits = [n - own.reserved for n, own in zip(machine.limits, session.memories, strict=True)]
        key = mirrors.revision, session, machine.limits
        for reads, known, program in self._programs:
            if known == key and (reads.are_identical() or reads.are_equal()):
                return program
        (reads := Reads(mirrors.weights)).cover(self._model)
        compiler = Compiler(machine, WholeOperations({}, True), mirrors.sources)
        program = Program(self._model, compiler, session)
        self._programs = [(reads, key, program), *self._programs][:_KEPT]
        return program
