"""One parameter's state: how it starts, how it is checked, and how it changes form.

Its "form" is one of the two 4-bit formats, or fp32 moments as torch's AdamW keeps them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from potluck.optim.codecs import BLOCK, V_FLOOR, decode, encode
from potluck.optim.noise import random_words, salt
from potluck.optim.ranges import read_range
from potluck.optim.work import GRADIENT_LIMIT

FORMAT_VERSION = 1
SMALL = 4096  # Tensors with fewer elements, biases and norms mostly, keep fp32 moments.
KEYS = {
    "log": ("log_codes", "log_scales"),
    "classic": ("classic_codes", "classic_scales"),
    "fp32": ("exp_avg", "exp_avg_sq"),
}


def form_of(param: Tensor, codes: str) -> str:
    return "fp32" if param.numel() < SMALL else codes


def ranges(param: Tensor) -> Iterator[tuple[int, int]]:
    """Runs of whole blocks, short enough that temporaries of their size do not matter."""
    length = 1 << 18 if param.is_cpu else 1 << 22
    return ((start, min(start + length, param.numel())) for start in range(0, param.numel(), length))


def state_range(state: Mapping[str, Any], form: str, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The part of the state's two tensors that covers a range of elements."""
    first, second = (state[key] for key in KEYS[form])
    if form == "fp32":
        return read_range(first, start, stop), read_range(second, start, stop)
    return first[start:stop], second[start // BLOCK : -(-stop // BLOCK)]


def fitted(
    state: Mapping[str, Any], param: Tensor, form: str, position: int, *, copy: bool
) -> dict[str, Any]:
    """`state` in the given form on the parameter's device. An empty one starts at zero."""
    layout = _layout(param, form)
    found = _check(state, param, position) if state else None
    result: dict[str, Any] = {"step": int(state.get("step", 0))}
    for key, (shape, dtype) in layout.items():
        if found == form:
            misaligned = state[key].data_ptr() % 8 != 0  # The GPU reads a block's scales as one word.
            result[key] = state[key].detach().to(param.device, dtype, copy=copy or misaligned).contiguous()
        else:
            result[key] = torch.zeros(shape, dtype=dtype, device=param.device)
    if found not in (None, form):
        _convert(state, str(found), result, form, param, position)
    return result


def _layout(param: Tensor, form: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    first, second = KEYS[form]
    if form == "fp32":
        return dict.fromkeys((first, second), (tuple(param.shape), torch.float32))
    count = param.numel()
    return {first: ((count,), torch.uint8), second: ((-(-count // BLOCK), 2), torch.int32)}


def _check(state: Mapping[str, Any], param: Tensor, position: int) -> str:
    """The form of a state, once it is known to fit: the kernels follow its addresses unchecked."""
    form = next((form for form, keys in KEYS.items() if {"step", *keys} <= state.keys()), None)
    if form is None:
        raise ValueError(
            f"The state of parameter {position} holds {sorted(state)}, which is neither AdamW4bit's nor "
            "torch.optim.AdamW's. Load a state dict from one of those, or start a new optimizer."
        )
    if not 0 <= float(state["step"]) < 2**62:
        raise ValueError(f"The state of parameter {position} is damaged: its step is {state['step']}.")
    for key, (shape, dtype) in _layout(param, form).items():
        tensor = state[key]
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(
                f"Parameter {position} of shape {tuple(param.shape)} needs a {key} of shape {shape}, but "
                f"its state has {found}. Use the state that was saved with this model."
            )
        if form != "fp32" and tensor.dtype != dtype:
            raise ValueError(
                f"The {key} of parameter {position} were cast from {dtype} to {tensor.dtype}, which "
                "destroys them. Move optimizer state with .to(device) alone, and load it again."
            )
    return form


def _convert(
    source: Mapping[str, Any], found: str, target: Mapping[str, Any], form: str, param: Tensor, position: int
) -> None:
    for start, stop in ranges(param):
        first, second = (part.to(param.device) for part in state_range(source, found, start, stop))
        m, v = (first.float(), second.float()) if found == "fp32" else decode(found, first, second)
        sound = (m.abs() < GRADIENT_LIMIT) & (v < GRADIENT_LIMIT**2)
        # Where v has underflowed, as float16's does, m / sqrt(v) would swamp the block's scale.
        m, v = torch.where(sound & (v > 0), m, 0), torch.where(sound, v, 0).clamp_min(V_FLOOR)
        if form != "fp32":
            m, v = encode(form, m, v, random_words(salt(position, start), stop - start, param.device))
        for part, value in zip(state_range(target, form, start, stop), (m, v), strict=True):
            part.copy_(value)
