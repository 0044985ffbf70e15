"""A CUDA or ROCm device, through torch. Each worker has a stream, and splits replay as CUDA graphs."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from potluck.backends.interface import IN_PLACE, Backend, Lowering, Op, Region, Replay, Split, Value
from potluck.backends.torch_code import compile_split, written_in_place
from potluck.backends.torch_memory import is_view, peak_bytes
from potluck.errors import Error

_RECORDING = threading.Lock()  # torch records one CUDA graph at a time in a process.
_LARGE = 16 << 20
_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot", "einsum", "convolution"}
_MATMULS |= {"conv1d", "conv2d", "conv3d"}
_KERNELS = ("CUDA", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
_KERNELS += ("CompositeExplicitAutogradNonFunctional",)


class CudaBackend(Backend):
    def __init__(self, index: int) -> None:
        self.id = f"cuda:{index}"
        self.name = torch.cuda.get_device_name(index)
        self.torch_device = torch.device("cuda", index)
        self.stream = torch.cuda.Stream(self.torch_device)
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._views: dict[Region, torch.Tensor] = {}

    def supports(self, op: Op) -> bool:
        if not isinstance(op.target, torch._ops.OpOverload):
            return True
        if op.target._opname in _MATMULS:
            return all(value.dtype.is_floating_point or value.dtype.is_complex for value in op.inputs)
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.target.name(), key) for key in _KERNELS)

    def lower(self, split: Split) -> Lowering:
        steps = sum(not is_view(op) for op in split.ops)
        downloads = sum(value.nbytes for value in split.outputs)
        return Lowering(split, steps, (), peak_bytes(split, written_in_place(split)) + downloads)

    def allocate(self, nbytes: int) -> torch.Tensor:
        try:
            with self.stream:
                return torch.zeros(nbytes, dtype=torch.uint8, device=self.torch_device)
        except torch.OutOfMemoryError as error:
            raise self.exhausted() from error

    def exhausted(self) -> Error:
        return Error(f"{self.id} ran out of memory. Give memory= a lower limit for it, or add a device.")

    def free(self, block: torch.Tensor) -> None:
        self.synchronize()
        self._views = {region: view for region, view in self._views.items() if region.block is not block}
        block.untyped_storage().resize_(0)

    def view(self, region: Region, like: Value | torch.Tensor) -> torch.Tensor:
        view = self._views.get(region)
        if view is None or view.shape != like.shape or view.dtype != like.dtype:
            piece = region.block[region.offset : region.offset + like.nbytes]
            view = self._views[region] = piece.view(like.dtype).view(like.shape)
        return view

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        return _Graph(self, lowering, regions)

    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            self.stream.wait_stream(torch.cuda.current_stream(tensor.device))
            if tensor.device == self.torch_device:  # Between cards, copy_ orders both streams itself.
                tensor.record_stream(self.stream)
        with self.stream:
            # CUDA reads pinned memory later, when its owner may have changed it.
            self.view(region, tensor).copy_(tensor, non_blocking=tensor.is_cuda or not tensor.is_pinned())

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

    def reaches(self, other: Backend) -> bool:
        return isinstance(other, CudaBackend)

    def follow(self, other: Backend) -> None:
        assert isinstance(other, CudaBackend)
        self.stream.wait_stream(other.stream)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def close(self) -> None:
        self.synchronize()
        for graph in self.graphs:
            graph.reset()
        self.graphs.clear()
        self._views.clear()
        with _RECORDING:
            torch.cuda.empty_cache()


class _Graph(Replay):
    """Recorded at the first run, when the inputs hold real data: a stray index would end the process."""

    def __init__(self, backend: CudaBackend, lowering: Lowering, regions: Mapping[Value, Region]) -> None:
        self._backend, self._large, split = backend, lowering.private_bytes > _LARGE, lowering.split
        into = {
            value: backend.view(regions[output], output).view(value.shape)
            for value, output in written_in_place(split).items()
        }
        self._function = compile_split(split, backend.torch_device, into)
        self._regions = [regions[value] for value in (*split.inputs, *split.outputs)]
        self._inputs = [backend.view(regions[value], value) for value in split.inputs]
        self._outputs = [backend.view(regions[value], value) for value in split.outputs]
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pulls: list[tuple[torch.cuda.Event, torch.Tensor, torch.Tensor]] = []
        self._done: torch.cuda.Event | None = None  # Recorded after each run, if another worker pulls.
        self._recordable = bool(split.outputs and any(value.numel for value in split.outputs)) or any(
            op.target in IN_PLACE for op in split.ops
        )

    def pull(self, value: Value, region: Region, maker: Replay, origin: Region) -> None:
        assert isinstance(maker, _Graph)
        maker._done = maker._done or torch.cuda.Event()
        self._pulls.append(
            (maker._done, self._backend.view(region, value), maker._backend.view(origin, value))
        )

    def __call__(self) -> None:
        with (stream := self._backend.stream):
            for made, target, source in self._pulls:
                made.wait(stream)
                target.copy_(source, non_blocking=True)
            if self._graph is not None:
                self._graph.replay()
            else:
                self._run_and_record()
            if self._done is not None:
                self._done.record(stream)

    def _run_and_record(self) -> None:
        try:
            self._run()
            if self._recordable:
                self._record()
        except torch.OutOfMemoryError as error:
            raise self._backend.exhausted() from error

    def _run(self) -> None:
        for target, result in zip(self._outputs, self._function(*self._inputs), strict=True):
            if result.data_ptr() != target.data_ptr():
                target.copy_(result)

    def _record(self) -> None:
        backend = self._backend
        self._recordable = False
        # An operation that waits for the device cannot be recorded, and trying can spoil the stream.
        graph = torch.cuda.CUDAGraph()
        # A worker's graphs run one at a time and keep nothing, so they can share their memory.
        pool: Any = backend.graphs[0].pool() if backend.graphs else None
        try:
            with _RECORDING:
                if self._large:  # The graph's pool cannot reuse what the first run left in torch's cache.
                    torch.cuda.empty_cache()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    self._run()
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error.__context__ or error).splitlines()[0]
            message = f"A split on {backend.id} cannot be a CUDA graph, and runs more slowly: {reason}"
            warnings.warn(message, stacklevel=2)
            return
        self._graph = graph
        backend.graphs.append(graph)

    def close(self) -> None:
        self._backend.synchronize()
        if self._graph in self._backend.graphs:
            self._backend.graphs.remove(self._graph)
            self._graph.reset()
        for region in self._regions:
            self._backend._views.pop(region, None)
        self._graph, self._inputs, self._outputs, self._pulls = None, [], [], []
