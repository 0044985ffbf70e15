"""`potluck.load`."""

import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.errors import Error
from potluck.models.adapters.folder import Base, absolute, find_base, is_adapter, with_adapter
from potluck.models.contents import Contents, LazyTensor, pretrained_contents, unread_contents, with_progress
from potluck.models.gguf.architectures import BY_MODEL_TYPE
from potluck.models.gguf.layout import place_of, type_in_file
from potluck.models.gguf.reading import read_model
from potluck.models.gguf.sources import gguf_file
from potluck.models.gguf.tokenizer import read_tokenizer
from potluck.models.meta import meta_model, rebuilt_buffers, skeleton
from potluck.models.pretrained import load_model, load_tokenizer
from potluck.weights.dtypes import check_dtype
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.mixes import check_mix, format_for
from potluck.weights.origins import mark_as_read
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.recoding import encoded
from potluck.weights.roles import matrices


def load(
    source: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
) -> tuple[Any, Any]:
    """Open a causal language model and its tokenizer, as ordinary transformers objects.

    `source` is a Hugging Face folder or name, a GGUF file or the first of its parts, or a GGUF file on the
    Hub, as in "owner/repo:Q4_K_M". Weights are mapped from the file, and quantized ones stay in their blocks.
    An adapter's folder gives a peft model, over the model that it was trained on or else over `base`.

    With no `dtype`, a model has its stored one. A quantized model then is float32, but inference may round
    its activations. An explicit float32 is exact. `quantize`, such as "q4_k_m", quantizes each tensor as it
    is read.
    """
    dtype = check_dtype(dtype)
    found = find_source(os.fspath(source), quantize, None if base is None else os.fspath(base))
    return found.model(dtype), found.tokenizer()


@dataclass(frozen=True)
class Source:
    """What a --model names: a base, and perhaps an adapter over it."""

    base: Base
    file: Path | None  # If the base is a GGUF file.
    adapter: Path | None

    @property
    def is_plain(self) -> bool:
        """Whether it is a Hugging Face model as it is stored, which transformers opens by itself."""
        return not (self.file or self.adapter or self.base.quantize)

    @property
    def is_quantized(self) -> bool:
        if self.base.quantize:
            return self.base.quantize not in FLOATS
        return bool(self.file) and self.contents.is_quantized

    @cached_property
    def contents(self) -> Contents:
        """Of the base."""
        contents = self._in_file[0] if self.file else pretrained_contents(self.base.name)
        return with_mix(contents, self.base.quantize) if self.base.quantize else contents

    def outline(self) -> Contents:
        """`contents`, from the configuration alone unless the base is a GGUF file. Nothing is read."""
        if self.file and not self.base.quantize:
            return self.contents if self.is_quantized else hollow(self.contents)
        contents = self._in_file[0] if self.file else unread_contents(meta_model(self.base.name))
        return hollow(with_mix(contents, self.base.quantize) if self.base.quantize else contents)

    def model(self, dtype: torch.dtype | None = None) -> Any:
        if self.file or self.base.quantize:
            return self.adapted(assembled(self.contents, dtype))
        return self.adapted(load_model(self.base.name, dtype=dtype or "auto"))

    def adapted(self, model: Any, **changes: Any) -> Any:
        """The base's model, which now knows where it came from, under the adapter if there is one."""
        model.potluck_base = asdict(self.base)  # A plain dict, since users pickle their models.
        return with_adapter(model, self.adapter, **changes) if self.adapter else model

    def tokenizer(self) -> Any:
        """An adapter's own has the chat template that it was trained with."""
        if not (self.adapter and (self.adapter / "tokenizer_config.json").exists()):
            return self.base_tokenizer()
        tokenizer = load_tokenizer(str(self.adapter))
        if self.file:
            tokenizer.gguf_metadata = self.base_tokenizer().gguf_metadata
        return tokenizer

    def base_tokenizer(self) -> Any:
        return read_tokenizer(self._in_file[1]) if self.file else load_tokenizer(self.base.name)

    @cached_property
    def _in_file(self) -> tuple[Contents, dict[str, Any]]:
        assert self.file
        return read_model(self.file)


def find_source(name: str, quantize: str | None = None, base: str | None = None) -> Source:
    """`base` takes the place of an adapter's own."""
    mix, adapter = None if quantize is None else check_mix(quantize), None
    if is_adapter(name):
        found = find_base(adapter := Path(name).expanduser(), base)
    elif base is not None:
        raise ValueError(f"{name} is not an adapter's folder, so it takes no base. Leave the base out.")
    else:
        found = Base(absolute(name))
    mix = mix or (found.quantize and check_mix(found.quantize))
    return Source(replace(found, quantize=mix), gguf_file(found.name), adapter)


