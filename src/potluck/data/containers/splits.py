"""A data set's splits: which files of a folder belong to each, and those of a data set on the Hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from potluck.errors import Error
from potluck.waiting import waiting_for

_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
_NAME = re.compile(r"(?P<name>\w[-\w.]*/\w[-\w.]*)(?P<choices>(:[-\w.]+){0,2})")
_FILE = re.compile(r".*\.(txt|md|jsonl?|ndjson|[ct]sv|gz|parquet|arrow|xlsx?)", re.IGNORECASE)


def split_of(name: str) -> str | None:
    """The split that a file's path within its data set, or a split's own name, stands for.

    >>> [split_of(name) for name in ("data/train-00000-of-00002.parquet", "dev/a.csv", "contest.csv")]
    ['train', 'validation', None]
    """
    for part in name.lower().split("/"):
        for split, words in _SPLITS.items():
            if re.search(rf"(^|[-._ \d])({words})([-._ \d]|$)", part):
                return split
    return None


def is_hub_name(path: Path) -> bool:
    """Whether it reads as owner/name, and not as a mistyped path."""
    text = path.as_posix()
    return bool(_NAME.fullmatch(text)) and not (_FILE.fullmatch(text) or path.parent.exists())


def fetch(text: str) -> dict[str, list[Path]]:
    """The Arrow files of each split of `owner/name[:subset][:split]`. One that is named stands alone."""
    try:
        import datasets
    except ImportError:
        raise Error(
            f"{text} is no file or folder. To fetch it from the Hugging Face Hub, install potluck with its "
            '"data" extra.'
        ) from None
    name, *choices = text.split(":")
    try:
        with waiting_for(f"fetching the data set {name}"):
            subsets = datasets.get_dataset_config_names(name) if choices else []
            subset = choices.pop(0) if choices and choices[0] in subsets else None
            loaded = datasets.load_dataset(name, subset)
    except Exception as error:  # It raises every kind of exception for an absent or damaged data set.
        reason = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        raise Error(
            f"{name} is no file or folder, and could not be fetched from the Hugging Face Hub: {reason}. "
            "Check the name and the connection. A subset or a split is given as NAME:SUBSET:SPLIT."
        ) from error
    files = {
        str(split): [Path(each["filename"]) for each in data.cache_files] for split, data in loaded.items()
    }
    if not choices:
        return files
    if len(choices) > 1 or choices[0] not in files:
        raise Error(
            f"{name} has no {choices[0]!r}. Its subsets are {', '.join(subsets)}, and its splits "
            f"{', '.join(files)}. Give NAME:SUBSET:SPLIT."
        )
    return {choices[0]: files[choices[0]]}


def choose_split(names: Iterable[str], evaluating: bool) -> str | None:
    """The one split to train on, or to evaluate on. None if the names do not tell."""
    names = list(names)
    for wanted in ("validation", "test") if evaluating else ("train",):
        fitting = [wanted] if wanted in names else [name for name in names if split_of(name) == wanted]
        if len(fitting) == 1:
            return fitting[0]
    return None
