"""A few operations with their inputs, and the results that the references give for them on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor

from potluck.backends.interface import Backend, Region, Split
from potluck.ir.library import REFERENCES
from potluck.ir.ops import Op, Value, aten
from potluck.weights.quantizers import encode


class Work:
    """Its numbers are the same every time, and take nothing from torch's own generator."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._ops: list[Op] = []
        self._inputs: list[Value] = []
        self.tensors: dict[Value, Tensor] = {}

    def given(self, tensor: Tensor) -> Value:
        self._inputs.append(value := self._named(tensor))
        return value

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Value:
        """Multiples of 1/32, which a product takes whole even if the user has allowed torch to round it."""
        return self.given(((self.normal(*shape) * 32).round() / 32).to(dtype))

    def integers(self, below: int, *shape: int) -> Value:
        return self.given(torch.randint(below, shape, generator=self._generator))

    def blocks(self, format: str, *shape: int) -> Value:
        return self.given(encode(self.normal(*shape) / math.sqrt(shape[-1]), format))

    def call(self, target: Any, *args: Any) -> Any:
        """The operation's result, or a tuple of them."""

        def tensor(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(tensor, item))
            return self.tensors[item] if isinstance(item, Value) else item

        if target is aten.linear.default:  # Most processors take seconds over a product in 16 bits.
            result = target(*(tensor(each).float() for each in args)).to(args[0].dtype)
        else:
            result = REFERENCES.get(target, target)(*map(tensor, args))
        outputs = tuple(map(self._named, [result] if isinstance(result, Tensor) else result))
        self._ops.append(Op(target, args, {}, outputs))
        return outputs[0] if isinstance(result, Tensor) else outputs

    def run(self, backend: Backend, outputs: list[Value]) -> list[Tensor] | None:
        """None if the backend leaves one of the operations to the CPU."""
        if not all(map(backend.supports, self._ops)):
            return None
        lowering = backend.lower(Split(tuple(self._ops), tuple(self._inputs), tuple(outputs)))

        def region(nbytes: int) -> Region:
            return Region(backend.allocate(max(nbytes, 1)), 0, nbytes)

        regions = {value: region(backend.size_of(value)) for value in (*self._inputs, *outputs)}
        scratch = [region(temporary.nbytes) for temporary in lowering.temporaries]
        for value in self._inputs:
            backend.upload(regions[value], self.tensors[value].to(backend.torch_device))
        replay = backend.bind(lowering, regions, scratch)
        replay()
        results = [backend.download(regions[value], value)().cpu() for value in outputs]
        replay.close()
        for each in (*regions.values(), *scratch):
            backend.free(each.block)
        return results

    def _named(self, tensor: Tensor) -> Value:
        value = Value(f"v{len(self.tensors)}", tuple(tensor.shape), tensor.dtype)
        self.tensors[value] = tensor
        return value


def difference(ours: Tensor, reference: Tensor) -> float:
    """The largest, as a part of the reference's largest element. For integers, 1 if there is any.

    >>> difference(torch.tensor([4.0, 2.0]), torch.tensor([4.0, 1.0]))
    0.25
    >>> difference(torch.tensor([torch.nan]), torch.ones(1))
    inf
    """
    if not reference.is_floating_point():
        return float(not torch.equal(ours, reference))
    largest = (ours.double() - reference.double()).abs().max() / reference.double().abs().max()
    return math.inf if largest.isnan() else float(largest)
