"""Keyed draws in eager torch, through kernels for the random operations under a dispatch key of our own.

Every other operation skips that key in C++, so a model pays only for what it draws. The next ordinal is kept
in the seed of torch's CPU generator. Whatever saves and restores that generator, as checkpointing does in
order to repeat a forward pass, thus repeats the draws too.
"""

import functools
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from potluck import torch_private
from potluck.compiler.trace.draws import PER_DRAW, Draws, random_substitutes, spread
from potluck.ir.ops import aten
from potluck.training.draws import kernels
from potluck.training.draws.sites import MicroBatch, SampleDraws, Sites, still_seeded

_DROPOUT, _ATTENTION = aten.dropout.default, aten.scaled_dot_product_attention.default
_HOST = torch.device("cpu")
_RUNNING: dict[int, "Interceptor"] = {}  # by thread


class Interceptor(ABC):
    """Takes the random operations of one forward pass, for which torch's generator has `first_seed`.

    Code that gives the generator another seed means to choose its numbers, and gets torch's own.
    """

    substitutes: dict[Any, Callable[..., Any]]

    def __init__(self, first_seed: int) -> None:
        self.first_seed = first_seed

    @abstractmethod
    def dropout(self, x: Tensor, p: float) -> Tensor: ...

    @abstractmethod
    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *rest: Any, **options: Any
    ) -> Any:
        """Takes `scaled_dot_product_attention`'s arguments. NotImplemented leaves it to torch's parts."""

    def __enter__(self) -> None:
        _register_kernels()
        _RUNNING[threading.get_ident()] = self
        self._included = torch_private.spare_key_included()
        self._included.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._included.__exit__(*exception)
        _RUNNING.pop(threading.get_ident(), None)

    def next_ordinal(self) -> int:
        seed = torch.initial_seed()
        torch.default_generator.manual_seed(seed + 1)
        return seed - self.first_seed


class EagerDraws(Interceptor):
    """A micro-batch's draws."""

    def __init__(self, piece: MicroBatch, sites: Sites, first_seed: int) -> None:
        super().__init__(first_seed)
        self._piece, self._sites = piece, sites
        self._spread: dict[Any, Tensor] = {}

    @functools.cached_property
    def _draws(self) -> SampleDraws:
        seed = torch.full((), self._piece.step_seed(), dtype=torch.int64, device=_HOST)
        return SampleDraws(seed, self._piece.sample_seeds(), self._sites)

    @functools.cached_property
    def substitutes(self) -> dict[Any, Callable[..., Any]]:  # type: ignore[override]
        return random_substitutes(self)

    def keys(self, size: Sequence[int], device: torch.device) -> Tensor:
        """As `Draws.keys`. A new site gets any keys, so that the pass can end as the model expects it to."""
        if self._piece.watched:  # now, since taking an ordinal seeds torch's generator again
            self._sites.watch(self.first_seed, device=_HOST)
        ordinal = self.next_ordinal()
        tie = self._draws.tie(ordinal, size)
        seeds, place = self._draws.seeds_for(tie)
        leading = tuple(size[: place.axis + 1]) or (1,)
        if (keys := self._spread.get(kind := (tie, leading, device))) is None:
            keys = self._spread[kind] = spread(seeds.to(device, non_blocking=True), place, leading)
        return keys + ((ordinal * PER_DRAW + 2**63) % 2**64 - 2**63)

    def uniform(self, size: Sequence[int], device: Any = None) -> Tensor:
        return kernels.uniform(self.keys(size, device or _HOST), size)

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return kernels.dropout(x, self.keys(x.shape, x.device), p)

    def attention(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        p: float,
        causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if not query.is_cuda or query.dtype == torch.float64:  # torch has no fused kernel for these either.
            return NotImplemented
        if not _fuses(query, key, value, mask, enable_gqa):
            warnings.warn(
                f"Attention with dropout is slower on {query.device}, and keeps all of its weights, if its "
                "mask is learned or it has not four axes. To avoid that, turn its dropout off.",
                stacklevel=1,
            )
            return NotImplemented
        if (seeds := self.keys(scores_size(query, key), query.device)).dim() > 1:  # The batch is not first.
            torch.default_generator.manual_seed(torch.initial_seed() - 1)  # Gives the ordinal back.
            return NotImplemented
        if torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
            mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        mask = mask if mask is None or mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
        spans = _causal_spans(query.shape[2], query.device) if causal else None
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return kernels.Attention.apply(query, key, value, mask, spans, seeds, scale, p)


def scores_size(query: Tensor, key: Tensor) -> tuple[int, ...]:
    leading = query.shape[:-2]
    if leading[:-1] != key.shape[:-3]:  # Heads may differ, since the keys' can be shared.
        leading = torch.broadcast_shapes(leading, (*key.shape[:-3], 1))
    return (*leading, query.shape[-2], key.shape[-2])


def _fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether `potluck.attention` has kernels for these. It gives a mask no gradient."""
    return (
        query.dim() == key.dim() == value.dim() == 4
        and query.shape[0] == key.shape[0]
        and key.shape[:3] == value.shape[:3]
        and (query.shape[1] == key.shape[1] or (grouped and query.shape[1] % key.shape[1] == 0))
        and (mask is None or not mask.requires_grad)
    )


@functools.lru_cache(8)
def _causal_spans(queries: int, device: torch.device) -> Tensor:
    ends = torch.arange(1, queries + 1, dtype=torch.int32, device=device)
    return torch.stack([torch.zeros_like(ends), ends], -1)[None]


def _is_plain(args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether the operation is on ordinary tensors, and no compiler or transform is looking on."""
    x = args[0]
    if isinstance(x, Tensor) and (type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested or x.is_sparse):
        return False
    device = options.get("device") or (x.device if isinstance(x, Tensor) else _HOST)
    return device.type in ("cpu", "cuda") and not torch_private.is_transforming()


def _running() -> Interceptor | None:
    """This thread's, if it has one. A GPU's backward pass runs in a thread that has none."""
    own = _RUNNING.get(threading.get_ident())
    return next(
        (each for each in ([own] if own else [*_RUNNING.values()]) if still_seeded(each.first_seed)), None
    )


def _kernel(op: Any, keyset: Any, *args: Any, **options: Any) -> Any:
    if op is _DROPOUT:
        draws = args[2] and 0 < args[1] <= 1
    elif op is _ATTENTION:
        draws = len(args) > 4 and args[4] > 0
    else:
        draws = options.get("generator") is None
    running = draws and _is_plain(args, options) and _running()
    if not running:
        result: Any = NotImplemented
    elif op is _DROPOUT:
        result = running.dropout(*args[:2])
    elif op is not _ATTENTION:
        result = running.substitutes[op](*args, **options)
    elif (result := running.attention(*args, **options)) is NotImplemented:
        with sdpa_kernel(SDPBackend.MATH):  # Its dropout comes back here. A fused kernel's would not.
            return torch_private.below_spare_key(op, keyset, args, options)
    return torch_private.below_spare_key(op, keyset, args, options) if result is NotImplemented else result


@functools.cache
def _register_kernels() -> object:
    """The result keeps them registered. Other kinds of dropout are made of `bernoulli_`."""
    ops = [_DROPOUT, _ATTENTION, *random_substitutes(Draws)]
    return torch_private.register_under_spare_key({op: functools.partial(_kernel, op) for op in ops})
