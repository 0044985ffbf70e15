"""Every use of torch's private API, so that a new version of torch breaks one file.

Each name here has a test in tests/test_torch_private.py, which also fails on a private use anywhere else.
Only what `import torch` has loaded is imported at the top. What hot loops call is an alias, not a wrapper.
An operation's name, such as `aten._softmax`, is not private API.
"""

import contextlib
import copy
import functools
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._subclasses import fake_tensor as _fake
from torch.utils import _python_dispatch, _pytree

# Tensors

version: Callable[[Tensor], int] = attrgetter("_version")  # counts the writes in place
wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass  # a subclass's tensor, with no memory
no_torch_function: Any = torch._C._disabled_torch_function_impl  # leaves a subclass to `__torch_dispatch__`
copy_on_write = torch._lazy_clone  # a clone that is made when either is written, or asked for its `data_ptr`
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]  # makes no such clone
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_norm, foreach_zero_ = torch._foreach_norm, torch._foreach_zero_
# Whether two tensors have one storage.
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
without_subclasses = torch._C.DisableTorchFunctionSubclass  # Their `__torch_function__` is not called.
silu, gelu = torch._C._nn.silu, torch._C._nn.gelu  # torch.nn.functional's, without its Python


def sparse_values(tensor: Tensor) -> Tensor:
    """The values that a sparse tensor stores, even if it is not coalesced."""
    return tensor._values()


def storage_users(tensor: Tensor) -> int:
    """How many living tensors are views of this one's memory, itself included."""
    storage = tensor.untyped_storage()  # This object is a user too.
    return torch._C._storage_Use_Count(storage._cdata) - 1


def shares_storage(tensor: Tensor) -> bool:
    """Whether another living tensor is a view of the same memory."""
    return storage_users(tensor) > 1


def allow_in_foreach(subclass: type[torch.Tensor]) -> None:
    """Have `clip_grad_norm_` give all tensors of a subclass to one call, as it does plain ones."""
    from torch.utils import _foreach_utils

    _foreach_utils._foreach_supported_types.append(subclass)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C++, that as many other tensors have these types, dtypes, devices, shapes and strides."""
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Autograd

# A tensor's attributes that say nothing of its numbers: its version, then two dicts of hooks, or None.
TENSOR_NOTES = ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")
gradient_hooks: Callable[[Tensor], tuple[Any, Any]] = attrgetter(*TENSOR_NOTES[1:])
# These three are for use inside a backward pass. The first is false for `grad` and for `backward(inputs=)`.
accumulates_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback  # Calls a function at its end.


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Such as those of a checkpoint that the caller is in."""
    engine = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := engine._top_saved_tensors_default_hooks(True):
            engine._pop_saved_tensors_default_hooks()
            stack.callback(engine._push_saved_tensors_default_hooks, *hooks)
        yield


def is_awaited(node: Any) -> bool:
    """Whether the running backward pass wants the gradient of the leaf that this node adds to."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised only for a leaf that `torch.autograd.grad` was asked for.
        return True


# Operations

OpOverload = torch._ops.OpOverload  # the class of `aten.add.Tensor`
overload_name: Callable[[Any], str] = attrgetter("_overloadname")  # "Tensor", for `aten.add.Tensor`
schema: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")


def op_name(op: Any) -> str:
    """Such as "add", for `aten.add.Tensor`. It is empty for what is not one of torch's operations."""
    return getattr(op, "_opname", "")


