"""Cut the graph of a module's call into stages, one for each device, as a training step's is.

What passes between the caller and the stages goes by *ports*. A port is any key that both ends agree on.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from potluck.compiler.passes.training.dropping import Activations
from potluck.compiler.passes.training.stages import Cutter, Homes, Part
from potluck.compiler.planning.pipeline import partition
from potluck.compiler.trace.call import Signature
from potluck.compiler.trace.capture import Capture
from potluck.compiler.training import fuse_layers, fuse_step
from potluck.errors import CaptureError
from potluck.ir.bundle import BUNDLE
from potluck.ir.graph import Graph, Weight, alias_of
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize

SEED = "seed"
_UNITS = 64  # Cuts are looked for between so many runs of weights, at most.


@dataclass(frozen=True, eq=False)
class Piece:
    """One stage's part of a call. Its graph has the form that `trace/call.py` gives a whole call.

    The caller's ports are ("input", i), `SEED`, ("result", i), ("old", weight) and ("tangent", i). A gradient
    that is returned has the key of `Signature.returned` as its port, and each stage may give a term of it.
    """

    stage: int
    capture: Capture
    inputs: tuple[Hashable, ...]
    tangents: tuple[Hashable, ...]
    results: tuple[Hashable, ...]
    remembered: tuple[Weight, ...]
    changed: tuple[Weight, ...]
    stored: tuple[Weight, ...]
    returned: tuple[Hashable, ...]  # The parameters come first.
    read: tuple[Weight, ...]  # The model's tensors that are at home on this stage.
    borrowed: tuple[Weight, ...] = ()  # State of another stage's. Each is an input, and its own port.


def whole(capture: Capture) -> Piece:
    """For one device."""
    own: Signature = capture.signature
    inputs, tangents, results = _ports(capture)
    return Piece(
        0, capture, inputs, tangents, results, own.remembered, own.changed, own.stored, own.returned, own.read
    )


def _ports(capture: Capture) -> tuple[tuple[Hashable, ...], ...]:
    own: Signature = capture.signature
    return (
        (*(("input", i) for i in range(len(capture.graph.inputs) - len(own.seeded) - 1)), SEED),
        tuple(("tangent", i) for i in own.seeded),
        tuple(("result", i) for i in own.made),
    )


class CallCutter:
    def __init__(self, capture: Capture, fuses_attention: bool) -> None:
        self._capture, self._own = capture, capture.signature
        graph = specialize(capture.graph, Binding(capture.equalities))
        graph = (fuse_step if fuses_attention else fuse_layers)(graph)
        (bundle,) = [op for op in graph.ops if op.target is BUNDLE]
        inputs, tangents, results = _ports(capture)
        # Each result gets a value that nothing reads, which tells it from what a later stage is sent.
        ends = [alias_of(value) for value in bundle.args[0][: len(results)]]
        made = [op.outputs[0] for op in ends]
        self._ports = dict(zip((*graph.inputs, *made), (*inputs, *tangents, *results), strict=True))
        self._tangents = graph.inputs[len(inputs) :]
        keys = (*self._own.stored, *self._own.returned)
        self._keys = {key.source.name if type(key) is Weight else f"input {key}": key for key in keys}
        self._changed = {weight.source.name: weight for weight in self._own.changed}
        new = bundle.args[0][len(results) + len(self._own.remembered) :]
        ops = tuple(each for op in graph.ops for each in (ends if op is bundle else [op]))
        graph = replace(graph, ops=ops, outputs=(*made, *graph.outputs[1:], *new))
        nbytes = Activations(capture.typical).nbytes
        self._cutter = Cutter(graph, [*self._keys], [*self._changed], nbytes, len(made))

    def homes(self, size: Callable[[Weight], int], shares: Callable[[int], Mapping[int, int]]) -> Homes:
        """A cut in which each stage has about its share. `shares` divides so many bytes among the stages."""
        sizes = {weight.source.name: size(weight) for weight in self._own.read}
        if not (units := [unit for unit in self._cutter.units(sizes, _UNITS) if unit.names]):
            return {}
        nbytes = [sum(sizes[name] for name in unit.names) for unit in units]
        rooms = {stage: room for stage, room in shares(sum(nbytes)).items() if room}
        stages = sorted(sorted(rooms, key=lambda stage: -rooms[stage])[: len(units)]) or [0]
        free = [0.0] * len(units)
        starts = partition([free] * len(stages), free, nbytes, [rooms.get(each, 0) for each in stages], 1)
        spans = zip(stages, starts, [*starts[1:], None], strict=True)
        return {name: stage for stage, a, b in spans for unit in units[a:b] for name in unit.names}

    def pieces(self, homes: dict[str, int], count: int) -> list[Piece]:
        """A tensor that has no home yet gets that of the stage which writes it, or first reads it."""
        parts = self._cutter.parts(homes, count)
        uses = [(name, stage) for stage, part in enumerate(parts) for name in part.changed]
        uses += [(w.source.name, i) for i, part in enumerate(parts) for w in part.graph.weights.values()]
        firsts, last = dict(reversed(uses)), max((stage for _, stage in uses), default=0)
        for name in (weight.source.name for weight in self._own.read):
            homes.setdefault(name, firsts.get(name, last))
        if shared := [name for name, stage in uses if name in self._changed and stage != homes[name]]:
            raise CaptureError(
                f"The forward pass writes to {min(shared)}, which several stages use. Wrap this model for "
                "one device."
            )
        busy = [i for i, p in enumerate(parts) if p.results or p.changed or p.gradients or p.returned]
        return [self._piece(parts, stage, homes) for stage in busy]

    def _piece(self, parts: Sequence[Part], stage: int, homes: Homes) -> Piece:
        own, part, ports = self._own, parts[stage], dict(self._ports)
        graph, weights = part.graph, dict(part.graph.weights)
        away = {v: w for v, w in weights.items() if w.is_cache and homes[w.source.name] != stage}
        weights = {value: weight for value, weight in weights.items() if value not in away}
        ports |= away
        split = len(graph.inputs) - part.tangents
        inputs = [*(value for value in graph.inputs[:split] if value not in self._tangents), *away]
        late = [*(value for value in graph.inputs[:split] if value in self._tangents), *graph.inputs[split:]]

        remembered = tuple(weight for weight in own.remembered if weight.source.name in part.changed)
        values = {weight: value for value, weight in weights.items()}
        old = [values.get(weight) or Value("", weight.shape, weight.dtype) for weight in remembered]
        weights |= dict(zip(old, remembered, strict=True))
        (bundle,) = [op for op in graph.ops if op.target is BUNDLE]
        held = [*part.results, *old, *bundle.args[0][len(part.results) :]]
        ops = [
            Op(BUNDLE, (held,), {}, (Value("", (), torch.float32),)) if op is bundle else op
            for op in graph.ops
        ]
        first = ops[graph.ops.index(bundle)].outputs[0]

        # The terms of a tied weight's gradient go to its home, whose backward pass comes later.
        gradients: dict[Hashable, Value] = {}
        for name, value in zip(part.gradients, graph.outputs[1:], strict=False):
            home = homes.get(name, stage)
            for other in range(stage + 1, len(parts)) if home == stage else ():
                if name in parts[other].gradients:
                    late.append(term := replace(value))
                    ports[term] = (name, other)
                    ops.append(Op(aten.add.Tensor, (value, term), {}, (value := replace(value),)))
            goes_home = home < stage and name in parts[home].gradients
            gradients[(name, stage) if goes_home else self._keys[name]] = value
        stored = tuple(w for w in own.stored if w in gradients and homes[w.source.name] == stage)
        gradients |= {value: value for value in part.returned}
        returned = sorted(
            (key for key in gradients if key not in stored), key=lambda k: type(k) is not Weight
        )
        outputs = (first, *(gradients[key] for key in (*stored, *returned)))
        graph = Graph((*inputs, *late), weights, tuple(ops), outputs)
        return Piece(
            stage,
            replace(self._capture, graph=graph, compiled={}),
            tuple(ports.get(value, value) for value in inputs),
            tuple(ports.get(value, value) for value in late),
            tuple(ports.get(value, value) for value in part.results),
            remembered,
            tuple(self._changed[name] for name in part.changed),
            stored,
            tuple(returned),
            tuple(weight for weight in own.read if homes[weight.source.name] == stage),
            tuple(away.values()),
        )
