"""Operations that are captured as others: they write in secret, hide a product, or have no decomposition."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.ir.ops import aten


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if mean is None or variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """The input's gradient is the opposite convolution. The weight's is one product over all windows."""
    axes = range(x.dim() - 2)
    stride, padding, dilation = (
        [each[min(i, len(each) - 1)] for i in axes] for each in (stride, padding, dilation)
    )
    if len(axes) > 2 or (transposed and any(map(int.__ge__, output_padding, stride))):
        return NotImplemented
    spans = [dilation[i] * (weight.shape[2 + i] - 1) + 1 for i in axes]
    small, large = (x, grad) if transposed else (grad, x)
    of_input = of_weight = None
    if wanted[0]:
        rest = [0 if transposed else (x.shape[2 + i] + 2 * padding[i] - spans[i]) % stride[i] for i in axes]
        of_input = aten.convolution(
            grad, weight, None, stride, padding, dilation, not transposed, rest, groups
        )
    if wanted[1]:
        windows = aten.constant_pad_nd(large, [padding[i] for i in reversed(axes) for _ in "ab"])
        for i in axes:
            windows = aten.slice(windows.unfold(2 + i, spans[i], stride[i]), -1, None, None, dilation[i])
        # [channels, taps..., batch, places...]
        windows = windows.permute(1, *(x.dim() + i for i in axes), 0, *(2 + i for i in axes))
        length = small.numel() // small.shape[1]
        of_weight = aten.bmm(
            _reshaped(small.transpose(0, 1), groups, weight.shape[0] // groups, length),
            _reshaped(windows, groups, weight.numel() // weight.shape[0], length).transpose(1, 2),
        ).view(weight.shape)
    return of_input, of_weight, grad.sum([0, *(2 + i for i in axes)]) if wanted[2] else None


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, axis: int) -> Any:
    along = (grad * v).sum([other for other in range(v.dim()) if other != axis], keepdim=True) / norms
    return g / norms * (grad - v * along / norms), along


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    """Pooling to one pixel marks its result as channels-last. Like its gradient, that moves no element."""
    dense = all(n == 1 or stride[i] == math.prod(size[i + 1 :]) for i, n in enumerate(size))
    whole = x.is_contiguous() and x.numel() == math.prod(size) and offset in (None, x.storage_offset())
    return x.view(size) if dense and whole else NotImplemented


def _as_strided_in_place(x: Tensor, *layout: Any) -> Any:
    viewed = _as_strided(x, *layout)
    return x if viewed is not NotImplemented and viewed.shape == x.shape else NotImplemented


def _conjugate(x: Tensor | complex) -> Any:
    """The gradient of `y * 2j` asks for the conjugate of a plain number."""
    return NotImplemented if isinstance(x, Tensor) else aten.scalar_tensor(x.conjugate(), dtype=torch.cdouble)


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten.convolution_backward.default: _convolution_backward,
    # `graph.decompose` cannot take an operation that leaves some results out.
    aten.native_group_norm_backward.default: torch_private.decomposition_table[
        aten.native_group_norm_backward.default
    ],
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.as_strided.default: _as_strided,
    aten.as_strided_.default: _as_strided_in_place,
    aten._conj.default: _conjugate,
    aten.zero_.default: lambda x: x.fill_(0),
}
