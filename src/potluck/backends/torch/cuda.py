"""A CUDA or ROCm device, through torch. Each worker has a stream, and splits replay as CUDA graphs."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch

from potluck import torch_private
from potluck.backends.interface import Backend, Copy, InTurn, Lowering, Region, Replay, Split
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.backends.torch.cross_entropy import logits_bytes, sweep_bytes
from potluck.backends.torch.cuda_attention import has_kernel_for, workspace_bytes
from potluck.backends.torch.cuda_graphs import Pool, Recording, give_back, planned_bytes
from potluck.backends.torch.cuda_quantized import scratch_bytes
from potluck.backends.torch.fusion import fuse, has_triton
from potluck.backends.torch.in_place import overwritten
from potluck.backends.torch.memory import is_view, peak_bytes
from potluck.devices.kernels import warm_triton
from potluck.errors import OutOfMemory
from potluck.ir.ops import Op, Value, unrolled

_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot", "einsum", "convolution"}
_MATMULS |= {"conv1d", "conv2d", "conv3d"}
_KERNELS = ["CUDA", "CompositeImplicitAutograd", "CompositeExplicitAutograd"]
_KERNELS += ["CompositeExplicitAutogradNonFunctional"]
_POOLED = 32  # Streams that torch keeps of each priority.
_STAGED = 1 << 20  # Bytes.
_OWN_SEGMENT = 10 << 20  # Smaller tensors share a few of torch's segments.
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every card.
_OWNERS: weakref.WeakValueDictionary[torch.cuda.Stream, "CudaBackend"] = weakref.WeakValueDictionary()
_TAKING = threading.RLock()


class CudaBackend(Backend):
    """It takes a stream on first use, so that planning takes nothing from the device."""

    copies_alongside, both_ways = True, 1.5

    def __init__(self, index: int) -> None:
        warm_triton()
        self.id = f"cuda:{index}"
        self.name = torch.cuda.get_device_name(index)
        self.torch_device = torch.device("cuda", index)
        self._views: dict[Region, torch.Tensor] = {}

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        return _own_stream(self)

    @cached_property
    def lanes(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        """For copies to the host and from it, which go on together while `stream` computes."""
        return _own_stream(self), _own_stream(self)

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.stream)

    def supports(self, op: Op) -> bool:
        if not isinstance(op.target, torch_private.OpOverload):
            return True
        if torch_private.op_name(op.target) in _MATMULS:
            return all(value.dtype.is_floating_point or value.dtype.is_complex for value in op.inputs)
        return any(torch_private.has_kernel(op.target, key) for key in _KERNELS)

    def reads_spans(self, op: Op) -> bool:
        return has_kernel_for(op, self.torch_device)

    def lower(self, split: Split) -> Lowering:
        if (fused := fuse(split)) is not split and not has_triton(self.torch_device):
            fused = split
        steps = sum(not is_view(op) for op in unrolled(fused.ops))
        peak = peak_bytes(
            fused,
            lambda op: workspace_bytes(op, self.torch_device) + scratch_bytes(op) + sweep_bytes(op),
            written_in_place(fused),
            overwritten,
        )
        private = _reserved_bytes(fused, peak) + _download_bytes(split)
        return Lowering(split, steps, (), private, fused)

    def allocate(self, nbytes: int) -> torch.Tensor:
        try:
            with self.stream:
                return torch.zeros(nbytes, dtype=torch.uint8, device=self.torch_device)
        except torch.OutOfMemoryError as error:
            raise self.exhausted() from error

    def allocate_mapped(self, nbytes: int) -> "_HostBlock":
        return _HostBlock(torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True), False)

    def pin(self, pages: Any) -> "_HostBlock | None":
        """torch's own pinned memory comes in powers of two, and is never given back."""
        with torch.cuda.device(self.torch_device):
            if not int(torch.cuda.cudart().cudaHostRegister(pages.ctypes.data, pages.nbytes, _PORTABLE)):
                return _HostBlock(torch.from_numpy(pages), True)
            with contextlib.suppress(RuntimeError):  # The next launch would report that failure as its own.
                torch.ones(1, device=self.torch_device)
        return None

    def exhausted(self) -> OutOfMemory:
        return OutOfMemory(
            f"{self.id} ran out of memory. Give memory= a lower limit for it, or add a device."
        )

    def free(self, block: "torch.Tensor | _HostBlock") -> None:
        self.synchronize()
        if isinstance(block, _HostBlock):
            if block.registered:
                torch.cuda.cudart().cudaHostUnregister(block.bytes.data_ptr())
            return
        self._views = {region: view for region, view in self._views.items() if region.block is not block}
        nbytes = block.nbytes
        block.untyped_storage().resize_(0)
        give_back(nbytes)

    def view(self, region: Region, like: Value | torch.Tensor) -> torch.Tensor:
        view = self._views.get(region)
        if view is None or view.shape != like.shape or view.dtype != like.dtype:
            view = self._views[region] = _tensor_in(region, like)
        return view

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        return _Call(self, lowering, regions)

    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            self.stream.wait_stream(torch.cuda.current_stream(tensor.device))
            if tensor.device == self.torch_device:  # Between cards, copy_ orders both streams itself.
                tensor.record_stream(self.stream)
        elif tensor.nbytes <= _STAGED:
            # The copy runs later, when the tensor may be gone or changed. torch keeps its own pinned memory
            # until then. A larger tensor is waited for.
            tensor = _pinned(tensor).copy_(tensor)
        with self.stream:
            self.view(region, tensor).copy_(tensor, non_blocking=tensor.is_cuda or tensor.nbytes <= _STAGED)

    def download(self, region: Region, value: Value) -> Callable[[], torch.Tensor]:
        try:
            with self.stream:
                tensor = self.view(region, value).clone()
        except torch.OutOfMemoryError as error:
            raise self.exhausted() from error
        done = self.stream.record_event()

        def arrive() -> torch.Tensor:
            reader = torch.cuda.current_stream(self.torch_device)
            reader.wait_event(done)
            tensor.record_stream(reader)
            return tensor

        return arrive

    def alongside(self, replay: Replay, loads: Iterable[Copy], stores: Sequence[Copy]) -> Callable[[], None]:
        events = [earlier := self.stream.record_event()]
        replay()
        for lane, copies in zip(self.lanes, (stores, loads), strict=True):
            if pairs := [(_bytes_in(source), _bytes_in(target)) for source, target in copies]:
                lane.wait_event(earlier)
                try:
                    with lane:
                        for source, target in pairs:
                            target.copy_(source, non_blocking=True)
                finally:
                    events.append(lane.record_event())
                    self.stream.wait_event(events[-1])

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait

    def reaches(self, other: Backend) -> bool:
        return isinstance(other, CudaBackend)

    def follow(self, other: Backend) -> None:
        assert isinstance(other, CudaBackend)
        self.stream.wait_stream(other.stream)

    def join(self, replays: Sequence[Replay]) -> Replay:
        return _Joined(self, cast(Sequence[_Call], replays))

    def synchronize(self) -> None:
        self.stream.synchronize()

    def close(self) -> None:
        if "stream" not in vars(self):
            return
        self.synchronize()
        self._views.clear()
        self.pool.close()
        with _TAKING:
            for stream in [stream for stream, owner in _OWNERS.items() if owner is self]:
                del _OWNERS[stream]


