"""How a vector becomes a payload, and how a payload updates the public copy of that vector.

Sender and receiver both call `apply` with the same payload, so their copies are equal to the bit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from potluck.peers.wire import BadMessage

BLOCK = 64
_SLICE = 4096 * BLOCK  # Bounds the temporaries, and keeps them in the cache.


class Codec(Protocol):
    @property
    def size(self) -> int:
        """The bytes in every payload."""

    def encode(self, value: Tensor, copy: Tensor | None) -> Tensor:
        """The bytes, on the CPU, that bring `copy` close to `value`. A new edge has no copy yet."""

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

    def encode(self, value: Tensor, copy: Tensor | None = None) -> Tensor:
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

    def encode(self, value: Tensor, copy: Tensor | None) -> Tensor:
        payload = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        top = 2 ** (self.bits - 1) - 1
        for where, scales, codes in self._slices(payload):
            gap = value[where].clone() if copy is None else value[where] - copy[where]
            if len(gap) % BLOCK:
                gap = torch.nn.functional.pad(gap, (0, -len(gap) % BLOCK))
            gap = gap.view(-1, BLOCK)
            # The margin outweighs the rounding to bf16, so no code passes `top`. The floor keeps scales
            # normal, which every device treats alike, and a zero block from dividing by zero.
            scales.copy_(gap.abs().amax(1, keepdim=True).mul_((1 + 2**-8) / top).clamp_(min=2.0**-126))
            levels = gap.div_(scales.to(self.dtype)).round_()
            if self.bits == 4:
                levels = torch.add(levels[:, : BLOCK // 2], levels[:, BLOCK // 2 :], alpha=16).add_(8 * 17)
            codes.copy_(levels.to(torch.int32))
        return payload.cpu()

    def check(self, payload: Tensor) -> None:
        _check_size(payload, self.size)
        # As integers, this bounds the scales to [0, 2^119), where no code times its scale overflows.
        low, high = payload[: 2 * self._blocks].view(torch.int16).aminmax()
        if int(low) < 0 or int(high) >= (127 + 119) << 7:
            raise BadMessage("it sent a non-finite value")

    def apply(self, payload: Tensor, copy: Tensor | None) -> Tensor:
        if copy is None:
            copy = torch.zeros(self._blocks * BLOCK, dtype=self.dtype, device=self.device)[: self.length]
        whole = copy.as_strided((self._blocks * BLOCK,), (1,))  # With the last block's padding.
        for where, scales, codes in self._slices(payload.to(self.device)):
            if self.bits == 4:
                codes = torch.cat([codes & 15, codes >> 4], 1).sub_(8)
            # A code times a bf16 scale is exact, so fused and unfused devices round the sum alike.
            levels = codes.view(torch.int8).to(self.dtype)
            whole[where].view(-1, BLOCK).addcmul_(levels, scales.to(self.dtype))
        return copy

    @property
    def _blocks(self) -> int:
        return -(-self.length // BLOCK)

    def _slices(self, payload: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        scales = payload[: 2 * self._blocks].view(torch.bfloat16).view(-1, 1)
        codes = payload[2 * self._blocks :].view(self._blocks, -1)
        for start in range(0, self.length, _SLICE):
            rows = slice(start // BLOCK, (start + _SLICE) // BLOCK)
            yield slice(start, start + _SLICE), scales[rows], codes[rows]


def _check_size(payload: Tensor, size: int) -> None:
    if len(payload) != size:
        fault = "a truncated" if len(payload) < size else "an oversized"
        raise BadMessage(f"it sent {fault} message: {len(payload):,} bytes of values where {size:,} were due")
