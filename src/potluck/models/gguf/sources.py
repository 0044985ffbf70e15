"""Find the GGUF file that a name means: a path, or "owner/repo:TYPE" on the Hugging Face Hub."""

import re
from pathlib import Path

from potluck.errors import Error
from potluck.models.pretrained import opening
from potluck.weights.gguf import PART

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")


def gguf_file(source: str) -> Path | None:
    """None if the source is a Hugging Face model. A file on the Hub is fetched, with all of its parts."""
    path = Path(source).expanduser()
    if not path.exists() and (named := _ON_THE_HUB.fullmatch(source)):
        return _fetched(*named.groups())
    if path.is_file():  # Some programs keep GGUF files under other names.
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return path
    return path if path.suffix.lower() == ".gguf" and not path.is_dir() else None


def _fetched(repository: str, wanted: str) -> Path:
    with opening("model", repository):
        from huggingface_hub import hf_hub_download

        files = [
            name for name in _files(repository) if name.endswith(".gguf") and "mmproj" not in name.lower()
        ]
        models: dict[str, list[str]] = {}  # The parts of each.
        for name in sorted(files):
            models.setdefault(part[1] if (part := PART.fullmatch(name)) else name[:-5], []).append(name)
        ending = re.compile(rf"(?:^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}$", re.IGNORECASE)
        if not (matching := list(filter(ending.search, models))):
            there = ", ".join(Path(model).name for model in models) or "none"
            raise Error(f"{repository} has no GGUF file whose name ends in {wanted}. It has {there}.")
        if len(matching) > 1:
            raise Error(
                f"{repository} has several such files: {', '.join(matching)}. "
                f"Give more of the name, as in {repository}:{Path(matching[0]).name}."
            )
        parts = [hf_hub_download(repository, name) for name in models[matching[0]]]
    return Path(parts[0])


def _files(repository: str) -> list[str]:
    """On the Hub, or if that cannot be reached, in the cache."""
    from huggingface_hub import list_repo_files, scan_cache_dir

    try:
        return list_repo_files(repository)
    except Exception as error:  # Each version of the client has its own kinds.
        try:
            (cached,) = (each for each in scan_cache_dir().repos if each.repo_id == repository)
            newest = cached.refs["main"]
        except Exception:
            raise error from None
        return [str(file.file_path.relative_to(newest.snapshot_path)) for file in newest.files]
