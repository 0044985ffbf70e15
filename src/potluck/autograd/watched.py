"""CPU tensors whose numbers may be on a device. Whatever uses one first has its keeper bring them.

A tensor is watched by changing its class, so it stays the object that optimizers and modules already hold.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private

KEEPER = "potluck_keeper"  # The attribute of a watched tensor.
# What tells nothing of the numbers or of the memory that they lie in.
_ATTRIBUTES = (
    "shape dtype device layout ndim itemsize nbytes requires_grad is_leaf grad_fn output_nr retains_grad "
    "is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_mkldnn is_nested is_quantized"
)
_METHODS = (
    "size dim ndimension numel nelement element_size is_floating_point is_complex is_inference get_device "
    "requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook __len__ __hash__ __dir__"
)
DESCRIBING = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES.split(), *torch_private.TENSOR_NOTES)),
        *(getattr(Tensor, name).__set__ for name in ("requires_grad", *torch_private.TENSOR_NOTES[1:])),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(torch.is_floating_point, torch.is_complex, torch.numel),
    ]
)


class Keeper:
    """Knows where a watched tensor's numbers are."""

    def bring(self) -> None:
        """Make the tensor's own memory current."""
        raise NotImplementedError

    def used(self, function: Any, result: Any) -> None:
        """Called after a function has had the tensor among its arguments."""


class Watched:
    """Mixed into a tensor's own class."""

    __slots__ = ()
    describing = DESCRIBING
    plain: type[Tensor]  # That class.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            if function in cls.describing:
                return function(*args, **kwargs)
            keepers = bring([*args, *kwargs.values()])
            result = function(*args, **kwargs)
            for keeper in keepers:
                keeper.used(function, result)
            return result

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with _as_plain(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with _as_plain(self):
            return self.__reduce_ex__(protocol)

    def __repr__(self: Any, **options: Any) -> str:
        with _as_plain(self):
            return self.__repr__(**options)


@functools.cache
def _class_of(mixin: type[Watched], plain: type) -> type:
    kind = type(plain.__name__, (mixin, plain), {"plain": plain})
    torch_private.allow_in_foreach(kind)  # So that `clip_grad_norm_` handles all gradients in one call.
    return kind


def watch(tensor: Tensor, keeper: Keeper, mixin: type = Watched) -> None:
    vars(tensor)[KEEPER] = keeper
    tensor.__class__ = _class_of(mixin, type(tensor))


def release(tensor: Any) -> None:
    tensor.__class__ = tensor.plain
    del vars(tensor)[KEEPER]


def keeper_of(tensor: Any) -> Any:
    return vars(tensor)[KEEPER] if isinstance(tensor, Watched) else None


def bring(items: Iterable[Any]) -> list[Keeper]:
    """Make all watched tensors among these, or in lists among them, current. Gives their keepers."""
    keepers: list[Keeper] = []
    for item in items:
        if isinstance(item, Watched):
            keepers.append(vars(item)[KEEPER])
            keepers[-1].bring()
        elif isinstance(item, list | tuple):
            keepers += bring(item)
    return keepers


@contextlib.contextmanager
def unwatched(tensors: Sequence[Any]) -> Iterator[None]:
    """Their own classes, for code that reads no numbers."""
    kinds: list[tuple[Any, Any]] = [
        (tensor, type(tensor)) for tensor in tensors if isinstance(tensor, Watched)
    ]
    try:
        for tensor, kind in kinds:
            tensor.__class__ = kind.plain
        yield
    finally:
        for tensor, kind in kinds:
            tensor.__class__ = kind


@contextlib.contextmanager
def _as_plain(tensor: Tensor) -> Iterator[None]:
    with torch_private.without_subclasses():
        (keeper,) = bring([tensor])
    if not isinstance(tensor, Watched):  # Some are watched only until their numbers have come.
        yield
        return
    kind = type(tensor)
    release(tensor)
    try:
        yield
    finally:
        vars(tensor)[KEEPER], tensor.__class__ = keeper, kind
        with torch_private.without_subclasses():
            keeper.used(Tensor.untyped_storage, None)


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that takes no memory. C++ code that goes round the watch finds NaN, and no likely numbers.

    >>> placeholder((1 << 30, 1 << 30), torch.float32)[5, 7]
    tensor(nan)
    """
    blank = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device="cpu")
    if blank.numel():  # Filling the whole would write its one number once for each element.
        blank.as_strided((), ()).fill_(torch.nan if dtype.is_floating_point else 0)
    return blank
