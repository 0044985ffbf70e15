"""What a peer tells its caller, beyond what `potluck.train` does."""

from dataclasses import dataclass

from potluck.training.records import Result, StepRecord


@dataclass(frozen=True)
class PeerStep(StepRecord):
    """One finished local step, as `on_step` receives it."""

    __module__ = "potluck"  # See pickles.py.
    peer: str = ""
    neighbours: tuple[str, ...] = ()  # Those it is linked with now.
    bytes_sent: int = 0


@dataclass(frozen=True, kw_only=True)
class PeerResult(Result):
    """Unless `stopped`, `model` is the average of every peer but the `absent`, and is the same at each."""

    __module__ = "potluck"  # See pickles.py.
    peer: str
    bytes_sent: int  # Messages with their headers, over all of this peer's runs. TLS and TCP add their own.
    absent: tuple[str, ...] = ()
