"""The update in plain PyTorch: what the kernels are held equal to, and what any other device runs."""

import torch
from torch import Tensor

from potluck.optim.codecs import V_FLOOR, decode, encode
from potluck.optim.noise import random_words
from potluck.optim.work import GRADIENT_LIMIT, Piece, Rule


def update(piece: Piece, rule: Rule) -> None:
    """One AdamW step, in place. The piece's tensors are flat."""
    param, grad, first, second, form = piece[:5]
    noise = random_words(rule.key + piece.salt, len(param), param.device)
    m, v = (first, second) if form == "fp32" else decode(form, first, second)

    g = torch.where(grad.float().abs() < GRADIENT_LIMIT, grad.float(), 0)
    m = rule.beta1 * m + rule.gain1 * g
    v = (rule.beta2 * v + rule.gain2 * g * g).clamp_min(V_FLOOR)
    direction = rule.unbias1 * m / (rule.unbias2 * v.sqrt() + rule.eps)

    p = param.to(torch.promote_types(param.dtype, torch.float32))
    lr = rule.lr.to(p).reshape(()) if isinstance(rule.lr, Tensor) else rule.lr
    p = p * (1 - lr * rule.weight_decay) - lr * direction.to(p.dtype)
    p = torch.where(grad.isfinite(), p, torch.nan)  # As in torch's AdamW, a bad gradient gives NaN.
    param.copy_(round_randomly(p, param.dtype, noise))

    new_first, new_second = (m, v) if form == "fp32" else encode(form, m, v, noise)
    first.copy_(new_first)
    second.copy_(new_second)


def round_randomly(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """One of the two neighbours of `value` in a 16-bit dtype, with `value` as its expectation."""
    if dtype.itemsize != 2:
        return value
    dropped = 0xFFFF if dtype == torch.bfloat16 else 0x1FFF
    # Moved up into float16's first normal octave, a subnormal has as many bits to drop as any other.
    tiny = 0.0 if dtype == torch.bfloat16 else 2.0**-14
    lift = ((value.abs() < tiny).float() * tiny).copysign(value)
    bits = ((value + lift).view(torch.int32) + (noise & dropped)) & ~dropped
    return torch.where(value.isnan(), value, bits.view(torch.float32) - lift).to(dtype)
