"""A job's output folder. potluck writes only into one that is empty or has its marker, potluck.json."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from potluck.errors import Error
from potluck.storage.disk import commit, draft_folder, locked
from potluck.system.files import LOCK_FILE, open_folder_lock

VERSION = 1
MARKER = "potluck.json"

_FORMAT = "potluck-run"
_STAGING = ".potluck-partial"
_CONFIGS, _INDEX = ("config.json", "adapter_config.json"), "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+(\.b)?)?\.safetensors(\.index\.json)?")
_HARMLESS = {_STAGING, LOCK_FILE, "lost+found", ".DS_Store", "desktop.ini", "Thumbs.db", ".gitkeep"}


def is_run_folder(path: Path) -> bool:
    return _marker(path) is not None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("**/step-*"))

    def check(self) -> dict[str, Any]:
        """What the marker says; nothing for a new or empty folder. Refuses any other, and changes nothing."""
        if not os.path.lexists(self.path):
            return {}
        if not self.path.is_dir():
            raise Error(f"{self.path} is not a folder. Give --out a new or empty folder.")
        if marker := _marker(self.path):
            if marker.get("version") != VERSION:
                raise Error(
                    f"{self.path} has format version {marker.get('version')}, and this potluck reads "
                    f"version {VERSION}. Upgrade potluck, or give --out a new folder."
                )
            return marker
        if foreign := sorted(set(os.listdir(self.path)) - _HARMLESS):
            found = f"a damaged or foreign {MARKER}" if MARKER in foreign else foreign[0]
            raise Error(
                f"{self.path} is not a folder of potluck's: it holds {found}. "
                "Nothing in it was changed. Give --out a new or empty folder."
            )
        return {}

    def check_same_run(self, run: dict[str, Any], names: dict[str, str]) -> None:
        """Refuse to replace another run's work. `run` holds what must match, `names` what people call it."""
        marker = self.check()
        if not (self.has_checkpoint or any((self.path / name).exists() for name in _CONFIGS)):
            return  # An earlier run left neither a checkpoint nor a model, so nothing would be lost.
        there, names_there = marker.get("run", {}), marker.get("names", {})
        differences = [
            f"the {key} has other content ({names_there.get(key)} there, {names[key]} here)"
            if key in names
            else f"{key} is {_shown(there.get(key))} there and {_shown(value)} here"
            for key, value in run.items()
            if there.get(key) != value
        ]
        if bool(there.get("--lora")) != bool(run.get("--lora")):  # Their models' digests cannot be compared.
            differences = [f"--lora is {_shown(there.get('--lora'))} there and {_shown(run['--lora'])} here"]
        if differences:
            raise Error(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Use that run's settings to resume it, or give --out a new folder."
            )
        if not self.has_checkpoint:
            raise Error(
                f"{self.path} holds a trained model but no checkpoint to resume from. Give --out a new "
                f"folder; add --model {self.path} to train that model further."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder ours, and keep other runs out of it meanwhile."""
        self.check()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open_folder_lock(self.path)
        except OSError as error:
            raise Error(f"Cannot make {self.path}: {error.strerror}. Give --out another folder.") from error
        with locked(lock, f"Another run is using {self.path}. Stop it, or give --out a new one."):
            self.mark()
            yield

    def mark(self, **facts: Any) -> None:
        """Write the marker file, with `facts` added to what it says already."""
        marker = {"format": _FORMAT, "version": VERSION} | self.check() | facts
        self.install(lambda staging: (staging / MARKER).write_text(json.dumps(marker, indent=2) + "\n"))

    def install(self, write: Callable[[Path], object]) -> None:
        """Move what `write` puts in an empty folder into this one, so that no model is ever half there."""
        try:
            with draft_folder(self.path / _STAGING) as staging:
                write(staging)
                self._rename_shards(staging)
                moves = {f: self.path / f.relative_to(staging) for f in staging.rglob("*") if f.is_file()}
                for file in moves:
                    file.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask.
                config = next((name for name in _CONFIGS if staging / name in moves), None)
                # Shards count only once the index names them, so one rename turns the old model into the new.
                # Where it takes more, config.json goes first. It comes last, and so marks a whole model.
                changed = [
                    new for new, old in moves.items() if old.exists() and not cmp(new, old, shallow=False)
                ]
                if config and sum("-of-" not in file.name for file in changed) > 1:
                    (self.path / config).unlink(missing_ok=True)
                commit(dict(sorted(moves.items(), key=lambda m: (m[0].name == config, m[0].name == _INDEX))))
                for file in set(self.path.iterdir()) - set(moves.values()):
                    if config and _WEIGHTS.fullmatch(file.name):
                        file.unlink()
        except (OSError, SafetensorError) as error:
            raise Error(
                f"Cannot write in {self.path}: {error}. Mend that, then run the command again."
            ) from error

    def _rename_shards(self, staging: Path) -> None:
        """Keep a new model's shards off the present ones' names, so that only the index is replaced."""
        if not ((staging / _INDEX).exists() and (self.path / _INDEX).exists()):
            return
        index, in_use = json.loads((staging / _INDEX).read_bytes()), (self.path / _INDEX).read_bytes()
        shards = {
            name: Path(name).with_suffix(".b.safetensors").name for name in index["weight_map"].values()
        }
        if any(name.encode() in in_use for name in shards):
            for name, other in shards.items():
                (staging / name).rename(staging / other)
            index["weight_map"] = {weight: shards[name] for weight, name in index["weight_map"].items()}
            (staging / _INDEX).write_text(json.dumps(index, indent=2))


def _shown(setting: object) -> object:
    return "not given" if setting is None else setting


def _marker(folder: Path) -> dict[str, Any] | None:
    try:
        marker = json.loads((folder / MARKER).read_bytes())
    except (OSError, ValueError):
        return None
    return marker if isinstance(marker, dict) and marker.get("format") == _FORMAT else None
