"""What the scheduler asks of a device, and the form of graph that it hands over.

A backend gets splits: runs of the operations of `potluck.ir.ops`, in program order, over values of static
shape. It lays out its own temporaries as it likes. Only what enters or leaves a split is laid out for it:
contiguous and row-major, in a `Region`. Some operations may be calls of a `Block`, which is lowered once.

The life of a split is `supports` (each operation), `lower` (pure), `bind` (once), then replays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from potluck.ir.ops import Op, Value, aten


@dataclass(frozen=True, eq=False)
class Split:
    """A run of operations on one device.

    `inputs` is all that the operations read and do not make: activations, weights and persistent
    tensors alike. Only an `IN_PLACE` operation may change one. Each of `outputs` is made here, and
    must be written to its own region even if it is a view. An `IN_PLACE` result is never among them.
    """

    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    trains: bool = False  # Whether it is known to be a part of a training step.
    staying: frozenset[Value] = frozenset()  # Outputs that are known never to be downloaded.


@dataclass(frozen=True)
class Temporary:
    """Scratch memory that a lowering needs from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Lowering:
    """How a backend will run a split, once it has fused operations and turned views into strides."""

    split: Split
    steps: int  # Dispatches or kernel launches.
    temporaries: tuple[Temporary, ...]  # The scheduler finds each a region, reusing memory by liveness.
    private_bytes: int = 0  # The peak of what a replay takes from elsewhere, such as torch's allocator.
    code: Any = field(default=None, repr=False)  # The backend's own, for `bind`.


@dataclass(frozen=True, eq=False)
class Region:
    """`nbytes` of a block, from an aligned `offset`. It may be empty."""

    block: Any  # What `Backend.allocate` returned.
    offset: int
    nbytes: int


class Copy(NamedTuple):
    """Between a device's region and one of `Backend.pin` or `Backend.allocate_mapped`. Neither is empty."""

    source: Region
    target: Region


class Replay(ABC):
    """A lowering bound to memory."""

    @abstractmethod
    def __call__(self) -> None:
        """Queue one run. Allocates nothing on a Vulkan device."""

    def pull(self, value: Value, region: Region, maker: "Replay", origin: Region) -> None:
        """Begin every run by waiting for the latest run of `maker`, and copying what it left in `origin`.

        Only for a maker on a backend that this one `reaches`. The scheduler leaves `origin` alone until the
        maker's backend has waited for this replay or a later one, through `pull` or `Backend.follow`.
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Release what `bind` made, once queued runs have finished."""


class InTurn(Replay):
    """Several replays as one."""

    def __init__(self, replays: Sequence[Replay]) -> None:
        self.replays = replays

    def __call__(self) -> None:
        for replay in self.replays:
            replay()

    def close(self) -> None:
        for replay in self.replays:
            replay.close()


