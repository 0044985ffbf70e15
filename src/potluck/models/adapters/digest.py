"""A model's weights as one SHA-256, which no move, other division into files, or edited metadata changes."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from potluck.models.gguf.sources import gguf_file
from potluck.models.meta import weights_folder
from potluck.models.pretrained import load_config, load_model
from potluck.storage.cache import Cache
from potluck.waiting import waiting_for
from potluck.weights import gguf
from potluck.weights.digests import digest
from potluck.weights.mappings import Mappings
from potluck.weights.sources import stored_tensors


def weights_digest(name: str) -> str:
    """Of a GGUF file or a Hugging Face model. Its files are read once, and again only when they change."""
    if file := gguf_file(name):
        part = gguf.PART.fullmatch(file.name)
        files = [each for each in file.parent.iterdir() if each.name.startswith(part[1])] if part else [file]
        return _remembered(files, lambda: {key: each.rows for key, each in gguf.read(file)[1].items()})
    load_config(name)  # Says what is wrong with a name that is no model's.
    if folder := weights_folder(name):
        files = list(folder.glob("*.safetensors*"))
        return _remembered(files, lambda: {key: read for key, (_, read) in stored_tensors(folder).items()})
    pickled = load_model(name, dtype="auto").state_dict()
    return _digest({key: tensor.detach for key, tensor in pickled.items()})


def _remembered(files: list[Path], readers: Callable[[], dict[str, Callable[[], Tensor]]]) -> str:
    stats = [(str(file.resolve()), file.stat()) for file in sorted(files) if file.exists()]
    # No program can set a file's ctime back.
    key = repr([(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]).encode()
    cache = Cache("weights-digest")
    if known := cache.read(key):
        return known.decode()
    found = _digest(readers())
    cache.write(key, found.encode())
    return found


@waiting_for("reading the model once, to know it by its content")
def _digest(readers: dict[str, Callable[[], Tensor]]) -> str:
    """Adapters store this, so it must never change."""
    tensors = {name: read() for name, read in readers.items()}  # They are mapped, so this reads nothing.
    mappings = Mappings()

    def line(name: str) -> str:
        return f"{name} {digest([tensors[name]], mappings)}\n"  # Checkpoints then find it in the cache.

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return hashlib.sha256("".join(threads.map(line, sorted(readers))).encode()).hexdigest()
