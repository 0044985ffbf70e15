"""Keep a model's parameters and buffers and their copies on a device in agreement, with few copies.

The host's tensor is fetched when something uses it, and sent when something may have written to it. A view,
an array or a pointer could do either unseen, so while one is alive the tensor is *lent*: it is fetched after
every change on the device, and sent before every call.
"""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.autograd.device import Device
from potluck.autograd.gradients import Gradient, Gradients
from potluck.autograd.mirror import MOVED, OWN_USERS, Mirror, Mirrored, check_tensor
from potluck.autograd.stages import Stages
from potluck.autograd.steps import Steps
from potluck.autograd.watched import Watched, release, watch
from potluck.devices.sizes import format_size
from potluck.errors import CaptureError, Error
from potluck.ir.graph import DeviceState, Source, Weight
from potluck.runtime.tensors import download, upload_together
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.sources import Sources

_PATIENCE = 2  # Tensors that are fetched one by one. Whoever reads more will read them all.
_COSTLY, _OFTEN = 256 << 10, 8  # Lent tensors of so many bytes, sent so often in a row, bring a warning.


class _Sources(Sources):
    def __init__(self, mirrors: dict[int, Mirror], exact: bool) -> None:
        super().__init__(exact=exact)
        self._mirrors = mirrors

    def of(self, name: str, tensor: Tensor, literal: bool = False) -> Source:
        if isinstance(tensor, Watched) and id(tensor) not in self._mirrors:
            raise CaptureError("The model uses a tensor of another wrapped model. Wrap one that holds both.")
        own = self._mirrors.get(id(tensor))
        return own.source if own else super().of(name, tensor, literal)


