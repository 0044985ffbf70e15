"""Turn numbers into the blocks of any format that `formats.py` describes.

1. Each group is laid over the levels in several ways. Least squares gives each way its scale and offset, and
   the best is kept. Large elements count for more, since a model suffers most when they are clipped.
2. Those scales and offsets are rounded to what the format can store. The stored numbers on either side are
   tried, each with the levels that suit it.

Elements are held as [element of its group, block, group], so that a sum over each group adds whole rows.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.weights.formats import FORMATS, Field, Format

_PIECE_PER_THREAD = 1 << 17  # Elements. The search reads them many times, so they should stay in the cache.
_PIECE_ON_GPU = 1 << 23
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0

_Fit = tuple[Tensor, Tensor | None]  # A scale and an offset for each group.


class _Stored(NamedTuple):
    """A scale or an offset, as the product of a number for each block and an integer for each group."""

    block: Tensor
    groups: Tensor


@torch.no_grad()
def encode(weight: Tensor, format: str) -> Tensor:
    """uint8 [..., row bytes], on the weight's device. A value beyond the format's range is clipped to it."""
    form, columns = FORMATS[format], weight.shape[-1]
    if columns % form.size:
        raise ValueError(
            f"{format} holds blocks of {form.size} numbers, which do not fill a row of {columns}."
        )
    blocks = weight.new_empty(*weight.shape[:-1], form.row_bytes(columns), dtype=torch.uint8)
    if weight.ndim > 2:  # Flattening could copy it whole.
        for index, matrix in enumerate(weight):
            blocks[index] = encode(matrix, format)
    elif weight.numel():
        size = _PIECE_PER_THREAD * torch.get_num_threads() if weight.is_cpu else _PIECE_ON_GPU
        step = max(1, size // columns)
        for rows, out in zip(*(torch.atleast_2d(each).split(step) for each in (weight, blocks)), strict=True):
            out.copy_(_encode_piece(rows, form).reshape(out.shape))
    return blocks


def _encode_piece(rows: Tensor, form: Format) -> Tensor:
    """[blocks, bytes]."""
    x = rows.float().reshape(-1, form.group).T.contiguous().view(form.group, -1, form.size // form.group)
    unit = x.abs().amax(0).amax(-1, keepdim=True)
    if not unit.isfinite().all():
        raise ValueError("A weight holds NaN or infinity, which cannot be quantized. Use a sound copy of it.")
    unit = unit.clamp(min=1e-30)
    search = _Search(x / unit, unit, form)
    scale, offset = search.rounded(*search.fitted())
    codes = _codes(search.in_levels(*search.values(scale, offset)), form)

    out = x.new_zeros(form.nbytes, x.shape[1], dtype=torch.uint8)
    _write(out, form.codes, codes.permute(2, 0, 1).flatten(0, 1))
    for start, field, stored in (
        (form.scale, form.group_scales, scale),
        (form.offset, form.group_offsets, offset),
    ):
        if start is None or stored is None:
            continue
        if form.power_of_two:
            out[start] = stored.block[:, 0].log2().round() + 128
        else:
            out[start : start + 2] = stored.block.half().view(torch.uint8).T
        if field:
            _write(out, field, stored.groups.T)
    return out.T


def _write(out: Tensor, field: Field, numbers: Tensor) -> None:
    """The inverse of `Field.read`. It adds numbers [count, blocks] to bytes [bytes, blocks]."""
    bits = (numbers + field.zero).to(torch.int16).to(torch.uint8).contiguous()
    for byte, shift, width in field.places(len(numbers), out.device):
        out.index_add_(0, byte, (bits & (1 << width) - 1) * (1 << shift).to(torch.uint8)[:, None])
        bits = bits >> width % 8


class _Search:
    """For elements `x` in units of their block's largest, so that no square overflows or vanishes."""

    def __init__(self, x: Tensor, unit: Tensor, form: Format) -> None:
        self.x, self.unit, self.form = x, unit, form
        self.low, self.high = (min(form.levels), max(form.levels)) if form.levels else _limits(form.codes)
        self.weights = _importance(x, form)
        self.weighted = self.weights * x
        self.sum_w, self.sum_wx = self.weights.sum(0), self.weighted.sum(0)
        self.levels, self.scratch = torch.empty_like(x), torch.empty_like(x)

    def fitted(self) -> _Fit:
        """Each group's scale and offset, were any real numbers allowed."""
        least, most = self.x.amin(0), self.x.amax(0)
        if self.form.offset is None:
            peak = torch.where(most > -least, most, least)
            return self._best_fit([(peak / level, None) for level in self._peak_levels()])
        if self.form.group_offsets:  # These offsets cannot be above zero.
            least = least.clamp(max=0)
        ways = []
        for below, above in product((-0.4, 0.0, 0.4), repeat=2):  # How far its ends overhang the levels.
            scale = (most - least) / (self.high + below + above)
            ways.append((scale, least + below * scale))
        return self._best_fit([self._best_fit(ways)])

    def _peak_levels(self) -> list[float]:
        """Where on the levels to try a group's largest element. A negative scale mirrors them."""
        if self.form.power_of_two:
            return [self.high]
        if self.form.levels:
            return [end * each for end in (self.low, self.high) for each in (1, 0.92, 0.96, 1.04, 1.08)]
        if self.high > 100:  # Levels as fine as these leave little to gain.
            return [-self.high, 1 - self.high, self.low]
        return [self.low + each * 0.085 * (-self.low) ** 0.5 for each in (0, -3, -2, -1, 1, 2, 3, 4, 5)]

    def _best_fit(self, ways: Sequence[_Fit]) -> _Fit:
        """The scale and offset of least squares, for the levels of the best of these ways."""
        sums = [self._sums(self._nearest(*way)) for way in ways]
        sum_wxl, sum_wll, *rest = (torch.stack(each) for each in zip(*sums, strict=True))
        scale = _ratio(sum_wxl, sum_wll)
        if not rest:
            return _best(-scale * sum_wxl, scale)[0], None
        mean = rest[0] / self.sum_w
        spread = sum_wll - mean * rest[0]
        slope = _ratio(sum_wxl - mean * self.sum_wx, spread) * (spread > 1e-5 * sum_wll)
        offset = self.sum_wx / self.sum_w - slope * mean
        if self.form.group_offsets:
            slope, offset = torch.where(offset > 0, scale, slope), offset.clamp(max=0)
        scale, offset = _best(-slope * sum_wxl - offset * self.sum_wx, slope, offset)
        return scale, offset

    def _sums(self, levels: Tensor) -> list[Tensor]:
        sum_wxl = torch.mul(self.weighted, levels, out=self.scratch).sum(0)
        weighted = torch.mul(self.weights, levels, out=self.scratch)
        sum_wl = [] if self.form.offset is None else [weighted.sum(0)]
        return [sum_wxl, weighted.mul_(levels).sum(0), *sum_wl]

    def rounded(self, scale: Tensor, offset: Tensor | None) -> tuple[_Stored, _Stored | None]:
        """The best scales and offsets near these that the format can store."""
        form, scale = self.form, scale * self.unit
        if form.power_of_two:
            exponent = scale.abs().log2().floor().clamp(-126, 123)
            powers = [(exponent + each).exp2() for each in (0, 1)]
            return self._best_stored([(_Stored(each, torch.ones_like(each)), None) for each in powers])
        scales = _roundings(scale, form.group_scales, (0, -1, 1))
        if offset is None:
            return self._best_stored([(each, None) for each in scales])
        offset = offset * self.unit * form.offset_sign
        block = _roundings(offset, form.group_offsets, (0,))[0].block
        ways = []
        for each in scales:
            # The offset makes up for the change of scale at the middle of the levels.
            moved = offset + (scale - each.block * each.groups) * (self.high / 2 * form.offset_sign)
            ways += [(each, other) for other in _roundings(moved, form.group_offsets, (-0.5, 0.5), block)]
        return self._best_stored(ways)

    def _best_stored(self, ways: Sequence[tuple[_Stored, _Stored | None]]) -> tuple[_Stored, _Stored | None]:
        if len(ways) == 1:
            return ways[0]
        errors = torch.stack([self._error(*self.values(*way)) for way in ways])

        def chosen(options: Sequence[_Stored]) -> _Stored:
            blocks, groups = (torch.stack(each) for each in zip(*options, strict=True))
            if self.form.group_scales:
                return _Stored(blocks[0], _best(errors, groups)[0])
            return _Stored(_best(errors, blocks)[0], groups[0])

        scales, offsets = zip(*ways, strict=True)
        return chosen(scales), offsets[0] and chosen(offsets)

    def values(self, scale: _Stored, offset: _Stored | None) -> _Fit:
        shift = None if offset is None else offset.block * offset.groups * self.form.offset_sign / self.unit
        return scale.block * scale.groups / self.unit, shift

    def _error(self, scale: Tensor, offset: Tensor | None) -> Tensor:
        errors = self._nearest(scale, offset).mul_(scale).sub_(self.x)
        return (errors if offset is None else errors.add_(offset)).square_().mul_(self.weights).sum(0)

    def in_levels(self, scale: Tensor, offset: Tensor | None) -> Tensor:
        """Where the elements fall among the levels. The next call overwrites it."""
        moved = self.x if offset is None else torch.sub(self.x, offset, out=self.levels)
        inverse = scale.reciprocal().nan_to_num_(0, 0, 0)
        return torch.mul(moved, inverse, out=self.levels).clamp_(self.low, self.high)

    def _nearest(self, scale: Tensor, offset: Tensor | None) -> Tensor:
        places = self.in_levels(scale, offset)
        return _looked_up(places, self.form.levels, codes=False) if self.form.levels else places.round_()


