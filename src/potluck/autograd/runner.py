"""Find or make the graphs for a call of one module, and give the call's result its usual form."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from potluck import torch_private
from potluck.autograd.calls import Call, Compiled, keep_promises
from potluck.autograd.fitting import fitted
from potluck.autograd.mirror import MOVED
from potluck.autograd.mirrors import Mirrors
from potluck.autograd.watched import bring, unwatched
from potluck.compiler.compile import compiling
from potluck.compiler.trace import call as traced
from potluck.compiler.trace.call import Demand
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.reads import Reads
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.errors import CaptureError, Error
from potluck.ir.graph import Weight
from potluck.training.labels import has_eager_attention, scores_padding
from potluck.weights.sources import overlap

_KEPT = 16  # States of the module's Python whose graphs are kept.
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
            if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in given):
                raise Error(
                    "A wrapped model has no forward-mode derivative. Call potluck.unwrap(model) first."
                )
            narrows = autocast is not None and self.narrows
            tensors = [x.float() if narrows and x.dtype in _HALVES else x for x in given]
            arguments = _Arguments(
                spec,
                tuple([(tensor.dtype, tensor.dim()) for tensor in tensors]),
                tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else None,
                autocast,
                not (has_eager_attention(self.module) and torch.is_grad_enabled() and scores_padding(kwargs)),
            )
            call = self.mirrors.stages.use(lambda: self._begin(arguments, tensors))
            signature, results = call.compiled.signature, call.results(tensors)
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
        return self.mirrors.all_fp32 and not self.mirrors.stages.in_torch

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
                written = compiled.signature.written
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
        self.refusal: str | None = None  # Why results that nobody had read could not be made.

    def compiled(
        self, demand: Demand, tensors: Sequence[Tensor], repeated: Mapping[Weight, Weight] | None
    ) -> Compiled:
        shapes = tuple([tensor.shape for tensor in tensors])
        key: Hashable = (self, demand, shapes, repeated if repeated is None else frozenset(repeated))
        stages = self._runner.mirrors.stages
        latest: list[Compiled] = stages.first.session.known(key) or []
        if not (latest and stages.take(latest[0].stages)):
            with compiling():
                latest[:] = [self._compile(demand, tensors, repeated)]
            stages.first.session.remembered(key, lambda: latest)
        return latest[0]

    def _compile(
        self, demand: Demand, tensors: Sequence[Tensor], repeated: Mapping[Weight, Weight] | None
    ) -> Compiled:
        runner, (spec, _, differentiable, autocast, _) = self._runner, self._arguments
        mirrors, reads = runner.mirrors, self._variant.reads
        revision = mirrors.revision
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
        fuses = self._arguments.fuses_attention
        pieces = mirrors.stages.pieces(capture, fuses, functools.partial(_size, mirrors))
        fuses = fuses and pieces[0].capture is capture  # What has been cut is fused already.
        stages = [fitted(mirrors, piece, binding, repeated, fuses) for piece in pieces]
        return Compiled.of(mirrors, demand, signature, binding, stages)


def _size(mirrors: Mirrors, weight: Weight) -> int:
    """What a tensor takes on its home, with its gradient and `AdamW4bit`'s state."""
    if (mirror := mirrors.by_weight.get(weight)) is None:
        return weight.source.tensor.blocks.nbytes  # type: ignore[union-attr]
    return weight.nbytes + (weight.nbytes + mirror.tensor.numel()) * mirror.tensor.requires_grad


@contextlib.contextmanager
def _as_in_a_trace(mirrors: Mirrors) -> Iterator[None]:
    """Hooks on parameters are for the real gradients, and `grad` must be torch's own."""
    tensors = [mirror.tensor for mirror in mirrors.by_id.values()]
    with unwatched(tensors), torch_private.without_saved_tensor_hooks(), contextlib.ExitStack() as stack:
        for mirror in (each for each in mirrors.by_id.values() if each.behind):
            mirror.show()
            stack.callback(mirror.hide)
        for hooks in (each for tensor in tensors for each in torch_private.gradient_hooks(tensor) if each):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _widened(function: Callable[..., Any], narrow: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """The caller's own code is not under autocast."""
    result = function(*args, **kwargs)
    return torch_private.tree_map(lambda x: x.float() if getattr(x, "dtype", None) is narrow else x, result)
