"""What potluck relies on in torch's private API, name by name, and that it relies on it nowhere else."""

import ast
import ctypes
import multiprocessing
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from potluck import torch_private as private

aten = torch.ops.aten
PACKAGE = Path(private.__file__).parent


def python(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_version_counts_writes_in_place_through_any_view():
    tensor = torch.ones(2)
    before = private.version(tensor)
    assert (tensor + 1).sum() == 4 and private.version(tensor) == before
    tensor[:1].add_(1)
    assert private.version(tensor) == before + 1


def test_a_wrapper_has_a_shape_and_its_operations_reach_its_own_dispatch():
    class Wrapper(torch.Tensor):
        __torch_function__ = private.no_torch_function
        __torch_dispatch__ = classmethod(lambda _, func, *__: torch.tensor(func is aten.neg.default))

    wrapper = private.wrapper_subclass(Wrapper, (2, 3), strides=(1, 2), dtype=torch.half, device="cpu")
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.half)
    assert type(-wrapper) is torch.Tensor and -wrapper


def test_a_copy_on_write_has_the_same_address_until_it_is_written():
    original = torch.ones(4)
    twin = private.copy_on_write(original)
    assert twin.sum() == 4 and private.storage_address(twin[1:]) == private.storage_address(original)
    twin.data.add_(1)
    assert original.sum() == 4 and private.storage_address(twin) == twin.data_ptr() != original.data_ptr()


def test_a_hook_knows_that_it_is_in_a_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), [private.in_backward_pass()]
    x.register_hook(lambda _: seen.append(private.in_backward_pass()))
    (2 * x).backward()
    assert seen == [False, True]


def test_a_function_can_wait_for_the_end_of_a_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := 2 * x).register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


@pytest.mark.slow
def test_a_tensor_flagged_as_negated_is_seen_where_cpp_copies_it():
    python(
        "import torch; from potluck import torch_private as private; x = torch.ones(1)\n"
        "private.set_negated(x, True); assert x + 0 == -1\n"
        "kept = private.on_negated_copies(lambda target, source: torch.full((1,), 7.0))\n"
        "assert torch.asarray(x, copy=True) == x + 0 == 7"
    )


def test_a_subclass_becomes_a_parameter_by_a_flag():
    own = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {}))
    assert vars(nn.Parameter(own)) == {private.PARAMETER_FLAG: True}


def test_lists_are_copied_and_scaled_in_place():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.bfloat16)]
    private.foreach_copy_(targets, [torch.ones(2), torch.full((1,), 2.0)])
    private.foreach_mul_(targets, 3)
    assert [target.tolist() for target in targets] == [[3, 3], [6]]


def test_the_activations_are_those_of_functional():
    x = torch.linspace(-2, 2, 9)
    assert torch.equal(private.silu(x), nn.functional.silu(x))
    assert torch.equal(private.gelu(x, approximate="tanh"), nn.functional.gelu(x, approximate="tanh"))


def test_an_uncoalesced_tensor_gives_every_value():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert private.sparse_values(tensor).tolist() == [1, 2]


def test_storage_is_shared_while_a_view_lives():
    tensor = torch.ones(4)
    assert not private.shares_storage(tensor)
    view = tensor[:2]
    assert private.shares_storage(tensor) and private.shares_storage(view)
    del view
    assert not private.shares_storage(tensor)


def test_users_of_a_storage_are_counted_and_known_as_aliases():
    tensor = torch.ones(4)
    views = [tensor[:2], tensor.data]
    assert private.storage_users(tensor) == 3 and private.is_alias_of(*views)
    assert not private.is_alias_of(tensor, tensor.clone())


