"""A model's buffers as a step found them, for when the step is repeated or fails."""

import torch
from torch import Tensor, nn

from potluck import torch_private

_LARGE = 1 << 20  # bytes


class BufferCopies:
    """Copies of the buffers in the `state_dict`. A large one that a step left alone is taken for constant."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in torch_private.unsaved_buffers(module) and buffer.layout == torch.strided
        ]
        self._copies: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}  # a buffer, and its values

    def take(self) -> None:
        for slot in list(self._slots):
            buffer, last = getattr(*slot), self._copies.pop(slot, None)
            if buffer is None:
                continue
            if buffer.nbytes < _LARGE:
                self._copies[slot] = buffer, buffer.detach().clone()
            elif last and buffer.cpu().equal(last[1].cpu()):
                self._slots.remove(slot)
            else:
                self._copies[slot] = buffer, buffer.detach().to("cpu", copy=True)

    @torch.no_grad()
    def restore(self) -> None:
        """One that has changed its shape stays, since the module may have noted the new one elsewhere."""
        for (module, name), (buffer, values) in self._copies.items():
            now = getattr(module, name)
            if now is not None and now.shape == buffer.shape == values.shape:
                torch_private.own_buffers(module)[name] = buffer
                if not buffer.equal(values.to(buffer.device)):
                    buffer.copy_(values)
        self._copies.clear()
