"""A weight that stays in its blocks, and passes for the ordinary tensor that they stand for.

Products and lookups read the blocks, and autograd keeps only this tensor for the backward pass. Any other
operation gets a dequantized copy. Nothing can write to it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from potluck import torch_private
from potluck.errors import Error
from potluck.ir.ops import aten
from potluck.weights.backward import QUANTIZED_LINEAR_BACKWARD
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_LINEAR

_PIECE = 1 << 22  # Elements of a 16-bit matrix that are widened at once.
_EXACT = ContextVar("exact", default=False)
_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_READ_ONLY = (
    "A quantized weight cannot be changed in place, as merging an adapter would. To merge one, write the "
    "model with potluck.save. To train all the weights, start from a model that is not quantized."
)


@contextmanager
def exact_products() -> Iterator[None]:
    """No eager product rounds its input, even without gradients, as in a checkpointed layer."""
    token = _EXACT.set(True)
    try:
        yield
    finally:
        _EXACT.reset(token)


class _ReadOnly(Tensor):
    """A tensor with no memory of its own, whose numbers `dequantize` gives."""

    __torch_function__ = torch_private.no_torch_function

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def storage(self) -> Any:
        """safetensors asks for it, once it has found that `untyped_storage` has no memory."""
        raise Error(
            "A quantized weight has no storage of plain numbers, which safetensors and save_pretrained need. "
            "Write a language model with potluck.save, and any other with torch.save."
        )

    def share_memory_(self) -> Any:
        """Nothing writes to it, so a process's copy is as good. torch would read memory that is not there."""
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, declared = kwargs or {}, torch_private.schema(func).arguments
        named = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        for argument in declared:
            given = named.get(argument.name)
            tensors = given if isinstance(given, list | tuple) else [given]
            if argument.is_write and any(isinstance(x, _ReadOnly) for x in tensors):
                raise Error(_READ_ONLY)
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad(), torch_private.below_autograd():
                return cls.__torch_dispatch__(func, types, args, kwargs)  # A view is of its base's kind.
        if (result := _without_unpacking(func, args, named)) is not None:
            return result
        if torch_private.has_kernel(func, "CompositeImplicitAutograd"):  # Seen only in inference mode.
            return func.decompose(*args, **kwargs)

        def dense(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(map(dense, item))
            return item.dequantize() if isinstance(item, _ReadOnly) else item

        result = func(*dense(args), **{name: dense(item) for name, item in kwargs.items()})
        if not func.is_view:
            return result
        return _View(result) if isinstance(result, Tensor) else list(map(_View, result))


class _View(_ReadOnly):
    """Part of a dequantized copy. Were it an ordinary tensor, a write to it would be lost in silence."""

    dense: Tensor

    def __new__(cls, dense: Tensor) -> "_View":
        layout = {"strides": dense.stride(), "dtype": dense.dtype, "device": dense.device}
        self = torch_private.wrapper_subclass(cls, dense.shape, **layout)
        self.dense = dense
        return self

    def dequantize(self) -> Tensor:
        return self.dense

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense)


