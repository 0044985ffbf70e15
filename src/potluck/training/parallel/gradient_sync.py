"""Gradients to each parameter's owner, and new weights back from it.

Only the owner runs the optimizer on a tensor. That divides the optimizer's state, and it keeps the replicas
bit-identical on devices that round differently.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import nn

from potluck import torch_private
from potluck.distributed.process_group import HOST, ProcessGroup, Transfer
from potluck.training.parallel.buffers import SharedBuffers
from potluck.training.parallel.layout import WorkerLayout, assign_owners, plan_buckets
from potluck.training.replicas.replica import Replica

BUCKET_BYTES = 2 << 20
SMALL_BYTES = 256 << 10  # a model whose gradients, from all other workers, fit in this is sent whole

_UNUSED, _SPARSE, _DENSE, _LATE = 0, 1, 2, 4  # a worker's "mark": what gradient it has for a parameter


@dataclass(slots=True)
class WorkerReport:
    """What each worker tells the others in a step."""

    total: float = 0.0
    count: float = 0.0
    computing: float = 0.0  # seconds
    repeat: float = 0.0  # not 0 if all must repeat the step, as when it ran out of memory
    stop: float = 0.0
    save: float = 0.0
    wrote: float = 0.0  # 1 if its forward passes wrote to a weight
    failed: float = 0.0  # 1 if it met an error, so that all must end the run


_numbers = attrgetter(*(entry.name for entry in fields(WorkerReport)))


class GradientSync:
    """A lone worker's gradient sync, which has nothing to do."""

    whole_norm: Callable[[], float] | None = None  # of the summed gradient, of which a worker holds a part

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters

    def begin(self) -> None:
        """Before a step's first micro-batch."""

    def last_backward(self) -> None:
        """The coming backward pass completes the gradients, so each may leave as soon as it is made."""

    def combine(self, report: WorkerReport) -> list[WorkerReport]:
        """Leave each summed gradient with its owner and none elsewhere. Returns every worker's report."""
        return [report]

    def any_gradient(self) -> bool:
        """Whether any worker brought one to `combine`."""
        return any(parameter.grad is not None for parameter in self._parameters)

    def share_weights(self) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class _Ownership:
    """A worker's model, and which worker of the group owns each of its trainable parameters.

    Where stages have processes of their own, a parameter is only on its `holders`: a rank of each replica.
    """

    model: nn.Module
    parameters: list[nn.Parameter]
    owners: list[int]
    group: ProcessGroup
    holders: Sequence[tuple[int, ...]]


def open_sync(
    replica: Replica,
    owners: list[int],
    group: ProcessGroup,
    overlap: bool,
    holders: Sequence[tuple[int, ...]],
) -> GradientSync:
    if not group.connected:
        return GradientSync(replica.parameters)
    ownership = _Ownership(replica.model, replica.parameters, owners, group, holders)
    if holders and len(holders[0]) == 1:
        return ReportSync(ownership)
    if not holders and group.wire == HOST and _is_small(replica.parameters, group.size):
        return SmallSync(ownership)
    return BucketSync(ownership, overlap, in_place=replica.compiled)


def _is_small(parameters: Sequence[nn.Parameter], workers: int) -> bool:
    uniform = len({parameter.dtype for parameter in parameters}) == 1
    return uniform and sum(parameter.nbytes for parameter in parameters) * (workers - 1) <= SMALL_BYTES


def sync_bytes(parameters: Sequence[nn.Parameter], layout: WorkerLayout, worker: int) -> tuple[int, ...]:
    """For each parameter, the most that the sync takes of a compiled worker's device, or of its CPU stages.

    By gloo the buffers are on the host, and by NCCL on the card.

    >>> weights = [nn.Parameter(torch.empty(size // 4)) for size in (BUCKET_BYTES, 1000)]
    >>> [sync_bytes(weights, WorkerLayout(("cuda:0", other)), 0) for other in ("cuda:1", "cpu")]
    [(0, 1000), (0, 0)]
    """
    workers, sizes = len(layout.devices), [parameter.nbytes for parameter in parameters]
    on_cpu = "cpu" in layout.devices[worker].split("+")
    if not (layout.spread or layout.distinct_gpus) and _is_small(parameters, workers):
        copies = 2 * workers + 2 if on_cpu else int(layout.devices[worker].startswith("cuda"))
        return tuple(size * copies for size in sizes)
    owners = assign_owners([parameter.numel() for parameter in parameters], layout.speeds)
    return tuple(
        size * (size < BUCKET_BYTES and (on_cpu or layout.distinct_gpus))  # Its place in a bucket.
        + size * (workers - 1) * (on_cpu and owner == worker)  # The others' gradients.
        for size, owner in zip(sizes, owners, strict=True)
    )


