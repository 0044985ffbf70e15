"""An adapter's folder: peft's own files, the tokenizer, and a record by which its base is known."""

import json
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from potluck.errors import Error
from potluck.models.adapters.digest import weights_digest
from potluck.models.adapters.lora import import_peft
from potluck.models.gguf.sources import gguf_file
from potluck.models.pretrained import import_transformers, opening, savable_generation_config
from potluck.weights.quantized import QuantizedTensor

VERSION = 1
CONFIG, RECORD = "adapter_config.json", "adapter_base.json"

_FORMAT = "potluck-adapter"
_NAME = "base_model_name_or_path"


@dataclass(frozen=True)
class Base:
    """The model under an adapter."""

    name: str  # An absolute path, or a name on the Hub.
    quantize: str | None = None  # The type that it gets as it opens.
    digest: str | None = None  # Of its weights as they are stored, if that is known yet.


def is_adapter(source: str) -> bool:
    folder = Path(source).expanduser()
    return (folder / CONFIG).is_file() and not (folder / "config.json").exists()


def absolute(name: str) -> str:
    """A path that holds from any folder. A name on the Hub stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name and os.path.exists(path) else name


def write_adapter(model: Any, base: Base, draft: Path, folder: Path) -> None:
    """Write into `draft` what will then be moved to `folder`, but for the tokenizer."""
    inner = model.get_base_model()
    # peft's default saves adapted embeddings whole, and looks for the base's configuration by its name.
    fixed = base.digest or gguf_file(base.name) or isinstance(next(inner.parameters()), QuantizedTensor)
    model.save_pretrained(draft, save_embedding_layers=False if fixed else "auto")
    (draft / "README.md").unlink(missing_ok=True)  # A form with nothing filled in.
    savable_generation_config(inner.generation_config).save_pretrained(draft)
    try:
        digest = base.digest or (weights_digest(base.name) if base.name else None)
    except Error as error:  # That must not lose what was trained.
        digest = None
        warnings.warn(f"{folder} will know its base by name alone. {error}", stacklevel=2)
    for path in draft.rglob(CONFIG):  # An adapter that has a name of its own is in a subfolder.
        config = json.loads(path.read_bytes()) | {_NAME: base.name or None}
        if isinstance(config.get("target_modules"), list):
            config["target_modules"].sort()  # peft keeps them in a set.
        path.write_text(json.dumps(config, indent=2) + "\n")
        local, place = os.path.isabs(base.name), folder.absolute() / path.parent.relative_to(draft)
        record = {
            "format": _FORMAT,
            "version": VERSION,
            "sha256": digest,
            "quantize": base.quantize,
            "relative_path": os.path.relpath(base.name, place) if local else None,
        }
        path.with_name(RECORD).write_text(json.dumps(record, indent=2) + "\n")


def find_base(folder: Path, given: str | None = None) -> Base:
    """The model that the adapter was trained on, where it is now. One that is `given` may be another."""
    record = _record(folder)
    wanted = Base(str(_read(folder / CONFIG).get(_NAME) or ""), record.get("quantize"), record.get("sha256"))
    if given is not None:
        base = Base(absolute(given), None, weights_digest(given))
        if base.digest == wanted.digest:
            return replace(wanted, name=base.name)
        if wanted.digest:
            warnings.warn(f"{given} has other weights than those that {folder} was trained on.", stacklevel=2)
        return base
    remedy = (
        f'Put it beside that folder, or give its place with --base, or for good as "{_NAME}" in '
        f"{folder / CONFIG}."
    )
    if not wanted.name:
        raise Error(f'{folder} does not name its base model. Give it as "{_NAME}" in {folder / CONFIG}.')
    named, parent = Path(wanted.name).expanduser(), folder.absolute().parent
    near = [folder / record.get("relative_path", named), folder / named.name, parent / named.name]
    near = [each for each in near if each.is_file() or (each / "config.json").is_file()]
    on_hub = not (named.is_absolute() or wanted.name.startswith(".") or named.suffix.lower() == ".gguf")
    there = [absolute(wanted.name)] if named.exists() or (on_hub and not near) else []
    for name in there + [os.path.abspath(each) for each in near] + [wanted.name] * on_hub:
        if wanted.digest is None or weights_digest(name) == wanted.digest:
            if named.is_absolute() and name not in there:
                warnings.warn(f"The base of {folder} has moved from {named} to {name}.", stacklevel=2)
            return replace(wanted, name=name)
    if there or on_hub:
        raise Error(
            f"The base of {folder} has changed: {wanted.name} no longer has the weights that it was trained "
            f"on. Find the original. {remedy} --base also takes a model with other weights."
        )
    others = f" {os.path.abspath(near[0])} has its name, but other weights." if near else ""
    raise Error(f"The base of {folder} has moved or is gone: there is no {wanted.name}.{others} {remedy}")


def with_adapter(model: Any, folder: Path, **changes: Any) -> Any:
    """A peft model around `model`, in eval mode. It can be trained on. `changes` are to peft's settings."""
    peft, name = import_peft(), str(folder)
    if not any(folder.glob("adapter_model.*")):  # Or else peft would look for it on the Hub.
        raise Error(f"{folder} lacks adapter_model.safetensors. Copy or train the adapter again.")
    with opening("adapter", name):
        config = peft.PeftConfig.from_peft_type(**_read(folder / CONFIG))
        vars(config).update(changes, inference_mode=False, base_model_name_or_path=model.name_or_path or None)
        if getattr(config, "megatron_config", None):  # peft would import the module that the file names.
            raise Error(f"{folder} is for Megatron's layers, and potluck has none. Give a plain adapter.")
        if (folder / "generation_config.json").exists():
            model.generation_config = import_transformers().GenerationConfig.from_pretrained(name)
        adapted = peft.get_peft_model(model, config)
        try:
            report = adapted.load_adapter(name, "default", is_trainable=True, torch_device="cpu")
            odd = [*report.missing_keys, *report.unexpected_keys]
        except RuntimeError as error:
            if not (odd := str(error).partition("size mismatch for ")[2].split(":")[:1])[0]:
                raise
    if odd:
        raise Error(
            f"{folder} does not fit {model.name_or_path}: they differ in {odd[0]}. "
            "Give the model that the adapter was trained on."
        )
    return adapted.eval()


def _record(folder: Path) -> dict[str, Any]:
    """Without the keys that are null. An adapter that another program wrote has none."""
    if not (path := folder / RECORD).exists():
        return {}
    record = {key: value for key, value in _read(path).items() if value is not None}
    if record.get("format") == _FORMAT and record.get("version") != VERSION:
        raise Error(
            f"{folder} has format version {record.get('version')}, and this potluck reads version "
            f"{VERSION}. Upgrade potluck."
        )
    texts = [value for key, value in record.items() if key != "version"]
    if record.get("format") != _FORMAT or not all(isinstance(each, str) for each in texts):
        raise Error(f"{path} is damaged. Copy it again, or delete it to use the base unchecked.")
    return record


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # Given bytes, json finds the encoding.
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}. Mend it; a \\ in a path must be doubled.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} is damaged: it holds no JSON object. Copy it again.")
    return content
