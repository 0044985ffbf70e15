"""Write down what code does to fake tensors, as operations that never write.

This is the one recorder: of a model's forward pass, of autograd's backward pass, and of torch's
decompositions. It follows which tensors share memory, so that a write shows in every view of what it changed.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck import torch_private
from potluck.compiler.trace.shapes import SYMBOLIC, Pattern, Shapes, expressions
from potluck.interrupts import heed
from potluck.ir.graph import Weight
from potluck.ir.ops import Op, Value, aten
from potluck.weights.sources import Sources

_RESHAPES = {
    "view",
    "reshape",
    "_unsafe_view",
    "squeeze",
    "unsqueeze",
    "flatten",
    "unflatten",
    "detach",
    "alias",
}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_FUNCTIONAL = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}
_FUNCTIONAL |= {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
# The views that read the same memory as other numbers, and what undoes each.
_INVERSES = {
    aten.view.dtype: aten.view.dtype,
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten.conj.default: aten.conj_physical.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}
_STRIDED = {getattr(aten, f"as_strided{kind}").default for kind in ("", "_", "_copy", "_scatter")}
_DEVICE = torch.ops.prim.device.default


class Untraceable(NotImplementedError):
    """Raised while the line at fault is still on the stack."""


@dataclass(eq=False, slots=True)
class _Memory:
    """What a tensor and its views share."""

    first: Value
    value: Value
    writable: bool


@dataclass(eq=False, slots=True)
class _Alias:
    """A tensor: some memory, seen through a chain of views. `value` is what it held while that held `of`."""

    tensor: Tensor  # Held, since an id means one tensor only while that tensor lives.
    fake: Any  # The tensor, or what stands in for a real one.
    pattern: Pattern
    memory: _Memory
    views: tuple[tuple[Op, int], ...]
    value: Value
    of: Value


class _Outcome(NamedTuple):
    """What an operation gives for arguments of certain patterns."""

    container: Any  # list or tuple, or None for a single tensor.
    patterns: Sequence[Pattern | None]
    shares: bool  # Whether the results lie in the first argument's memory.
    same: bool  # Whether the result is that argument itself.


class Tape(torch_private.DispatchMode):
    """`own` has the weight of each of the model's tensors, by id. Other real tensors are constants.

    An operation in `substitutes` is recorded as what its function does, unless that gives NotImplemented.
    With `constants_have_values`, code may read the number in a constant of one element.
    """

    supports_higher_order_operators = True  # Such as `torch.cond`, to refuse them in our own words.

    def __init__(
        self,
        shapes: Shapes,
        own: Mapping[int, Weight] | None = None,
        sources: Sources | None = None,
        constants_have_values: bool = False,
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.weights: dict[Value, Weight] = {}
        self.modules = [""]  # The names of the submodules that are running, the innermost last.
        self.differentiable = 0  # How many operations have run with gradients enabled.
        self.substitutes: Mapping[Any, Callable[..., Any]] = {}
        self._constants_have_values = constants_have_values
        self._shapes, self._own, self._sources = shapes, {} if own is None else own, sources or Sources()
        self._aliases: dict[int, _Alias] = {}
        self._outcomes: dict[Any, _Outcome] = {}

    def input(self, value: Value, device: Any, writable: bool = True) -> Tensor:
        fake = self._shapes.empty(value.shape, value.dtype, device)
        self._fresh(fake, fake, self._shapes.pattern_of(fake), value, writable)
        return fake

    def has_read(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def tensors(self) -> list[Tensor]:
        """All that the code has read or made."""
        return [alias.tensor for alias in self._aliases.values()]

    def was_written(self, tensor: Tensor) -> bool:
        return (
            self.has_read(tensor) and self._alias(tensor).memory.value is not self._alias(tensor).memory.first
        )

    def as_input(self, tensor: Tensor) -> Value:
        """Make one of the model's tensors an input of the graph, and no weight."""
        del self.weights[value := self._alias(tensor).memory.first]
        return value

    def value(self, tensor: Tensor) -> Value:
        """What the tensor holds now."""
        return self._current(self._alias(tensor))

    def contents(self, tensor: Tensor) -> Value:
        """What an input's memory holds now, in the shape that it came in."""
        return self._alias(tensor).memory.value

    def is_made_of(self, tensor: Tensor, others: Iterable[Tensor]) -> bool:
        """Whether the tensor was computed from any of the others, as they were at first."""
        needed = {self.value(tensor)}
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        return any(self.has_read(other) and self._alias(other).memory.first in needed for other in others)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        heed()
        kwargs = kwargs or {}
        if func.namespace == "higher_order":
            torch_private.forget_skipped_frames()  # Or the same call would fail outside a trace too.
            raise Untraceable(f"a graph cannot hold torch's {func.name()}")
        if func.namespace == "prim":  # Other questions about a fake tensor.
            return func(*args, **kwargs)
        if func in self.substitutes:
            with self:
                result = self.substitutes[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten._efficientzerotensor.default:  # Some gradients are zeros that have no memory.
            func = aten.zeros.default
        if func is aten.lift_fresh.default and not isinstance(args[0], torch_private.FakeTensor):
            return self._literal(args[0])
        if func in _STRIDED and not self._is_dense(args[0]):
            raise Untraceable("as_strided depends on how a view lies in memory")
        if torch_private.schema(func).is_mutable:
            return self._write(func, args, kwargs)
        return self._compute(func, args, kwargs)

    def _is_dense(self, tensor: Tensor) -> bool:
        """Whether the tensor is all of its memory, in order."""
        reshaped = all(torch_private.op_name(op.target) in _RESHAPES for op, _ in self._alias(tensor).views)
        return reshaped and tensor.is_contiguous()

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [func, torch.get_default_dtype(), *kwargs]
        named, options = self._named(args, key), {name: self._named(x, key) for name, x in kwargs.items()}
        if outcome := self._outcomes.get(question := tuple(key)):
            results: list[Any] = [p and self._shapes.like(p) for p in outcome.patterns if not outcome.same]
        else:
            result = self._on_fakes(func, args, kwargs)
            results = list(result) if isinstance(result, list | tuple) else [result]
            if not any(isinstance(each, Tensor) for each in results):
                return result
            if self._hides_a_view(func, args, results):
                with self:
                    return func.decompose(*args, **kwargs)
            outcome = self._outcome(func, args, result, results)
            if not any(part is _Constant for part in question):
                self._outcomes[question] = outcome
        if outcome.same:
            return args[0]
        # A result that the operation leaves out, such as the gradient of a missing bias, is empty.
        outputs = [
            Value("", p.shape, p.dtype) if p else Value("", (0,), torch.float32) for p in outcome.patterns
        ]
        op = self._append(func, named, options, tuple(outputs))
        base = self._alias(args[0]) if outcome.shares else None
        for index, (tensor, pattern) in enumerate(zip(results, outcome.patterns, strict=True)):
            if pattern and base:
                self._view(tensor, pattern, base, op, index)
            elif pattern:
                self._fresh(tensor, tensor, pattern, outputs[index])
        return outcome.container(results) if outcome.container else results[0]

    def _hides_a_view(self, func: Any, args: Any, results: Sequence[Any]) -> bool:
        """Whether only the operation's parts show how a result shares memory, as with `einsum` and `real`."""
        if not torch_private.has_kernel(func, "CompositeImplicitAutograd"):
            return False
        items = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else (arg,))]
        given = [self._alias(item).fake for item in items if isinstance(item, Tensor)]
        return any(
            result.untyped_storage() is fake.untyped_storage()
            for result in results
            for fake in given
            if isinstance(result, Tensor) and result.layout == torch.strided
            if not (func.is_view and result.dtype == fake.dtype) and result is not args[0]
        )

    def _outcome(self, func: Any, args: Any, result: Any, results: Sequence[Any]) -> _Outcome:
        if any(each is not None and not isinstance(each, Tensor) for each in results):
            raise Untraceable(f"{func} returns both tensors and numbers")
        if any(each is not None and each.layout != torch.strided for each in results):
            raise Untraceable("it makes a sparse tensor, as the gradient of a layer with sparse=True is")
        first: Any = self._alias(args[0]).fake if args and isinstance(args[0], Tensor) else None
        # `reshape` and `to` are views for some arguments, and copies for others.
        shares = getattr(func, "is_view", False) and first.untyped_storage() is results[0].untyped_storage()
        same = result is first and func is not aten.lift_fresh.default
        patterns = [None if each is None else self._shapes.pattern_of(each) for each in results]
        container = None if isinstance(result, Tensor) else list if isinstance(result, list) else tuple
        return _Outcome(container, patterns, shares, same)

    def _named(self, item: Any, key: list[Any]) -> Any:
        """An argument as the graph holds it. All that the result's shape may depend on is added to `key`."""
        kind = type(item)
        if kind is int:
            key.append(item)
        elif isinstance(item, Tensor):
            alias = self._aliases.get(id(item)) or self._alias(item)
            key.append(alias.pattern if alias.fake.constant is None else _Constant)
            return self._current(alias)
        elif isinstance(item, list | tuple):
            key.append((len(item),))
            return (list if isinstance(item, list) else tuple)([self._named(each, key) for each in item])
        elif isinstance(item, SYMBOLIC):
            key.append(item := expressions(item))
        else:
            key.append((kind, item))
        return item

    def _on_fakes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Given only real tensors, the fake mode would compute on them, and even write to them."""

        def fake(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return (list if isinstance(item, list) else tuple)(map(fake, item))
            return self._alias(item).fake if isinstance(item, Tensor) else item

        result = func(*fake(args), **{name: fake(item) for name, item in kwargs.items()})
        if func is aten.lstm.input:  # torch 2.11 gives fake states an axis too many.
            return result[0], *map(Tensor.reshape_as, result[1:], fake(args[1]))
        return result

    def _append(self, target: Any, args: Any, kwargs: Any, outputs: tuple[Value, ...]) -> Op:
        self.differentiable += torch.is_grad_enabled()
        self.ops.append(Op(target, args, kwargs, outputs, self.modules[-1]))
        return self.ops[-1]

    def _one(self, target: Any, args: Any, shape: Any, dtype: torch.dtype, **kwargs: Any) -> Value:
        return self._append(target, args, kwargs, (Value("", shape, dtype),)).outputs[0]

    def _fresh(
        self, tensor: Tensor, fake: Any, pattern: Pattern, value: Value, writable: bool = True
    ) -> None:
        self._aliases[id(tensor)] = _Alias(
            tensor, fake, pattern, _Memory(value, value, writable), (), value, value
        )

    def _view(self, tensor: Tensor, pattern: Pattern, base: _Alias, op: Op, index: int) -> None:
        views = (*base.views, (op, index))
        self._aliases[id(tensor)] = _Alias(
            tensor, tensor, pattern, base.memory, views, op.outputs[index], base.of
        )

    def _current(self, alias: _Alias) -> Value:
        if alias.of is not alias.memory.value:
            alias.of, alias.value = alias.memory.value, self._through(alias.views, alias.memory.value)
        return alias.value

    def _alias(self, tensor: Tensor) -> _Alias:
        if id(tensor) not in self._aliases:
            weight = self._own.get(id(tensor))
            fake: Any = tensor
            if not isinstance(tensor, torch_private.FakeTensor):
                device = "cpu" if tensor.is_meta else tensor.device
                fake = self._shapes.empty(tensor.shape, tensor.dtype, device, tensor.stride())
                if weight is None and self._constants_have_values and tensor.numel() == 1 and tensor.is_cpu:
                    with torch_private.without_modes():
                        fake.constant = tensor.detach().clone()
            elif weight is None:
                raise Untraceable("it keeps a tensor from one call to the next")
            value = self._weight(weight or self._constant(tensor))
            self._fresh(tensor, fake, self._shapes.pattern_of(fake), value, writable=weight is not None)
        return self._aliases[id(tensor)]

    def _constant(self, tensor: Tensor, literal: bool = False) -> Weight:
        with torch_private.without_modes():
            return Weight(self._sources.of("a constant", tensor, literal), tuple(tensor.shape), tensor.dtype)

    def _weight(self, weight: Weight) -> Value:
        value = Value("", weight.shape, weight.dtype)
        self.weights[value] = weight
        return value

    def _literal(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor(...)` makes anew in every call, and so may be written to."""
        if tensor.numel() == 1 and not tensor.is_meta:
            with torch_private.without_modes():
                number = tensor.item()
            shape = tuple(tensor.shape)
            value = self._one(aten.full.default, (shape, number), shape, tensor.dtype)
        else:
            value = self._weight(self._constant(tensor, literal=True))
        fake = aten.lift_fresh.default(tensor)
        self._fresh(fake, fake, self._shapes.pattern_of(fake), value)
        return fake

    def _through(self, views: Sequence[tuple[Op, int]], value: Value) -> Value:
        for op, index in views:
            dtypes = [value.dtype if each.dtype == op.args[0].dtype else each.dtype for each in op.outputs]
            outputs = tuple(
                replace(each, dtype=dtype) for each, dtype in zip(op.outputs, dtypes, strict=True)
            )
            value = self._append(op.target, (value, *op.args[1:]), op.kwargs, outputs).outputs[index]
        return value

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record an operation in place as its twin that returns the result."""
        names = [argument.name for argument in torch_private.schema(func).arguments if argument.is_out]
        if names and isinstance(kwargs[names[0]], Tensor):
            with self:
                made = func.overloadpacket(*args, **{key: kwargs[key] for key in kwargs if key not in names})
            outs = tuple(map(self._fill, [kwargs[name] for name in names], made if names[1:] else [made]))
            return outs if names[1:] else outs[0]
        if (twin := _twin(func)) is None:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            raise Untraceable(f"{func} writes to its arguments, and has no form that returns its result")
        if not isinstance(args[0], Tensor):  # One of the operations on lists of tensors.
            with self:
                for tensor, result in zip(args[0], twin(*args, **kwargs), strict=True):
                    tensor.copy_(result)
            return None
        tensor, alias = args[0], self._alias(args[0])
        if torch.Tag.inplace_view in func.tags:
            named, options = self._named(args, []), {key: self._named(x, []) for key, x in kwargs.items()}
            self._on_fakes(func, args, kwargs)
            pattern = self._shapes.pattern_of(alias.fake)
            if alias.fake is not tensor and pattern is not alias.pattern:
                raise Untraceable("it changes the shape of one of the model's tensors")
            op = self._append(twin, named, options, (Value("", pattern.shape, pattern.dtype),))
            alias.pattern, alias.views, alias.value = pattern, (*alias.views, (op, 0)), op.outputs[0]
            return tensor
        rest = zip(torch_private.schema(func).arguments, torch_private.schema(twin).arguments, strict=True)
        defaults = [own.default_value for own, its in list(rest)[len(args) :] if _is_required(its)]
        value = self.value(self._compute(twin, (*args, *defaults), kwargs))
        self._on_fakes(func, args, kwargs)
        # In place, the result keeps the first argument's dtype. Out of place it may be wider.
        self._store(alias, self._one(aten._to_copy.default, (value,), value.shape, tensor.dtype))
        return tensor

    def _fill(self, out: Tensor, result: Tensor) -> Tensor:
        """Write to an `out=` argument, which takes the result's shape."""
        if out.shape != result.shape:
            if out.numel() or self._alias(out).fake is not out:
                raise Untraceable(
                    "an out= tensor has another shape than the result, and is not new and empty"
                )
            out.resize_(result.shape)
            pattern = self._shapes.pattern_of(out)
            self._fresh(out, out, pattern, self._one(aten.empty.memory_format, (), pattern.shape, out.dtype))
        with self:
            return out.copy_(result)

    def _store(self, alias: _Alias, value: Value) -> None:
        if not alias.memory.writable:
            raise Untraceable("it changes a tensor that is neither a parameter nor a buffer of the model")
        alias.memory.value = self._written(alias.memory.value, alias.views, value)
        alias.of, alias.value = alias.memory.value, value

    def _written(self, whole: Value, views: Sequence[tuple[Op, int]], value: Value) -> Value:
        """The whole of some memory, after `value` went into these views of it."""
        for i, (op, _) in reversed(list(enumerate(views))):
            if inverse := _INVERSES.get(op.target):
                seen = self._written(self._through(views[: i + 1], whole), views[i + 1 :], value)
                base = op.args[0]
                arguments = (seen, base.dtype) if inverse is aten.view.dtype else (seen,)
                return self._written(whole, views[:i], self._one(inverse, arguments, base.shape, base.dtype))
        if views and (
            views[0][0].target in _SCATTERS or torch_private.op_name(views[0][0].target) in _RESHAPES
        ):
            first = views[0][0]
            value = self._written(self._through(views[:1], whole), views[1:], value)
            if first.target in _SCATTERS:
                scattered = (whole, value, *first.args[1:])
                return self._one(_SCATTERS[first.target], scattered, whole.shape, whole.dtype, **first.kwargs)
        elif views:
            # The same views, of each element's own number, say where the values go.
            size = (math.prod(whole.shape),)
            numbers = self._one(aten.arange.start_step, (0, size[0], 1), size, torch.int64)
            numbers = self._one(aten.view.default, (numbers, whole.shape), whole.shape, torch.int64)
            flat = self._one(aten.view.default, (whole, size), size, whole.dtype)
            places = [self._through(views, numbers)]
            value = self._one(aten.index_put.default, (flat, places, value), size, whole.dtype)
        return self._one(aten.view.default, (value, whole.shape), whole.shape, whole.dtype)


class _Constant:
    """In a key, marks a fake tensor whose value is known. What it gives depends on that value."""


@functools.cache
def _twin(func: Any) -> Any:
    """The operation that returns what this one writes to its first argument, if there is one."""
    name = _FUNCTIONAL.get(torch_private.op_name(func), torch_private.op_name(func).removesuffix("_"))
    arguments = torch_private.schema(func).arguments
    if func.namespace != "aten" or any(a.alias_info and a.alias_info.is_write for a in arguments[1:]):
        return None
    # Overloads do not pair by name: the twin of `pow_.Scalar` is `pow.Tensor_Scalar`.
    for packet in filter(None, (getattr(aten, each, None) for each in (f"{name}_functional", name))):
        for twin in (getattr(packet, overload) for overload in packet.overloads()):
            schema = torch_private.schema(twin)
            if not schema.is_mutable and [a.type for a in schema.arguments] == [a.type for a in arguments]:
                return twin
    return None


def _is_required(argument: Any) -> bool:
    return not (argument.kwarg_only or argument.has_default_value())