def test_clipping_hands_an_allowed_subclass_over_in_lists_unless_subclasses_are_off():
    seen = []

    class Seen(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            with private.without_subclasses():
                return function(*args, **kwargs or {})

    private.allow_in_foreach(Seen)
    tensors = [torch.ones(4).as_subclass(Seen) for _ in range(4)]
    assert nn.utils.get_total_norm(tensors) == 4 and seen.count(private.foreach_norm) == 1
    private.foreach_zero_(tensors)
    assert not tensors[0].any()


def test_hooks_are_found_on_tensors_and_modules():
    layer = nn.Linear(1, 1)
    assert not any(private.gradient_hooks(layer.weight)) and not private.module_hooks(layer)
    layer.weight.register_hook(abs), layer.weight.register_post_accumulate_grad_hook(id)
    assert [list(hooks.values()) for hooks in private.gradient_hooks(layer.weight)] == [[abs], [id]]
    layer.register_forward_hook(min), layer.register_full_backward_hook(max)
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert private.module_hooks(layer) == [print, min, max]
    assert all(hasattr(layer.weight, name) for name in private.TENSOR_NOTES)


def test_a_module_keeps_its_attributes_in_tables_and_converts_through_one_method():
    layer, seen = nn.Sequential(nn.BatchNorm1d(1)), []
    found = {name for m in layer.modules() for table in private.MODULE_TABLES for name in vars(m)[table]}
    assert found >= {"0", "weight", "running_mean"}
    vars(layer[0])[private.CONVERT] = lambda function: seen.append(function(torch.ones(1)).dtype)
    layer.half()
    assert seen == [torch.half] and private.tree_map(abs, {"a": (-1,)}) == {"a": (1,)}


def test_hooks_on_saved_tensors_are_set_aside_and_put_back():
    x, packed = torch.ones(1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: x):
        with private.without_saved_tensor_hooks():
            assert x.sin() and not packed
        assert x.sin() and len(packed) == 1


def test_a_backward_pass_says_what_it_wants():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def note(_):
        wanted = [private.is_awaited(node) for node, _ in product.grad_fn.next_functions]
        seen.append((private.accumulates_everywhere(), private.keeps_graph(), wanted))

    (product := a * b).register_hook(note)
    torch.autograd.grad(product, a, retain_graph=True)
    product.backward(inputs=[b], retain_graph=True)
    product.backward()
    assert seen == [(False, True, [True, False]), (False, True, [False, True]), (True, False, [True, True])]
    with private.FakeTensorMode():
        assert private.is_faking()
    assert not private.is_faking()


def test_the_guard_tells_layouts_apart():
    same = private.tensor_guard([torch.ones(2, 2)])
    assert same(torch.zeros(2, 2))
    assert not any(map(same, (torch.ones(2, 3), torch.ones(2, 2).T, torch.ones(2, 2).half())))


def test_an_operation_has_a_name_a_schema_and_kernels():
    assert isinstance(aten.add_.Tensor, private.OpOverload) and not isinstance(aten.add, private.OpOverload)
    assert private.op_name(aten.add_.Tensor) == "add_"
    assert private.schema(aten.add_.Tensor).is_mutable and not private.schema(aten.add.Tensor).is_mutable
    assert private.has_kernel(aten.linear.default, "CompositeImplicitAutograd")
    assert not private.has_kernel(aten.mm.default, "CompositeImplicitAutograd")


def test_batch_norms_and_losses_have_a_base_each():
    assert all(issubclass(kind, private.BatchNorm) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert all(issubclass(kind, private.Loss) for kind in (nn.MSELoss, nn.CrossEntropyLoss))
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm | private.Loss)


def test_a_batch_norm_knows_the_ranks_that_it_takes():
    private.check_input_rank(nn.BatchNorm1d(3), torch.ones(2, 3))
    with pytest.raises(ValueError, match="4D"):
        private.check_input_rank(nn.BatchNorm2d(3), torch.ones(2, 3))


def test_a_modules_tables_hold_empty_slots_and_can_be_written():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("kept", None)
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert private.own_buffers(module)["kept"] is None
    assert private.unsaved_buffers(module) == {"unsaved"}
    private.own_buffers(module)["kept"] = kept = torch.ones(1)
    assert module.kept is kept and set(module.state_dict()) == {"weight", "kept"}


def test_a_copy_has_its_own_tensors_and_shares_the_rest():
    module = nn.BatchNorm1d(1)
    module.child, module.config = nn.BatchNorm1d(1), object()
    twin = private.copy_with_own_tensors(module)
    for tensor in twin.state_dict().values():
        tensor.fill_(7)
    assert twin.config is module.config and twin.child.weight == 7
    assert all(tensor != 7 for tensor in module.state_dict().values())


def test_with_its_versions_a_state_is_not_taken_for_an_old_one():
    norm = nn.BatchNorm1d(1)
    weights = {name: value for name, value in norm.state_dict().items() if name != "num_batches_tracked"}
    norm.load_state_dict(weights)  # The old format had no count, so none is missed.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(private.with_module_versions(weights, norm))


@pytest.mark.slow
def test_the_module_imports_no_more_of_torch_and_can_keep_an_optimizer_from_the_compiler():
    python("""if True:
        import sys, torch
        before = set(sys.modules)
        from potluck import torch_private as private
        assert not [name for name in set(sys.modules) - before if name.startswith(("torch", "sympy"))]
        optimizer = object.__new__(torch.optim.Optimizer)
        optimizer.defaults, optimizer.param_groups = {}, []
        private.without_dynamo(torch.optim.Optimizer.add_param_group)(optimizer, {"params": [torch.ones(1)]})
        assert optimizer.param_groups and private.DYNAMO not in sys.modules
        optimizer.add_param_group({"params": [torch.ones(1)]})
        assert private.DYNAMO in sys.modules
        """)


def test_the_native_library_leads_to_openmp():
    assert (
        hasattr(ctypes.CDLL(private.native_library()), "GOMP_parallel")
        == torch.backends.openmp.is_available()
    )


@pytest.mark.gpu
def test_ending_a_recording_that_never_began_is_a_runtime_error():
    torch.cuda.init()
    with pytest.raises(RuntimeError):
        private.end_allocating_to_pool(0, torch.cuda.graph_pool_handle())


@pytest.mark.gpu
def test_a_busy_gpu_has_not_finished():
    private.keep_gpu_busy(1_000_000_000)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_nccl_takes_its_options():
    options = private.nccl_options(timedelta(seconds=7))
    assert dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options).options._timeout == timedelta(seconds=7)