@dataclass(frozen=True, eq=False)
class _HostBlock:
    bytes: torch.Tensor
    registered: bool

    @property
    def host(self) -> Any:
        return self.bytes.numpy()


def _download_bytes(split: Split) -> int:
    return sum(value.nbytes for value in split.outputs if value not in split.staying)


def _reserved_bytes(split: Split, peak: int) -> int:
    """What torch's allocator may hold at the peak, with the gaps that later tensors do not fit."""
    ops = [op for op in unrolled(split.ops) if not is_view(op)]
    largest = max([0, *map(logits_bytes, ops), *(value.nbytes for op in ops for value in op.outputs)])
    if (with_scratch := max([largest, *map(scratch_bytes, ops)])) < _OWN_SEGMENT:
        return peak
    gap = min(with_scratch, max(peak - with_scratch, 0))  # Gaps lie between the other tensors.
    return max(planned_bytes(peak + gap), peak + min(2 * largest, peak // 4))


def _bytes_in(region: Region) -> torch.Tensor:
    whole = region.block.bytes if isinstance(region.block, _HostBlock) else region.block
    return whole[region.offset : region.offset + region.nbytes]


def _tensor_in(region: Region, like: Value | torch.Tensor) -> torch.Tensor:
    return region.block[region.offset : region.offset + like.nbytes].view(like.dtype).view(like.shape)


def _pinned(like: Value | torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)


def _own_stream(backend: CudaBackend) -> torch.cuda.Stream:
    """torch hands out the same few streams in turn, but one that is being recorded must run nothing else."""
    with _TAKING:
        for priority in (0, -1):
            for _ in range(_POOLED):
                stream = torch.cuda.Stream(backend.torch_device, priority)
                if _OWNERS.setdefault(stream, backend) is backend:
                    return stream
    warnings.warn(
        f"{backend.id} has over {2 * _POOLED} workers, so some share a stream, and must not be called from "
        "two threads at once. Close the programs that you no longer need.",
        stacklevel=2,
    )
    return stream


class _Call(Replay):
    """A split on its worker's stream."""

    def __init__(self, backend: CudaBackend, lowering: Lowering, regions: Mapping[Value, Region]) -> None:
        self.backend, split = backend, lowering.code
        into = {
            value: backend.view(regions[output], output).view(value.shape)
            for value, output in written_in_place(split).items()
        }
        self.running_bytes = int(lowering.private_bytes - _download_bytes(lowering.split))
        self.works = any(v.numel for v in split.outputs) or any(op.written for op in lowering.split.ops)
        self._function = compile_split(split, backend.torch_device, into)
        self._regions = [regions[value] for value in (*split.inputs, *split.outputs)]
        self._inputs = [backend.view(regions[value], value) for value in split.inputs]
        self._outputs = [backend.view(regions[value], value) for value in split.outputs]
        self._pulls: list[tuple[torch.cuda.Event, torch.Tensor, torch.Tensor]] = []
        self._done: torch.cuda.Event | None = None  # Recorded after each run, if another worker pulls.
        self._graph = Recording(backend.pool, self._launch, self.running_bytes) if self.works else None

    def pull(self, value: Value, region: Region, maker: Replay, origin: Region) -> None:
        assert isinstance(maker, _Call)
        maker._done = maker._done or torch.cuda.Event()
        self._pulls.append((maker._done, self.backend.view(region, value), maker.backend.view(origin, value)))

    def __call__(self, recorded: bool = True) -> None:
        with (stream := self.backend.stream):
            for made, target, source in self._pulls:
                made.wait(stream)
                target.copy_(source, non_blocking=True)
            if recorded and self._graph:
                self._graph()
            else:
                self._launch()
            if self._done is not None:
                self._done.record(stream)

    def _launch(self) -> None:
        try:
            for target, result in zip(self._outputs, self._function(*self._inputs), strict=True):
                if result.data_ptr() != target.data_ptr():
                    target.copy_(result)
        except torch.OutOfMemoryError as error:
            raise self.backend.exhausted() from error

    def close(self) -> None:
        self.backend.synchronize()
        if self._graph:
            self._graph.close()
        for region in self._regions:
            self.backend._views.pop(region, None)
        self._graph, self._inputs, self._outputs, self._pulls = None, [], [], []


class _Joined(InTurn):
    """The splits of several workers on one card, as the branches of one CUDA graph."""

    def __init__(self, lead: CudaBackend, calls: Sequence[_Call]) -> None:
        super().__init__(calls)
        self._lead, self._calls = lead, calls
        self._others = {call.backend for call in calls} - {lead}
        largest = max(call.running_bytes for call in calls)
        self._graph = Recording(lead.pool, self._launch, largest, [other.pool for other in self._others])

    def __call__(self) -> None:
        for other in self._others:
            self._lead.follow(other)
        with torch.cuda.stream(self._lead.stream):  # A stream's own `with` may not nest.
            self._graph()
        for other in self._others:
            other.follow(self._lead)

    def _launch(self) -> None:
        for other in self._others:
            other.follow(self._lead)
        try:
            for call in self._calls:
                call(recorded=False)
        finally:
            for other in self._others:
                self._lead.follow(other)

    def close(self) -> None:
        self._lead.synchronize()
        self._graph.close()
        super().close()