class Backend(ABC):
    """One mention of a device: a worker with its own memory and its own queue.

    Uploads, replays and downloads take effect in the order of the calls, but should return before
    the device has done them: that is how copies and other devices overlap compute. The scheduler
    calls a backend from one thread at a time, though not always the same one. Only the function
    that `download` returns is called from other threads, while the backend is in use.

    A lost device raises `potluck.Error`, and exhausted memory `OutOfMemory`.
    """

    id: str  # Such as "vulkan:0".
    name: str  # The hardware and its driver: the key under which measured rates are cached.
    torch_device = torch.device("cpu")  # Where `upload` wants its tensors, and `download` puts them.
    alignment = 256  # Of every region's offset.
    largest_block = 1 << 62  # The most that one `allocate` can give. No region spans two blocks.
    multiplies_bf16 = False  # Whether its matrix units take bfloat16, so that operands need no scaling.
    reads_host = False  # Whether a weight may lie in `allocate_mapped`, and so spare the device's memory.
    blocking = False  # Whether a replay computes in the calling thread.
    lowers_clock = False  # Whether it slows down unless it is kept busy, so that a timing must wake it.
    joins_copies = False  # Whether one upload or download may span neighbouring regions.
    copies_alongside = False  # Whether the copies of `alongside` leave the device free to compute.
    both_ways = 1.0  # How much more they are known to carry in both directions at once than in one.

    @abstractmethod
    def supports(self, op: Op) -> bool:
        """Whether `lower` takes this operation, with these arguments, shapes and dtypes. Pure and quick.

        A refused operation is decomposed if its parts are supported, and otherwise runs elsewhere.
        """

    @abstractmethod
    def lower(self, split: Split) -> Lowering:
        """Decide how to run a split. Pure: it touches no device memory, and takes linear time."""

    def holds(self, dtype: torch.dtype) -> bool:
        value = Value("", (1,), dtype)
        return self.supports(Op(aten.clone.default, (value,), {}, (replace(value),)))

    def size_of(self, value: Value) -> int:
        """The bytes of the region that holds a split's input or output."""
        return value.nbytes

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A block of device memory, of one byte or more, with any contents. Blocks are few and large."""

    def allocate_mapped(self, nbytes: int) -> Any:
        """A block of host memory that the device can use, with its bytes as `.host`. Training needs this."""
        raise NotImplementedError

    def pin(self, pages: Any) -> Any:
        """Such a block, for copies only, over an array that outlasts it. None if the driver refuses."""
        return None

    def pinned(self, value: Value) -> torch.Tensor | None:
        """An uninitialised tensor that `upload` copies without staging, if there is room for one."""
        return None

    def view(self, region: Region, like: Value | torch.Tensor) -> torch.Tensor:
        """A region as a tensor on `torch_device`. Only a backend that works through torch has this."""
        raise NotImplementedError

    @abstractmethod
    def free(self, block: Any) -> None:
        """Release a block, once queued work has finished. Replays bound to it are closed first."""

    @abstractmethod
    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        """Record a lowering, without running it.

        `regions` holds the split's inputs and outputs, which overlap nothing else in the split.
        `scratch` matches `lowering.temporaries`; those whose steps do not meet may share memory.
        """

    @abstractmethod
    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        """Queue a copy of a tensor on `torch_device`, of any strides, into a region.

        The tensor stays unchanged until the next `synchronize`, or until a later download arrives.
        """

    @abstractmethod
    def download(self, region: Region, value: Value) -> Callable[[], torch.Tensor]:
        """Queue a copy of a region. The function returned waits for it, and gives a new tensor.

        That function is called at most once, from any thread, possibly after many later calls, and
        not at all if the call fails elsewhere. No other call may wait for it to be called.
        """

    def alongside(self, replay: Replay, loads: Iterable[Copy], stores: Sequence[Copy]) -> Callable[[], None]:
        """Queue a run, and copies from and to host memory. They follow earlier work, and precede later work.

        The run and the copies share no memory, so that a backend which `copies_alongside` does all at once.

        `loads` is read once the run is queued, so it may fill its regions then. The function returned waits
        for the copies and for all earlier work. Only a GPU has this.
        """
        raise NotImplementedError

    def reads_spans(self, op: Op) -> bool:
        """Whether a call of torch's attention would be no slower here as `potluck.attention` with spans."""
        return True

    def reaches(self, other: "Backend") -> bool:
        """Whether replays can `pull` from another worker, so that the host never waits for a copy. Pure."""
        return False

    def follow(self, other: "Backend") -> None:
        """Make later work wait for all that is queued on a worker that `reaches` this one."""
        raise NotImplementedError

    def join(self, replays: Sequence[Replay]) -> Replay:
        """One replay that has the effect of running these in turn. Closing it closes them.

        They are bound on workers that share this one's device and reach each other, and make up a whole call.
        A run begins after all that is queued on those workers, and their later work waits for all of it.
        """
        return InTurn(replays)

    def discard(self, region: Region) -> None:  # noqa: B027
        """A hint that nothing will read what the region now holds."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for everything queued."""

    @abstractmethod
    def close(self) -> None:
        """Wait, then release every block and replay, and the device. Closing twice is harmless."""