def test_gloo_takes_its_options():
    options = private.gloo_options({"hostname": "127.0.0.1"}, timedelta(seconds=7), threads=1)
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    assert group.allreduce([torch.ones(1)]).wait()
    assert (group.options._timeout, group.options._threads) == (timedelta(seconds=7), 1)


def test_the_default_store_is_that_of_the_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        private.default_store().set("key", "value")
        assert private.default_store().get("key") == b"value"
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_a_kernel_under_the_spare_key_runs_only_where_that_is_included():
    python("""
import torch
from potluck import torch_private as private

seen, x, op = [], torch.ones(1, 1, 2, 16), torch.ops.aten.neg.default
def kernel(keyset, *args):
    seen.append(private.is_transforming())
    return private.below_spare_key(op, keyset, args, {})
kept = private.register_under_spare_key({op: kernel})
assert x.neg().sum() == -32 and not seen
with private.spare_key_included():
    assert (x + x).neg().sum() == -64 and seen == [False]
    with private.FakeTensorMode() as mode:
        mode.from_tensor(x).neg()
    assert seen[1]
""")


def test_vmap_transforms_and_its_tensors_have_no_storage():
    def inside(x):
        assert private.is_transforming() and not private.has_storage(x)
        return x

    assert private.has_storage(torch.vmap(inside)(torch.ones(2))) and not private.is_transforming()


