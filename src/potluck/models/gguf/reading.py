"""Open a GGUF file as a model's contents. Every tensor is checked, and none is read."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.models.contents import Contents, LazyTensor
from potluck.models.gguf.configuration import architecture_of_file, read_configuration
from potluck.models.gguf.keys import Keys
from potluck.models.gguf.layout import Place, place_of
from potluck.models.gguf.rope import TABLES
from potluck.models.gguf.tokenizer import end_tokens
from potluck.models.meta import skeleton
from potluck.models.pretrained import import_transformers, opening
from potluck.weights import gguf
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.quantizers import encode
from potluck.weights.recoding import PIECE, encoded

_SUBSTITUTES = ("Q2_K", "Q3_K", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")  # The smallest first.
_LOSS = 0.02  # Of the weights' norm. That is a quarter of what Q4_K loses of a 16-bit matrix.


def read_model(path: Path) -> tuple[Contents, dict[str, Any]]:
    """With the file's metadata."""
    metadata, stored = gguf.read(path)
    architecture = architecture_of_file(str(path), metadata)
    vocabulary = _tensor(path, stored, "token_embd.weight").shape[0]
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list) and len(tokens) != vocabulary:
        raise Error(
            f"{path} has {len(tokens)} tokens, but {vocabulary} embeddings. Download or make it again."
        )
    types = _types(path, stored)
    tables = {name: _decoded(stored.pop(name)) for name in TABLES if name in stored and architecture.ropes}
    with opening("model", str(path)):
        config = read_configuration(architecture, Keys(str(path), metadata), stored, tables, vocabulary)
        model = skeleton(config)
    tensors, left = {}, set(stored)
    for name, parameter in model.named_parameters():
        shape = tuple(parameter.shape)
        if (place := place_of(architecture, config, name, shape)) is None:
            continue  # An output layer, where llama.cpp has none.
        parts = [_tensor(path, stored, each) for each in place.names]
        for each, part in zip(place.names, parts, strict=True):
            if part.shape != place.shape:
                raise Error(
                    f"{each} in {path} is {list(part.shape)}, but the file's keys make it "
                    f"{list(place.shape)}. Download or make it again."
                )
        kind = "F32" if len(shape) == 1 else types[parts[0].type]
        if parts[0].type != parts[-1].type:  # The model's one tensor must hold both.
            kind = "F32" if shape[-1] % FORMATS["Q8_0"].size else "Q8_0"
        tensors[name] = LazyTensor(kind, shape, partial(_read, parts, place, kind, shape))
        left -= set(place.names)
    if left:
        raise Error(
            f"{path} has a tensor {min(left)}, which potluck cannot apply to a {architecture.name} model. "
            "Use the model's Hugging Face folder or name instead."
        )
    config.name_or_path, ends = str(path.absolute()), end_tokens(metadata)
    for field, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{key}_token_id")
        setattr(config, f"{field}_token_id", token if token in range(vocabulary) else None)
    generation = import_transformers().GenerationConfig(
        bos_token_id=config.bos_token_id, eos_token_id=ends or None, pad_token_id=config.pad_token_id
    )
    return Contents(config, generation, tensors, architecture.fits_fp16), metadata


def _tensor(path: Path, stored: Mapping[str, gguf.Stored], name: str) -> gguf.Stored:
    if name not in stored:
        raise Error(f"{path} lacks the tensor {name}. Download or make it again.")
    return stored[name]


def _read(parts: list[gguf.Stored], place: Place, kind: str, shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 1:
        vector = place.model_order(_decoded(parts[0])).flatten()
        return vector - 1 if place.plus_one else vector
    if all(part.type == kind for part in parts):
        rows = parts[0].beside(parts[1]) if parts[1:] else parts[0].rows()
    else:
        recoded = [_recoded(part, kind) for part in parts]
        rows = torch.stack(recoded, 1) if parts[1:] else recoded[0]
    return QuantizedTensor(place.model_order(rows), kind, shape, flipped=place.flipped)


def _recoded(part: gguf.Stored, kind: str) -> Tensor:
    pieces = part.rows().flatten(0, -2).split(max(1, PIECE // part.shape[-1]))
    return torch.cat([encoded(_decoded(part, rows), kind) for rows in pieces]).view(*part.shape[:-1], -1)


def _decoded(part: gguf.Stored, rows: Tensor | None = None) -> Tensor:
    """The tensor, or those of its rows, in fp32."""
    package, rows = gguf.import_gguf(), part.rows() if rows is None else rows
    if part.type in FLOATS:
        return rows.view(FLOATS[part.type]).float()
    return torch.from_numpy(package.dequantize(rows.numpy(), package.GGMLQuantizationType[part.type]))


def _types(path: Path, stored: Mapping[str, gguf.Stored]) -> dict[str, str]:
    """For each of the file's types, the one of ours that holds it."""
    types = {name: name for name in (*FORMATS, *FLOATS)}
    for name, part in stored.items():
        if part.type in types:
            continue
        rows = part.rows().view(-1, part.rows().shape[-1])
        try:
            sample = _decoded(part, rows[:: max(1, len(rows) // 32)].contiguous())
        except NotImplementedError:
            raise Error(
                f"{name} in {path} is of the type {part.type}, which potluck cannot decode. "
                "Get the model in another type, such as Q4_K_M."
            ) from None
        widths = {each.shape[-1] for each in stored.values() if each.type == part.type}
        fitting = [each for each in _SUBSTITUTES if not any(width % FORMATS[each].size for width in widths)]
        losses = ((FORMATS[each].decode(encode(sample, each)) - sample).norm() for each in fitting)
        close = (each for each, loss in zip(fitting, losses, strict=True) if loss <= _LOSS * sample.norm())
        types[part.type] = next(close, "Q8_0")
        warnings.warn(
            f"potluck has no kernels for {part.type}, so those tensors of {path} open as {types[part.type]}. "
            'That takes time and more memory. "potluck convert" writes a file that opens at once.',
            stacklevel=2,
        )
    return types
