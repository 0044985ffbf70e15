"""CPU tensors whose numbers may be on a device. Whatever uses one first has its keeper bring them.

A tensor is watched by changing its class, so it stays the object that optimizers and modules already hold.
C++ code does not see the class, as in `torch.tensor(x)`. So a tensor whose numbers are away lies on a
*placeholder*, which is flagged as negated. torch copies such a tensor before any use, and we see that copy.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.errors import Error

KEEPER = "potluck_keeper"  # The attribute of a watched tensor.
_OWNER = "potluck_owner"  # And that of a placeholder's storage.
_FLAG = torch_private.PARAMETER_FLAG
# What tells nothing of the numbers or of the memory that they lie in.
_ATTRIBUTES = (
    "shape dtype device layout ndim itemsize nbytes requires_grad is_leaf grad_fn output_nr retains_grad "
    "is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_mkldnn is_nested is_quantized"
)
_METHODS = (
    "size dim ndimension numel nelement element_size is_floating_point is_complex is_inference get_device "
    "requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook __len__ __hash__ __dir__"
)
_DESCRIBING = frozenset(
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
    plain: type[Tensor]  # That class.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            if function in _DESCRIBING:
                return function(*args, **kwargs)
            keepers = bring([*args, *kwargs.values()])
            result = function(*args, **kwargs)
            for keeper in keepers:
                keeper.used(function, result)
            return result

    def detach(self: Any) -> Tensor:
        """`nn.Parameter(x)` wants it to have the class of `x`, and flags it. It is then a parameter."""
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return Tensor.detach(self)
        with _as_plain(self):
            twin = self.detach()
        twin.__class__ = type(self)
        return twin

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with _as_plain(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with _as_plain(self):
            return self.__reduce_ex__(protocol)

    def __repr__(self: Any, **options: Any) -> str:
        with _as_plain(self):
            return self.__repr__(**options)


def _make_parameter(tensor: Tensor, flag: bool) -> None:
    if KEEPER in vars(tensor):
        vars(tensor)[_FLAG] = flag
    else:  # It comes from `Watched.detach`.
        tensor.__class__ = nn.Parameter


@functools.cache
def _class_of(mixin: type[Watched], plain: type) -> type:
    flag = property(lambda tensor: vars(tensor).get(_FLAG, False), _make_parameter)
    kind = type(plain.__name__, (mixin, plain), {"plain": plain, _FLAG: flag})
    torch_private.allow_in_foreach(kind)  # So that `clip_grad_norm_` handles all gradients in one call.
    return kind


def watch(tensor: Tensor, keeper: Keeper, mixin: type = Watched) -> None:
    vars(tensor)[KEEPER] = keeper
    stand_for(tensor, tensor)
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
    """A tensor that takes next to no memory. Code that reads that itself finds NaN, and no likely numbers.

    >>> placeholder((1 << 20, 1 << 20), torch.float32).untyped_storage().nbytes() >> 20
    4
    """
    _see_copies()
    blank = torch.empty_strided(shape, _strides(shape), dtype=dtype, device="cpu")
    whole = blank.new_empty(0).set_(blank.untyped_storage())
    whole.fill_(torch.nan if dtype.is_floating_point else 0)
    setattr(blank.untyped_storage(), _OWNER, (tuple(shape), lambda: None))
    torch_private.set_negated(blank, True)
    return blank


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    """They all differ, so that a view which only swaps axes can be told from the tensor."""
    return tuple(reversed(range(len(shape))))


def stand_for(blank: Tensor, tensor: Tensor) -> None:
    """If `blank` is a placeholder, whatever copies it gets this tensor's numbers."""
    if blank.is_neg() and hasattr(storage := blank.untyped_storage(), _OWNER):
        setattr(storage, _OWNER, (tuple(blank.shape), weakref.ref(tensor)))


@functools.cache
def _see_copies() -> object:
    return torch_private.on_negated_copies(_source_for)


def _source_for(target: Tensor, source: Tensor) -> Tensor:
    written, read = (x.is_neg() and getattr(x.untyped_storage(), _OWNER, None) for x in (target, source))
    if not (written or read):
        return source
    if read and not written:
        shape, owner = read[0], read[1]()
        if owner is not None and (source.shape, Tensor.stride(source)) == (shape, _strides(shape)):
            bring([owner])
            return owner.data
    raise Error(
        "A tensor of a wrapped model was viewed or written to by C++ code, such as TorchScript, while its "
        "numbers were only on the device. Give that code tensor.detach(), which fetches them."
    )