def has_kernel(op: OpOverload, dispatch_key: str) -> bool:
    """Whether the operation is implemented under a key such as "CUDA" or "CompositeImplicitAutograd"."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)


# A dispatch key that torch keeps for other libraries. It comes before autocast and autograd, and an operation
# stops at it only in a thread that includes it, or in a backward pass that such a thread starts.
_SPARE = "DeferredInit"
_SPARE_KEY: Any = torch._C._parse_dispatch_key(_SPARE)
_BELOW_SPARE = torch._C._dispatch_keyset_full_after(_SPARE_KEY)
spare_key_included = functools.partial(torch._C._IncludeDispatchKeyGuard, _SPARE_KEY)


def register_under_spare_key(kernels: Mapping[Any, Callable[..., Any]]) -> object:
    """Each kernel takes a key set, then its ATen operation's arguments. They last as long as the result."""
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _SPARE)
    # Operations such as `flex_attention` are dispatched in Python, and would not see that fallback.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_SPARE_KEY)
    for higher in torch._ops._higher_order_ops.values():
        higher.fallthrough(_SPARE_KEY)
    for op, kernel in kernels.items():
        own.impl(op, kernel, _SPARE, with_keyset=True)
    return others, own


def below_spare_key(op: OpOverload, keyset: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What torch does for the operation that a kernel was given. Its parts stop at the key again."""
    return op.redispatch(keyset & _BELOW_SPARE, *args, **kwargs)


set_negated = torch._C._set_neg  # Sets a flag, under which every operation first copies the tensor.


def on_negated_copies(replace: Callable[[Tensor, Tensor], Tensor]) -> object:
    """Where either tensor of a `copy_` has that flag, `replace(target, source)` gives the source.

    That holds for copies in C++ too, and for as long as the result lives.
    """
    keys, library = torch._C.DispatchKey, torch.library.Library("aten", "IMPL")
    op, below = torch.ops.aten.copy_.default, torch._C._dispatch_keyset_full_after(keys.Negative)

    def kernel(keyset: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        with without_subclasses():
            with torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False):  # It may trace a model.
                source = replace(target, source)
            return op.redispatch(keyset & below, target, source, non_blocking)

    with warnings.catch_warnings(action="ignore"):  # torch warns that its own kernel, which passes on, goes.
        library.impl(op, kernel, "Negative", with_keyset=True)
    return library


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_faking() -> bool:
    """Whether tensors may be fake, as in any trace."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_transforming() -> bool:
    """Whether tensors may be fake, as under `torch.compile`, or be wrapped by `vmap` and its like."""
    return is_faking() or torch._C._are_functorch_transforms_active()


has_storage = torch._C._has_storage  # A tensor that `vmap` has wrapped has none.

# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of all its kinds
Loss = nn.modules.loss._Loss

# A module's own tensors, with None for an empty slot, and the names of the buffers that it does not save.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # The dicts in which a module finds those attributes.
PARAMETER_FLAG = "_is_param"  # What `nn.Parameter(x)` sets on `x.detach()`, if `x` is of a subclass.
CONVERT = "_apply"  # The method through which `to`, `cuda` and `half` reach every tensor.


def check_input_rank(norm: BatchNorm, input: torch.Tensor) -> None:
    norm._check_input_dim(input)


def module_hooks(module: nn.Module) -> list[Any]:
    """The forward and backward hooks that a call of the module would run, the global ones too."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    tables = (t for kind in kinds for t in (vars(module)[kind], getattr(nn.modules.module, "_global" + kind)))
    return [hook for table in tables for hook in table.values()]


def copy_with_own_tensors(module: nn.Module) -> nn.Module:
    """A copy with its own parameters, buffers and children, which shares every other attribute."""
    twin = copy.copy(module)
    twin._modules = {name: copy.deepcopy(child) for name, child in module._modules.items()}
    twin._parameters, twin._buffers = copy.deepcopy(module._parameters), copy.deepcopy(module._buffers)
    return twin


def with_module_versions(weights: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`weights` as a state dict of today's format. Without its versions, some modules assume an old one."""
    state: Any = OrderedDict(weights)
    state._metadata = getattr(model.state_dict(), "_metadata", None)
    return state


# Tracing

FakeTensor, FakeTensorMode = _fake.FakeTensor, _fake.FakeTensorMode
READS_VALUES = (_fake.DataDependentOutputException, _fake.DynamicOutputShapeException)
DispatchMode: Any = _python_dispatch.TorchDispatchMode
without_modes = _python_dispatch._disable_current_modes
without_autocast = torch._C._DisableAutocast
inference_mode: Any = torch._C._InferenceMode  # In C, so it restores the grad mode even after a Ctrl-C.
causal_mask_detector = torch.nn.modules.transformer, "_detect_is_causal_mask"  # as an owner and a name
below_autograd = torch._C._AutoDispatchBelowAutograd  # Autograd is what takes `linear` and its like apart.
keeping_versions = torch.autograd._unsafe_preserve_version_counter
replaying_views = torch.autograd._force_original_view_tracking  # in the backward pass, not as `as_strided`
expression: Callable[[Any], Any] = attrgetter("_expr")  # of a `SymNode`, as it was made


@contextlib.contextmanager
def compiler_flag(name: str) -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true for "compiling", or `is_exporting()` for "exporting"."""
    before = getattr(torch.compiler, flag := f"_is_{name}_flag")
    setattr(torch.compiler, flag, True)
    try:
        yield
    finally:
        setattr(torch.compiler, flag, before)


def meta_tensor(fake: Any) -> Tensor:
    """What a fake tensor wraps, from which `FakeTensor(mode, meta, device)` makes another like it."""
    with without_modes(), _fake.in_kernel_invocation_manager(fake.fake_mode):
        return fake.detach()


def shape_env() -> Any:
    """A `ShapeEnv` that refuses sizes which depend on values, and does not note where each guard arose.

    For those notes it would import most of torch's compiler, which takes a third of a second.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    env._get_user_frame = lambda: None
    return env


def symbol_source(name: str) -> Any:
    """What `ShapeEnv.create_symbol` wants to be told of a symbol's origin."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def size_functions() -> Mapping[str, Any]:
    """By name, what torch adds to sympy for expressions of sizes, such as `FloorDiv`."""
    from torch.utils._sympy import functions

    return vars(functions)


tree_map = _pytree.tree_map


def container_type(item: Any) -> Any:
    """If torch knows this kind of container, its `flatten_fn` and `unflatten_fn`, and else None."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(item))


# The compiler and threads

DYNAMO = "torch._dynamo"  # It takes seconds to import, and torch's optimizers and transformers import it.


def without_dynamo(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `Optimizer`, less the wrapper that would import the compiler when it is not in use."""
    return method if DYNAMO in sys.modules else getattr(method, "__wrapped__", method)


def forget_skipped_frames() -> None:
    """Let the compiler look again at the running code. What it meets under a mode, it skips for good."""
    if DYNAMO in sys.modules:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__", "").startswith("torch."):
                torch._C._dynamo.eval_frame.reset_code(frame.f_code)


def native_library() -> str:
    """The path of torch's extension module, through which its OpenMP can be found."""
    return torch._C.__file__


# CUDA


def end_allocating_to_pool(device_index: int, pool: Any) -> None:
    """Tell torch's allocator that the recording of a CUDA graph is over, which a failed one omits."""
    torch._C._cuda_endAllocateToPool(device_index, pool)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# Data loaders


def report_deaths_in_next(batches: Any) -> None:
    """A dead worker of this `DataLoader`'s iterator is then an error of `next`, not of any line at all."""
    torch._C._remove_worker_pids(id(batches))
    batches._worker_pids_set = False


# Process groups


def default_store() -> dist.Store:
    """The store of the process group that `init_process_group` made."""
    return dist.distributed_c10d._get_default_store()


def gloo_options(interface: Mapping[str, str], timeout: timedelta, threads: int | None = None) -> Any:
    """For a `ProcessGroupGloo` that listens only on `interface`, such as {"hostname": "127.0.0.1"}."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(**interface)], timeout
    if threads is not None:
        options._threads = threads
    return options


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options
