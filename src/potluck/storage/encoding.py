"""Nested state as JSON plus named tensors. Reading it back runs no code."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """A tree of JSON values, and the tensors that it names. Each JSON object is a tagged value.

    >>> tree, tensors = encode({"betas": (0.9, 0.99), "m": torch.ones(2)})
    >>> decode(tree, tensors)
    {'betas': (0.9, 0.99), 'm': tensor([1., 1.])}
    """
    encoder = _Encoder()
    return encoder.visit(state, ""), encoder.tensors


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._views: dict[object, tuple[torch.Tensor, Any]] = {}  # Kept alive, so no address is reused.
        self._storages: set[int] = set()

    def visit(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, np.ndarray):
            return {"array": self._tensor(torch.from_numpy(value.copy()), path)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, Mapping):
            pairs = [[self.visit(k, path), self.visit(v, f"{path}/{k}")] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.visit(item, f"{path}/{index}") for index, item in enumerate(value)]
            return next(
                ({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items
            )
        raise TypeError(
            f"{path.lstrip('/') or 'The state'} is a {type(value).__name__}, which a checkpoint cannot hold. "
            "Keep state in tensors, numbers, strings, lists and dicts."
        )

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if tensor.is_sparse:
            return {"sparse": self._tensor(tensor.to_dense(), path), "dims": tensor.sparse_dim()}
        if tensor.is_complex():
            return {"complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view in self._views and tensor.numel():  # tied weights are stored once
            return self._views[view][1]
        name = path.lstrip("/")
        while name in self.tensors:
            name += "'"
        stored = tensor.cpu().contiguous()
        if stored.untyped_storage().data_ptr() in self._storages:  # safetensors refuses shared memory
            stored = stored.clone()
        self._storages.add(stored.untyped_storage().data_ptr())
        self.tensors[name] = stored
        node: dict[str, Any] = {"tensor": name}
        if not tensor.is_contiguous():  # fused optimizers need state laid out as its parameter is
            node["order"] = np.argsort(np.negative(tensor.stride()), kind="stable").tolist()
        self._views[view] = (tensor, node)
        return node


def decode(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    return _Decoder(tensors).visit(tree)


class _Decoder:
    """A recursive closure would be a reference cycle, and keep the tensors until garbage is collected."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._taken: set[str] = set()

    def visit(self, node: Any) -> Any:
        match node:
            case list():
                return [self.visit(item) for item in node]
            case {"tensor": name}:
                # Two entries that were one tensor may each be updated in place by whoever loads them.
                tensor = self._tensors[name].clone() if name in self._taken else self._tensors[name]
                self._taken.add(name)
                if order := node.get("order"):
                    tensor = tensor.permute(order).contiguous().permute(np.argsort(order).tolist())
                return tensor
            case {"dict": pairs}:
                return {self.visit(key): self.visit(value) for key, value in pairs}
            case {"counter": pairs}:
                return Counter(self.visit({"dict": pairs}))
            case {"float": text}:
                return float(text)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"dtype": name} if isinstance(getattr(torch, name, None), torch.dtype):
                return getattr(torch, name)
            case {"array": inner}:
                return self.visit(inner).numpy()
            case {"complex": inner}:
                return torch.view_as_complex(self.visit(inner))
            case {"sparse": inner, "dims": dims}:
                return self.visit(inner).to_sparse(dims)
            case dict():
                ((tag, items),) = node.items()
                return _COLLECTIONS[tag](self.visit(items))
        return node


def to_bytes(state: Any) -> bytes:
    """The state as one message, for another worker."""
    tree, tensors = encode(state)
    text = json.dumps(tree).encode()
    return len(text).to_bytes(8, "little") + text + safetensors.torch.save(tensors)


def from_bytes(message: bytes) -> Any:
    end = 8 + int.from_bytes(message[:8], "little")
    return decode(json.loads(message[8:end]), safetensors.torch.load(message[end:]))
