"""From `batch_dims`, written as `torch.vmap`'s `in_dims` is, to an axis for each input tensor."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from potluck.compiler.trace.tree_spec import flatten


def check_batch_dims(dims: Any, top: bool = True) -> None:
    if isinstance(dims, Mapping | list | tuple):
        for item in dims.values() if isinstance(dims, Mapping) else dims:
            check_batch_dims(item, top=False)
    elif not (dims is None or type(dims) is int or (top and dims == "auto")):
        raise (ValueError if isinstance(dims, str) else TypeError)(
            f'batch_dims must be "auto", an axis or None, or one of those for each argument, not {dims!r}.'
        )


def batch_axes(
    dims: Any, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[int | None] | None:
    """A tuple goes by position and a dict by name. None leaves the axes to be found."""
    if dims == "auto":
        return None
    values = [*args, *kwargs.values()]
    if isinstance(dims, Mapping):
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters)
        names = [*parameters[: len(args)], *[""] * (len(args) - len(parameters)), *kwargs]
        if unknown := dims.keys() - {*parameters, *kwargs}:
            raise ValueError(f"batch_dims names {sorted(unknown)}, but the model takes {parameters}.")
        dims = [dims.get(name) for name in names]
    elif isinstance(dims, list | tuple):
        given = sum(bool(flatten(value)[0]) for value in kwargs.values())
        if not len(args) <= len(dims) <= len(args) + given:
            raise ValueError(
                f"batch_dims has {len(dims)} entries, but the call has {len(args) + given} arguments."
            )
        # Keyword tensors take the entries that remain, and then axis 0, as in vmap.
        rest = iter(dims[len(args) :])
        dims = [
            *dims[: len(args)],
            *(next(rest, 0) if flatten(value)[0] else None for value in kwargs.values()),
        ]
    found = _spread(dims, values)
    if len(sizes := {size for axis, size in found if axis is not None}) > 1:
        raise ValueError(
            f"The axes that batch_dims names must be of one size, but have sizes {sorted(sizes)}."
        )
    return [axis for axis, _ in found]


def _spread(dims: Any, value: Any) -> list[tuple[int | None, int]]:
    if isinstance(dims, Mapping) and isinstance(value, Mapping) and dims.keys() == value.keys():
        return [entry for key in value for entry in _spread(dims[key], value[key])]
    if isinstance(dims, list | tuple) and isinstance(value, list | tuple) and len(dims) == len(value):
        return [entry for pair in zip(dims, value, strict=True) for entry in _spread(*pair)]
    if isinstance(dims, Mapping | list | tuple):
        raise ValueError(f"batch_dims has {dims!r} for a {type(value).__name__} that is not nested like it.")
    tensors = flatten(value)[0]
    for tensor in tensors:
        if dims is not None and not -tensor.ndim <= dims < tensor.ndim:
            raise ValueError(f"batch_dims names axis {dims} of an argument of shape {tuple(tensor.shape)}.")
    return [(None, 0) if dims is None else (dims % tensor.ndim, tensor.shape[dims]) for tensor in tensors]
