"""The compiled steps of generation for one size of cache, which agree on where weights and caches are."""

import functools
from collections.abc import Sequence

import torch

from potluck.compiler.compile import compiling
from potluck.compiler.generation import StepCompiler, StepShape
from potluck.compiler.planning.layouts import CompiledGraph, Layout
from potluck.compiler.planning.place import Homes
from potluck.compiler.planning.schedule import DoesNotFit
from potluck.errors import Error
from potluck.inference.generation.requests import step_shape
from potluck.ir.graph import Weight
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor, download, upload

Shapes = tuple[StepShape | None, ...]  # One for each replica. None leaves it idle.
Held = dict[tuple[int, Weight], DeviceTensor]

KEPT_SHAPES = 64
_LEAST_CHUNKS = (256, 16)  # Tokens of a prompt that a layout leaves room for, if it can and at worst.


class Steps:
    """`pages` and `rows` are each replica's size of cache, and the requests that it will decode together."""

    def __init__(
        self, compiler: StepCompiler, session: Session, pages: Sequence[int], rows: Sequence[int]
    ) -> None:
        self._compiler, self._session, self.pages = compiler, session, pages
        self._layout: Layout = compiler.compiler.layout
        self._homes: Homes = {}
        self._streamed_chunk = 0  # The tokens for which the layout has room to stream the CPU's weights.
        self._held: Held = {}
        self._changes, self._refreshes = session.changes, session.refreshes
        self._compiled: dict[Shapes, CompiledGraph] = {}  # The least recently used first.
        machine = session.machine
        # A chosen token then stays on the devices, so that the next step is queued before the host knows it.
        self.keeps_tokens = not any(backend.blocking for backend in machine.backends[: machine.asked])
        self.decoding: Shapes = tuple(step_shape([1] * count) if count else None for count in rows)
        if machine.asked > 1:
            self._settle()

    def _settle(self) -> None:
        """Place the weights beside a modest chunk. A large one would push them to slower devices."""
        for chunk in _LEAST_CHUNKS:
            shapes = tuple(
                shape and step_shape([chunk])._replace(picks=shape.picks) for shape in self.decoding
            )
            try:
                schedule = self._arrange(shapes, self._session.homes()).schedule
                self._homes, self._streamed_chunk = schedule.homes(), chunk if schedule.traffic else 0
                break
            except DoesNotFit:
                if chunk == _LEAST_CHUNKS[-1]:
                    raise
        self._layout = self._layout.settled()
        if self.keeps_tokens and not self._agrees(self._arrange(self.decoding, self._homes)):
            self.keeps_tokens, self._layout = False, self._compiler.compiler.layout
            self._settle()

    def _arrange(self, shapes: Shapes, homes: Homes) -> CompiledGraph:
        with compiling():
            graphs = {
                replica: self._compiler.graph(shape, self.pages[replica], self.keeps_tokens)
                for replica, shape in enumerate(shapes)
                if shape
            }
            return self._compiler.compiler.side_by_side(self._layout, graphs, homes)

    def compiled(self, shapes: Shapes) -> CompiledGraph:
        if (compiled := self._compiled.pop(shapes, None)) is None:
            compiled = self._arrange(shapes, self._homes)
            if not self._agrees(compiled):
                raise Error(
                    "This model's cache cannot be laid out alike for prompts and new tokens. Use one device."
                )
        self._compiled[shapes] = compiled
        if len(self._compiled) > KEPT_SHAPES:
            del self._compiled[next(iter(self._compiled))]
        return compiled

    def fastest(self, shapes: Shapes) -> CompiledGraph:
        """As `compiled`, but a chunk that leaves no room to stream does not fit, if a smaller one does."""
        compiled = self.compiled(shapes)
        if self._streamed_chunk and not compiled.schedule.traffic:
            chunks = (shape.rows * shape.row_length for shape in shapes if shape and shape.row_length > 1)
            if max(chunks, default=0) > self._streamed_chunk:
                raise DoesNotFit(compiled.schedule, self._session.machine)
        return compiled

    def _agrees(self, compiled: CompiledGraph) -> bool:
        """Whether it has each cache where the other steps do, and keeps every copy up to date."""
        caches = {weight: devices for weight, devices in compiled.schedule.homes().items() if weight.is_cache}
        settled = not self._homes or all({*own} <= {*self._homes.get(w, ())} for w, own in caches.items())
        return settled and compiled.schedule.writes_every_cache()

    def reserve(self, *compiled: CompiledGraph) -> bool:
        """Make these ready to run. False if what was in the caches has been lost, or is out of date."""
        session = self._session
        session.reserve(*(each.schedule for each in compiled))
        if self._changes == session.changes:
            return True
        intact = self.intact()
        now = self._on_devices(compiled)
        self._held = self._held | now if intact else now
        self._changes, self._refreshes = session.changes, session.refreshes
        return intact

    def intact(self) -> bool:
        memories = self._session.memories
        unmoved = all(memories[d].tensors.get(weight) is tensor for (d, weight), tensor in self._held.items())
        return unmoved and self._refreshes == self._session.refreshes

    def _on_devices(self, compiled: Sequence[CompiledGraph]) -> Held:
        return {
            (device, weight): self._session.memories[device].tensors[weight]
            for each in compiled
            for weight, devices in each.schedule.homes().items()
            for device in devices
        }

    def caches(self) -> dict[tuple[object, ...], DeviceTensor]:
        """By what names each one under any size."""
        return {
            (d, w.source, w.cuts): tensor
            for (d, w), tensor in self._held.items()
            if len(w.shape) == 4 and w.is_cache
        }

    def save(self) -> dict[tuple[object, ...], torch.Tensor]:
        caches = self.caches()
        saved = {
            key: torch.empty(cache.shape, dtype=cache.dtype, device="cpu") for key, cache in caches.items()
        }
        self._session.driving(lambda: download(zip(caches.values(), saved.values(), strict=True)))
        return saved

    def restore(self, saved: dict[tuple[object, ...], torch.Tensor]) -> bool:
        """Put what smaller caches held at the start of these. False if they were laid out otherwise."""
        self.reserve(self.compiled(self.decoding))
        if not (caches := self.caches()).keys() >= saved.keys():
            return False
        for key, old in saved.items():
            grown = torch.nn.functional.pad(old, (0, 0, 0, caches[key].shape[2] - old.shape[2]))
            self._session.driving(functools.partial(upload, [(caches[key], grown)]))
        return True

    def close(self) -> None:
        """Free the caches."""
        self._session.drop({weight for _, weight in self._held if weight.is_cache})
