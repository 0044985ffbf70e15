"""One call of a wrapped module: its forward pass, its place in torch's autograd graph, and its backward pass.

Graphs are made for what the caller wanted of the last such call: which results it read, and which got
gradients. If it wants something else this time, the forward pass runs again with other graphs, on the same
inputs, random numbers and weights. So a large result is not made unless someone has been seen to read it.
"""

import warnings
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from potluck import torch_private
from potluck.autograd.device import Device
from potluck.autograd.gradients import Gradient, Gradients
from potluck.autograd.mirror import Mirror
from potluck.autograd.mirrors import Mirrors
from potluck.autograd.paths import PARTIAL, linked, outer_part
from potluck.autograd.stages import Passage
from potluck.autograd.watched import Keeper, placeholder, release, watch
from potluck.compiler.call_stages import SEED
from potluck.compiler.calls import Passes
from potluck.compiler.trace.call import Demand, Signature
from potluck.devices.generators import fork_rng, rng_state
from potluck.errors import Error, OutOfMemory
from potluck.ir.builder import Builder
from potluck.ir.graph import DeviceState, Weight
from potluck.ir.ops import Value, aten
from potluck.ir.symbols import Binding
from potluck.runtime.tensors import download

if TYPE_CHECKING:
    from potluck.autograd.runner import Kind

_MANY = 16  # Forward passes of one kind that may be repeated before a warning.
_FORCED = 2  # How often results that nobody reads are made late, before they are made at once.
_NO_SEED = torch.zeros((), dtype=torch.int64, device="cpu")
_requires_grad = attrgetter("requires_grad")


@dataclass(frozen=True, eq=False)
class Compiled:
    """Each stage's passes, with the signature's weights looked up."""

    demand: Demand
    signature: Signature
    stages: Sequence[Passes]
    shapes: Sequence[tuple[int, ...]]  # Of each of the signature's results.
    read: frozenset[Mirror]  # What the call reads and does not change, and their tensors.
    tensors: Sequence[Tensor]
    changed: Sequence[Mirror]
    trained: Sequence[Tensor]
    stored: Sequence[tuple[Gradients, Sequence[Gradient]]]  # Those that each device adds to.

    @staticmethod
    def of(
        mirrors: Mirrors, demand: Demand, signature: Signature, binding: Binding, stages: Sequence[Passes]
    ) -> "Compiled":
        own, shapes = (
            mirrors.by_weight,
            [tuple(map(int, binding(value.shape))) for value in signature.results],
        )
        changed = [own[weight] for weight in signature.changed]
        read = frozenset(own[weight] for weight in signature.read if weight in own) - {*changed}
        trained = [own[weight].leaf for weight in signature.trained]
        stored = [own[weight].gradient for each in stages if not each.hosted for weight in each.piece.stored]
        tensors = [mirror.tensor for mirror in read]
        return Compiled(
            demand, signature, stages, shapes, read, tensors, changed, trained, mirrors.by_device(stored)
        )


