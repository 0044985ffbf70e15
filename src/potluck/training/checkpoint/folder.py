"""A folder of checkpoints: safetensors and JSON, with checksums, written atomically and synced."""

import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from potluck.errors import Error
from potluck.storage.disk import commit, draft_folder, locked, present, remove_folder
from potluck.storage.encoding import decode, encode

VERSION = 2
_FORMAT = "potluck-checkpoint"
_STATE, _TENSORS = "state.json", "tensors.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    state: Any


class _DamagedError(Error):
    pass


class Checkpoints:
    """The checkpoints in one folder. A state is any nesting of tensors, plain values, lists and dicts.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Checkpoints(folder).save(3, {"position": 96})
    ...     path.name, Checkpoints(folder).latest().state
    ('step-00000003', {'position': 96})
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int = 2) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._keep = keep

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, sound or not, oldest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        found = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})(\.previous)?", name) for name in names)
        return sorted({int(match[1]) for match in found if match})

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it meanwhile."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise Error(
                f"Checkpoints cannot be written in {self.folder}: {error.strerror}. Name another folder."
            ) from error
        with locked(lock, f"Another run is using {self.folder}. Stop it, or name another folder."):
            yield

    def save(self, step: int, state: Any) -> Path:
        """Write a checkpoint. Older ones go only once it is whole on the disk."""
        tree, tensors = encode(state)
        final = self.path(step)
        try:
            for leftover in [*self.folder.glob(".step-*.partial"), *self.folder.glob(".step-*.old")]:
                shutil.rmtree(leftover, ignore_errors=True)
            with draft_folder(self.folder / f".{final.name}.partial") as draft:
                safetensors.torch.save_file(tensors, draft / _TENSORS)
                body = {"format": _FORMAT, "version": VERSION, "step": step, "state": tree}
                body["tensors_sha256"] = _file_digest(draft / _TENSORS)
                (draft / _STATE).write_text(json.dumps(body | {"sha256": _body_digest(body)}))
                shutil.copymode(draft / _STATE, draft / _TENSORS)  # safetensors ignores the umask
                commit({draft: final})
        except (OSError, SafetensorError) as error:
            steps = self.steps()
            left = f"That of step {steps[-1]} is intact" if steps else "There is no earlier one"
            raise Error(
                f"The checkpoint of step {step} could not be written in {self.folder}: {error}. {left}. "
                f"Make room there, then run again{' to resume' * bool(steps)}."
            ) from error
        for older in [earlier for earlier in self.steps() if earlier <= step][: -self._keep]:
            with suppress(OSError):  # The next save tries again.
                remove_folder(present(self.path(older)))
        return final

    def set_aside(self, step: int, why: str) -> None:
        """Rename a checkpoint to end in `.why`, so that no run resumes from it."""
        aside = self.folder / f"{self.path(step).name}.{why}"
        if (path := present(self.path(step))).exists():
            shutil.rmtree(aside, ignore_errors=True)
            with suppress(OSError):
                path.rename(aside)

    def latest(self) -> Checkpoint | None:
        """The newest sound checkpoint. Damaged ones after it are named in a warning, and set aside."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = self.read(step)
            except _DamagedError as error:
                damaged[step] = str(error)
                continue
            for later, reason in damaged.items():
                warnings.warn(f"{reason} Using {checkpoint.path.name} instead.", stacklevel=2)
                self.set_aside(later, "damaged")
            return checkpoint
        if damaged:
            reasons = " ".join(damaged.values())
            raise Error(f"{reasons} No sound one is left. Restore one, or remove them to start afresh.")
        return None

    def read(self, step: int) -> Checkpoint:
        path = present(self.path(step))
        try:
            body = json.loads((path / _STATE).read_bytes())
            if not isinstance(body, dict) or body.pop("sha256", None) != _body_digest(body):
                raise ValueError(f"{_STATE} does not match its checksum")
            if body["format"] != _FORMAT or body["version"] not in range(1, VERSION + 1):
                raise Error(
                    f"The checkpoint {path} has format version {body['version']}, and this potluck reads "
                    f"up to version {VERSION}. Upgrade potluck, or name another folder."
                )
            if body["tensors_sha256"] != _file_digest(path / _TENSORS):
                raise ValueError(f"{_TENSORS} does not match its checksum")
            # What a run keeps is cloned, or it would hold the disk space of a file that is soon deleted.
            # The weights stay mapped, since they are only copied into the model.
            tensors = {
                name: tensor if name.startswith("model/") and "_extra_state" not in name else tensor.clone()
                for name, tensor in safetensors.torch.load_file(path / _TENSORS).items()
            }
            return Checkpoint(body["step"], path, decode(body["state"], tensors))
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, RecursionError) as error:
            raise _DamagedError(f"The checkpoint {path} is damaged: {error}.") from error
        except (OSError, SafetensorError) as error:  # safetensors reads only a file that has its checksum.
            raise Error(
                f"The checkpoint {path} cannot be read: {error}. Check its disk and its permissions, then "
                "run again. If it stays unreadable, move it away to resume from the one before."
            ) from error


def _body_digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