def base_of(model: Any) -> Base:
    """Where a transformers model came from. One that was built in memory has an empty name."""
    known = getattr(model, "potluck_base", None)
    return Base(**known) if known else Base(absolute(model.name_or_path))


def with_mix(contents: Contents, mix: str) -> Contents:
    """Each matrix is to be read as the type that it would have in a GGUF file."""
    tensors = dict(contents.tensors)
    for name, (kind, flipped) in _types(contents, mix).items():
        tensors[name] = tensors[name]._replace(
            type=kind, read=partial(_as_type, tensors[name], kind, flipped), flipped=flipped
        )
    return contents._replace(tensors=tensors)


def kept_narrow(contents: Contents) -> Contents:
    """In a float32 model, the 16-bit matrices are to stay as they are stored, and so be read-only."""

    def read(lazy: LazyTensor) -> Tensor:
        if isinstance(tensor := lazy.read(), QuantizedTensor):
            return tensor
        return QuantizedTensor(tensor.contiguous().view(torch.uint8), str(lazy.type), lazy.shape)

    tensors = dict(contents.tensors)
    for name, (kind, _) in _types(contents, "F16").items():
        if kind != "F32" and tensors[name].type in ("F16", "BF16"):
            tensors[name] = tensors[name]._replace(read=partial(read, tensors[name]))
    return contents._replace(tensors=tensors)


def hollow(contents: Contents) -> Contents:
    """The same types and shapes, for a plan. Nothing is read, and memory that is never written costs none."""

    def read(lazy: LazyTensor) -> Tensor:
        if lazy.type not in FORMATS:
            return torch.empty(lazy.shape, dtype=FLOATS.get(str(lazy.type), torch.int64))
        format = FORMATS[lazy.type]
        *stack, rows, columns = lazy.shape
        rows, columns = (columns, rows) if lazy.flipped else (rows, columns)
        blocks = torch.empty(*stack, rows, columns // format.size * format.nbytes, dtype=torch.uint8)
        return QuantizedTensor(blocks, lazy.type, lazy.shape, flipped=lazy.flipped)

    tensors = {name: lazy._replace(read=partial(read, lazy)) for name, lazy in contents.tensors.items()}
    return contents._replace(tensors=tensors)


def _types(contents: Contents, mix: str) -> dict[str, tuple[str, bool]]:
    """For each matrix, its type and whether it is flipped."""
    types = {}
    if architecture := BY_MODEL_TYPE.get(contents.config.model_type):
        for name, lazy in contents.tensors.items():
            if len(lazy.shape) > 1 and (place := place_of(architecture, contents.config, name, lazy.shape)):
                types[name] = type_in_file(architecture, contents, name, place, mix), place.flipped
        return types
    model = skeleton(contents.config)
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    for matrix in sorted(matrices(model), key=lambda each: ".output." in each.role):  # It wins over a tie.
        columns = matrix.tensor.shape[-2 if matrix.flipped else -1]
        types[names[id(matrix.tensor)]] = format_for(mix, matrix.role, columns, matrix.facts), matrix.flipped
    return types


def _as_type(lazy: LazyTensor, kind: str, flipped: bool) -> Tensor:
    tensor = lazy.read()
    return QuantizedTensor(encoded(tensor.mT if flipped else tensor, kind), kind, lazy.shape, flipped=flipped)


def assembled(contents: Contents, dtype: torch.dtype | None) -> Any:
    """The model, in eval mode on the CPU."""
    exact, dtype = dtype is not None and dtype.itemsize >= 4, dtype or contents.dtype
    model = skeleton(contents.config, dtype)
    model.generation_config, own = contents.generation_config, model.state_dict(keep_vars=True)
    new = rebuilt_buffers(model)
    for name, lazy in with_progress(contents.tensors, "Opening the model"):
        old, tensor = own[name], lazy.read()
        if not isinstance(tensor, QuantizedTensor):
            tensor = tensor.to(old.dtype)
        elif tensor.format == "F32" or (FLOATS.get(tensor.format) == dtype and not contents.is_quantized):
            tensor = tensor.stored().to(dtype).contiguous()
        else:
            tensor = QuantizedTensor(tensor.blocks, tensor.format, tensor.shape, dtype, exact, tensor.flipped)
        trained = old.requires_grad and not isinstance(tensor, QuantizedTensor)
        new[id(old)] = nn.Parameter(tensor, trained) if isinstance(old, nn.Parameter) else tensor
    for module in model.modules():
        for table in (torch_private.own_parameters(module), torch_private.own_buffers(module)):
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})
    if unset := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        raise Error(
            f"{unset[0]} is not among the model's weights. Load the model, then use potluck.quantize."
        )
    mark_as_read(model.parameters())
    return model
