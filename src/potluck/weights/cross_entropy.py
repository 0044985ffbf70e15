"""A model's last layer and its cross-entropy as one operation, so that kernels need not hold all the logits.

The layer is a sum of products, since an adapter adds one: `z = sum(scale * input @ weight.T) + bias`. A
weight is blocks of its format, or dense if that is "". A scale has no axes. The logits are z, or with a
`cap`, `cap * tanh(z)`. Sums and logits are fp32, and a kernel may round any operand to its input's dtype.

A row whose label is `ignored` gives zeros, and need not be computed. Any other label must be a class.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.ir.library import define
from potluck.weights.operations import dequantize

CLASSES_AT_ONCE = 8192  # Whose logits a kernel holds. With no more classes, a plain loss is as good.


def pieces_of(classes: int) -> list[tuple[int, int]]:
    """The first class and the size of each piece.

    >>> pieces_of(20000)
    [(0, 8192), (8192, 8192), (16384, 3616)]
    """
    return [(start, min(CLASSES_AT_ONCE, classes - start)) for start in range(0, classes, CLASSES_AT_ONCE)]


def linear_cross_entropy(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    formats: Sequence[str],
    scales: Sequence[Tensor | None],
    bias: Tensor | None,
    cap: float,
    labels: Tensor,
    ignored: int,
    sums: bool,
    slopes: bool,
) -> list[Tensor]:
    """For each row, its label's log-probability, and the log-sum-exp that turns logits into those.

    With `sums`, also the sum of all its log-probabilities, which label smoothing needs. With `slopes`, also
    the first result's gradient for z, times the first weight. A frozen layer needs no other backward pass.
    """
    matrices, scored = _matrices(weights, formats), labels != ignored
    logits, gains = _logits(inputs, matrices, scales, bias, cap)
    normalizers, ones = logits.logsumexp(1), _one_hot(labels * scored, logits)
    logs = logits - normalizers[:, None]
    results = [logs[ones], normalizers, *[logs.sum(1)] * sums]
    if slopes:
        results.append(((ones.float() - logs.exp()) * gains) @ matrices[0])
    return [x.where(scored.view(-1, *[1] * (x.ndim - 1)), 0) for x in results]


def linear_cross_entropy_backward(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    formats: Sequence[str],
    scales: Sequence[Tensor | None],
    bias: Tensor | None,
    cap: float,
    labels: Tensor,
    ignored: int,
    normalizers: Tensor,
    grad: Tensor,
    grad_of_sums: Tensor | None,
    wanted: Sequence[int],
    factors: Sequence[Tensor | None],
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    """Where d is the gradient for z: `d @ weight` for each weight, `d.T @ input` for each input, `d.sum(0)`.

    The results are those at the `wanted` places of that list, times these `factors`, in these `dtypes`.
    """
    matrices, scored = _matrices(weights, formats), labels != ignored
    logits, gains = _logits(inputs, matrices, scales, bias, cap)
    chances = (logits - normalizers[:, None]).exp()
    d = grad[:, None] * (_one_hot(labels * scored, logits).float() - chances)
    if grad_of_sums is not None:
        d += grad_of_sums[:, None] * (1 - logits.shape[1] * chances)
    d = (d * gains).where(scored[:, None], 0)
    results = [*(d @ matrix for matrix in matrices), *(d.T @ x.float() for x in inputs), d.sum(0)]
    return [
        (results[place] * (1 if factor is None else factor)).to(dtype)
        for place, factor, dtype in zip(wanted, factors, dtypes, strict=True)
    ]


def _matrices(weights: Sequence[Tensor], formats: Sequence[str]) -> list[Tensor]:
    pairs = zip(weights, formats, strict=True)
    return [dequantize(weight, form, torch.float32) if form else weight.float() for weight, form in pairs]


def _logits(
    inputs: Sequence[Tensor],
    matrices: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    bias: Tensor | None,
    cap: float,
) -> tuple[Tensor, Tensor | float]:
    """Also their derivatives by z."""
    terms = zip(inputs, matrices, scales, strict=True)
    z = torch.stack([x.float() @ w.T * (1 if scale is None else scale) for x, w, scale in terms]).sum(0)
    z = z if bias is None else z + bias
    return (cap * z.tanh(), cap * (1 - z.tanh() ** 2)) if cap else (z, 1.0)


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, labels[:, None], True)


def gradient_shapes(inputs: Sequence[Sequence[int]], classes: int) -> list[tuple[int, ...]]:
    """Of all that `linear_cross_entropy_backward` can give, for inputs of these shapes."""
    return [*map(tuple, inputs), *((classes, width) for _, width in inputs), (classes,)]


def _fake(inputs: Sequence[Tensor], *rest: object) -> list[Tensor]:
    (x, *_), (*_, sums, slopes) = inputs, rest
    shapes = [x.shape[:1]] * (3 if sums else 2) + [x.shape] * bool(slopes)
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


_LAYER = "Tensor[] inputs, Tensor[] weights, str[] formats, Tensor?[] scales, Tensor? bias, float cap"
LINEAR_CROSS_ENTROPY = define(
    f"({_LAYER}, Tensor labels, int ignored, bool sums, bool slopes) -> Tensor[]", linear_cross_entropy, _fake
)
LINEAR_CROSS_ENTROPY_BACKWARD = define(
    f"({_LAYER}, Tensor labels, int ignored, Tensor normalizers, Tensor grad, Tensor? grad_of_sums, "
    "int[] wanted, Tensor?[] factors, ScalarType[] dtypes) -> Tensor[]",
    linear_cross_entropy_backward,
)
CROSS_ENTROPIES = (LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD)
