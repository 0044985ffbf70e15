"""The caller's model: a private copy of it, and its modes."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import nn

from potluck import torch_private
from potluck.backends.torch import eager_quantized  # noqa: F401 (registers kernels)
from potluck.devices.sizes import format_size
from potluck.errors import Error, OutOfMemory
from potluck.system.host import available_memory
from potluck.training.randomness import preserved_randomness, reseed
from potluck.weights.mappings import Mappings
from potluck.weights.origins import is_from_file, mark_as_read
from potluck.weights.quantized import QuantizedTensor


def own_model(model: nn.Module | Callable[[], nn.Module], seed: int, *, for_plan: bool = False) -> nn.Module:
    """A model to train, on the CPU: a copy of the module, or what the function builds under `seed`.

    Its frozen weights take no memory of their own unless they are written, on either side. Nor do
    any others `for_plan`.
    """
    if not isinstance(model, nn.Module):
        if not callable(model):
            raise TypeError(f"model must be an nn.Module or a function that builds one, not {model!r}.")
        with preserved_randomness():
            reseed(seed, "model")
            model = model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model's function returned a {type(model).__name__}, not an nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "A TorchScript module cannot be copied for training. Give the module it was made from."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Call the model once on a batch, then train it.")
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to train. Load its weights.")
        if isinstance(parameter, QuantizedTensor) and parameter.requires_grad:
            raise ValueError(
                f"{name} is quantized, so it cannot be trained, but it has requires_grad=True. Freeze it and "
                "train an adapter, as peft.get_peft_model makes, or start from a model that is not quantized."
            )
    if not trainable(model):
        raise ValueError("The model has no parameter with requires_grad=True, so there is nothing to train.")
    if not for_plan:
        _check_room(model)
    # A function's model is copied too, since the function may hand out modules that the caller keeps.
    owned = copy.deepcopy(model, _host_copies(model, for_plan)).cpu()
    owned = _in_training_mode(owned)
    for module in _rescaling(owned):
        if module.training:  # It may have been called in eval mode.
            module._rescale_layers()
    return owned


def _check_room(model: nn.Module) -> None:
    needed = sum(p.nbytes for p in trainable(model) if p.layout == torch.strided)
    if needed > (free := available_memory()):
        raise OutOfMemory(
            f"The host cannot hold the copy of the model that is trained: that needs {format_size(needed)} "
            f"of host memory, and {format_size(free)} is free. Close other programs, or train an adapter."
        )


def _rescaling(model: nn.Module) -> list[Any]:
    """transformers' RWKV divides its weights at its first call in eval mode, and notes that in a flag.

    No checkpoint, other worker or captured graph would know of the flag, so the weights are kept undivided.
    """
    return [module for module in model.modules() if "layers_are_rescaled" in vars(module)]


def _in_training_mode(model: nn.Module) -> nn.Module:
    """Parts left in eval mode inside a model in training mode are frozen on purpose, and stay so.

    But `from_pretrained` returns every model in eval mode, so there the mode says nothing. Such a part
    trains if it has trainable weights, or if it is the base of an adapter, which may keep its own outside.
    """
    if not model.training:
        return model.train()
    adapted: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_base_model")]
    bases = [module.get_base_model() for module in adapted]
    for module in model.modules():
        loaded = not module.training and hasattr(type(module), "from_pretrained")
        if loaded and hasattr(module, "config") and (module in bases or trainable(module)):
            module.train()
    return model


def _host_copies(model: nn.Module, lazily: bool) -> dict[int, object]:
    """Copies for deepcopy's memo. It would copy a GPU's weights on the GPU, and refuse computed tensors."""
    copies: dict[int, object] = {}
    mappings = Mappings()
    for parameter in model.parameters():
        if type(parameter) is not nn.Parameter:  # A quantized one's copy shares its blocks.
            continue
        if not parameter.is_cpu:
            twin = nn.Parameter(parameter.detach().cpu(), parameter.requires_grad)
        elif (lazily or not parameter.requires_grad) and parameter.layout == torch.strided:
            twin = nn.Parameter(mappings.private_view(parameter), parameter.requires_grad)
        else:
            continue
        copies[id(parameter)] = twin
        if not parameter.requires_grad and is_from_file(parameter, mappings):
            mark_as_read([twin])
    left: list[Any] = [model]
    seen: set[int] = set()
    while left:  # A model that was called may keep its activations anywhere.
        if id(value := left.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, dict):
            left += value.values()
        elif isinstance(value, list | tuple | deque):
            left += value
        elif not isinstance(value, type | ModuleType):
            left += getattr(value, "__dict__", {}).values()
    return copies


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """`load_state_dict`, also where training has created a buffer or changed its shape.

    Frozen weights may be left out. One that is given as it already is keeps its shared memory.
    """
    frozen, weights = frozen_weights(model), without_same(model, weights)
    for prefix, module in model.named_modules():
        for name, buffer in torch_private.own_buffers(module).items():
            saved = weights.get(f"{prefix}.{name}" if prefix else name)
            if saved is not None and (buffer is None or buffer.shape != saved.shape):
                device = next(model.parameters()).device
                torch_private.own_buffers(module)[name] = saved.to(device, copy=True)
    missing, unknown = model.load_state_dict(torch_private.with_module_versions(weights, model), strict=False)
    if unfit := [*(name for name in missing if name not in frozen), *unknown]:
        raise Error(f"The saved weights are of another model: only one has {', '.join(unfit[:3])}.")


def without_same(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """A `state_dict` without the frozen weights that the model already has."""
    frozen = frozen_weights(model)
    return {name: saved for name, saved in weights.items() if not _same(frozen.get(name), saved)}


def _same(weight: torch.Tensor | None, saved: Any) -> bool:
    if weight is None or isinstance(weight, QuantizedTensor):
        return weight is not None
    with suppress(torch.OutOfMemoryError):  # With no room to compare them, they count as different.
        return weight.layout == torch.strided and weight.equal(saved.to(weight.device))
    return False


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their keys in the `state_dict`, so a tied one is here twice."""
    state = model.state_dict(keep_vars=True)
    return {name: x for name, x in state.items() if isinstance(x, nn.Parameter) and not x.requires_grad}


