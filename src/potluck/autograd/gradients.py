"""Gradients that stay on the device until something reads them.

A parameter's gradient is the sum of two parts. The device's is what compiled passes have added. The host's is
what torch's own autograd has put in `grad`. Taking a norm, scaling and zeroing leave the first where it is,
and any other use makes the two one ordinary tensor on the host.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.autograd.device import Device
from potluck.autograd.watched import KEEPER, Keeper, Watched, bring, placeholder, release, watch
from potluck.compiler.passes.attention.structure import full
from potluck.ir.builder import Builder
from potluck.ir.graph import DeviceState, Weight
from potluck.ir.ops import Value, aten
from potluck.runtime.tensors import DeviceTensor, downloads, upload

_GRAD: Any = Tensor.grad  # torch's own slot, which holds the host's part.
_PATIENCE = 2  # Gradients that are fetched one by one. Whoever reads more will read them all.


class Gradient(Keeper):
    def __init__(self, gradients: "Gradients", name: str, parameter: Tensor, like: Tensor) -> None:
        self.gradients, self.name, self.parameter = gradients, name, parameter
        self.like = like  # Laid out as the parameter is, also while that lies on a placeholder.
        self.held: DeviceTensor | None = None
        self.present = False  # Whether the device has a part. That is `held` times `factor`, or 0 for None.
        self.factor: float | None = None
        self.shown: Tensor | None = None  # What `grad` gives for it.
        self._shape, self._dtype = tuple(parameter.shape), parameter.dtype
        self.blank = placeholder(self._shape, self._dtype)

    @property
    def weight(self) -> Weight:
        return Weight(DeviceState(f"gradient of {self.name}"), self._shape, self._dtype)

    @property
    def on_host(self) -> Tensor | None:
        """Only for use without subclasses."""
        return _GRAD.__get__(self.parameter)

    def get(self) -> Tensor | None:
        with torch_private.without_subclasses():
            if self.present and self.on_host is not None:
                self.bring()
            if not self.present:
                return self.on_host
        if self.shown is None:
            self.shown = self.blank.data
            watch(self.shown, self, _Shown)
        return self.shown

    def set(self, value: Tensor | None) -> None:
        if value is not None and value is self.shown:
            return
        with torch_private.without_subclasses():
            if value is not None:
                bring([value])
            if self.shown is not None:
                shown, self.shown = weakref.ref(self.shown), None
                if (kept := shown()) is not None:  # Someone else holds it, and may still read it.
                    self.shown = kept
                    self.bring()
            _GRAD.__set__(self.parameter, value)
        self.present, self.factor = False, None

    def bring(self) -> None:
        self.gradients.fetch([self], ahead=True)


class Gradients:
    """Those of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: list[Gradient] = []
        self._norms: dict[Gradient, float] = {}  # Of what is held, without the factors.
        self._misses = 0

    def hold(self, gradients: Iterable[Gradient]) -> None:
        if missing := [gradient for gradient in gradients if gradient.held is None]:
            for gradient, held in zip(
                missing, self._device.hold([g.weight for g in missing], True), strict=True
            ):
                gradient.held, gradient.gradients = held, self
            self._held += missing

    def evict(self) -> None:
        """Before the device frees them."""
        self.fetch(self._held)
        for gradient in self._held:
            gradient.held = None
        self._held = []

    def prepare(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        """Make what is held the whole gradient, ready to add to. Gives those that must stay on the host."""
        gradients = [each for each in gradients if each.held]  # A later call may have evicted them.
        staying = []
        for gradient in gradients:
            if (own := gradient.on_host) is None:
                continue
            plain = type(own) is Tensor and own.layout == torch.strided and own.dtype == gradient.blank.dtype
            if not plain or own.requires_grad or torch_private.shares_storage(own):
                staying.append(gradient)
            elif not gradient.present:
                gradient.factor = 1.0 if own.any() else None
                if gradient.factor:
                    self.send([(gradient, own)])
                _GRAD.__set__(gradient.parameter, None)
                own.data, gradient.shown, gradient.present = gradient.blank, own, True
                watch(own, gradient, _Shown)
        self.settle(gradients)
        return staying

    def send(self, pairs: Sequence[tuple[Gradient, Tensor]]) -> None:
        """Overwrite what is held."""
        self._norms = {}
        copy = self._device.backend.blocking  # The CPU would keep the tensor itself.
        if not copy:
            return upload((g.held, x.to_dense().to(g.blank.dtype)) for g, x in pairs if g.held)
        for gradient, tensor in pairs:
            assert gradient.held
            self._device.view(gradient.held).copy_(tensor.to_dense())

    def settle(self, gradients: Sequence[Gradient]) -> None:
        """Apply the factors, so that they are all 1."""
        zeroed = tuple(g for g in gradients if g.factor is None)
        scaled = tuple(g for g in gradients if g.factor not in (None, 1.0))
        if not (zeroed or scaled):
            return

        def write(builder: Builder, factors: Value | None = None) -> list[Value]:
            for i, gradient in enumerate((*scaled, *zeroed)):
                home = builder.weight(gradient.weight)
                if factors and i < len(scaled):
                    factor = builder.select(factors, 0, i)
                    wide = torch.promote_types(home.dtype, factor.dtype)
                    new = builder.one(aten.mul.Tensor, (builder.cast(home, wide), factor), home.shape, wide)
                    new = builder.cast(new, home.dtype)
                else:
                    new = full(builder, home.shape, 0.0, home.dtype)
                builder.one(aten.copy_.default, (home, new), home.shape, home.dtype)
            return []

        factors = (
            [torch.tensor([g.factor for g in scaled], dtype=torch.float32, device="cpu")] if scaled else []
        )
        self._device.chore(("settle", zeroed, scaled), write, factors)
        self._norms = {}
        for gradient in (*zeroed, *scaled):
            gradient.factor = 1.0

    def added(self, gradients: Sequence[Gradient]) -> None:
        self._norms, self._misses = {}, 0
        for gradient in gradients:
            gradient.present = True

    def norm(self, gradient: Gradient) -> float:
        """One graph finds the norms of all."""
        if gradient.factor is None:
            return 0.0
        if gradient not in self._norms:
            chosen = tuple(each for each in self._held if each.present and each.factor is not None)

            def write(builder: Builder) -> list[Value]:
                rows = [builder.weight(each.weight) for each in chosen]
                rows = [builder.cast(builder.view(x, (x.numel,)), torch.float32) for x in rows]
                target = aten.linalg_vector_norm.default
                return [builder.cat([builder.one(target, (x, 2, [0], True), (1,), x.dtype) for x in rows], 0)]

            (norms,) = self._device.use(lambda: self._device.chore(("norms", chosen), write))
            self._norms = dict(zip(chosen, norms.tolist(), strict=True))
        return self._norms[gradient] * abs(gradient.factor)

    def fetch(self, gradients: Iterable[Gradient], ahead: bool = False) -> None:
        """Move the device's parts to the host."""
        self._misses += ahead
        chosen = self._held if ahead and self._misses > _PATIENCE else gradients
        if present := [gradient for gradient in chosen if gradient.present]:
            with torch_private.without_modes():
                self._device.use(lambda: self._fetch(present))

    def _fetch(self, gradients: Sequence[Gradient]) -> None:
        sources = [(g, g.held) for g in gradients if g.held and g.factor is not None]
        parts: dict[Gradient, Tensor] = {}
        for place, tensor in downloads([held for _, held in sources]):
            gradient = sources[place][0]
            parts[gradient] = self._on_host(tensor, gradient.like)
        for gradient in gradients:
            part = parts.pop(gradient) if gradient in parts else torch.zeros_like(gradient.like)
            if gradient.factor not in (None, 1):
                part.mul_(gradient.factor)
            if (own := gradient.on_host) is not None:
                part = own.add_(part) if own.layout == torch.strided else part.add_(own)
            if (shown := gradient.shown) is not None:
                release(shown)
                shown.data, part = part, shown
            if part.shape == gradient.parameter.shape:
                cast = part.dtype != gradient.parameter.dtype
                _GRAD.__set__(gradient.parameter, part.to(gradient.parameter.dtype) if cast else part)
            gradient.present, gradient.factor, gradient.shown = False, None, None

    def _on_host(self, tensor: Tensor, like: Tensor) -> Tensor:
        """In the parameter's layout, which fused optimizers need. Only Vulkan's download can be kept."""
        if not self._device.in_torch and tensor.stride() == like.stride():
            return tensor.data
        return torch.empty_like(like).copy_(tensor)


class _Shown(Watched):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (shortcut := _SHORTCUTS.get(function)) and args:
            tensors = args[0] if isinstance(args[0], list | tuple) else args[:1]
            with torch_private.without_subclasses():
                own = [vars(each)[KEEPER] for each in tensors if isinstance(each, _Shown)]
                if len(own) == len(tensors) and all(gradient.on_host is None for gradient in own):
                    bring(args[1:])
                    if (result := shortcut(own, *args[1:], **kwargs or {})) is not NotImplemented:
                        return (tensors if result is None else result)[
                            slice(None) if tensors is args[0] else 0
                        ]
        return super().__torch_function__(function, types, args, kwargs)


def _norms(own: Sequence[Gradient], ord: Any = 2, *rest: Any, p: Any = 2, **options: Any) -> Any:
    if (
        ord not in (2, "fro")
        or p not in (2, "fro")
        or rest
        or any(x not in (None, False) for x in options.values())
    ):
        return NotImplemented
    norms = torch.tensor([each.gradients.norm(each) for each in own], dtype=torch.float64, device="cpu")
    by_dtype = {dtype: norms.to(dtype).unbind() for dtype in {each.blank.dtype for each in own}}
    return [by_dtype[each.blank.dtype][i] for i, each in enumerate(own)]


def _times(own: Sequence[Gradient], factor: Any, inverse: bool = False, **options: Any) -> Any:
    if isinstance(factor, Tensor) and not factor.dim() and not factor.requires_grad:
        factor = factor.item()
    if options or type(factor) not in (int, float) or (inverse and not factor):
        return NotImplemented
    for gradient in own:
        if gradient.factor is not None:
            gradient.factor *= 1 / factor if inverse else factor
    return None


def _over(own: Sequence[Gradient], divisor: Any, **options: Any) -> Any:
    return _times(own, divisor, True, **options)


def _zero(own: Sequence[Gradient]) -> None:
    for gradient in own:
        gradient.factor = None


# Each gives a result for each gradient, None for the gradients themselves, or NotImplemented.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.linalg.vector_norm, torch.norm, Tensor.norm, torch_private.foreach_norm), _norms),
    **dict.fromkeys((Tensor.mul_, Tensor.__imul__, torch_private.foreach_mul_), _times),
    **dict.fromkeys((Tensor.div_, Tensor.__itruediv__, torch_private.foreach_div_), _over),
    **dict.fromkeys((Tensor.zero_, torch_private.foreach_zero_), _zero),
    **dict.fromkeys((Tensor.detach, Tensor.detach_, Tensor.data.__get__), lambda own: None),  # type: ignore[attr-defined]
}
