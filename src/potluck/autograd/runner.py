"""Find or make the graphs for a call of one module, and give the call's result its usual form."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.autograd.calls import Call, Compiled, keep_promises
from potluck.autograd.device import Device
from potluck.autograd.mirror import MOVED
from potluck.autograd.mirrors import Mirrors
from potluck.autograd.watched import bring, unwatched
from potluck.compiler.calls import Passes, compile_call
from potluck.compiler.passes.training.dropping import LEVELS
from potluck.compiler.planning.budget import Cost, least_level
from potluck.compiler.trace import call as traced
from potluck.compiler.trace.call import Demand
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.reads import Reads
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.devices.sizes import format_size
from potluck.errors import CaptureError, Error, OutOfMemory
from potluck.ir.graph import Weight
from potluck.training.labels import has_eager_attention, scores_padding
from potluck.weights.sources import overlap

_KEPT = 16  # States of the module's Python whose graphs are kept.
_LEVELS = range(0, LEVELS + 1, 2)
_USUAL = Demand()
_HALVES = (torch.bfloat16, torch.float16)


class _Outdated(Exception):
    """The weights that graphs name have changed, so the call starts again."""


class _Arguments(NamedTuple):
    """All of a call that a trace depends on, but for its sizes."""

    spec: TreeSpec
    forms: tuple[tuple[torch.dtype, int], ...]
    differentiable: tuple[bool, ...] | None
    autocast: torch.dtype | None
    fuses_attention: bool


@dataclass(eq=False)
class _Variant:
    """One state of the module's Python, such as training with the adapter off."""

    reads: Reads
    captures: Captures = field(default_factory=Captures)
    kinds: dict[_Arguments, "Kind"] = field(default_factory=dict)


class Runner:
    """Runs `function`, which is the `forward` of `module`. `demand` is a guess of what callers want."""

    def __init__(
        self,
        mirrors: Mirrors,
        module: nn.Module,
        function: Callable[..., Any],
        precision: torch.dtype | None = None,
        demand: Demand = _USUAL,
    ) -> None:
        self.mirrors, self.module, self.precision, self.demand = mirrors, module, precision, demand
        self.function = function if precision is None else functools.partial(_widened, function, precision)
        self._variants: list[_Variant] = []
        self._revision, self._states, self._reads_text = mirrors.revision, 0, False
        mirrors.before_change = keep_promises

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given, spec = flatten((args, kwargs))
        except TypeError as error:
            message = str(error).replace("program.generate", "model.generate")
            raise TypeError(message.replace("a program", "a wrapped model")) from None
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else self.precision
        with torch_private.without_subclasses():
            bring(given)
            if away := [tensor.device for tensor in given if not tensor.is_cpu]:
                raise Error(f"An input is on {away[0]}. " + MOVED.format(away[0]))
            narrows = autocast is not None and self.narrows
            tensors = [x.float() if narrows and x.dtype in _HALVES else x for x in given]
            arguments = _Arguments(
                spec,
                tuple([(tensor.dtype, tensor.dim()) for tensor in tensors]),
                tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else None,
                autocast,
                not (has_eager_attention(self.module) and torch.is_grad_enabled() and scores_padding(kwargs)),
            )
            call = self.mirrors.device.use(lambda: self._begin(arguments, tensors))
            signature, results = call.compiled.passes.signature, call.results(tensors)
        for index, number in signature.written.items():
            given[index].copy_(results[number])
        returned, values = signature.result.fill(
            [p if type(p) is not int else results[p] if p >= 0 else given[~p] for p in signature.places]
        )
        for (table, name), value in zip(signature.attributes, values, strict=True):
            table[name] = value
        return returned

    @property
    def narrows(self) -> bool:
        return self.mirrors.all_fp32 and not self.mirrors.device.in_torch

    def _begin(self, arguments: _Arguments, tensors: Sequence[Tensor]) -> Call:
        while True:
            variant = self._variant()
            used = arguments if self._reads_text else arguments._replace(spec=without_text(arguments.spec))
            if (kind := variant.kinds.get(used)) is None:
                kind = variant.kinds[used] = Kind(self, variant, used)
                if len(variant.kinds) > 4 * _KEPT:
                    del variant.kinds[next(iter(variant.kinds))]
            try:
                compiled = kind.compiled(kind.demand, tensors, None)
            except TextWasRead:
                self._reads_text = True
            except _Outdated:
                continue
            else:
                written = compiled.passes.signature.written
                if any(overlap(tensors[i], x) for i in written for j, x in enumerate(tensors) if i != j):
                    raise ValueError(
                        "The model writes to an input whose memory another shares. Pass a clone."
                    )
                return Call(self.mirrors, kind, compiled, tensors)

    def _variant(self) -> _Variant:
        variants, current = self._variants, self._revision == self.mirrors.revision
        found = next((each for each in variants if current and each.reads.are_identical()), None)
        if found is None:
            self.mirrors.adopt()
            if self._revision != self.mirrors.revision:
                self._revision, variants[:] = self.mirrors.revision, []
            found = next((each for each in variants if each.reads.are_equal()), None) or self._new_variant()
        if found not in variants[:1]:
            variants[:] = [found, *(each for each in variants if each is not found)][:_KEPT]
        return found

    def _new_variant(self) -> _Variant:
        self._states += 1
        if self._states == 2 * _KEPT:
            warnings.warn(
                f"{type(self.module).__name__} has been captured {self._states} times, which is slow, since "
                "its forward reads a Python value that keeps changing. Make that a buffer.",
                stacklevel=1,
            )
        return _Variant(Reads(self.mirrors.weights))


