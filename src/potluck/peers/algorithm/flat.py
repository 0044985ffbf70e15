"""A model's tensors as one flat vector."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.peers.algorithm.codecs import Plain
from potluck.weights.digests import digest
from potluck.weights.mappings import Mappings


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    with torch.no_grad():
        if targets[0].is_cpu or len({tensor.dtype for tensor in (*targets, *sources)}) == 1:
            torch_private.foreach_copy_(list(targets), list(sources))
        else:  # The fused GPU kernel is for lists of one dtype.
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)


class Flattening:
    """Where each of some tensors lies in a vector that is wide enough for all: float32, or float64."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.device = tensors[0].device
        self.dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
        self.length = sum(tensor.numel() for tensor in tensors)
        self.uniform = all(tensor.dtype == self.dtype for tensor in tensors)
        runs = [(dtype, sum(t.numel() for t in run)) for dtype, run in groupby(tensors, lambda t: t.dtype)]
        self.runs = [run for run in runs if run[1]]
        self._shapes = [tensor.shape for tensor in tensors]
        self._sizes = [tensor.numel() for tensor in tensors]

    def views(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split_with_sizes(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        vector = torch.empty(self.length, dtype=self.dtype, device=self.device)
        copy_all(self.views(vector), tensors)
        return vector


class SharedState:
    """What peers start from and average at the end: trainable parameters, and stored float buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = [name for name, p in model.named_parameters() if p.requires_grad]
        stored = model.state_dict().keys()
        self._names += [
            name
            for name, buffer in model.named_buffers()
            if name in stored and buffer.is_floating_point() and buffer.isfinite().all()  # Not a -inf mask.
        ]
        for name, tensor in zip(self._names, self._tensors(), strict=True):
            if not tensor.is_floating_point():
                raise ValueError(f"{name} is {tensor.dtype}, and peers exchange only real floating point.")
        self._flat = Flattening(self._tensors())
        self.codec = Plain([(self._flat.dtype, self._flat.length)], self._flat.dtype, self._flat.device)

    def read(self) -> Tensor:
        return self._flat.gather(self._tensors())

    def write(self, vector: Tensor) -> None:
        copy_all(self._tensors(), self._flat.views(vector))

    def digest(self) -> str:
        return _digest(self._tensors())

    def describe(self, frozen: str | None = None) -> dict[str, str]:
        """What two peers must agree on to exchange this state. Frozen weights are compared, never sent.

        `frozen` is their `frozen_digest`, if that is known.
        """
        return {
            name: f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} (tensor {place})"
            for place, (name, tensor) in enumerate(zip(self._names, self._tensors(), strict=True))
        } | {"the frozen weights' digest": frozen or frozen_digest(self._model)}

    def _tensors(self) -> list[Tensor]:
        # Looked up afresh, since a module may replace a buffer as it runs.
        found = dict(self._model.named_parameters()) | dict(self._model.named_buffers(remove_duplicate=False))
        return [found[name] for name in self._names]


def _digest(tensors: Iterable[Tensor]) -> str:
    return digest(list(tensors), Mappings())[:16]


def frozen_digest(model: nn.Module) -> str:
    return _digest(p for p in model.parameters() if not p.requires_grad)
