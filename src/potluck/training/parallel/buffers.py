"""Buffers that a forward pass changes, kept the same on every worker."""

import numpy as np
import torch
from torch import nn

from potluck import torch_private
from potluck.distributed.process_group import ProcessGroup


class SharedBuffers:
    """Each changed buffer takes the value of the first worker that changed it."""

    def __init__(self, model: nn.Module, group: ProcessGroup) -> None:
        self._group = group
        self._slots = [
            (module, name, buffer.shape, buffer.dtype)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in torch_private.unsaved_buffers(module) and not buffer.is_sparse
        ]
        self._before: list[tuple[torch.Tensor, int]] = []

    def __len__(self) -> int:
        return len(self._slots)

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name, _, _ in self._slots]

    def remember(self) -> None:
        self._before = [(b, 0 if b is None else torch_private.version(b)) for b in self._buffers()]

    def marks(self) -> list[int]:
        """For each buffer: 0 if it is as remembered, 1 if changed, 2 if it no longer fits its slot."""
        return [
            2
            if now is None or now.shape != shape or now.dtype != dtype
            else int(now is not before or torch_private.version(now) != version)
            for now, (before, version), (_, _, shape, dtype) in zip(
                self._buffers(), self._before, self._slots, strict=True
            )
        ]

    @torch.no_grad()
    def share(self, marks: np.ndarray) -> None:
        """`marks` has a row for each worker."""
        if not marks.any():
            return
        buffers, group = self._buffers(), self._group
        bundles: dict[tuple[int, torch.dtype], list[torch.Tensor]] = {}
        for index in np.flatnonzero(marks.max(axis=0) == 1):
            bundles.setdefault((int(marks[:, index].argmax()), buffers[index].dtype), []).append(
                buffers[index]
            )
        flats = [
            torch.cat([buffer.flatten() for buffer in bundle]).to(group.wire) for bundle in bundles.values()
        ]
        group.wait([group.broadcast(flat, source) for flat, (source, _) in zip(flats, bundles, strict=True)])
        for flat, bundle in zip(flats, bundles.values(), strict=True):
            parts = flat.to(bundle[0].device).split([buffer.numel() for buffer in bundle])
            for buffer, part in zip(bundle, parts, strict=True):
                buffer.copy_(part.view(buffer.shape))
