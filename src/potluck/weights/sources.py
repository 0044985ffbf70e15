"""Where a model's weights come from: its own tensors, or safetensors files read a tensor at a time."""

import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from potluck.errors import Error
from potluck.ir.graph import Quantized, Source
from potluck.weights.formats import FLOATS
from potluck.weights.mappings import address_of
from potluck.weights.quantized import QuantizedTensor

WeightFiles = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Reader = Callable[[], torch.Tensor]
_LITERAL = 4096  # Constants up to this many bytes are known by content: each capture makes them anew.


class Sources:
    """Gives one `Source` for one tensor, in whichever capture it is met."""

    def __init__(
        self, readers: Mapping[int, Reader] | None = None, exact: bool = False, has_blocks: bool = True
    ) -> None:
        self._readers = readers or {}  # By the id of the tensor that each stands in for.
        self._exact = exact  # Whether products with quantized weights must never round their inputs.
        # Beside blocks, a 16-bit matrix stays narrow, and is cast at each use. Otherwise it is cast once.
        self._has_blocks = has_blocks
        self._known: weakref.WeakValueDictionary[Any, Source] = weakref.WeakValueDictionary()

    def of(self, name: str, tensor: torch.Tensor, literal: bool = False) -> Source:
        read = self._readers.get(id(tensor))
        key: Any
        if isinstance(tensor, QuantizedTensor) and tensor.format in FLOATS and not self._has_blocks:
            key, read = id(tensor), tensor.stored
        elif isinstance(tensor, QuantizedTensor):
            quantized = Quantized(tensor.format, tensor.flipped, tensor.exact or self._exact, tensor.rows)
            key, read = id(tensor), tensor.stored if tensor.format in FLOATS else None
            return self._known.setdefault(key, Source(name, tensor, read, quantized))
        elif read or tensor.is_meta:
            key, read = id(tensor), read or partial(_no_data, name)
        elif literal and tensor.nbytes <= _LITERAL:
            key = (tensor.shape, tensor.dtype, repr(tensor.tolist()))
        else:
            # Copy-on-write twins have one address, but each has its storage, and they may come to differ.
            owner = id(storage) if (storage := tensor.untyped_storage()).resizable() else None
            key = (tensor.device, address_of(tensor), owner, tensor.shape, tensor.stride(), tensor.dtype)
        return self._known.setdefault(key, Source(name, tensor, read))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors surely share elements. Strided ones that begin apart count as interleaved."""
    if a.device != b.device or not all(_has_elements(tensor) for tensor in (a, b)):
        return False
    if a.untyped_storage() is not b.untyped_storage() and all(
        x.untyped_storage().resizable() for x in (a, b)
    ):
        return False  # Copy-on-write twins share an address, but no write.
    first, second = sorted((a, b), key=address_of)
    return address_of(second) - address_of(first) < (first.nbytes if first.is_contiguous() else 1)


def _has_elements(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().device.type != "meta" and tensor.numel() > 0


def _no_data(name: str) -> torch.Tensor:
    raise Error(
        f"{name} is on the meta device, so it can be planned but not run. Give weights= a safetensors "
        "file that holds it."
    )


def stored_tensors(weights: WeightFiles) -> dict[str, tuple[tuple[int, ...], Reader]]:
    """The shape of each tensor in a file, a folder, an index or a list of files, and how to read it."""
    if not isinstance(weights, str | os.PathLike | list | tuple):
        raise TypeError(
            f"weights must name safetensors files or their folder, not a {type(weights).__name__}."
        )
    found: dict[str, tuple[tuple[int, ...], Reader]] = {}
    for path in _files(weights):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    found[key] = tuple(file.get_slice(key).get_shape()), partial(_read, path, key)
        except (OSError, SafetensorError) as error:
            raise Error(f"{path} cannot be read as safetensors: {error}") from error
    return found


def _files(weights: WeightFiles) -> list[Path]:
    if not isinstance(weights, str | os.PathLike):
        return [path for item in weights for path in _files(item)]
    path = Path(weights).absolute()
    if path.is_dir():
        usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
        files = [file for file in usual if file.exists()][:1] or sorted(path.glob("*.safetensors"))
        if not files:
            raise Error(f"{path} holds no safetensors file. Give weights= the model's own folder or file.")
        return _files(files)
    if path.suffix != ".json":
        return [path]
    try:
        return [
            path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(f"{path} cannot be read as an index of safetensors files: {error!r}") from error


def _read(path: Path, key: str) -> torch.Tensor:
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise Error(f"{key} can no longer be read from {path}: {error}") from error
