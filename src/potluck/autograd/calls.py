"""One call of a wrapped module: its forward pass, its place in torch's autograd graph, and its backward pass.

Graphs are made for what the caller wanted of the last such call: which results it read, and which got
gradients. If it wants something else this time, the forward pass runs again with other graphs, on the same
inputs, random numbers and weights. So a large result is not made unless someone has been seen to read it.
"""

import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from potluck import torch_private
from potluck.autograd.device import Frame
from potluck.autograd.gradients import Gradient
from potluck.autograd.mirror import Mirror
from potluck.autograd.mirrors import Mirrors
from potluck.autograd.watched import Keeper, placeholder, release, watch
from potluck.compiler.calls import Passes
from potluck.compiler.trace.call import Demand
from potluck.devices.generators import fork_rng, rng_state
from potluck.errors import Error
from potluck.ir.builder import Builder
from potluck.ir.graph import DeviceState, Weight
from potluck.ir.ops import Value, aten

if TYPE_CHECKING:
    from potluck.autograd.runner import Kind

_MANY = 16  # Forward passes of one kind that may be repeated before a warning.
_FORCED = 2  # How often results that nobody reads are made late, before they are made at once.
_NO_SEED = torch.zeros((), dtype=torch.int64, device="cpu")
_requires_grad = attrgetter("requires_grad")


@dataclass(frozen=True, eq=False)
class Compiled:
    """Passes, with the signature's weights looked up."""

    demand: Demand
    passes: Passes
    read: frozenset[Mirror]  # What the call reads and does not change, and their tensors.
    tensors: Sequence[Tensor]
    changed: Sequence[Mirror]
    trained: Sequence[Tensor]
    stored: Sequence[Gradient]

    @staticmethod
    def of(mirrors: Mirrors, demand: Demand, passes: Passes) -> "Compiled":
        signature, own = passes.signature, mirrors.by_weight
        changed = [own[weight] for weight in signature.changed]
        read = frozenset(own[weight] for weight in signature.read if weight in own) - {*changed}
        trained = [own[weight].leaf for weight in signature.trained]
        stored = [own[weight].gradient for weight in signature.stored]
        return Compiled(demand, passes, read, [mirror.tensor for mirror in read], changed, trained, stored)


