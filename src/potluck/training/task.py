"""What is to be trained, and whether a checkpoint continues it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from potluck.errors import Error
from potluck.training.checkpoint.base import Base
from potluck.training.checkpoint.fingerprints import Fingerprint, count_changed, fingerprints, survey
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.progress import Progress
from potluck.training.loss import LossFn, choose_collate_fn
from potluck.training.reading.loaders import Readers
from potluck.training.reading.sources import UNKNOWN_LENGTH, Source, examples
from potluck.training.samples import SampleStream
from potluck.training.settings import Settings


class MismatchError(Error, ValueError):
    """The arguments describe another run than the checkpoint, or than another worker, does."""


@dataclass(frozen=True)
class TrainingTask:
    """A call's model, data and options. It says nothing of devices, so any layout can take it up."""

    model: nn.Module
    data: Any
    loss_fn: LossFn
    settings: Settings
    checkpoints: Checkpoints | None
    peer: str | None = None  # the name of the peer whose task it is
    readers: Readers | None = None

    @cached_property
    def base(self) -> Base:
        return Base.of(self.model, with_digests=self.settings.checkpoint_dir is not None)

    def note_base(self) -> Base:
        """A run that will use `base` calls this before the model moves or trains. Pickles keep it."""
        return self.base

    def saving_in(self, checkpoints: Checkpoints) -> "TrainingTask":
        twin = replace(self, checkpoints=checkpoints)
        vars(twin)["base"] = self.base
        return twin

    def stream(self) -> SampleStream:
        settings, collate_fn = self.settings, choose_collate_fn(self.loss_fn, self.settings.collate_fn)
        return SampleStream(self.data, seed=settings.seed, shuffle=settings.shuffle, collate_fn=collate_fn)

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for one run to continue another. Starting weights need not be."""
        parts = {name or "the top module": type(m).__name__ for name, m in self.model.named_modules()}
        for name, parameter in self.model.named_parameters():
            dtype = str(parameter.dtype).removeprefix("torch.")
            parts[name] = f"{dtype} {list(parameter.shape)}{'' if parameter.requires_grad else ', frozen'}"
        order = {"order": self.data.kind} if isinstance(self.data, Source) else {}
        return {
            "model": parts,
            "data length": "unknown" if len(self.data) == UNKNOWN_LENGTH else len(self.data),
            **order,
            "batch size": self.settings.batch_size,
            "seed": self.settings.seed,
            "shuffle": self.settings.shuffle,
        } | ({"peer": self.peer} if self.peer else {})

    def saved_state(self) -> dict[str, Any]:
        """The state in the newest sound checkpoint, or an empty one if there is none."""
        checkpoint = self.checkpoints.latest() if self.checkpoints else None
        return self.checked(checkpoint.state) if checkpoint else {}

    def checked(self, state: Any) -> dict[str, Any]:
        """A checkpoint's state, if it is of this task."""
        where = f"The checkpoint in {self.checkpoints and self.checkpoints.folder}"
        keys = {"identity", "progress", "model", "update"} | ({"peer"} if self.peer else set())
        if not (isinstance(state, dict) and state.keys() - {"base"} == keys):
            kind = "a peer's" if self.peer else "from potluck.train"
            raise MismatchError(f"{where} is not {kind}. Name another folder.")
        if found := differences(state["identity"], self.identity):
            raise MismatchError(
                f"{where} is from another run: {'; '.join(found)}. "
                "Use that run's settings, or name another folder."
            )
        if other := self.base.differences(self.model, state.get("base", {})):
            raise MismatchError(
                f"{where} was trained on another base: {describe_weights(other)}. It holds only a digest of "
                "frozen weights that come from a file. Load the same model in the same way, or name another "
                "folder."
            )
        return state

    def note_data(self, progress: Progress) -> None:
        """Give `progress` this data's fingerprints, if they match those that it was saved with."""
        if (folder := self.settings.checkpoint_dir) is None:
            return
        data, seed = examples(self.data), self.settings.seed
        theirs, progress.fingerprints = progress.fingerprints, fingerprints(data, seed)
        found = _changes(theirs, progress.fingerprints, "samples", folder)
        theirs, repeats = progress.survey, bool(progress.fingerprints)
        progress.survey = survey(data, seed, len(theirs)) if repeats else []
        if found := _changes(theirs, progress.survey, "pieces", folder) or found:
            warnings.warn(f"The data has changed since the checkpoint, in {found}.", stacklevel=2)


def _changes(theirs: list[Fingerprint], ours: list[Fingerprint], what: str, folder: object) -> str | None:
    """A phrase for a few changes, as after bad samples were mended. More are an error."""
    changed, compared = count_changed(theirs, ours), min(len(theirs), len(ours))
    found = f"{changed} of the {compared} {what} that were compared"
    if changed > max(1, compared // 100):
        raise MismatchError(
            f"The checkpoint in {folder} is from another run: its data differs in {found}. "
            "Use that run's data, or name another folder."
        )
    return found if changed else None


def describe_weights(differing: list[str]) -> str:
    more = f" and {len(differing) - 1} more differ" if differing[1:] else " differs"
    return f"the frozen weight {differing[0]}{more}"


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """A phrase for each entry that differs, and for at most three of a nested dict's."""
    found = []
    for key in ours | theirs:
        there, here = theirs.get(key, "absent"), ours.get(key, "absent")
        if isinstance(there, dict) and isinstance(here, dict):
            inner = differences(there, here)
            found += [f"in the {key}, {difference}" for difference in inner[:3]]
            found += [f"{len(inner) - 3} more differences in the {key}"] * (len(inner) > 3)
        elif there != here:
            found.append(f"{key} is {there} there and {here} here")
    return found
