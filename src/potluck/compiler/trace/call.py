"""Trace a call of a module, with the gradients that autograd may later ask of it, as one graph.

The graph's inputs are the arguments' tensors, a seed, and the gradients of some results. Its first output is
a bundle of all that the forward pass gives. The rest are gradients.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.compiler.trace.draws import Draws
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.failures import Wording
from potluck.compiler.trace.patches import replaced
from potluck.compiler.trace.reads import Reads
from potluck.compiler.trace.recording import gradients_of, recording
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.tape import Tape, Untraceable
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.errors import error_class
from potluck.ir.bundle import BUNDLE
from potluck.ir.graph import Graph, Weight, is_random
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding
from potluck.weights.sources import Sources

_SMALL = 64 << 10  # Bytes. A smaller result is made whether or not anyone reads it.
_BREAKS = 'torch.compile(model, backend="potluck", options={"gradients": True}) runs such code between graphs'
# For each operation that takes running statistics: where those are, and where its `training` is.
_STATISTICS = {
    aten._native_batch_norm_legit_functional.default: (slice(3, 5), 5),
    aten.native_batch_norm_backward.default: (slice(3, 5), 7),
}


class Demand(NamedTuple):
    """What the caller is expected to want of a call. Results go by their numbers."""

    read: frozenset[int] | None = frozenset()  # Large results to make too. None is all.
    seeded: frozenset[int] | None = None  # The results that get a gradient. None leaves that to a guess.
    returned: frozenset[Weight] = frozenset()  # Parameters whose gradients autograd itself must handle,
    skipped: frozenset[Weight] = frozenset()  # and those whose gradients it does not want.


class Signature(NamedTuple):
    result: TreeSpec  # Of what the call returns, and of what it assigns to `attributes`.
    places: tuple[int | Tensor, ...]  # Of that tree's tensors: a result, ~n for input n, or a parameter.
    attributes: tuple[tuple[dict[str, Any], str], ...]
    results: tuple[Value, ...]
    differentiable: frozenset[int]
    feeders: Mapping[int, Sequence[int]]  # The nearest results that each was computed from, in their order.
    written: Mapping[int, int]  # For each input that the call changes, the result that it then holds.
    # The bundle has the results that are `made`, the old values of `remembered`, and the new of `changed`.
    made: tuple[int, ...]
    remembered: tuple[Weight, ...]  # Those of `changed` that the results depend on.
    changed: tuple[Weight, ...]
    seeded: tuple[int, ...]
    read: tuple[Weight, ...]  # The model's tensors that the call uses.
    trained: tuple[Weight, ...]  # Those of them that need gradients.
    stored: tuple[Weight, ...]  # The parameters whose gradients are the next outputs,
    returned: tuple[Weight | int, ...]  # and the parameters and inputs whose gradients are the last.
    halves: bool  # Whether products are in mixed precision.
    draws: bool  # Whether it takes numbers from torch's own generator.


@dataclass(frozen=True)
class NoCache:
    """Stands for the key-value cache that a transformers model returns."""

    def __getattr__(self, name: str) -> Any:
        raise error_class(AttributeError)(
            "A wrapped model's call keeps no key-value cache. Use model.generate, which has its own."
        )


@dataclass(frozen=True, eq=False)
class Call:
    """`function(*args, **kwargs)`, which is the `forward` of `model`."""

    function: Callable[..., Any]
    model: nn.Module
    weights: Mapping[int, Weight]  # Of each of the model's tensors, by its id.
    sources: Sources
    reads: Reads
    demand: Demand
    differentiable: Sequence[bool] | None  # Which inputs are. None if gradients are off.
    autocast: torch.dtype | None
    narrows: bool  # Whether autocast is left to the compiler, which rounds only the products' operands.
    wording = Wording(
        "The wrapped model",
        f"In the place of potluck.wrap, {_BREAKS}.",
        f"Check that the model itself takes these inputs. If it does, {_BREAKS}.",
    )

    def trace(
        self, shapes: Shapes, spec: TreeSpec, inputs: Sequence[Value], like: Sequence[Tensor]
    ) -> tuple[Graph, Signature]:
        tape, effects = Tape(shapes, self.weights, self.sources), Effects(self.model)
        inputs = [*inputs, Value("seed", (), torch.int64)]
        *leaves, seed = (tape.input(value, "cpu") for value in inputs)
        for leaf, needs in zip(leaves, self.differentiable or (), strict=False):
            leaf.requires_grad_(needs)
        with (
            self.reads.recording(self.model),
            recording(shapes, tape, effects, self.function, self.differentiable is not None) as (draw, _),
            replaced(Tensor, "register_hook", _register_changing_hook),
            replaced(torch_private.BatchNorm, "forward", _batch_norm),
        ):
            draw(Draws(seed))
            given = [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]  # It may write to them.
            args, kwargs = spec.fill(given)
            with self._precision() as asked:
                returned = torch_private.tree_map(_without_cache, self.function(*args, **kwargs))
            assigned = _assigned(effects)
            tensors, result = flatten((returned, [value for *_, value in assigned]))
            results, places, written = _results(tape, tensors, given)
            values = [tape.value(each) for each in results]
            changed = {self.weights[id(old)]: new for old, new in effects.changed(tape)}
            own = self._own(tape)
            draws = any(map(is_random, tape.ops))
            sizes = Binding(shapes.examples)([value.nbytes for value in values])
            differentiable = frozenset(i for i, each in enumerate(results) if each.requires_grad)
            outright = {place for place in places[: len(flatten(returned)[0])] if type(place) is int}
            seeded = self._seeded(differentiable, outright, sizes, [not value.shape for value in values])
            # Numbers from torch's generator come again only if the same operations draw them.
            read = range(len(results)) if self.demand.read is None or draws else self.demand.read
            smallest = min(outright & {*range(len(results))}, key=sizes.__getitem__, default=None)
            needed = {*read, *seeded, *written.values(), smallest}
            made = _made(sizes, needed, sum(Binding(shapes.examples)([value.nbytes for value in inputs])))
            used = _sources(tape.ops, values)
            old = {weight: value for value, weight in tape.weights.items() if weight in changed}
            remembered = tuple(weight for weight in changed if old.get(weight) in used)
            parts = [*(values[i] for i in made), *map(old.get, remembered), *changed.values()]
            tape.ops.append(bundle := Op(BUNDLE, (parts,), {}, (Value("", (), torch.float32),)))
            wanted: dict[Any, Tensor] = {
                weight: tensor
                for weight, tensor in own.items()
                if tensor.requires_grad and self.differentiable is not None
            }
            trained = tuple(wanted)
            wanted = {
                weight: tensor for weight, tensor in wanted.items() if weight not in self.demand.skipped
            }
            wanted |= {index: leaf for index, leaf in enumerate(leaves) if leaf.requires_grad}
            inputs += (tangents := [dataclasses.replace(values[i]) for i in seeded])
            gradients = _gradients(tape, [results[i] for i in seeded], tangents, wanted)
            feeders = _feeders(results)
        stored = tuple(key for key in gradients if type(key) is Weight and key not in self.demand.returned)
        rest = tuple(sorted(gradients.keys() - {*stored}, key=list(gradients).index))
        outputs = (*bundle.outputs, *(gradients[key] for key in (*stored, *rest)))
        facts: list[Any] = [result, places, tuple(each[:2] for each in assigned), tuple(values)]
        facts += [differentiable, feeders, written, made, remembered, tuple(changed), seeded, tuple(own)]
        facts += [trained, stored, rest, any(asked), draws]
        return Graph(tuple(inputs), tape.weights, tuple(tape.ops), outputs), Signature(*facts)

    @contextlib.contextmanager
    def _precision(self) -> Iterator[list[bool]]:
        """The list says whether autocast was asked for, here or in the model, and left to the compiler."""
        asked: list[bool] = []
        enable = torch.set_autocast_enabled

        def note(device: str, enabled: bool) -> None:
            asked.append(enabled) if device == "cpu" else enable(device, enabled)

        with (
            replaced(torch, "set_autocast_enabled", note) if self.narrows else contextlib.nullcontext(),
            torch.autocast("cpu", self.autocast, self.autocast is not None, cache_enabled=False),
        ):
            yield asked

    def _own(self, tape: Tape) -> dict[Weight, Tensor]:
        real = [tensor for tensor in tape.tensors() if not isinstance(tensor, torch_private.FakeTensor)]
        if self.differentiable is not None and any(
            t.requires_grad and id(t) not in self.weights for t in real
        ):
            raise Untraceable(
                "it uses a tensor that needs a gradient, but is neither a parameter of the wrapped model nor "
                "an argument of the call. Make it one of those"
            )
        return {self.weights[id(tensor)]: tensor for tensor in real if id(tensor) in self.weights}

    def _seeded(
        self, differentiable: frozenset[int], outright: set[int], sizes: Sequence[int], scalar: Sequence[bool]
    ) -> tuple[int, ...]:
        """The guess is a loss, or else the smallest result that was read, or else the smallest of all."""
        read, seeded = self.demand.read, self.demand.seeded
        if seeded is not None or read is None:
            return tuple(sorted(differentiable if seeded is None else differentiable & seeded))
        ranked = sorted(differentiable & outright, key=lambda i: (not scalar[i], i not in read, sizes[i], i))
        return tuple(ranked[:1])


def _made(sizes: Sequence[int], needed: Collection[int | None], input_bytes: int) -> tuple[int, ...]:
    """To make a result later takes a copy of the inputs, so that pays only for more bytes than theirs."""
    later = {i for i, size in enumerate(sizes) if size >= _SMALL and i not in needed}
    pays = sum(sizes[i] for i in later) > input_bytes
    return tuple(i for i in range(len(sizes)) if not (pays and i in later))


def _without_cache(item: Any) -> Any:
    return NoCache() if any(kind.__name__ == "Cache" for kind in type(item).__mro__) else item


def _assigned(effects: Effects) -> list[tuple[dict[str, Any], str, Any]]:
    """What each call must assign to the modules again, such as an auxiliary loss that the loop reads."""
    for name, container in effects.filled():
        if not isinstance(container, dict):
            raise Untraceable(f"it adds to the list {name}, which would happen only once. Return the items")
        warnings.warn(
            f"The model writes to the dict {name}, but on the device that does not happen. If other code "
            "reads it, return the items from forward.",
            stacklevel=1,
        )
    found = []
    for table, name, value in effects.assigned():
        with contextlib.suppress(TypeError):
            # The hooks that a model installs as it runs are undone, so its note of them must be too.
            if (flatten(value)[0] or type(value) in (int, float, bool)) and "hook" not in name:
                found.append((table, name, value))
    return found


def _results(
    tape: Tape, tensors: Sequence[Tensor], given: Sequence[Tensor]
) -> tuple[list[Tensor], tuple[int | Tensor, ...], dict[int, int]]:
    """The distinct tensors that the call computes, and `Signature`'s `places` and `written`."""
    inputs, numbers = {id(tensor): ~i for i, tensor in enumerate(given)}, dict[int, int]()
    results: list[Tensor] = []

    def number(tensor: Tensor) -> int:
        if numbers.setdefault(id(tensor), len(results)) == len(results):
            results.append(tensor)
        return numbers[id(tensor)]

    places = tuple(
        inputs[id(t)] if id(t) in inputs else t if isinstance(t, nn.Parameter) else number(t) for t in tensors
    )
    return results, places, {i: number(tensor) for i, tensor in enumerate(given) if tape.was_written(tensor)}


