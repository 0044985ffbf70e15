"""The two 4-bit formats, in plain PyTorch. docs/optimizer.md specifies them.

Moments are float32 and codes uint8, both [blocks, BLOCK]. Scales are int32 [blocks, 2].
An element's byte holds the code of m in its low half, and that of v in its high half.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 128
V_FLOOR = 2.0**-93
SCALE_FLOOR = 2.0**-60  # Keeps 1 / scale finite, and lets a dying moment reach exactly zero.
LOG_RANGE = 30 << 23  # Thirty octaves, as a difference of float32 bit patterns.

_MAGNITUDES = (0.0055, 0.0325, 0.0775, 0.2125, 0.4375, 0.6625, 0.8875)
CLASSIC_LEVELS = (*(-level for level in reversed(_MAGNITUDES)), 0.0, *_MAGNITUDES, 1.0)


@dataclass(frozen=True)
class Format:
    decode: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # codes, scales -> m, v
    encode: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # m, v, noise -> codes, scales


def _largest(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(1, keepdim=True).clamp_min(SCALE_FLOOR)


def _spacing(top: Tensor, bottom: Tensor) -> Tensor:
    return ((top - bottom) // 15).clamp_min(1)


def _round_randomly(value: Tensor, bits: Tensor) -> Tensor:
    """floor(value + bits / 65536). Adding 128 rounds the sum to 16 binary places, as the kernels do."""
    return (value + (128 + bits / 65536)).floor() - 128


def _pack(m_codes: Tensor, v_codes: Tensor) -> Tensor:
    return (m_codes + 16 * v_codes).to(torch.uint8)


def _decode_log(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    scale, bounds = scales.view(torch.float32)[:, :1], scales[:, 1:]
    top, bottom = bounds & -65536, bounds << 16
    v = (top - (codes >> 4).int() * _spacing(top, bottom)).view(torch.float32)
    return ((codes & 15).float() - 7) * (scale / 7) * v.sqrt(), v


def _encode_log(m: Tensor, v: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    u, bits = m / v.sqrt(), v.view(torch.int32)
    scale = _largest(u)
    top = (bits.amax(1, keepdim=True) + 65535) & -65536
    bottom = torch.maximum(bits.amin(1, keepdim=True) & -65536, top - LOG_RANGE)
    v_codes = _round_randomly((top - bits) / _spacing(top, bottom), noise & 65535).clamp(0, 15)
    m_codes = _round_randomly(7 * u / scale + 7, noise >> 16 & 65535).clamp(0, 14)
    return _pack(m_codes, v_codes), torch.cat([scale.view(torch.int32), top | bottom >> 16], 1)


def _decode_classic(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    m_scale, v_scale = scales.view(torch.float32).split(1, 1)
    levels = torch.tensor(CLASSIC_LEVELS, dtype=torch.float32, device=codes.device)
    return levels[(codes & 15).int()] * m_scale, ((codes >> 4).float() + 1) * (v_scale / 16)


def _encode_classic(m: Tensor, v: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    m_scale, v_scale = _largest(m), v.amax(1, keepdim=True)
    levels = torch.tensor(CLASSIC_LEVELS, dtype=torch.float32, device=m.device)
    m_codes = torch.bucketize(m / m_scale, (levels[1:] + levels[:-1]) / 2)
    v_codes = (16 * v / v_scale).round().clamp_min(1) - 1
    return _pack(m_codes, v_codes), torch.cat([m_scale, v_scale], 1).view(torch.int32)


FORMATS = {"log": Format(_decode_log, _encode_log), "classic": Format(_decode_classic, _encode_classic)}


def _blocks(flat: Tensor) -> Tensor:
    """[blocks, BLOCK]. A short last block repeats its last element, which keeps its minimum and maximum."""
    return torch.cat([flat, flat[-1:].expand(-len(flat) % BLOCK)]).view(-1, BLOCK)


def decode(form: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Flat m and v from flat codes."""
    m, v = FORMATS[form].decode(_blocks(codes), scales)
    return m.view(-1)[: len(codes)], v.view(-1)[: len(codes)]


def encode(form: str, m: Tensor, v: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Flat codes and their scales from flat, finite moments with v >= V_FLOOR."""
    codes, scales = FORMATS[form].encode(_blocks(m), _blocks(v), _blocks(noise))
    return codes.view(-1)[: len(m)], scales
