"""From a module or a function, through `torch.export`, to a graph of static shapes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.simplify import simplify
from potluck.compiler.trace.export import ADVICE, AUTOCAST, ON_VALUES, CaptureError, export, is_symbolic
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.builder import VIEWS, Builder
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value, aten
from potluck.weights.sources import Sources

_SET_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled


@dataclass(frozen=True)
class Capture:
    """The graph's inputs are the arguments' tensors, then `buffers`, which the model changes.

    Its outputs fill `result`, and the rest are the new contents of the inputs numbered in `changed`.
    """

    graph: Graph
    result: TreeSpec
    buffers: tuple[torch.Tensor, ...]
    changed: tuple[int, ...]


def capture(
    model: Callable[..., Any],
    form: TreeSpec,
    tensors: Sequence[torch.Tensor],
    sources: Sources,
    dtype: torch.dtype | None = None,
) -> Capture:
    """Capture `model(*args, **kwargs)` in eval mode, where `args, kwargs = form.fill(tensors)`."""
    program, own, result = export(model, form, tensors, dtype)
    graph, buffers, changed = _translate(program, own, sources)
    graph = decompose(graph, lambda op: op.target in VIEWS or not getattr(op.target, "is_view", False))
    return Capture(simplify(graph), result, buffers, changed)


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
            raise CaptureError(f"The model cannot be captured: it has effects outside its tensors. {ADVICE}")
        value = Value(node.name, tuple(node.meta["val"].shape), node.meta["val"].dtype)
        if spec.kind == InputKind.USER_INPUT:
            inputs[node.name] = value
        elif spec.target in written:
            buffers[spec.target] = value
        else:
            name = str(spec.target)
            if isinstance(own[name], FakeTensor):
                raise CaptureError(f"The model cannot be captured: it keeps a tensor between calls. {ADVICE}")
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
        elif node.target in (AUTOCAST, _SET_GRAD):
            body = 4 if node.target is AUTOCAST else 1
            known[node] = _interpret(args[body], args[body + 1 :], builder)
        elif result is None:
            known[node] = None  # An assertion about shapes, which are fixed now.
        else:
            tensors = tree_leaves(result)
            if not all(isinstance(tensor, torch.Tensor) for tensor in tensors) or is_symbolic(tensors):
                raise CaptureError(f"The model cannot be captured: in {node.target}, {ON_VALUES}. {ADVICE}")
            if node.target is aten.lstm.input:  # As in `export`, the states have the shapes that came in.
                tensors[1:] = args[1]
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            builder.module = next((path[6:] for path in reversed(paths) if path.startswith("model.")), "")
            outputs = builder.call(
                node.target, _plain(args), _plain(kwargs), [(tuple(t.shape), t.dtype) for t in tensors]
            )
            known[node] = outputs[0] if isinstance(result, torch.Tensor) else outputs
    raise AssertionError("An exported graph ends with its output.")


def _plain(nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _plain(item) for key, item in nested.items()}
    return [_plain(item) for item in nested] if isinstance(nested, list | tuple) else nested