class _GroupSync(GradientSync):
    """In each step every worker sends one row of bytes to all the others.

    A row holds its report, its marks on parameters and on buffers, and then `payload` bytes for a subclass.
    """

    def __init__(self, ownership: _Ownership, payload: int = 0) -> None:
        parameters, group = ownership.parameters, ownership.group
        super().__init__(parameters)
        self._owners, self._group = ownership.owners, group
        self._buffers = SharedBuffers(ownership.model, group)
        first = 8 * len(fields(WorkerReport))
        middle = first + len(parameters)
        last = middle + len(self._buffers)
        start = _aligned(last)
        table = torch.zeros(group.size, _aligned(start + payload), dtype=torch.uint8, device=HOST)
        self._rows, self._payload = table.unbind(), table[:, start : start + payload]
        self._reports = table.numpy()[:, :first].view(np.float64)
        self._marks, self._buffer_marks = table.numpy()[:, first:middle], table.numpy()[:, middle:last]

    def begin(self) -> None:
        self._buffers.remember()

    def any_gradient(self) -> bool:
        return bool(self._marks.any())

    def _swap_reports(self, report: WorkerReport, marks: Sequence[int]) -> list[WorkerReport]:
        rank = self._group.rank
        self._reports[rank] = _numbers(report)
        self._marks[rank], self._buffer_marks[rank] = marks, self._buffers.marks()
        self._group.fill_rows(self._rows)
        return [WorkerReport(*row) for row in self._reports.tolist()]

    def _hand_over(self, index: int, gradient: torch.Tensor, mark: int) -> None:
        """A parameter that no worker used keeps no gradient, so weight decay and momentum pass it by."""
        parameter = self._parameters[index]
        if mark == _UNUSED or self._owners[index] != self._group.rank:
            parameter.grad = None
        elif mark == _SPARSE:
            parameter.grad = gradient.to(parameter.device).to_sparse(1)
        elif parameter.is_contiguous():
            parameter.grad = gradient.to(parameter.device)
        else:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)


class ReportSync(_GroupSync):
    """For the stages of a lone replica. Each has the whole gradient of its own parameters."""

    def combine(self, report: WorkerReport) -> list[WorkerReport]:
        return self._swap_reports(report, [_UNUSED] * len(self._parameters))

    def share_weights(self) -> None:
        self._buffers.share(self._buffer_marks)


class SmallSync(_GroupSync):
    """For a model so small that latency is the whole cost: one message of gradients, and one of weights."""

    def __init__(self, ownership: _Ownership) -> None:
        parameters, owners, group = ownership.parameters, ownership.owners, ownership.group
        super().__init__(ownership, sum(parameter.nbytes for parameter in parameters))
        self._gradients = self._payload.view(parameters[0].dtype)
        self._sum = self._gradients.new_zeros(self._gradients.shape[1])
        self._outgoing, self._summed = (
            _views(self._gradients[group.rank], parameters),
            _views(self._sum, parameters),
        )
        self._weight_rows = self._gradients.new_zeros(self._gradients.shape).unbind()
        slots = [_views(row, parameters) for row in self._weight_rows]
        self._own = [(i, slots[owner][i]) for i, owner in enumerate(owners) if owner == group.rank]
        self._foreign = [(i, slots[owner][i]) for i, owner in enumerate(owners) if owner != group.rank]
        self.whole_norm = lambda: math.sqrt(_squared_norm([self._sum]))

    @torch.no_grad()
    def combine(self, report: WorkerReport) -> list[WorkerReport]:
        marks = [_copy_gradient(p, slot) for p, slot in zip(self._parameters, self._outgoing, strict=True)]
        reports = self._swap_reports(report, marks)
        torch.sum(self._gradients, dim=0, out=self._sum)
        for index, mark in enumerate(self._marks.max(axis=0).tolist()):
            gradient = self._summed[index]
            # A copy, since the optimizer may keep it past the next sum.
            self._hand_over(
                index, gradient.clone() if self._owners[index] == self._group.rank else gradient, mark
            )
        return reports

    @torch.no_grad()
    def share_weights(self) -> None:
        for index, slot in self._own:
            slot.copy_(self._parameters[index])
        self._group.fill_rows(self._weight_rows)
        for index, slot in self._foreign:
            self._parameters[index].copy_(slot)
        self._buffers.share(self._buffer_marks)


