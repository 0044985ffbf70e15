"""`generate` of a wrapped model: a `Program` in the same session, which shares the frozen weights."""

import sys
from typing import Any

import torch

from potluck.autograd.mirrors import Mirrors
from potluck.compiler.inference import Compiler
from potluck.compiler.planning.layouts import WholeOperations
from potluck.compiler.trace.reads import Reads
from potluck.inference.program import Program
from potluck.ir.graph import DeviceState

_KEPT = 4  # Programs, for states of the model's Python such as an adapter on and off.


class Generation:
    def __init__(self, mirrors: Mirrors, model: Any) -> None:
        self._mirrors, self._model = mirrors, model
        self._programs: list[tuple[Reads, int, Program]] = []

    def __call__(self, inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        program = self._mirrors.device.use(self._prepare)
        if generation_config is not None:
            options["generation_config"] = generation_config
        else:  # A program is greedy unless asked, where a model follows its own configuration.
            options.setdefault("do_sample", bool(self._model.generation_config.do_sample))
        given = options.pop("input_ids", None)
        return program.generate(given if inputs is None else inputs, **options)

    def _prepare(self) -> Program:
        mirrors, device = self._mirrors, self._mirrors.device
        mirrors.adopt()
        mirrors.send(mirrors.by_id.values())
        # Inference arranges weights in its own way, so it has a copy of those that training changes.
        state = [mirror for mirror in mirrors.by_id.values() if isinstance(mirror.weight.source, DeviceState)]
        mirrors.fetch(state)
        torch.autograd.graph.increment_version([mirror.alias for mirror in state])
        device.overwrite(range(sys.maxsize))
        for reads, revision, program in self._programs:
            if revision == mirrors.revision and (reads.are_identical() or reads.are_equal()):
                return program
        (reads := Reads(mirrors.weights)).cover(self._model)
        compiler = Compiler(device.machine, WholeOperations({}, True), mirrors.sources)
        program = Program(self._model, compiler, device.session)
        self._programs = [(reads, mirrors.revision, program), *self._programs][:_KEPT]
        return program