class Seen(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_linear_whole_below_autograd_and_nothing_while_it_is_set_aside():
    x = torch.ones(2, 2)
    with Seen() as seen, private.below_autograd():
        nn.functional.linear(x, x)
        with private.without_modes():
            x + x
    assert seen.ops == [aten.linear.default]
    assert private.overload_name(aten.add.Tensor) == "Tensor" and private.op_name(print) == ""


def test_the_python_dispatcher_runs_torchs_own_decompositions():
    x = torch.ones(1, 1, 2)
    with private.enable_python_dispatcher(), Seen() as seen:
        nn.functional.interpolate(x, scale_factor=2, mode="linear")
    assert aten.upsample_linear1d.default not in seen.ops and aten.arange.default in seen.ops
    assert torch.allclose(private.decomposition_table[aten.silu.default](x), nn.functional.silu(x))


def test_a_fake_tensor_with_a_symbol_can_be_made_again_and_has_no_values():
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    env = private.shape_env()
    symbol = env.create_symbol(6, private.symbol_source("n"), dynamic_dim=DimDynamic.DYNAMIC)
    with private.FakeTensorMode(shape_env=env) as mode:
        fake = torch.empty(env.create_symintnode(symbol, hint=6), 2).T
        twin = private.FakeTensor(mode, private.meta_tensor(fake), fake.device)
        assert private.expression(twin.shape[1].node) == symbol and twin.stride() == (1, 2) and twin.is_cpu
        assert private.expression((twin.shape[1] // 4).node).func is private.size_functions()["FloorDiv"]
        with pytest.raises(private.READS_VALUES):
            twin.sum().item()


@pytest.mark.slow
def test_the_compiler_looks_again_at_code_that_it_met_under_a_mode():
    class Refusing(private.DispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, *_):
            private.forget_skipped_frames()
            raise NotImplementedError

    branches, operands = (lambda x: x + 1, lambda x: x - 1), (torch.ones(1),)
    truth = torch.tensor(True)
    with pytest.raises(NotImplementedError), Refusing():
        torch.cond(truth, *branches, operands)
    assert torch.cond(truth, *branches, operands) == 2


def test_the_compilers_flags_and_autocast_change_for_a_while():
    with private.compiler_flag("compiling"), private.compiler_flag("exporting"):
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
    assert not (torch.compiler.is_compiling() or torch.compiler.is_exporting())
    with torch.autocast("cpu"), private.without_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_a_write_may_leave_the_version_and_its_gradient_may_replay_views():
    layer = nn.Linear(2, 2, bias=False)
    assert private.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    before = private.version(layer.weight)
    with private.keeping_versions((layer.weight,)), torch.no_grad():
        private.foreach_div_([layer.weight.fill_(6)], 2)
    assert private.version(layer.weight) == before and (layer.weight == 3).all()
    with private.replaying_views(True), Seen() as seen:
        y = layer.weight * 2
        y[0].mul_(2)
        y.sum().backward()
    assert aten.as_strided.default not in seen.ops


def test_torch_knows_named_tuples_as_containers():
    values, _ = private.container_type(pair := torch.ones(2).max(0)).flatten_fn(pair)
    assert len(values) == 2 and private.container_type(object()) is None


def test_leaving_inference_mode_restores_the_grad_mode():
    with private.inference_mode(False):
        torch.set_grad_enabled(False)
    assert torch.is_grad_enabled()
    with torch.inference_mode(), private.inference_mode(False):
        assert not torch.ones(1).is_inference()


def test_torchs_transformers_detect_a_causal_mask_with_one_function():
    detect, mask = getattr(*private.causal_mask_detector), nn.Transformer.generate_square_subsequent_mask(3)
    assert detect(mask, None, 3) and not detect(mask.T, None, 3) and not detect(mask, False, 3)


def test_every_name_has_a_test():
    tree = ast.parse(Path(private.__file__).read_text())
    imported = {
        alias.asname or alias.name for node in tree.body if _is_public_import(node) for alias in node.names
    }
    names = {name for name in vars(private) if not name.startswith("_")} - imported
    assert names - set(re.findall(r"private\.(\w+)", Path(__file__).read_text())) == set()


def _is_public_import(node):
    return isinstance(node, ast.Import | ast.ImportFrom) and not _PRIVATE_PATH.search(ast.unparse(node))


_PRIVATE = re.compile(r"_[A-Za-z]\w*")
_PRIVATE_PATH = re.compile(r"\btorch\b.*[. ]_[A-Za-z]")


def _private_attributes():
    """Those of the kinds of object that potluck handles, and any that torch_private.py uses."""
    tensor = torch.ones(1)
    objects = (tensor, tensor.untyped_storage(), nn.Module(), aten.add.Tensor, torch.optim.Optimizer)
    names = {name for thing in objects for name in dir(thing)}
    names |= set(re.findall(r'[."](_\w+)', Path(private.__file__).read_text()))
    return set(filter(_PRIVATE.fullmatch, names))


def private_uses(source, attributes):
    """Private names reached from an import of torch, and `attributes` that the file does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    imports = [n for n in imports if re.match(r"(from|import) torch\b", ast.unparse(n))]
    roots = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= set(re.findall(r"\bself\.(_\w+)(?=[\w.,:\[\]| ]* = )", source))
    for node in nodes:
        if node in imports:
            found = _PRIVATE_PATH.search(ast.unparse(node))
        elif isinstance(node, ast.Attribute) and _PRIVATE.fullmatch(node.attr):
            path = ast.unparse(node.value).split(".")
            is_operation = "aten" in path[-1:]
            found = not is_operation and (path[0] in roots or node.attr in attributes - own)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "attrgetter")):
            found = any(isinstance(given, ast.Constant) and given.value in attributes for given in node.args)
        else:
            found = isinstance(node, ast.Constant) and re.match(r"torch[\w.]*\._[A-Za-z]", str(node.value))
        if found:
            yield f"{node.lineno}: {ast.unparse(node)}"


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch\ntorch._foreach_add_(a, b)", True),
        ("from torch import nn\nnn.modules.conv._ConvNd", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch.utils import _pytree", True),
        ("tensor._base", True),
        ("self._forward_hooks", True),
        ("getattr(target, '_schema', None)", True),
        ("import_module('torch._inductor')", True),
        ("import torch\ntorch.ops.aten._softmax.default, torch.__version__, row._replace()", False),
        ("self._buffers = []\nother._buffers", False),
    ],
)
def test_the_search_finds_private_uses_and_nothing_else(source, found):
    assert any(private_uses(source, _private_attributes())) == found


def test_no_other_file_uses_torchs_private_api():
    attributes = _private_attributes()
    names = (path.relative_to(PACKAGE).as_posix() for path in sorted(PACKAGE.rglob("*.py")))
    uses = [
        f"{name}:{use}"
        for name in names
        if name != "torch_private.py"
        for use in private_uses((PACKAGE / name).read_text(), attributes)
    ]
    assert not uses, "Move these to torch_private.py:\n" + "\n".join(uses)


def test_a_loaders_dead_worker_is_an_error_only_of_the_next_batch():
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, collate_fn=list, timeout=1)
    before = set(multiprocessing.active_children())
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - before
    private.report_deaths_in_next(batches)
    worker.kill()
    worker.join()
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(batches)
