"""Write down what autograd's forward and backward passes do to fake tensors, as operations that never write.

Sizes may be symbols. The operations then hold sympy expressions wherever `backends.interface` has integers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from potluck.ir.graph import Weight
from potluck.ir.ops import Op, Value, aten
from potluck.weights.sources import Sources

_RESHAPES = {"view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "detach", "alias"}
_FUNCTIONAL = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Untraceable(NotImplementedError):
    """Raised while the line at fault is still on the stack."""


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views share."""

    value: Value
    writable: bool = True


@dataclass(eq=False)
class _Alias:
    """A tensor: some memory, seen through a chain of views. `value` is what it held while that held `of`."""

    memory: _Memory
    views: tuple[tuple[Op, int], ...]
    value: Value
    of: Value


class Tape(TorchDispatchMode):
    """`resident` names, by id, the real tensors that live on the device. Other real tensors are constants.

    An operation in `substitutes` is recorded as what its function does, unless that gives NotImplemented.
    """

    def __init__(
        self,
        resident: Mapping[int, Weight],
        sources: Sources,
        substitutes: Mapping[Any, Callable[..., Any]],
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.weights: dict[Value, Weight] = {}
        self._resident, self._sources, self._substitutes = resident, sources, substitutes
        self._aliases: dict[int, _Alias] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._alive: list[torch.Tensor] = []  # An id means one tensor only while that tensor lives.

    def input(self, name: str, fake: torch.Tensor) -> Value:
        return self._fresh(fake, Value(name, _plain(tuple(fake.shape)), fake.dtype))

    def has_read(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._aliases

    def value(self, tensor: torch.Tensor) -> Value:
        """What the tensor holds now."""
        alias = self._alias(tensor)
        if alias.of is not alias.memory.value:
            alias.of, alias.value = alias.memory.value, self._through(alias.views, alias.memory.value)
        return alias.value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Questions about a fake tensor, such as its device.
            return func(*args, **kwargs)
        if func in self._substitutes:
            with self:
                result = self._substitutes[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if func._schema.is_mutable and isinstance(kwargs.get("out"), torch.Tensor):
            with self:
                return kwargs["out"].copy_(
                    func.overloadpacket(*args, **{k: kwargs[k] for k in kwargs if k != "out"})
                )
        if func._opname.startswith("as_strided") and (
            self._alias(args[0]).views or not args[0].is_contiguous()
        ):
            raise Untraceable("as_strided depends on how a view lies in memory")
        named, options = _each_tensor(args, self.value), _each_tensor(kwargs, self.value)
        result = func(*_each_tensor(args, self._fake), **_each_tensor(kwargs, self._fake))
        results = list(result) if isinstance(result, list | tuple) else [result]
        if func._schema.is_mutable:
            self._write(func, args[0], _plain(named), _plain(options))
            return args[0]
        if not any(isinstance(each, torch.Tensor) for each in results):
            return result
        if any(each is not None and each.layout != torch.strided for each in results):
            raise Untraceable("it makes a sparse tensor, as the gradient of a layer with sparse=True is")
        op = self._append(func, _plain(named), _plain(options), results)
        for index, tensor in enumerate(results):
            if tensor is not None and func.is_view:
                self._view(tensor, self._alias(args[0]), op, index)
            elif tensor is not None:
                self._fresh(tensor, op.outputs[index])
        return result

    def _append(self, target: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor | None]) -> Op:
        """A result that the operation leaves out, such as the gradient of a missing bias, is empty."""
        outputs = [
            Value("", (0,), torch.float32) if t is None else Value("", _plain(tuple(t.shape)), t.dtype)
            for t in results
        ]
        self.ops.append(Op(target, args, kwargs, tuple(outputs)))
        return self.ops[-1]

    def _one(
        self, target: Any, args: tuple[Any, ...], shape: Any, dtype: torch.dtype, **kwargs: Any
    ) -> Value:
        self.ops.append(Op(target, args, kwargs, (Value("", shape, dtype),)))
        return self.ops[-1].outputs[0]

    def _fresh(self, tensor: torch.Tensor, value: Value, writable: bool = True) -> Value:
        self._alive.append(tensor)
        self._aliases[id(tensor)] = _Alias(_Memory(value, writable), (), value, value)
        return value

    def _view(self, tensor: torch.Tensor, base: _Alias, op: Op, index: int) -> None:
        self._alive.append(tensor)
        self._aliases[id(tensor)] = _Alias(
            base.memory, (*base.views, (op, index)), op.outputs[index], base.of
        )

    def _alias(self, tensor: torch.Tensor) -> _Alias:
        if id(tensor) not in self._aliases:
            if isinstance(tensor, FakeTensor):
                raise Untraceable("it keeps a tensor from one call to the next")
            weight = self._resident.get(id(tensor))
            self._fresh(tensor, self._weight(weight or self._constant(tensor)), writable=weight is not None)
        return self._aliases[id(tensor)]

    def _constant(self, tensor: torch.Tensor, literal: bool = False) -> Weight:
        with torch.utils._python_dispatch._disable_current_modes():
            return Weight(self._sources.of("a constant", tensor, literal), tuple(tensor.shape), tensor.dtype)

    def _weight(self, weight: Weight) -> Value:
        value = Value("", weight.shape, weight.dtype)
        self.weights[value] = weight
        return value

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor(...)` makes anew in every call, and so may be written to."""
        if tensor.numel() == 1:
            with torch.utils._python_dispatch._disable_current_modes():
                number = tensor.item()
            shape = tuple(tensor.shape)
            value = self._one(aten.full.default, (shape, number), shape, tensor.dtype)
        else:
            value = self._weight(self._constant(tensor, literal=True))
        fake = aten.lift_fresh.default(tensor)
        self._fresh(fake, value)
        return fake

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Given only real tensors, the fake mode would compute on them, and even write to them."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )
        return self._stand_ins[id(tensor)]

    def _through(self, views: Sequence[tuple[Op, int]], value: Value) -> Value:
        for op, index in views:
            outputs = tuple(Value("", each.shape, value.dtype) for each in op.outputs)
            self.ops.append(Op(op.target, (value, *op.args[1:]), op.kwargs, outputs))
            value = outputs[index]
        return value

    def _write(self, func: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> None:
        name = _FUNCTIONAL.get(func._opname, func._opname.removesuffix("_"))
        target = getattr(getattr(aten, name, None), func._overloadname, None)
        if target is None or target._schema.is_mutable or not isinstance(tensor, torch.Tensor):
            raise Untraceable(f"{func} writes to its arguments, and has no form that returns its result")
        alias = self._alias(tensor)
        if torch.Tag.inplace_view in func.tags:
            self._view(tensor, alias, self._append(target, args, kwargs, [tensor]), 0)
            return
        if not alias.memory.writable:
            raise Untraceable("it changes a tensor that is neither a parameter nor a buffer of the model")
        # In place, the result keeps the first argument's dtype. Out of place it may be wider.
        wide = tensor.dtype
        for other in args[1:] if torch.Tag.pointwise in func.tags else ():
            if isinstance(other, Value) and other.shape and other.dtype != torch.bool:
                wide = torch.promote_types(wide, other.dtype)
        value = self._one(target, args, alias.value.shape, wide, **kwargs)
        value = self._one(aten._to_copy.default, (value,), value.shape, tensor.dtype)
        alias.memory.value = self._written(alias, value)
        alias.of, alias.value = alias.memory.value, value

    def _written(self, alias: _Alias, value: Value) -> Value:
        """The whole memory, after `value` went into a view of it."""
        whole = alias.memory.value
        if any(op.outputs[0].dtype != whole.dtype for op, _ in alias.views):
            raise Untraceable("it writes to a tensor through a view of another dtype")
        if any(op.target._opname not in _RESHAPES for op, _ in alias.views):
            # The same views, of each element's own number, say where the values go.
            size = (math.prod(whole.shape),)
            numbers = self._one(aten.arange.start_step, (0, size[0], 1), size, torch.int64)
            numbers = self._one(aten.view.default, (numbers, whole.shape), whole.shape, torch.int64)
            flat = self._one(aten.view.default, (whole, size), size, whole.dtype)
            places = [self._through(alias.views, numbers)]
            value = self._one(aten.index_put.default, (flat, places, value), size, whole.dtype)
        return self._one(aten.view.default, (value, whole.shape), whole.shape, whole.dtype)


def _each_tensor(nested: Any, new: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(nested, torch.Tensor):
        return new(nested)
    if isinstance(nested, dict):
        return {key: _each_tensor(item, new) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(_each_tensor(item, new) for item in nested)
    return nested


def _plain(nested: Any) -> Any:
    """With expressions for symbolic numbers, since comparing one of those would add a guard."""
    if isinstance(nested, _SYMBOLIC):
        return nested.node.expr
    if isinstance(nested, dict):
        return {key: _plain(item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(map(_plain, nested))
    return nested