class Call:
    """Making it runs the forward pass. That, and all its methods that run graphs, are within `Device.use`."""

    def __init__(self, mirrors: Mirrors, kind: "Kind", compiled: Compiled, tensors: Sequence[Tensor]) -> None:
        self.mirrors, self._kind, self.compiled, self._first = mirrors, kind, compiled, compiled
        passes, signature = compiled.passes, compiled.passes.signature
        mirrors.send(chain(compiled.read, compiled.changed))
        if compiled.changed:
            keep_promises(mirrors, compiled.changed)
        copies = signature.written or len(signature.made) < len(signature.results)
        seed = torch.randint(1 << 62, (), device="cpu") if passes.seeded else _NO_SEED
        self._inputs: list[Tensor] | None = [*(x.clone() if copies else x.detach() for x in tensors), seed]
        self._count, self._generator = len(tensors), rng_state() if signature.draws else None
        frame, outputs = mirrors.device.forward(passes, self._inputs)
        self._frame: Frame | None = frame if signature.seeded else None
        if compiled.changed:
            mirrors.changed(compiled.changed)
        self._made = dict(zip(signature.made, outputs, strict=False))
        self._old = outputs[len(signature.made) :]  # What the buffers held that it has changed and read.
        self._versions = list(map(torch_private.version, compiled.tensors))
        self._results: Sequence[weakref.ref[Tensor]] = ()
        self._promised: set[int] = set()
        self._repeated = self._awaited = False  # The latter is whether a backward pass may still come.
        self.copied: set[Mirror] = set()  # The weights that have changed since, and whose copies it reads.

    def results(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """As outputs of an autograd function of the inputs and the parameters."""
        passes, made, self._made = self.compiled.passes, self._made, {}
        results: Sequence[Tensor] = [
            made[i] if i in made else placeholder(passes.shapes[i], value.dtype)
            for i, value in enumerate(passes.signature.results)
        ]
        if passes.signature.differentiable:
            self._awaited = True
            results = _Passes.apply(self, results, *tensors, *self.compiled.trained)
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
        shapes = self.compiled.passes.shapes
        self.make({each for each in self._promised if shapes[each] == shapes[number]}, True)

    def make(self, numbers: Collection[int], read: bool) -> None:
        kind, demand = self._kind, self.compiled.demand
        kind.forced += not read
        if read or kind.forced > _FORCED:
            kind.demand = kind.demand._replace(read=(kind.demand.read or frozenset()).union(numbers))
        demand = demand._replace(read=(demand.read or frozenset()).union(numbers))
        made, owed = self._repeat(demand), self.owed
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
        self._frame = None
        compiled = self._kind.compiled(demand, self._inputs[: self._count], earlier)
        with fork_rng(enabled=self._generator is not None):
            if self._generator is not None:
                torch.set_rng_state(self._generator)
            frame, outputs = self.mirrors.device.forward(compiled.passes, [*self._inputs, *self._old])
        self.compiled, self._frame, self._repeated = compiled, frame, True
        return dict(zip(compiled.passes.signature.made, outputs, strict=True))

    def _tidy(self) -> None:
        if not self._awaited:
            self._frame = None
        if not self.owed:
            self.mirrors.promising.discard(self)
            self._inputs = self._inputs if self._awaited else None

    def backward(self, node: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Gives the gradients of the inputs and of the trained parameters, but for those that it stores."""
        self._check()
        signature, device = self.compiled.passes.signature, self.mirrors.device
        seeded = frozenset(i for i, gradient in enumerate(gradients) if gradient is not None)
        demand = Demand(self.compiled.demand.read, seeded, *self._destinations(node))
        expected = self.compiled.demand.returned.intersection(signature.trained), self.compiled.demand.skipped
        if (seeded, *demand[2:]) != (frozenset(signature.seeded), *expected):
            self._kind.demand = demand._replace(read=self._kind.demand.read)
            self._repeat(demand)
        self._check_hooks()
        # This comes first, since it may run a graph of its own, for which the arena may have to grow.
        staying = self.mirrors.gradients.prepare(self.compiled.stored)
        if not device.is_intact(self._frame):
            self._repeat(self.compiled.demand)
        assert self._frame and self._inputs is not None
        passes, signature = self.compiled.passes, self.compiled.passes.signature
        inputs = [*self._inputs, *self._old] if self._repeated else self._inputs
        tangents: list[Any] = [gradients[i] for i in signature.seeded]
        found = dict(
            zip(signature.returned, device.backward(passes, self._frame, inputs, tangents), strict=True)
        )
        self.mirrors.gradients.added(self.compiled.stored)
        self.mirrors.gradients.fetch(staying)
        self._awaited = torch_private.keeps_graph()
        self._tidy()
        keys = (*range(self._count), *self._first.passes.signature.trained)
        return [found.get(key) for key in keys] if found else [None] * len(keys)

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
        for number in self.compiled.passes.signature.inner:
            result = self._results[number]()
            if result is not None and (result.retains_grad or any(torch_private.gradient_hooks(result))):
                raise Error(
                    "A hook or retain_grad on one result of a wrapped model would miss the gradient that "
                    "reaches it inside the model. Call the model's parts one by one, or potluck.unwrap it."
                )

    def _destinations(self, node: Any) -> tuple[frozenset[Weight], frozenset[Weight]]:
        """`Demand`'s `returned` and `skipped`. Only a gradient that would go straight to `grad` is stored."""
        weights, tensors = self._first.passes.signature.trained, self._first.trained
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
        signature, ctx.call = call.compiled.passes.signature, call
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
        call, _ = ctx.call, ctx.saved_tensors
        if not call.mirrors.is_open:
            raise Error("The model was unwrapped between this forward pass and its backward pass.")
        return None, None, *call.mirrors.device.use(lambda: call.backward(ctx, gradients))


class _Promise(Keeper):
    """Of a result that is made when something reads it."""

    def __init__(self, call: Call, number: int) -> None:
        self._call, self._number = call, number

    def bring(self) -> None:
        with torch_private.without_modes():
            self._call.mirrors.device.use(lambda: self._call.read(self._number))


def _copy_of(mirror: Mirror) -> Weight:
    return Weight(
        DeviceState(f"earlier {mirror.weight.source.name}"), mirror.weight.shape, mirror.weight.dtype
    )


def keep_promises(mirrors: Mirrors, changing: Collection[Mirror]) -> None:
    """Before these weights change on the device, or with none, before it closes.

    A loop often still holds a step's logits when the optimizer runs. Copying the weights on the device costs
    far less than making them. There is one copy, so a call that holds on for longer has its results made.
    """
    device = mirrors.device
    calls = {call: call.compiled.read.intersection(changing) - call.copied for call in mirrors.promising}
    calls = {call: needed for call, needed in calls.items() if call.owed}
    if not calls:
        return
    copying = tuple(mirror for mirror in changing if any(mirror in needed for needed in calls.values()))
    key = ("copy", frozenset(copying))
    new = (
        []
        if device.session.known(key)
        else [w for w in map(_copy_of, copying) if w not in device.memory.tensors]
    )
    fits = all(mirror.held for mirror in copying) and 2 * sum(w.nbytes for w in new) <= max(device.room, 0)
    for call, needed in calls.items():
        if not changing or (not call.copied.isdisjoint(copying) if fits else needed):
            call.make(call.owed.keys(), read=False)
    if not (copying and fits):
        return

    def write(builder: Builder) -> list[Value]:
        for mirror in copying:
            home, old = builder.weight(_copy_of(mirror)), builder.weight(mirror.weight)
            builder.one(aten.copy_.default, (home, old), old.shape, old.dtype)
        return []

    device.hold(new)
    device.chore(key, write)
    for call, needed in calls.items():
        call.copied = call.copied | needed if call.owed else set()