def host_copy(weights: Mapping[str, Any]) -> dict[str, Any]:
    """A `state_dict` that further training leaves alone. Tied weights stay one tensor."""
    copies: dict[object, torch.Tensor] = {}

    def copied(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.layout == torch.strided):
            return copy.deepcopy(value)
        view = value.untyped_storage(), value.storage_offset(), value.shape, value.stride(), value.dtype
        if view not in copies:
            copies[view] = value.detach().to("cpu", copy=True)
        return copies[view]

    return {name: copied(value) for name, value in weights.items()}


def moved_to(model: nn.Module, device: torch.device | str) -> nn.Module:
    """`model.to` replaces even quantized weights that stay, and fails while a trace has views of them."""
    stays = all(tensor.device == torch.device(device) for tensor in (*model.parameters(), *model.buffers()))
    return model if stays else model.to(device)


def way_home(model: nn.Module) -> Callable[[], nn.Module]:
    """For a model that is still on the CPU: a function that brings it back there from a GPU.

    Frozen weights that nothing has written take up their shared memory again, and are not downloaded.
    """
    tables = [torch_private.own_parameters(module) for module in model.modules()]
    kept = [
        (t, name, p.detach())
        for t in tables
        for name, p in t.items()
        if p is not None and not p.requires_grad
    ]

    def bring_home() -> nn.Module:
        moved = [(table, name, table.get(name), home) for table, name, home in kept]
        twins: dict[int, nn.Parameter] = {}  # Tied weights stay tied.
        for table, name, now, home in moved:
            # `Module.cpu` swaps a quantized weight in place, which fails while a traced step has a view.
            if now is not None and (isinstance(now, QuantizedTensor) or not now.is_cpu) and _same(now, home):
                table[name] = twins.setdefault(id(now), nn.Parameter(home, requires_grad=False))
        return moved_to(model, "cpu")

    return bring_home


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each submodule has the mode it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    for module in _rescaling(model):
        module.training = not module.layers_are_rescaled  # Only the dividing reads it.
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # for modules that do more in train() than set the flag
        for module, training in modes:
            module.training = training