class QuantizedTensor(_ReadOnly):
    """Of `shape`, which has two axes or more. If `flipped`, the blocks hold the last two swapped.

    `blocks` is uint8, with a row of blocks along its last axis. Its other axes may be split further than the
    shape's, so that rows in another order are a view of a mapped file. Unless `exact`, products without
    gradients may round their inputs. A `format` of FLOATS keeps a 16-bit matrix narrow in a wider model.
    """

    blocks: Tensor
    format: str
    flipped: bool
    exact: bool

    def __new__(
        cls,
        blocks: Tensor,
        format: str,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        exact: bool = True,
        flipped: bool = False,
    ) -> "QuantizedTensor":
        *stack, rows, columns = _swapped(shape) if flipped else shape
        size, nbytes = (
            (1, FLOATS[format].itemsize)
            if format in FLOATS
            else (FORMATS[format].size, FORMATS[format].nbytes)
        )
        if columns % size or blocks.numel() != math.prod(stack) * rows * columns // size * nbytes:
            raise ValueError(f"{blocks.numel()} bytes of {format} do not hold a tensor of {list(shape)}.")
        strides = torch.empty(*stack, rows, columns, device="meta").stride()
        self = torch_private.wrapper_subclass(
            cls,
            tuple(shape),
            strides=_swapped(strides) if flipped else strides,
            dtype=dtype,
            device=blocks.device,
        )
        self.blocks, self.format, self.flipped, self.exact = blocks, format, flipped, exact
        return self

    def rows(self) -> Tensor:
        """The blocks, in the unflipped shape. A copy, if the rows are stored in another order."""
        return self.blocks.reshape(*(_swapped(self.shape) if self.flipped else self.shape)[:-1], -1)

    def dequantize(self) -> Tensor:
        dense = unpacked(self.rows(), self.format, self.dtype)
        return dense.mT if self.flipped else dense

    def stored(self) -> Tensor:
        """For a format of FLOATS: an ordinary tensor of that dtype, on the same memory if possible."""
        numbers = self.rows().view(FLOATS[self.format])
        return numbers.mT if self.flipped else numbers

    def _of_stack(self, index: Any) -> "QuantizedTensor":
        """`self[index]`, which copies none of the other matrices."""
        stack = self.blocks if len(self.blocks) == len(self) else self.rows()
        blocks = stack[index]
        return self._with(
            blocks=blocks, shape=(*blocks.shape[: blocks.ndim - stack.ndim + 1], *self.shape[1:])
        )

    def _with(self, **changes: Any) -> "QuantizedTensor":
        own = ("blocks", "format", "shape", "dtype", "exact", "flipped")
        return QuantizedTensor(**{name: getattr(self, name) for name in own} | changes)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not (isinstance(new, QuantizedTensor) and new.blocks is self.blocks and new.dtype == self.dtype):
            raise Error(_READ_ONLY)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, _: Any) -> Any:
        arguments = (self.blocks, self.format, tuple(self.shape), self.dtype, self.exact, self.flipped)
        return restore_quantized, (isinstance(self, torch.nn.Parameter), *arguments)

    def __deepcopy__(self, _: Any) -> Tensor:
        """Shares the blocks, which never change."""
        rebuild, arguments = self.__reduce_ex__(0)
        return rebuild(*arguments)

    # With these two, `Module.to` replaces the tensor, and does not assign to its `data`.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.format, self.dtype, self.exact, self.flipped)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, shape: Any, _: Any) -> Tensor:
        return QuantizedTensor(inner["blocks"], rest[0], shape, *rest[1:])


