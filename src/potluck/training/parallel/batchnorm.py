"""BatchNorm over the whole batch, when several workers each hold a part of it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from potluck import torch_private
from potluck.distributed.process_group import HOST, ProcessGroup

_DONE = float("inf")  # the key of a worker that has ended its backward passes

# A meeting, in which the workers pool one layer's statistics, as an operation that a graph can hold.
MEETING = "potluck.meet.default"
_OPEN: "WeakValueDictionary[int, SharedNorms]" = WeakValueDictionary()  # by id, which a graph can hold
_LIBRARY = torch.library.Library("potluck", "FRAGMENT")
_LIBRARY.define("meet(Tensor values, Tensor? after, int norms, int layer, bool backward) -> Tensor")
_LIBRARY.impl("meet", lambda values, _, norms, layer, back: _OPEN[norms].answer(layer, back, values), "CPU")
_LIBRARY.impl("meet", lambda values, *_: torch.empty_like(values), "Meta")
_MEET = torch.ops.potluck.meet.default


def batch_norms(model: nn.Module) -> list[torch_private.BatchNorm]:
    """The layers that normalise by the batch's own statistics."""
    layers = [module for module in model.modules() if isinstance(module, torch_private.BatchNorm)]
    return [layer for layer in layers if layer.training or layer.running_mean is None]


