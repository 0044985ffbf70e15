"""`potluck.save`, and `potluck convert`."""

import copy
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from potluck.errors import Error
from potluck.models.adapters.folder import Base, write_adapter
from potluck.models.contents import Contents, contents_of, with_progress
from potluck.models.gguf.adapter import write_adapter_file
from potluck.models.gguf.writing import write_model
from potluck.models.loading import Source, base_of, find_source
from potluck.models.pretrained import import_transformers, savable_generation_config
from potluck.storage.disk import commit, draft_folder
from potluck.weights.formats import FLOATS
from potluck.weights.mixes import check_mix
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.recoding import narrowed

_SHARD = 1 << 29  # Bytes that are held before they are written.
_MODELS_FILE = re.compile(
    r"(model.*|adapter_model)\.safetensors(\.index\.json)?|chat_template\.jinja|additional_chat_templates"
    r"|(config|(generation|adapter|tokenizer)_config|adapter_base|tokenizer)\.json"
)


def save(
    model: Any, tokenizer: Any, path: str | os.PathLike[str], quantize: str | None = None, merge: bool = True
) -> None:
    """Write a causal language model and its tokenizer, whole or not at all.

    `path` ends in .gguf, or is a Hugging Face folder. `quantize` is a type of llama.cpp's, such as "q4_k_m".
    A folder takes "f32", "f16" or "bf16". Without it, each tensor of a GGUF file keeps its type.

    A peft model's adapter is merged into what is written, and the model is left as it is. `merge=False`
    writes the adapter alone: a folder for peft and `load`, or a GGUF file for llama.cpp's --lora.
    """
    path, mix = _checked(path, quantize)
    if not isinstance(tokenizer, import_transformers().PreTrainedTokenizerBase):
        raise TypeError(f"tokenizer must be the model's transformers tokenizer, not {tokenizer!r:.60}.")
    if merge:
        _write(contents_of(model), tokenizer, path, mix)
        return
    if not hasattr(model, "get_base_model"):
        raise ValueError("merge=False saves a peft model's adapter, and this model has none. Leave it out.")
    _write_adapter(model, tokenizer, path, mix)


def convert(
    source: str | Source,
    destination: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    merge: bool = True,
) -> Path:
    """As `save` of what `load` gives. A model with no adapter is never held whole."""
    path, mix = _checked(destination, quantize)
    source = find_source(source) if isinstance(source, str) else source
    if not source.adapter:
        if not merge:
            raise ValueError(f"{source.base.name} is not an adapter. Leave --adapter-only out.")
        _write(source.contents, source.tokenizer(), path, mix)
    elif merge:
        _check_not_base(path, source.base)
        _write(contents_of(source.model()), source.tokenizer(), path, mix)
    else:
        _write_adapter(source.model(), source.tokenizer(), path, mix)
    return path


def _write_adapter(model: Any, tokenizer: Any, path: Path, mix: str | None) -> None:
    if mix:
        raise ValueError("An adapter alone is small, and is written as it is. Merge it, or do not quantize.")
    _check_not_base(path, base := base_of(model.get_base_model()))
    if _is_gguf(path):
        write_adapter_file(model, path)
        return
    with _new_folder(path) as draft:
        write_adapter(model, base, draft, path)
        tokenizer.save_pretrained(draft)


def _check_not_base(path: Path, base: Base) -> None:
    if os.path.exists(base.name) and path.exists() and path.samefile(base.name):
        raise Error(f"{path} is the adapter's base, which it cannot do without. Choose another name.")


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _checked(destination: str | os.PathLike[str], quantize: str | None) -> tuple[Path, str | None]:
    path, mix = Path(destination).expanduser(), None if quantize is None else check_mix(quantize)
    if _is_gguf(path):
        if path.is_dir():
            raise Error(f"{path} is a folder, but is named as a GGUF file. Choose another name.")
        return path, mix
    if mix and mix not in FLOATS:
        raise ValueError(
            f"A folder holds f32, f16 or bf16, not {quantize}. For that, give a name that ends in .gguf."
        )
    if path.exists() and not path.is_dir():
        raise Error(f"{path} is a file. Give a folder, or a name that ends in .gguf.")
    if others := sorted(each.name for each in path.glob("*") if not _MODELS_FILE.fullmatch(each.name)):
        raise Error(f"{path} holds {others[0]}, which saving a model there would remove. Give a new folder.")
    return path, mix


def _write(contents: Contents, tokenizer: Any, path: Path, mix: str | None) -> None:
    if _is_gguf(path):
        write_model(contents, tokenizer, path, mix)
        return
    config, kinds = copy.deepcopy(contents.config), import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING
    config.dtype = FLOATS[mix] if mix else contents.dtype
    config.architectures = [kinds[type(config)].__name__]
    with _new_folder(path) as draft:
        config.save_pretrained(draft)
        savable_generation_config(contents.generation_config).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        shards, size = [], 0
        for number, shard in enumerate(_shards(contents, config.dtype, mix, f"Writing {path.name}")):
            save_file(shard, draft / f"{number}", {"format": "pt"})
            shards.append(list(shard))
            size += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        files: dict[str, str] = {}
        for number, names in enumerate(shards):
            file = (
                f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
                if shards[1:]
                else "model.safetensors"
            )
            (draft / f"{number}").rename(draft / file)
            files |= dict.fromkeys(names, file)
        if shards[1:]:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(
    contents: Contents, dtype: torch.dtype, mix: str | None, what: str
) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, lazy in with_progress(contents.tensors, what):
        if sum(each.nbytes for each in shard.values()) >= _SHARD:
            yield shard
            shard = {}
        tensor = lazy.read()
        own = tensor.dtype if lazy.type is None else dtype if mix else FLOATS.get(lazy.type, dtype)
        shard[name] = narrowed(
            tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor, own
        ).cpu()
    yield shard


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    path = path.resolve()
    with draft_folder(path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")) as draft:
        yield draft
        for file in draft.rglob("*.safetensors"):
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask.
        commit({draft: path})