@dataclass
class _Bucket:
    indices: list[int]
    parameters: list[nn.Parameter]
    owner: int
    holders: tuple[int, ...]  # none if all ranks are
    missing: set[int] = field(default_factory=set)  # gradients that this backward pass has yet to make


class BucketSync(_GroupSync):
    """Gradients leave in buckets during the backward pass, in one fixed order that all workers keep to.

    A compiled replica has memory of its own for each gradient. With `in_place`, sums and weights arrive
    in the replica's memory, so that the sync takes no more of a device than `sync_bytes` says.
    """

    def __init__(self, ownership: _Ownership, overlap: bool, in_place: bool) -> None:
        super().__init__(ownership)
        self._in_place = in_place
        self._rooms: dict[int, torch.Tensor] = {}  # The replica's memory for each gradient, as last seen.
        parameters, owners = ownership.parameters, ownership.owners
        holders = ownership.holders or [()] * len(parameters)
        kinds = list(zip(owners, holders, [parameter.dtype for parameter in parameters], strict=True))
        self._buckets = [
            _Bucket(
                indices, [parameters[index] for index in indices], owners[indices[0]], holders[indices[0]]
            )
            for indices in plan_buckets([parameter.nbytes for parameter in parameters], kinds, BUCKET_BYTES)
            if not ownership.holders or ownership.group.rank in holders[indices[0]]
        ]
        self._armed = False
        self._sent: list[tuple[torch.Tensor, Transfer]] = []  # a bucket's gradients, and their collective
        self._own_marks = [_UNUSED] * len(parameters)
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(partial(self._on_gradient, bucket, index))
            for bucket in self._buckets
            for index in bucket.indices
            if overlap
        ]
        self.whole_norm = self._gather_norm

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def last_backward(self) -> None:
        self._armed = True
        for bucket in self._buckets:
            bucket.missing = set(bucket.indices)

    def _on_gradient(self, bucket: _Bucket, index: int, parameter: torch.Tensor) -> None:
        if self._armed:
            bucket.missing.discard(index)
            while len(self._sent) < len(self._buckets) and not self._buckets[len(self._sent)].missing:
                self._send(self._buckets[len(self._sent)])

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        for index, parameter in zip(bucket.indices, bucket.parameters, strict=True):
            if self._in_place and parameter.grad is not None and not parameter.grad.is_sparse:
                self._rooms[index] = parameter.grad
        gradient, mark = bucket.parameters[0].grad, _DENSE
        if gradient is None and bucket.indices[0] in self._rooms:
            gradient, mark = self._rooms[bucket.indices[0]].zero_(), _UNUSED
        # Autograd may hand over a view of a tensor that the rest of the backward pass still reads.
        if (
            gradient is not None
            and self._travels_as_is(bucket, gradient)
            and (self._in_place or not torch_private.shares_storage(gradient))
        ):
            flat, marks = gradient.view(-1), [mark]
        else:
            flat = self._staging(bucket)
            marks = list(map(_copy_gradient, bucket.parameters, _views(flat, bucket.parameters)))
        self._sent.append((flat, self._group.reduce(flat, bucket.owner, bucket.holders)))
        for index, mark in zip(bucket.indices, marks, strict=True):
            self._own_marks[index], self._parameters[index].grad = mark, None

    def _flush(self) -> None:
        self._armed = False
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)

    def _sums(self) -> list[torch.Tensor]:
        sent, self._sent = self._sent, []
        self._group.wait(work for _, work in sent)
        return [flat for flat, _ in sent]

    @torch.no_grad()
    def combine(self, report: WorkerReport) -> list[WorkerReport]:
        self._flush()
        # Reentrant checkpointing can add to a gradient after it has left. That follows in a second round.
        late = [_LATE * (parameter.grad is not None) for parameter in self._parameters]
        reports = self._swap_reports(report, [a | b for a, b in zip(self._own_marks, late, strict=True)])
        sums, marks = self._sums(), self._marks.max(axis=0).tolist()
        if max(marks) >= _LATE:
            self.close()  # Without the hooks, later steps send only when the pass has ended.
            rooms, self._rooms = self._rooms, {}  # They hold the first round's sums.
            self._flush()
            self._rooms = rooms
            sums = [first.add_(second) for first, second in zip(sums, self._sums(), strict=True)]
        for bucket, flat in zip(self._buckets, sums, strict=True):
            if bucket.owner == self._group.rank:
                for index, gradient in zip(bucket.indices, self._arrived(bucket, flat), strict=True):
                    room = self._rooms.get(index, gradient)
                    same = room.data_ptr() == gradient.data_ptr()
                    self._hand_over(index, room if same else room.copy_(gradient), marks[index])
        # A Vulkan worker's gradients on the host are new in each step.
        self._rooms = {index: room for index, room in self._rooms.items() if not room.is_cpu}
        return reports

    def _arrived(self, bucket: _Bucket, flat: torch.Tensor) -> list[torch.Tensor]:
        return _views(flat if self._in_place else flat.to(bucket.parameters[0].device), bucket.parameters)

    def _gather_norm(self) -> float:
        own = _squared_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        return math.sqrt(sum(row[0] for row in self._group.gather([own])))

    @torch.no_grad()
    def share_weights(self) -> None:
        works, arriving = [], []
        for bucket in self._buckets:
            if self._travels_as_is(bucket, bucket.parameters[0]):
                flat = bucket.parameters[0].detach().view(-1)
                if bucket.owner != self._group.rank:
                    # Receiving does not count as a write, and a compiled replica uploads only after one.
                    torch.autograd.graph.increment_version(flat)
            else:
                flat = self._staging(bucket)
                if bucket.owner == self._group.rank:
                    torch_private.foreach_copy_(_views(flat, bucket.parameters), list(bucket.parameters))
                else:
                    arriving.append((bucket, flat))
            works.append(self._group.broadcast(flat, bucket.owner, bucket.holders))
        self._group.wait(works)
        for bucket, flat in arriving:
            torch_private.foreach_copy_(list(bucket.parameters), self._arrived(bucket, flat))
        self._buffers.share(self._buffer_marks)

    def _travels_as_is(self, bucket: _Bucket, tensor: torch.Tensor) -> bool:
        """Whether the tensor is its whole bucket, and can be sent without a copy."""
        alone = len(bucket.indices) == 1
        return alone and tensor.device == self._group.wire and not tensor.is_sparse and tensor.is_contiguous()

    def _staging(self, bucket: _Bucket) -> torch.Tensor:
        first, wire = bucket.parameters[0], self._group.wire
        size = sum(parameter.numel() for parameter in bucket.parameters)
        return torch.empty(size, dtype=first.dtype, device=wire, pin_memory=first.device != wire)


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


def _views(flat: torch.Tensor, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view(parameter.shape) for part, parameter in zip(parts, parameters, strict=True)]


def _copy_gradient(parameter: nn.Parameter, slot: torch.Tensor) -> int:
    if parameter.grad is None:
        slot.zero_()
        return _UNUSED
    slot.copy_(parameter.grad.to_dense())
    return _SPARSE if parameter.grad.is_sparse else _DENSE


def _squared_norm(gradients: Sequence[torch.Tensor]) -> float:
    values = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
    norms = [torch.linalg.vector_norm(v, dtype=torch.promote_types(v.dtype, torch.float32)) for v in values]
    norms = [norm.to(norms[0].device) for norm in norms]  # A replica's stages are on several.
    return torch.stack(norms).double().square().sum().item() if norms else 0.0