class Call:
    """Making it runs the forward pass. That, and all its methods that run graphs, are within `Stages.use`."""

    def __init__(self, mirrors: Mirrors, kind: "Kind", compiled: Compiled, tensors: Sequence[Tensor]) -> None:
        self.mirrors, self._kind, self.compiled, self._first = mirrors, kind, compiled, compiled
        signature = compiled.signature
        mirrors.send(chain(compiled.read, compiled.changed))
        if compiled.changed:
            keep_promises(mirrors, compiled.changed)
        if not mirrors.stages.take(compiled.stages):  # Keeping promises may have taken memory.
            self.compiled = compiled = kind.compiled(compiled.demand, tensors, None)
        copies = signature.written or len(signature.made) < len(signature.results)
        seeded = any(passes.seeded for passes in compiled.stages)
        self._inputs: list[Tensor] | None = [x.clone() if copies else x.detach() for x in tensors]
        self._seed = torch.randint(1 << 62, (), device="cpu") if seeded else _NO_SEED
        self._count, self._generator = len(tensors), rng_state() if signature.draws else None
        self._old: dict[Hashable, Tensor] = {}  # What the buffers held that it has changed and read.
        self._passage: Passage | None = None
        self._made = self._forward({})
        if compiled.changed:
            mirrors.changed(compiled.changed)
        self._versions = list(map(torch_private.version, compiled.tensors))
        self._results: Sequence[weakref.ref[Tensor]] = ()
        self._promised: set[int] = set()
        self._awaited = False  # Whether a backward pass may still come.
        self._refusal: str | None = None  # Why the results that it promised cannot be made any more.
        self.copied: set[Mirror] = set()  # The weights that have changed since, and whose copies it reads.

    def _forward(self, earlier: Mapping[Weight, Weight]) -> dict[int, Tensor]:
        assert self._inputs is not None
        compiled, signature = self.compiled, self.compiled.signature
        given = {("input", i): x for i, x in enumerate(self._inputs)} | {SEED: self._seed} | self._old
        for weight in (weight for passes in compiled.stages for weight in passes.piece.borrowed):
            given[weight] = given[weight] if weight in given else self._borrow(weight, earlier)
        passage = self.mirrors.stages.forward(compiled.stages, given)
        self._passage = passage if signature.seeded else None
        self._old = {("old", weight): passage.tensors["old", weight] for weight in signature.remembered}
        return {number: passage.tensors.pop(("result", number)) for number in signature.made}

    def _borrow(self, weight: Weight, earlier: Mapping[Weight, Weight]) -> Tensor:
        """A weight that one stage trains and another reads too, such as a tied embedding."""
        mirror = self.mirrors.by_weight[weight]
        if (held := mirror.device.memory.tensors.get(earlier.get(weight, weight))) is None:
            return mirror.alias
        download([(held, tensor := torch.empty(weight.shape, dtype=weight.dtype, device="cpu"))])
        return tensor

    def results(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """As outputs of an autograd function of the inputs and the parameters."""
        compiled, made, self._made = self.compiled, self._made, {}
        results: Sequence[Tensor] = [
            made[i] if i in made else placeholder(compiled.shapes[i], value.dtype)
            for i, value in enumerate(compiled.signature.results)
        ]
        if compiled.signature.differentiable:
            self._awaited = True
            results = _Passes.apply(self, results, *tensors, *self.compiled.trained)
            results = linked(results, compiled.signature.feeders)
        self._results = list(map(weakref.ref, results))
        if promised := set(range(len(results))) - made.keys():
            self._promised = promised
            self.mirrors.promising.add(self)
            for number in promised:
                watch(results[number], _Promise(self, number))
        return results

    @property
    def owed(self) -> dict[int, Tensor]:
        """The results that are not made, and that someone could still read."""
        return {number: x for number in self._promised if (x := self._results[number]()) is not None}

    def read(self, number: int) -> None:
        """Whoever reads one result, such as one layer's hidden states, is likely to read its like."""
        if self._refusal:
            raise OutOfMemory(self._refusal)
        shapes = self.compiled.shapes
        self.make({each for each in self._promised if shapes[each] == shapes[number]}, True)

    def force(self) -> None:
        """Make what is owed while that is still possible, unless it does not fit. Nobody may ever read it."""
        kind = self._kind
        try:
            if kind.refusal is None:
                return self.make(self.owed.keys(), read=False)
        except OutOfMemory as error:
            kind.refusal = f"This result was not read before the weights changed, nor made then. {error}"
        self._refusal = kind.refusal
        self.mirrors.promising.discard(self)

    def make(self, numbers: Collection[int], read: bool) -> None:
        kind, demand = self._kind, self.compiled.demand
        demand = demand._replace(read=(demand.read or frozenset()).union(numbers))
        made, owed = self._repeat(demand), self.owed
        kind.forced += not read
        if read or kind.forced > _FORCED:
            kind.demand = kind.demand._replace(read=(kind.demand.read or frozenset()).union(numbers))
        for number in owed.keys() & made.keys():
            release(owed[number])
            owed[number].data = made[number]
        self._promised -= made.keys()
        self._tidy()

    def _repeat(self, demand: Demand) -> dict[int, Tensor]:
        assert self._inputs is not None
        self._kind.repeats += 1
        if self._kind.repeats == _MANY:
            warnings.warn(
                "A wrapped model's forward pass keeps running twice, which is slow. Either the loop takes "
                "gradients in several ways in turn, or the memory holds the activations of too few calls.",
                stacklevel=1,
            )
        earlier: Mapping[Weight, Weight] = {mirror.weight: _copy_of(mirror) for mirror in self.copied}
        self._passage = None
        self.compiled = self._kind.compiled(demand, self._inputs, earlier)
        with fork_rng(enabled=self._generator is not None):
            if self._generator is not None:
                torch.set_rng_state(self._generator)
            return self._forward(earlier)

    def _tidy(self) -> None:
        if not self._awaited:
            self._passage = None
        if not self.owed:
            self.mirrors.promising.discard(self)
            self._inputs = self._inputs if self._awaited else None

    def backward(self, node: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Gives the gradients of the inputs and of the trained parameters, but for those that it stores."""
        if all(gradient is None for gradient in gradients):
            return [None] * (self._count + len(self._first.trained))
        self._check()
        signature, stages = self.compiled.signature, self.mirrors.stages
        seeded = frozenset(i for i, gradient in enumerate(gradients) if gradient is not None)
        demand = Demand(self.compiled.demand.read, seeded, *self._destinations(node))
        expected = self.compiled.demand.returned.intersection(signature.trained), self.compiled.demand.skipped
        if (seeded, *demand[2:]) != (frozenset(signature.seeded), *expected):
            self._kind.demand = demand._replace(read=self._kind.demand.read)
            self._repeat(demand)
        self._check_hooks()
        # This comes first, since it may run a graph of its own, for which the arena may have to grow.
        staying = [(every, every.prepare(own)) for every, own in self.compiled.stored]
        if not stages.is_intact(self._passage):
            self._repeat(self.compiled.demand)
        assert self._passage
        tangents: dict[Hashable, Any] = {("tangent", i): gradients[i] for i in self.compiled.signature.seeded}
        found = stages.backward(self._passage, tangents)
        for every, own in self.compiled.stored:
            every.added(own)
        for every, own in staying:
            every.fetch(own)
        self._awaited = torch_private.keeps_graph()
        self._tidy()
        return list(map(found.get, (*range(self._count), *self._first.signature.trained)))

    def _check(self) -> None:
        if not self._awaited:
            raise RuntimeError(
                "Trying to backward through a wrapped model's call a second time. Give retain_graph=True to "
                "the first backward."
            )
        if (versions := list(map(torch_private.version, self._first.tensors))) != self._versions:
            pairs = zip(self._first.read, versions, self._versions, strict=True)
            name = min(mirror.source.name for mirror, new, old in pairs if new != old)
            raise RuntimeError(
                f"{name} was modified by an inplace operation between a wrapped model's forward pass and its "
                "backward pass, so the gradient would be wrong. Call backward before the optimizer's step."
            )

    def _check_hooks(self) -> None:
        signature, inner = self.compiled.signature, set[int]()
        for number, earlier in reversed(list(signature.feeders.items())):
            inner.update(earlier if number in inner or number in signature.seeded else ())
        for result in (self._results[number]() for number in inner):
            if result is not None and (result.retains_grad or any(torch_private.gradient_hooks(result))):
                raise Error(PARTIAL)

    def _destinations(self, node: Any) -> tuple[frozenset[Weight], frozenset[Weight]]:
        """`Demand`'s `returned` and `skipped`. Only a gradient that would go straight to `grad` is stored."""
        weights, tensors = self._first.signature.trained, self._first.trained
        if not torch_private.accumulates_everywhere():
            nodes = [each for each, _ in node.next_functions[self._count :]]
            wanted = frozenset(w for w, n in zip(weights, nodes, strict=True) if torch_private.is_awaited(n))
            return wanted, frozenset(weights) - wanted
        # DistributedDataParallel has hooks that cannot be seen.
        if self._kind.returns_all or (dist.is_available() and dist.is_initialized()):
            return frozenset(weights), frozenset()
        hooked = map(any, map(torch_private.gradient_hooks, tensors))
        return (
            frozenset(w for w, has_hooks in zip(weights, hooked, strict=True) if has_hooks),
            frozenset(
                w for w, trains in zip(weights, map(_requires_grad, tensors), strict=True) if not trains
            ),
        )


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, results: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        signature, ctx.call = call.compiled.signature, call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in signature.differentiable))
        if (
            not signature.written
        ):  # So that autograd notices if the caller changes them. Else they are copied.
            ctx.save_for_backward(*tensors[: len(tensors) - len(signature.trained)])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "A wrapped model has no second derivative, which create_graph=True asks for. Take the first "
                "one inside the model's forward, or call potluck.unwrap(model) first."
            )
        given = [*map(outer_part, gradients)]
        if not all(each is None or torch_private.has_storage(each) for each in given):
            raise Error(
                "A wrapped model takes one gradient at a time. Leave out is_grads_batched or vectorize, or "
                "call potluck.unwrap(model) first."
            )
        call, _ = ctx.call, ctx.saved_tensors
        if not call.mirrors.is_open:
            raise Error("The model was unwrapped between this forward pass and its backward pass.")
        return None, None, *call.mirrors.stages.use(lambda: call.backward(ctx, given))