def unpacked(rows: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return (
        rows.view(FLOATS[format]).to(dtype, copy=True)
        if format in FLOATS
        else DEQUANTIZE(rows, format, dtype)
    )


def restore_quantized(is_parameter: bool, *arguments: Any) -> Tensor:
    tensor = QuantizedTensor(*arguments)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


# Saved files name it so, and `torch.load` may call it.
restore_quantized.__module__ = "potluck"
torch.serialization.add_safe_globals([restore_quantized])


def _swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _without_unpacking(func: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """The result, or None if the operation needs a dequantized copy."""
    if func in (aten.mm.default, aten.addmm.default):
        *bias, x, matrix = args
        if (
            isinstance(x, QuantizedTensor)
            or not isinstance(matrix, QuantizedTensor)
            or len(named) > len(args)
        ):
            return None
        return _product(x, matrix) + bias[0] if bias else _product(x, matrix)
    if func is aten.bmm.default and len(args[0]):  # Each row's own expert may be on either side.
        a, b = args
        if isinstance(a, QuantizedTensor) and not isinstance(b, _ReadOnly):
            return torch.stack([_product(x.T, matrix.t()).T for matrix, x in zip(a, b, strict=True)])
        if isinstance(b, QuantizedTensor) and not isinstance(a, _ReadOnly):
            if b.blocks.stride(0) == 0 and b.blocks.shape[:-2] == (len(b),):  # One matrix, repeated.
                matrix = b._with(blocks=b.blocks[0], shape=b.shape[1:])
                return _product(a.flatten(0, 1), matrix).unflatten(0, a.shape[:2])
            return torch.stack([_product(x, matrix) for x, matrix in zip(a, b, strict=True)])
    if func.name() in _GROUPED and isinstance(args[1], QuantizedTensor):
        plain = (args[0].ndim, args[1].ndim) == (2, 3) and not (named.keys() & {"bias", "out_dtype"})
        return _grouped_product(args[0], args[1], named["offs"].tolist()) if plain else None
    weight = args[0]
    if not isinstance(weight, QuantizedTensor):
        return None
    if func in (aten.detach.default, aten.alias.default):
        return weight._with()
    if func is aten._to_copy.default and (dtype := named.get("dtype") or weight.dtype).is_floating_point:
        # A copy on another device has its rows in order, so that no product there has to gather them.
        device = named.get("device") or weight.device
        blocks = weight.blocks if device == weight.device else weight.rows().to(device)
        return weight._with(blocks=blocks, dtype=dtype)
    if _swaps_last_axes(func, args):
        return weight._with(shape=_swapped(weight.shape), flipped=not weight.flipped)
    # For an input that is not contiguous, `linear` repeats the weight and multiplies in a batch.
    if func in (aten.expand.default, aten.view.default) and tuple(args[1][-2:]) == weight.shape[-2:]:
        rows = weight.rows()
        blocks = (rows.expand if func is aten.expand.default else rows.reshape)(
            *args[1][:-2], *rows.shape[-2:]
        )
        return weight._with(blocks=blocks, shape=(*blocks.shape[:-2], *weight.shape[-2:]))
    if func in _SPLITS and named.get("dim", 0) == 0 and not weight.flipped:
        parts = func(weight.rows(), args[1])
        return [weight._with(blocks=each, shape=(len(each), *weight.shape[1:])) for each in parts]
    if func is aten.unbind.int and weight.ndim > 2 and named.get("dim", 0) == 0:
        return [weight._of_stack(index) for index in range(len(weight))]
    if func is aten.select.int and weight.ndim > 2 and args[1] == 0:
        return weight._of_stack(args[2])
    if func is aten.index.Tensor and weight.ndim > 2 and len(args[1]) == 1:
        return weight._of_stack(args[1][0])
    if func is aten.embedding.default and not weight.flipped:
        return unpacked(aten.embedding(weight.rows(), args[1]), weight.format, weight.dtype)
    return None


def _swaps_last_axes(func: Any, args: Sequence[Any]) -> bool:
    rank = args[0].ndim
    if func is aten.permute.default:
        return tuple(axis % rank for axis in args[1]) == _swapped(range(rank))
    if func is aten.transpose.int:
        return {axis % rank for axis in args[1:]} == {rank - 2, rank - 1}
    return func is aten.t.default


def _product(x: Tensor, matrix: QuantizedTensor) -> Tensor:
    if FLOATS.get(matrix.format) == x.dtype:
        return x @ matrix.stored()
    rows = matrix.rows()
    if matrix.flipped and matrix.format in FLOATS:
        pieces = rows.split(max(1, _PIECE // len(matrix)))
        return torch.cat([x @ unpacked(piece, matrix.format, x.dtype).T for piece in pieces], 1)
    if matrix.flipped:
        training = torch.is_grad_enabled() or _EXACT.get() or torch_private.in_backward_pass()
        return QUANTIZED_LINEAR(x, rows, None, matrix.format, matrix.exact or training)
    # The sum runs across the rows of blocks, as in a linear layer's backward pass.
    if matrix.format in FORMATS:
        return QUANTIZED_LINEAR_BACKWARD(x, rows, matrix.format)
    step, wide = max(1, _PIECE // matrix.shape[1]), torch.promote_types(x.dtype, torch.float32)
    y = x.new_zeros(len(x), matrix.shape[1], dtype=wide)
    for part, piece in zip(x.split(step, 1), rows.split(step), strict=True):
        y.addmm_(part.to(wide), unpacked(piece, matrix.format, wide))
    return y.to(x.dtype)


def _grouped_product(x: Tensor, stack: QuantizedTensor, ends: list[int]) -> Tensor:
    """Each run of rows goes through its own expert. One that has no rows is not read."""
    y = x.new_zeros(len(x), stack.shape[2])
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        if end > start:
            y[start:end] = _product(x[start:end], stack._of_stack(expert))
    return y
