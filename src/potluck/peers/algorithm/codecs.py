"""How a vector becomes a payload, and how a payload updates the public copy of that vector.

The sender's `publish` and the receiver's `apply` make copies that are equal to the bit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from potluck.peers.algorithm import kernels
from potluck.peers.protocol.wire import BadMessage

BLOCK = 64
SLICE = 4096 * BLOCK  # Elements worked on at once. It bounds the temporaries, and keeps them in the cache.
_GPU_SLICES = 64  # A GPU takes this many at once, or its time would go on launching kernels.


def slices(length: int, device: torch.device) -> list[slice]:
    """A vector cut into slices to work on in turn. All but the last are whole blocks."""
    size = SLICE if device.type == "cpu" else _GPU_SLICES * SLICE
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class Codec(Protocol):
    @property
    def size(self) -> int:
        """The bytes in every payload."""

    def publish(self, value: Tensor, copy: Tensor | None) -> tuple[Tensor, Tensor]:
        """The bytes, on the CPU, that bring `copy` close to `value`, and what `apply` makes of them.

        A new edge has no copy yet. An old copy's memory may be reused.
        """

    def check(self, payload: Tensor) -> None:
        """Raise BadMessage unless `payload` is safe to apply."""

    def apply(self, payload: Tensor, copy: Tensor | None) -> Tensor:
        """The new public copy. It may reuse the memory of either argument."""


@dataclass(frozen=True)
class Plain:
    """Sends the values themselves. `runs` gives the dtype on the wire of each stretch of the vector."""

    runs: Sequence[tuple[torch.dtype, int]]
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return sum(dtype.itemsize * count for dtype, count in self.runs)

    def publish(self, value: Tensor, copy: Tensor | None) -> tuple[Tensor, Tensor]:
        payload = self.encode(value)
        return payload, self.apply(payload)

    def encode(self, value: Tensor) -> Tensor:
        payload = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        for target, source in zip(self._parts(payload), self._stretches(value), strict=True):
            target.copy_(source)
        return payload

    def check(self, payload: Tensor) -> None:
        _check_size(payload, self.size)
        if not all(math.isfinite(end) for part in self._parts(payload) for end in part.aminmax()):
            raise BadMessage("it sent a non-finite value")

    def apply(self, payload: Tensor, copy: Tensor | None = None) -> Tensor:
        if all(dtype == self.dtype for dtype, _ in self.runs):
            return payload.view(self.dtype).to(self.device)
        value = torch.empty(sum(count for _, count in self.runs), dtype=self.dtype, device=self.device)
        for target, source in zip(self._stretches(value), self._parts(payload), strict=True):
            target.copy_(source)
        return value

    def _stretches(self, value: Tensor) -> Sequence[Tensor]:
        return value.split_with_sizes([count for _, count in self.runs])

    def _parts(self, payload: Tensor) -> list[Tensor]:
        # The widest dtypes go first on the wire, so that every stretch is aligned.
        parts, start = {}, 0
        for place, (dtype, count) in sorted(enumerate(self.runs), key=lambda run: -run[1][0].itemsize):
            parts[place] = payload[start : (start := start + count * dtype.itemsize)].view(dtype)
        return [parts[place] for place in range(len(parts))]


@dataclass(frozen=True)
class Quantised:
    """Sends `value - copy`, rounded to `bits` bits against one bf16 scale for each block of 64.

    What rounding leaves out stays in the difference and goes with the next message, so no error builds
    up. The payload is every scale, then every code. In 4 bits a byte holds elements k (low) and k + 32
    (high) of a block, each plus 8; in 8 bits a code is a signed byte.
    """

    bits: int
    length: int
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return self._blocks * (2 + BLOCK * self.bits // 8)

    def publish(self, value: Tensor, copy: Tensor | None) -> tuple[Tensor, Tensor]:
        payload = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        copy, top = self._blank() if copy is None else copy, 2 ** (self.bits - 1) - 1
        if kernels.serve(self.dtype, self.device):
            kernels.publish(value, copy, payload, self.bits)
            return payload, copy
        for where, public, scales, codes in self._slices(payload, copy):
            gap = torch.empty_like(public)
            filled = where.stop - where.start
            torch.sub(value[where], copy[where], out=gap.view(-1)[:filled])
            if filled % BLOCK:
                gap[-1, filled % BLOCK :] = 0
            # The margin outweighs the rounding to bf16, so no code passes `top`. The floor keeps scales
            # normal, which every device treats alike, and a zero block from dividing by zero.
            scales.copy_(gap.abs().amax(1, keepdim=True).mul_((1 + 2**-8) / top).clamp_(min=2.0**-126))
            wide = scales.to(self.dtype)
            levels = gap.div_(wide).round_()
            public.addcmul_(levels, wide)
            if self.bits == 4:
                levels = torch.add(levels[:, : BLOCK // 2], levels[:, BLOCK // 2 :], alpha=16).add_(8 * 17)
            codes.copy_(levels.to(torch.int16))
        return payload.cpu(), copy

    def check(self, payload: Tensor) -> None:
        _check_size(payload, self.size)
        # As integers, this bounds the scales to [0, 2^119), where no code times its scale overflows.
        if payload.numpy()[: 2 * self._blocks].view("<u2").max() >= (127 + 119) << 7:
            raise BadMessage("it sent a non-finite value")

    def apply(self, payload: Tensor, copy: Tensor | None) -> Tensor:
        copy = self._blank() if copy is None else copy
        if kernels.serve(self.dtype, self.device):
            _check_size(payload, self.size)  # The kernel would read past a short one.
            kernels.apply(payload, copy, self.bits)
            return copy
        for _, public, scales, codes in self._slices(payload.to(self.device), copy):
            if self.bits == 4:
                codes = torch.cat([codes & 15, codes >> 4], 1).sub_(8)
            # A code times a bf16 scale is exact, so fused and unfused devices round the sum alike.
            public.addcmul_(codes.view(torch.int8).to(self.dtype), scales.to(self.dtype))
        return copy

    @property
    def _blocks(self) -> int:
        return -(-self.length // BLOCK)

    def _blank(self) -> Tensor:
        return torch.zeros(self._blocks * BLOCK, dtype=self.dtype, device=self.device)[: self.length]

    def _slices(self, payload: Tensor, copy: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each stretch, and its rows of the copy (padded to whole blocks), the scales and the codes."""
        scales = payload[: 2 * self._blocks].view(torch.bfloat16).view(-1, 1)
        codes = payload[2 * self._blocks :].view(self._blocks, -1)
        blocks = copy.as_strided((self._blocks, BLOCK), (BLOCK, 1))
        for where in slices(self.length, self.device):
            rows = slice(where.start // BLOCK, -(-where.stop // BLOCK))
            yield where, blocks[rows], scales[rows], codes[rows]


def _check_size(payload: Tensor, size: int) -> None:
    if len(payload) != size:
        fault = "a truncated" if len(payload) < size else "an oversized"
        raise BadMessage(f"it sent {fault} message: {len(payload):,} bytes of values where {size:,} were due")