class _Promise(Keeper):
    """Of a result that is made when something reads it."""

    def __init__(self, call: Call, number: int) -> None:
        self._call, self._number = call, number

    def bring(self) -> None:
        with torch_private.without_modes():
            self._call.mirrors.stages.use(lambda: self._call.read(self._number))


def _copy_of(mirror: Mirror) -> Weight:
    return Weight(
        DeviceState(f"earlier {mirror.weight.source.name}"), mirror.weight.shape, mirror.weight.dtype
    )


def keep_promises(mirrors: Mirrors, changing: Collection[Mirror]) -> None:
    """Before these weights change on the device, or with none, before it closes.

    A loop often still holds a step's logits when the optimizer runs. Copying the weights on the device costs
    far less than making them. There is one copy, so a call that holds on for longer has its results made.
    """
    calls = {call: call.compiled.read.intersection(changing) - call.copied for call in mirrors.promising}
    calls = {call: needed for call, needed in calls.items() if call.owed}
    if not calls:
        return
    copying = tuple(mirror for mirror in changing if any(mirror in needed for needed in calls.values()))
    groups = {d: tuple(m for m in copying if m.device is d) for d in mirrors.stages.devices}
    fits = all(mirror.held for mirror in copying) and all(_has_room(*group) for group in groups.items())
    for call, needed in calls.items():
        if not changing or (not call.copied.isdisjoint(copying) if fits else needed):
            call.force()
    if not (copying and fits):
        return
    if not all(mirror.held for mirror in copying):  # Making results has sent these to the host.
        return keep_promises(mirrors, changing)
    for device, own in groups.items():
        _copy(device, own)
    for call, needed in calls.items():
        call.copied = call.copied | needed if call.owed else set()


def _missing(device: Device, mirrors: tuple[Mirror, ...]) -> list[Weight]:
    if device.session.known(("copy", frozenset(mirrors))):
        return []
    return [weight for weight in map(_copy_of, mirrors) if weight not in device.memory.tensors]


def _has_room(device: Device, mirrors: tuple[Mirror, ...]) -> bool:
    """Where frozen weights are streamed, a few more make room for an adapter's copy."""
    room = device.budget // 8 if device.streamed else max(device.room, 0)
    return 2 * sum(weight.nbytes for weight in _missing(device, mirrors)) <= room


def _copy(device: Device, mirrors: tuple[Mirror, ...]) -> None:
    def write(builder: Builder) -> list[Value]:
        for mirror in mirrors:
            home, old = builder.weight(_copy_of(mirror)), builder.weight(mirror.weight)
            builder.one(aten.copy_.default, (home, old), old.shape, old.dtype)
        return []

    if mirrors:
        device.hold(_missing(device, mirrors))
        device.chore(("copy", frozenset(mirrors)), write)
