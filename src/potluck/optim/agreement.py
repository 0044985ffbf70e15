"""Hold a kernel's step equal to the reference's step from the same state."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.optim.adamw import AdamW4bit
from potluck.optim.kernels.choice import REFERENCE, Kernel
from potluck.optim.state import KEYS, form_of

PARAMETER_TOLERANCE = 1e-6
STATE_TOLERANCE = 1e-5
EQUAL_CODES = 0.999


@dataclass(frozen=True)
class Agreement:
    difference: float = 0.0  # the largest, in the parameters
    beyond_rounding: int = 0  # parameters, scales and fp32 moments that differ by more than rounding
    codes: int = 0
    unequal_codes: int = 0
    distant_codes: int = 0  # off by more than one

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            max(self.difference, other.difference),
            self.beyond_rounding + other.beyond_rounding,
            self.codes + other.codes,
            self.unequal_codes + other.unequal_codes,
            self.distant_codes + other.distant_codes,
        )

    @property
    def passed(self) -> bool:
        nearly_all = self.unequal_codes <= (1 - EQUAL_CODES) * self.codes
        return nearly_all and not self.beyond_rounding and not self.distant_codes


def pin_kernel(optimizer: AdamW4bit, kernel: Kernel) -> AdamW4bit:
    """Make an optimizer use one implementation, for tests and benchmarks."""
    vars(optimizer).update(_choose_kernel=lambda param, grad: kernel, _prepared=None)
    return optimizer


def checked_step(optimizer: AdamW4bit) -> Agreement:
    """Step, and compare with a copy that stepped on the reference."""
    twin = pin_kernel(copy.deepcopy(optimizer), REFERENCE)
    pairs = [
        (param, other, form_of(param, group["codes"]))
        for group, other_group in zip(optimizer.param_groups, twin.param_groups, strict=True)
        for param, other in zip(group["params"], other_group["params"], strict=True)
        if param.grad is not None and param.numel()
    ]
    for param, other, _ in pairs:
        other.grad = param.grad
    optimizer.step()
    twin.step()
    total = Agreement()
    for param, other, form in pairs:
        total += _compare_params(param.detach(), other.detach())
        first, second = ((optimizer.state[param][key], twin.state[other][key]) for key in KEYS[form])
        if form == "fp32":
            total += _compare_floats(*first, first[1].abs().max()) + _compare_floats(*second, second[1])
        else:
            total += _compare_codes(*first) + _compare_scales(*second)
    return total


def _compare_params(ours: Tensor, theirs: Tensor) -> Agreement:
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    difference = torch.where(same, 0, ours.float() - theirs.float()).abs().nan_to_num(torch.inf)
    # A last bit in fp32 can tip a stochastic rounding to the other 16-bit neighbour.
    neighbour = torch.finfo(ours.dtype).eps * theirs.float().abs() if ours.element_size() == 2 else 0
    beyond = difference > PARAMETER_TOLERANCE + torch.as_tensor(neighbour).nan_to_num(0, 0)
    return Agreement(difference=float(difference.max()), beyond_rounding=int(beyond.sum()))


def _compare_floats(ours: Tensor, theirs: Tensor, size: Tensor) -> Agreement:
    return Agreement(beyond_rounding=int((~((ours - theirs).abs() <= STATE_TOLERANCE * size)).sum()))


def _compare_scales(ours: Tensor, theirs: Tensor) -> Agreement:
    """v takes the same roundings in every implementation, so its word is equal to the bit."""
    m_scales = ours.view(torch.float32)[:, 0], theirs.view(torch.float32)[:, 0]
    unequal = int((ours[:, 1] != theirs[:, 1]).sum())
    return _compare_floats(*m_scales, m_scales[1]) + Agreement(beyond_rounding=unequal)


def _compare_codes(ours: Tensor, theirs: Tensor) -> Agreement:
    halves = [torch.stack([codes & 15, codes >> 4]).to(torch.int8) for codes in (ours, theirs)]
    distance = (halves[0] - halves[1]).abs()
    return Agreement(
        codes=distance.numel(),
        unequal_codes=int(distance.count_nonzero()),
        distant_codes=int((distance > 1).count_nonzero()),
    )
