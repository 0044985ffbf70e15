"""From a module or a function, through `torch.export`, to a graph of static shapes."""

import contextlib
import io
import itertools
import logging
import operator
import re
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from potluck.backends.interface import Value, aten
from potluck.errors import Error
from potluck.graph.builder import VIEWS, Builder
from potluck.graph.decompose import decompose
from potluck.graph.ir import Graph, Weight
from potluck.graph.nested import Form, flatten
from potluck.graph.simplify import simplify
from potluck.graph.sources import Sources

_EXPORTING = threading.RLock()  # torch.export patches torch and the model while it runs.
_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
_ADVICE = 'torch.compile(model, backend="potluck", options={"devices": ...}) runs such code between graphs.'
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_SET_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled


@dataclass(frozen=True)
class Capture:
    """The graph's inputs are the arguments' tensors, then `buffers`, which the model changes.

    Its outputs fill `result`, and the rest are the new contents of the inputs numbered in `changed`.
    """

    graph: Graph
    result: Form
    buffers: tuple[torch.Tensor, ...]
    changed: tuple[int, ...]


class CaptureError(Error):
    """The model's Python cannot be made into one graph."""


def capture(
    model: Callable[..., Any],
    form: Form,
    tensors: Sequence[torch.Tensor],
    sources: Sources,
    dtype: torch.dtype | None = None,
) -> Capture:
    """Capture `model(*args, **kwargs)` in eval mode, where `args, kwargs = form.fill(tensors)`."""
    flat = _Flat(model, form)
    with _EXPORTING, torch.no_grad():
        own: dict[str, Any] = dict(flat.named_parameters(remove_duplicate=False))
        own |= flat.named_buffers(remove_duplicate=False)
        with _standing_in(flat, tensors, dtype) as (examples, originals):
            program = _export(flat, examples)
    own = {name: originals.get(id(tensor), tensor) for name, tensor in program.constants.items()} | own
    graph, buffers, changed = _translate(program, own, sources)
    graph = decompose(graph, lambda op: op.target in VIEWS or not getattr(op.target, "is_view", False))
    return Capture(simplify(graph), flat.results[-1], buffers, changed)


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors, so that export need not know its containers."""

    def __init__(self, model: Callable[..., Any], form: Form) -> None:
        super().__init__()
        owner = getattr(model, "__self__", None)
        self.model = owner if isinstance(owner, torch.nn.Module) else model
        results: list[Form] = []

        def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            args, kwargs = form.fill(tensors)
            outputs, result = flatten(model(*args, **kwargs))
            results.append(result)
            return tuple(outputs)

        self._call, self._results = call, lambda: results  # Export restores attributes that change.

    @property
    def results(self) -> list[Form]:
        return self._results()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(*tensors)


@contextlib.contextmanager
def _standing_in(
    root: torch.nn.Module, tensors: Sequence[torch.Tensor], dtype: torch.dtype | None
) -> Iterator[tuple[list[torch.Tensor], dict[int, torch.Tensor]]]:
    """Put the model in eval mode, with fakes for its tensors that are on the meta device or to be cast."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    home = next((t.device for t in itertools.chain(root.parameters(), root.buffers())), None)

    def fake(tensor: torch.Tensor, device: torch.device, cast: bool) -> torch.Tensor:
        kind = dtype if dtype and cast and tensor.is_floating_point() else tensor.dtype
        with mode:
            return torch.empty(tensor.shape, dtype=kind, device="cpu" if device.type == "meta" else device)

    fakes: dict[int, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}
    undo: list[tuple[Any, str, Any]] = []
    try:
        for module in root.modules():
            undo.append((vars(module), "training", module.training))
            module.training = False
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    if tensor is None:
                        continue
                    # As in transformers, tables that a model computes for itself keep their precision.
                    cast = not (name in module._non_persistent_buffers_set and "inv_freq" in name)
                    if tensor.is_meta or (
                        cast and tensor.is_floating_point() and dtype not in (None, tensor.dtype)
                    ):
                        if id(tensor) not in fakes:
                            stand_in = fake(tensor, tensor.device, cast)
                            if table is module._parameters:
                                stand_in = torch.nn.Parameter(stand_in, requires_grad=False)
                            fakes[id(tensor)], originals[id(stand_in)] = stand_in, tensor
                        undo.append((table, name, tensor))
                        table[name] = fakes[id(tensor)]  # type: ignore[assignment]
        yield [fake(tensor, home or tensor.device, True) for tensor in tensors], originals
    finally:
        for table, name, original in undo:
            table[name] = original