class SharedNorms(TorchFunctionMode):
    """Replaces `batch_norm` inside the model's BatchNorm layers, so subclasses keep their own forward.

    Workers meet in rounds, and each says which layer it is at. One with no samples, or whose samples skip a
    layer, answers the rounds that it has no part in, so no path through the model can hang the others.
    """

    def __init__(self, model: nn.Module, group: ProcessGroup, captured: bool) -> None:
        """In a `captured` model each meeting is an operation that only the CPU has, which cuts the graph."""
        super().__init__()
        self._group, self._captured = group, captured
        self._unit = 1.0  # how many times larger this worker's gradients are than an eager worker's
        self._last: torch.Tensor | None = None
        _OPEN[id(self)] = self
        self._layers = batch_norms(model)
        width = max(layer.num_features for layer in self._layers)
        self._rows = torch.zeros(group.size, 2 + 2 * width, dtype=torch.float64, device=HOST)
        self._piece: int | None = None  # the micro-batch; None outside a training step
        self._layer = 0
        self._statistics: list[torch.Tensor] = []  # of this micro-batch, layer by layer
        self._warned = False
        self._hooks = []
        for index, layer in enumerate(self._layers):
            self._hooks.append(layer.register_forward_pre_hook(partial(self._enter_layer, index)))
            self._hooks.append(layer.register_forward_hook(self._leave_layer, always_call=True))

    def begin(self, piece: int, divisor: float) -> None:
        self._piece, self._statistics, self._last = piece, [], None
        self._unit = divisor if self._captured else 1.0  # A graph differentiates the undivided total.

    def backward(self) -> None:
        """For a micro-batch with no loss of its own: its samples still shaped the other workers' losses."""
        if reached := [statistics for statistics in self._statistics if statistics.requires_grad]:
            torch.autograd.backward(reached, [torch.zeros_like(statistics) for statistics in reached])

    def finish(self) -> None:
        """Answer rounds until every worker has ended its backward passes."""
        self._piece, self._statistics = None, []
        self._meet(_DONE, self._rows.new_zeros(0))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter_layer(self, index: int, layer: nn.Module, inputs: Any) -> None:
        self._layer = index
        self.__enter__()

    def _leave_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.batch_norm and self._piece is not None and kwargs and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _meet(self, key: float, values: torch.Tensor) -> torch.Tensor:
        """The values of all workers that are at `key`, once no worker is at an earlier one."""
        mine = self._rows[self._group.rank]
        mine[0], mine[1 : 1 + len(values)] = key, values
        span = 2 * len(self._layers)
        while True:
            self._group.fill_rows(self._rows.unbind())
            keys = self._rows[:, 0].tolist()
            if key == min(keys):
                break
        if not self._warned and any(
            other != key and other // span == key // span for other in keys if key < _DONE
        ):
            self._warned = True
            warnings.warn(
                "Workers reached different BatchNorm layers, so the path through the model depends on the "
                "samples. Statistics are the whole batch's only if layers run in the order defined.",
                stacklevel=2,
            )
        return self._rows[self._rows[:, 0] == key, 1 : 1 + len(values)]

    def _normalise(
        self,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        n = x.numel() // x.shape[1]
        # Moments about this worker's own mean lose no digits, and autograd keeps only `deviations`.
        pivot = wide.detach().sum(axes) / max(n, 1)
        deviations = wide - pivot.view(shape)
        exact = wide.dtype if self._captured else torch.float64
        first, second = (power.sum(axes).to(exact) / max(n, 1) for power in (deviations, deviations.square()))
        own_mean, own_var = pivot + first, second - first**2

        moments = torch.cat([own_mean.new_full((1,), n), own_mean, own_var]).detach()
        pooled = self._pool(self._layer, False, moments)
        total, (centre, spread) = pooled[0], pooled[1:].chunk(2)

        # The same sums as a function of this worker's samples, for autograd. Taken about the centre they
        # lose no digits, and the centre counts as a constant, since the variance is stationary there.
        offset = own_mean - centre
        own = torch.cat([offset, own_var + offset**2]) * (moments[0] / total.clamp(min=1))
        summed = partial(self._pool, self._layer, True)
        statistics = _Sum.apply(own, torch.cat([torch.zeros_like(centre), spread]), summed)
        if not self._captured:
            self._statistics.append(statistics)
            if n == 0 and total == 0:
                return x
        shift, variance = statistics.chunk(2)
        scale = (variance - shift**2 + eps).rsqrt() * (1 if weight is None else weight)
        intercept = (0 if bias is None else bias) + (pivot - centre - shift) * scale
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(centre.to(running_mean.dtype), momentum)
            running_var.lerp_((spread * (total / (total - 1))).to(running_var.dtype), momentum)
        scale, intercept = (part.to(wide.dtype).view(shape) for part in (scale, intercept))
        return torch.addcmul(intercept, deviations, scale).to(x.dtype)

    def _pool(self, layer: int, backward: bool, values: torch.Tensor) -> torch.Tensor:
        if not self._captured:
            return self.answer(layer, backward, values)
        if getattr(self._last, "fake_mode", None) is not getattr(values, "fake_mode", None):
            self._last = None  # It is from a trace that was given up.
        # Each meeting reads the last one's result, so that no pass over the graph can change their order.
        self._last = _MEET(values.detach(), self._last, id(self), layer, backward)
        return self._last

    def answer(self, layer: int, backward: bool, values: torch.Tensor) -> torch.Tensor:
        """Forwards, the whole batch's count, mean and variance for this worker's. Backwards, a sum."""
        assert self._piece is not None
        # Keys rise in the order of execution: micro-batches, then layers forwards, then layers backwards.
        span = 2 * len(self._layers)
        if backward:
            key = (self._piece + 1) * span - 1 - layer
            return (self._meet(key, values / self._unit).sum(0) * self._unit).to(values)
        met = self._meet(self._piece * span + layer, values)
        total = met[:, :1].sum(0)
        if total == 1:
            raise ValueError("BatchNorm needs more than 1 value a channel, and the whole batch has only 1.")
        portions, (means, variances) = met[:, :1] / total.clamp(min=1), met[:, 1:].chunk(2, dim=1)
        centre = (portions * means).sum(0)
        spread = (portions * (variances + (means - centre) ** 2)).sum(0)
        return torch.cat([total, centre, spread]).to(values)


class _Sum(torch.autograd.Function):
    """A sum over workers. Its gradient is the same sum, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, known: torch.Tensor | None, summed: Any) -> torch.Tensor:
        ctx.summed = summed
        return summed(own) if known is None else known

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Sum.apply(gradient, None, ctx.summed), None, None