class Mirrors:
    """Of the tensors of `roots`. Methods that move numbers are called within `Stages.use`."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.gradients = {device: Gradients(device) for device in stages.devices}
        self.steps = {device: Steps(self, device) for device in stages.devices}
        self.roots: list[nn.Module] = []
        self.weights: dict[int, Weight] = {}  # By the tensor's id, as is the next.
        self.by_id: dict[int, Mirror] = {}
        self.by_weight: dict[Weight, Mirror] = {}
        self.sources = _Sources(self.by_id, exact=True)
        self.revision = 0  # Rises when earlier graphs are out of date.
        self.all_fp32 = True
        self.written: set[Mirror] = set()
        self.lent: set[Mirror] = set()
        self.promising: weakref.WeakSet[Any] = weakref.WeakSet()  # Calls with results that are not made yet.
        self.before_change: Callable[[Mirrors, Collection[Mirror]], None] = lambda *_: None
        self.is_open = True
        self._tensors: list[Tensor] = []  # In the order of `by_id`, as are their versions when last sent.
        self._versions: list[int] = []
        self._names: set[str] = set()
        self._misses = self._wasted = 0

    def adopt(self) -> None:
        """Follow the roots' tensors as they are now: added, replaced, removed, or no longer frozen."""
        self._note_writes()
        named = {id(tensor): (name, tensor) for name, tensor in self._named()}
        gone = {m.source.name: m for key, m in self.by_id.items() if key not in named}
        self._forget(list(gone.values()))
        known = set(self.by_id)
        for key, (name, tensor) in named.items():
            if isinstance(tensor, QuantizedTensor):
                self.weights[key] = Weight(self.sources.of(name, tensor), tuple(tensor.shape), tensor.dtype)
            elif key not in self.by_id:
                self._add(name, tensor, gone.get(name))
        self._count_users([mirror for key, mirror in self.by_id.items() if key not in known])
        self.make_state([m for m in self.by_id.values() if m.is_buffer or m.tensor.requires_grad])
        self._tensors = [mirror.tensor for mirror in self.by_id.values()]
        self._versions = list(map(torch_private.version, self._tensors))
        parameters = [t for _, t in named.values() if isinstance(t, nn.Parameter) and t.is_floating_point()]
        self.all_fp32 = all(parameter.dtype == torch.float32 for parameter in parameters)

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        for root in self.roots:
            for name, tensor in root.named_parameters():
                if not isinstance(tensor, nn.Parameter):
                    raise CaptureError(
                        f"{name} is no nn.Parameter, as under torch.func.functional_call, which a wrapped "
                        "model cannot take. Call potluck.unwrap(model) first."
                    )
                yield name, tensor
            yield from root.named_buffers()

    def _add(self, name: str, tensor: Tensor, earlier: Mirror | None) -> None:
        for device in self.stages.devices:
            check_tensor(name, tensor, device)
        # A buffer that the loop assigns anew keeps its place on the device, and its graphs.
        same = earlier and (earlier.weight.shape, earlier.weight.dtype) == (tensor.shape, tensor.dtype)
        if earlier and same and earlier.is_buffer and not isinstance(tensor, nn.Parameter):
            mirror = earlier
            mirror.tensor = mirror.leaf = mirror.gradient.parameter = mirror.alias.data = tensor
            self.written.add(mirror)
        else:
            mirror = Mirror(self, name, tensor)
        self.by_id[id(tensor)] = self.by_weight[mirror.weight] = mirror
        self.weights[id(tensor)] = mirror.weight
        watch(tensor, mirror, Mirrored)

    def _count_users(self, new: Sequence[Mirror]) -> None:
        """Weights may lie side by side in one storage, as those of a mapped file do."""
        places = {mirror: mirror.alias.untyped_storage() for mirror in new}
        neighbours = Counter(storage.data_ptr() for storage in places.values())
        for mirror, storage in places.items():
            if storage.nbytes() > mirror.alias.nbytes and mirror.tensor.requires_grad:
                mirror.users = OWN_USERS * neighbours[storage.data_ptr()]
            elif storage.nbytes() > mirror.alias.nbytes:  # Quantized weights may be there too.
                mirror.users = torch_private.storage_users(mirror.alias)
            if mirror.is_shared:
                self.lent.add(mirror)

    def make_state(self, mirrors: Iterable[Mirror]) -> None:
        for mirror in mirrors:
            if not (old := mirror.weight).is_cache:
                name = mirror.source.name
                while name in self._names:
                    name += "'"
                self._names.add(name)
                mirror.weight = self.weights[id(mirror.tensor)] = Weight(
                    DeviceState(name), old.shape, old.dtype
                )
                mirror.gradient.name = name
                self.by_weight[mirror.weight] = mirror
                for session in (device.session for device in self.stages.devices):
                    if any(old in memory.tensors for memory in session.memories):
                        session.drop([old])
                        self.revision += 1
                self.revision += any(old.source in device.streamed for device in self.stages.devices)

    def _forget(self, mirrors: Sequence[Mirror]) -> None:
        if not all(mirror.is_buffer for mirror in mirrors):
            self._end_steps()
        self.fetch(mirrors)
        for gradients, own in self.by_device([mirror.gradient for mirror in mirrors]):
            gradients.fetch(own)
        for mirror in mirrors:
            release(mirror.tensor)
            del self.by_id[id(mirror.tensor)], self.weights[id(mirror.tensor)]
            self.written.discard(mirror)
            self.lent.discard(mirror)
            self.revision += not mirror.is_buffer

    def _end_steps(self) -> None:
        for steps in self.steps.values():
            steps.close()

    def by_device(self, gradients: Sequence[Gradient]) -> list[tuple[Gradients, list[Gradient]]]:
        return [(own, [g for g in gradients if g.gradients is own]) for own in self.gradients.values()]

    def repoint(self, mirror: Mirror) -> None:
        """After an assignment to the tensor's `data`, as `model.half()` and `vector_to_parameters` make."""
        tensor, alias = mirror.tensor, mirror.alias
        if not tensor.is_cpu:
            device, tensor.data = tensor.device, alias
            raise Error(MOVED.format(device))
        if (tensor.shape, tensor.dtype) != (alias.shape, alias.dtype):

            def start_again() -> None:
                self._note_writes()
                self._forget([mirror])
                self.revision += 1
                self._tensors = [each.tensor for each in self.by_id.values()]
                self._versions = list(map(torch_private.version, self._tensors))

            self.stages.use(start_again)
            if tensor.is_floating_point():
                # Autograd remembers the shape that a trace saw, until the dtype changes.
                new, other = tensor.data, torch.half if tensor.dtype != torch.half else torch.float
                tensor.data = new.new_empty(0, dtype=other)
                tensor.data = new
        elif (tensor.data_ptr(), tensor.stride()) != (alias.data_ptr(), alias.stride()):
            alias.data, mirror.users = tensor, OWN_USERS
            self.lent.add(mirror)

    def hold(self, device: Device, mirrors: Sequence[Mirror]) -> None:
        """Give state its memory on its home."""
        for is_buffer in (False, True):
            if missing := [each for each in mirrors if each.held is None and each.is_buffer == is_buffer]:
                tensors = device.hold([mirror.weight for mirror in missing], trained=not is_buffer)
                for mirror, held in zip(missing, tensors, strict=True):
                    mirror.device, mirror.held = device, held
                    device.revision += device.memory.on_host.pop(mirror.weight, None) is not None
                try:
                    self._upload(missing)
                except BaseException:
                    self.written.update(missing)
                    raise

    def evict(self, device: Device) -> None:
        """Bring a device's trained weights, gradients and optimizer state to the host for good."""
        warnings.warn(
            f"Trained weights, gradients and optimizer state do not fit in the {format_size(device.limit)} "
            f"of {device.backend.id}, so they are streamed from the host, which is slower.",
            stacklevel=1,
        )
        own = {m for m in self.by_weight.values() if m.held and m.device is device and not m.is_buffer}
        self.steps[device].close()
        self.fetch(own)
        self.gradients[device].evict()
        device.evict()
        for mirror in own:
            mirror.held = None

    def _upload(self, mirrors: Sequence[Mirror]) -> None:
        for device in self.stages.devices:
            pairs = [(m.held, m.alias) for m in mirrors if m.held and m.device is device]
            if not device.backend.blocking:
                upload_together(pairs)
            for held, alias in pairs if device.backend.blocking else ():  # It would keep the tensor itself.
                device.view(held).copy_(alias)

    def before_write(self, mirror: Mirror) -> None:
        with torch_private.without_modes():
            self.stages.use(lambda: self.before_change(self, [mirror]))

    def _note_writes(self) -> None:
        if (versions := list(map(torch_private.version, self._tensors))) != self._versions:
            pairs = zip(self._tensors, versions, self._versions, strict=True)
            self.written.update(self.by_id[id(tensor)] for tensor, new, old in pairs if new != old)
            self._versions = versions

    def send(self, needed: Iterable[Mirror]) -> None:
        """Bring the device's copies of these up to date."""
        self._note_writes()
        if not (self.written or self.lent):
            return
        if not (changed := [m for m in (self.written | self.lent).intersection(needed) if not m.behind]):
            return
        self.before_change(self, changed)
        self._upload(changed)
        torch.autograd.graph.increment_version(
            [mirror.alias for mirror in changed if not mirror.weight.is_cache]
        )
        for device in self.stages.devices:
            device.session.refresh()
        self.written.difference_update(changed)
        self.lent.difference_update([mirror for mirror in changed if not mirror.is_shared])
        lent = (m for m in changed if m in self.lent and m.leaf is m.tensor and not m.is_read_from_host)
        self._complain([mirror for mirror in lent if not self.stages.home(mirror.weight).backend.blocking])

    def _complain(self, lent: Sequence[Mirror]) -> None:
        costly = sum(mirror.weight.nbytes for mirror in lent) > _COSTLY
        self._wasted = self._wasted + costly if self.lent else 0
        if costly and self._wasted == _OFTEN:
            warnings.warn(
                f"Something holds a view of {min(m.source.name for m in lent)}, as a state_dict does, "
                f"so it crosses to its device in every step. Keep a clone in its place.",
                stacklevel=1,
            )

    def changed(self, mirrors: Sequence[Mirror]) -> None:
        """The device has written to these. Nothing was waiting to be sent."""
        self._misses, shared = 0, []
        for mirror in mirrors:
            if not mirror.behind:
                mirror.behind = True
                if mirror.is_shared:
                    shared.append(mirror)
                    continue
                mirror.hide()
                if mirror.weight.dtype.is_floating_point:
                    mirror.alias.data.fill_(torch.nan)  # For whoever has kept its address.
        torch.autograd.graph.increment_version([mirror.tensor for mirror in mirrors])
        self._versions = list(map(torch_private.version, self._tensors))
        self.fetch(shared)
        self.lent.update(shared)

    def fetch(self, mirrors: Iterable[Mirror], ahead: bool = False) -> None:
        self._misses += ahead
        chosen = self.by_id.values() if ahead and self._misses > _PATIENCE else mirrors
        if behind := [mirror for mirror in chosen if mirror.behind]:

            def work() -> None:
                download((mirror.held, mirror.alias.data) for mirror in behind if mirror.held)
                for mirror in behind:
                    mirror.show()
                    mirror.behind = False

            with torch_private.without_modes():  # A trace of the model may be what reads them.
                self.stages.use(work)

    def close(self) -> None:
        def bring_home() -> None:
            self.before_change(self, ())
            self._end_steps()
            self._forget(list(self.by_id.values()))

        self.stages.use(bring_home)
        self.is_open, self.roots, self._tensors, self._versions = False, [], [], []
        self.by_weight.clear()
        self.stages.close()