def _importance(x: Tensor, form: Format) -> Tensor:
    if form.name == "Q6_K":  # It holds output layers, whose largest elements move the logits most.
        squares = x.square()
        return squares.add_(0.1 * squares.mean(0) + 1e-20)
    size = x.abs()
    return size.add_(size.mean(0) + 1e-12)


def _codes(places: Tensor, form: Format) -> Tensor:
    return _looked_up(places, form.levels, codes=True) if form.levels else places.round_()


def _looked_up(places: Tensor, levels: tuple[int, ...], codes: bool) -> Tensor:
    """The nearest of uneven levels, or its code. It changes only at multiples of a half."""
    halves = places.sub_(min(levels)).mul_(2).int().flatten()
    return _table(levels, codes, places.device).index_select(0, halves).view_as(places)


@cache
def _table(levels: tuple[int, ...], codes: bool, device: torch.device) -> Tensor:
    values = torch.tensor(levels, dtype=torch.float32, device=device)
    middles = torch.arange(min(levels) + 0.25, max(levels) + 0.5, 0.5, dtype=torch.float32, device=device)
    nearest = (middles[:, None] - values).abs().argmin(1)
    return nearest.float() if codes else values[nearest]


def _roundings(
    wanted: Tensor, field: Field | None, nudges: tuple[float, ...], block: Tensor | None = None
) -> list[_Stored]:
    """Ways to store a number for each group. They differ in the groups' integers, if there are any."""
    if field is None:
        return [_Stored(_half(wanted), torch.ones_like(wanted))]
    low, high = _limits(field)
    if block is None:
        peak = wanted.gather(-1, wanted.abs().argmax(-1, keepdim=True))
        block = _half(
            (peak.abs() / abs(low or high)).clamp(min=_SMALLEST_HALF) * (peak * (low or high)).sign()
        )
    exact = _ratio(wanted, block)
    return [_Stored(block, (exact + nudge).round_().clamp_(low, high)) for nudge in nudges]


def _half(x: Tensor) -> Tensor:
    """The nearest fp16 that is finite."""
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()


def _limits(field: Field) -> tuple[int, int]:
    count = 1 << sum(width for _, _, width in field.places(1, torch.device("cpu")))
    low = -128 if field.signed else -field.zero
    return low, low + count - 1


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).nan_to_num_(0, 0, 0)


def _best(errors: Tensor, *options: Tensor) -> list[Tensor]:
    """Of each stack of options, those with the least error."""
    index = errors.min(0, keepdim=True).indices
    return [each.gather(0, index)[0] for each in options]