class Kind:
    """Calls that differ only in their sizes. What the caller wanted of the last is expected of the next."""

    def __init__(self, runner: Runner, variant: _Variant, arguments: _Arguments) -> None:
        self._runner, self._variant, self._arguments, self.demand = runner, variant, arguments, runner.demand
        self.returns_all = bool(runner.demand.returned)
        self.repeats = self.forced = 0

    def compiled(
        self, demand: Demand, tensors: Sequence[Tensor], repeated: Mapping[Weight, Weight] | None
    ) -> Compiled:
        shapes = tuple([tensor.shape for tensor in tensors])
        key: Hashable = (self, demand, shapes, repeated if repeated is None else frozenset(repeated))
        device = self._runner.mirrors.device
        compile = functools.partial(self._compile, demand, tensors, repeated)
        found = device.session.remembered(key, compile)
        if device.peak(found.passes) > device.limit:  # The optimizer's state, say, has come since.
            return device.session.remembered((key, device.memory.reserved), compile)
        return found

    def _compile(
        self, demand: Demand, tensors: Sequence[Tensor], repeated: Mapping[Weight, Weight] | None
    ) -> Compiled:
        runner, (spec, _, differentiable, autocast, _) = self._runner, self._arguments
        mirrors, reads = runner.mirrors, self._variant.reads
        device, revision = mirrors.device, mirrors.revision
        if repeated is None:
            mirrors.adopt()
        subject = traced.Call(
            *(runner.function, runner.module, mirrors.weights, mirrors.sources, reads, demand),
            *(differentiable, autocast, runner.narrows),
        )
        with contextlib.nullcontext() if repeated is None else reads.restored(), _as_in_a_trace(mirrors):
            capture, binding = self._variant.captures.find((self, demand), subject, spec, tensors)
        signature = capture.signature
        if frozen := [weight for weight in signature.changed if not weight.is_cache]:
            if quantized := [weight for weight in frozen if weight not in mirrors.by_weight]:
                raise CaptureError(f"The model writes to {quantized[0].source.name}, which is quantized.")
            mirrors.make_state([mirrors.by_weight[weight] for weight in frozen])
            mirrors.revision += 1
        if repeated is None and revision != mirrors.revision:
            raise _Outdated
        gradients = [mirrors.by_weight[weight].gradient for weight in signature.stored]
        mirrors.hold(mirrors.by_weight[weight] for weight in signature.read if weight.is_cache)
        mirrors.gradients.hold(gradients)
        targets, fuses = [each.weight for each in gradients], self._arguments.fuses_attention
        at = functools.partial(compile_call, capture, binding, device.machine, targets, repeated, fuses)
        return Compiled.of(mirrors, demand, _within_limit(device, at, _LEVELS if signature.seeded else (0,)))


def _within_limit(device: Device, compile: Callable[[int], Passes], levels: Sequence[int]) -> Passes:
    """With as little recomputation as fits."""
    at = functools.cache(compile)
    level = least_level(lambda level: Cost(device.peak(at(level)), 0, 0), levels, device.limit)
    if level is None:
        needed = device.peak(at(levels[-1]))
        raise OutOfMemory(
            f"{device.backend.id} is out of memory: the call needs {format_size(needed)}, "
            f"and the limit is {format_size(device.limit)}. Raise memory=, or use a smaller batch and "
            "accumulate gradients."
        )
    return at(level)


@contextlib.contextmanager
def _as_in_a_trace(mirrors: Mirrors) -> Iterator[None]:
    """Hooks on parameters are for the real gradients, and `grad` must be torch's own."""
    tensors = [mirror.tensor for mirror in mirrors.by_id.values()]
    with unwatched(tensors), torch_private.without_saved_tensor_hooks(), contextlib.ExitStack() as stack:
        for hooks in (each for tensor in tensors for each in torch_private.gradient_hooks(tensor) if each):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _widened(function: Callable[..., Any], narrow: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """The caller's own code is not under autocast."""
    result = function(*args, **kwargs)
    return torch_private.tree_map(lambda x: x.float() if getattr(x, "dtype", None) is narrow else x, result)