def _sources(ops: Sequence[Op], values: Sequence[Value]) -> set[Value]:
    """All that the values were computed from. In training, a norm only updates its running statistics."""
    needed = set(values)
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            statistics, training = _STATISTICS.get(op.target, (slice(0), None))
            unused = op.args[statistics] if training and op.args[training] else ()
            needed.update(value for value in op.inputs if value not in unused)
    return needed


def _gradients(
    tape: Tape, results: Sequence[Tensor], tangents: Sequence[Value], wanted: Mapping[Any, Tensor]
) -> dict[Any, Value]:
    """Of those of the wanted tensors that the results depend on."""
    if not (results and wanted):
        return {}
    seeds = [tape.input(tangent, "cpu") for tangent in tangents]
    found = gradients_of(results, list(wanted.values()), tape, seeds)
    return {key: tape.value(each) for key, each in zip(wanted, found, strict=True) if each is not None}


def _feeders(results: Sequence[Tensor]) -> dict[int, list[int]]:
    numbers: dict[Any, int] = {(x.grad_fn, x.output_nr): i for i, x in enumerate(results) if x.grad_fn}
    found: dict[int, list[int]] = {}
    for (start, _), number in numbers.items() if len(numbers) > 1 else ():
        edges: set[Any] = set()
        nodes = {start}
        while new := {edge for node in nodes - {None} for edge in node.next_functions} - edges:
            edges |= new
            nodes = {edge[0] for edge in new if edge not in numbers}
        found[number] = sorted(numbers[edge] for edge in edges if edge in numbers)
    return {number: found[number] for number in TopologicalSorter(found).static_order() if found[number]}


def _batch_norm(norm: Any, input: Tensor, forward: Any = torch_private.BatchNorm.forward) -> Tensor:
    """With no momentum, as in `swa_utils.update_bn`, torch's own code takes the count out of its tensor."""
    if norm.momentum is not None or not (norm.training and norm.track_running_stats):
        return forward(norm, input)
    torch_private.check_input_rank(norm, input)
    mean, variance = torch.zeros_like(norm.running_mean), torch.ones_like(norm.running_var)
    result = nn.functional.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    for running, new in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.add_((new - running) / count)
    return result


def _register_changing_hook(tensor: Tensor, hook: Any, register: Any = Tensor.register_hook) -> Any:
    """What a hook does to a gradient is traced. One that only looks at it would see no numbers."""

    def checked(gradient: Tensor) -> Tensor:
        if (new := hook(gradient)) is None:
            raise Untraceable("a hook that it puts on a tensor would never fire on the device")
        return new

    return register(tensor, checked)