def _export(flat: _Flat, examples: Sequence[torch.Tensor]) -> torch.export.ExportedProgram:
    try:
        with _quietly():
            program = torch.export.export(flat, tuple(examples), strict=False)
            if _writes_or_casts(program.graph_module):
                program = program.run_decompositions({})
    except Exception as error:
        frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, TypeError) and (
            Path(frames[-1][0]).parent == Path(__file__).parent or not _at(frames)
        ):
            raise TypeError(str(error)) from None  # The arguments do not fit, or the result is no container.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
            reason = "what it does next depends on a tensor's values"
        raise CaptureError(
            f"The model cannot be captured{_at(frames)}: {reason.rstrip('.')}. {_ADVICE}"
        ) from error
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """When export fails it logs the failure and prints half a graph, which would bury our message."""
    loggers = [
        logging.getLogger(name)
        for name in (
            "torch._subclasses.fake_tensor",
            "torch.fx.experimental.symbolic_shapes",
            "torch.fx.experimental.recording",
        )
    ]
    states = [logger.disabled for logger in loggers]
    try:
        for logger in loggers:
            logger.disabled = True
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for logger, state in zip(loggers, states, strict=True):
            logger.disabled = state


def _at(frames: Sequence[tuple[str, Any, str | None]]) -> str:
    """The innermost line of the user's own code, or else of a library's."""
    theirs = [frame for frame in frames if not frame[0].startswith(_OURS)]
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    theirs = [frame for frame in theirs if not frame[0].startswith(libraries)] or theirs
    if not theirs:
        return ""
    file, number, line = theirs[-1]
    return f' at File "{file}", line {number}' + (f" ({line.strip()})" if line else "")


def _writes_or_casts(module: GraphModule) -> bool:
    """Whether the graph needs torch's functionalization, which takes longer than the export itself."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            schema = getattr(node.target, "_schema", None)
            if schema is not None and schema.is_mutable and node.target is not aten.detach_.default:
                return True
            if node.target is _AUTOCAST and node.args[2]:
                return True
    return False


def _translate(
    program: torch.export.ExportedProgram, own: dict[str, Any], sources: Sources
) -> tuple[Graph, tuple[torch.Tensor, ...], tuple[int, ...]]:
    builder = Builder()
    signature = program.graph_signature
    written = [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    inputs: dict[Any, Value] = {}
    buffers: dict[Any, Value] = {}
    arguments = []
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind not in (
            InputKind.USER_INPUT,
            InputKind.PARAMETER,
            InputKind.BUFFER,
            InputKind.CONSTANT_TENSOR,
        ):
            raise CaptureError(f"The model cannot be captured: it has effects outside its tensors. {_ADVICE}")
        value = Value(node.name, tuple(node.meta["val"].shape), node.meta["val"].dtype)
        if spec.kind == InputKind.USER_INPUT:
            inputs[node.name] = value
        elif spec.target in written:
            buffers[spec.target] = value
        else:
            name = str(spec.target)
            if isinstance(own[name], FakeTensor):
                raise CaptureError(
                    f"The model cannot be captured: it keeps a tensor between calls. {_ADVICE}"
                )
            source = sources.of(name.removeprefix("model."), own[name], literal="lifted_tensor" in name)
            value = builder.weight(Weight(source, value.shape, value.dtype))
        arguments.append(value)
    results = _interpret(program.graph_module, arguments, builder)
    outputs = results[len(written) :] + results[: len(written)]
    order = [*inputs, *buffers]
    graph = builder.graph([*inputs.values(), *buffers.values()], outputs)
    return graph, tuple(own[name] for name in buffers), tuple(order.index(name) for name in written)


def _interpret(module: GraphModule, arguments: Sequence[Any], builder: Builder) -> list[Value]:
    known: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        result = node.meta.get("val")
        if node.op == "output":
            return list(args[0])
        if node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(module)
        elif node.op == "placeholder":
            continue
        elif node.target is operator.getitem:
            known[node] = args[0][args[1]]
        elif node.target in (_AUTOCAST, _SET_GRAD):
            body = 4 if node.target is _AUTOCAST else 1
            known[node] = _interpret(args[body], args[body + 1 :], builder)
        elif result is None:
            known[node] = None  # An assertion about shapes, which are fixed now.
        else:
            tensors = tree_leaves(result)
            if not all(isinstance(t, torch.Tensor) and all(type(n) is int for n in t.shape) for t in tensors):
                raise CaptureError(
                    f"The model cannot be captured{_at(_frames(node))}: {node.target} gives a number or a "
                    f"shape that depends on a tensor's values. {_ADVICE}"
                )
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            builder.module = next((path[6:] for path in reversed(paths) if path.startswith("model.")), "")
            if node.target is aten.as_strided.default and not _is_dense(node.args[0].meta["val"]):
                raise CaptureError(
                    f"The model cannot be captured{_at(_frames(node))}: it calls as_strided on a view."
                )
            outputs = builder.call(
                node.target, _plain(args), _plain(kwargs), [(tuple(t.shape), t.dtype) for t in tensors]
            )
            known[node] = outputs[0] if isinstance(result, torch.Tensor) else outputs
    raise AssertionError("An exported graph ends with its output.")


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def _plain(nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _plain(item) for key, item in nested.items()}
    return [_plain(item) for item in nested] if isinstance(nested, list | tuple) else nested


def _frames(node: Node) -> list[tuple[str, str, str]]:
    return re.findall(r'File "(.+)", line (\d+), in .*\n(.*)', node.meta.get("stack_trace") or "")
