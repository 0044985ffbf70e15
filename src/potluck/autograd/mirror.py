"""One parameter or buffer of a wrapped model, and what using it on the host sets off."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.autograd.device import Device
from potluck.autograd.gradients import Gradient
from potluck.autograd.steps import Steps
from potluck.autograd.watched import KEEPER, Keeper, Watched, keeper_of, placeholder, stand_for
from potluck.errors import CaptureError, Error
from potluck.ir.graph import Source, Weight
from potluck.runtime.tensors import DeviceTensor

if TYPE_CHECKING:
    from potluck.autograd.mirrors import Mirrors

MOVED = (
    "A wrapped model stays a CPU model to its caller, and cannot move to {}. Leave out .to(device), give "
    'transformers use_cpu=True and Lightning accelerator="cpu", or call potluck.unwrap(model) first.'
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_POINTERS = frozenset(
    {
        Tensor.numpy,
        Tensor.__array__,
        Tensor.__dlpack__,
        Tensor.data_ptr,
        Tensor.untyped_storage,
        Tensor.storage,
    }
)
OWN_USERS = 2  # Of a storage: the tensor, and its mirror's `alias`.


class Mirrored(Watched):
    __slots__ = ()

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[KEEPER].alias.stride(*args, **kwargs)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return vars(self)[KEEPER].alias.is_contiguous(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        return vars(self)[KEEPER].gradient.get()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        vars(self)[KEEPER].gradient.set(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def potluck_stepper(self) -> Steps:
        """What `AdamW4bit` hands this parameter to."""
        mirror = vars(self)[KEEPER]
        return mirror.mirrors.steps[mirror.device]


class Mirror(Keeper):
    """A frozen parameter is a `Source`, as in inference. Any other tensor is state on the device."""

    def __init__(self, mirrors: "Mirrors", name: str, tensor: Tensor) -> None:
        self.mirrors, self.tensor, self.alias = mirrors, tensor, tensor.data
        # The alias counts its own versions, so the session sends a source only when we say so.
        self.source = Source(name, self.alias)
        self.weight = Weight(self.source, tuple(tensor.shape), tensor.dtype)
        self.device = mirrors.stages.first  # The one that `held` is on.
        self.held: DeviceTensor | None = None
        self.users = OWN_USERS  # How many users its storage has when nobody else holds a view.
        self.behind = False  # Whether only the device has the current numbers.
        self._blank: Tensor | None = None  # What the tensor lies on meanwhile.
        self._own: Tensor | None = None  # Takes its place among the users of its storage.
        self.gradient = Gradient(mirrors.gradients[self.device], name, tensor, self.alias)
        self.leaf = tensor  # What autograd knows it by. See `graphs.py`.
        self.is_buffer = not isinstance(tensor, nn.Parameter)

    @property
    def is_shared(self) -> bool:
        return torch_private.storage_users(self.alias) > self.users

    @property
    def is_read_from_host(self) -> bool:
        """Whether calls read the host's own tensor, so that a write to it takes effect at once."""
        home = self.mirrors.stages.home(self.weight)
        return not self.held and (self.weight.is_cache or self.source in home.streamed)

    def hide(self) -> None:
        """Put the tensor on a placeholder. This and `show` are for use without subclasses."""
        if self._blank is None:
            self._blank = placeholder(self.weight.shape, self.weight.dtype)
        stand_for(self._blank, self.tensor)
        self._own = self.alias.data
        _SET_DATA(self.tensor, self._blank)  # A trace that is under way would refuse an assignment.

    def show(self) -> None:
        self._own = None
        _SET_DATA(self.tensor, self.alias)

    def bring(self) -> None:
        if self.behind:
            self.mirrors.fetch([self], ahead=True)
        elif self.mirrors.promising and self.is_read_from_host:
            self.mirrors.before_write(self)

    def used(self, function: Any, result: Any) -> None:
        name = getattr(function, "__name__", "")
        if function == _SET_DATA:
            self.mirrors.repoint(self)
        elif self.is_buffer or (name.endswith("_") and not name.endswith("__")):
            self.mirrors.written.add(self)  # Fused optimizers and batch norm write without counting it.
        results = result if isinstance(result, list | tuple) else [result]
        views = (x for x in results if isinstance(x, Tensor) and x is not self.tensor)
        if function in _POINTERS or any(torch_private.is_alias_of(x, self.alias) for x in views):
            self.mirrors.lent.add(self)


def check_tensor(name: str, tensor: Tensor, device: Device) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet. Call the model once before potluck.wrap.")
    if keeper_of(tensor):
        raise Error(f"{name} belongs to another wrapped model too. Wrap one module that holds both.")
    if not tensor.is_cpu:
        raise Error(f"{name} is on {tensor.device}. " + MOVED.format(tensor.device))
    dense = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not (dense and device.backend.holds(tensor.dtype)):
        kind = tensor.dtype if dense else f"{type(tensor).__name__} of {tensor.layout}"
        raise CaptureError(
            f"{name} is a {kind}, which {device.backend.id} cannot hold. Make it a dense tensor of float32, "
            "as model.float() does."
        )
