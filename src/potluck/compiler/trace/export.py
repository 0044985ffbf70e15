"""Run `torch.export` on a model as it is, leave the model unchanged, and explain a failure."""

import contextlib
import io
import itertools
import logging
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx import config as fx_config

from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.errors import Error
from potluck.ir.ops import aten

TRACING = threading.RLock()  # torch.export patches torch and the model while it runs.
_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<frozen", "<eval_with_key")
ADVICE = 'torch.compile(model, backend="potluck", options={"devices": ...}) runs such code between graphs.'
ON_VALUES = "a branch, a number or a shape depends on a tensor's values"
AUTOCAST = torch.ops.higher_order.wrap_with_autocast


class CaptureError(Error):
    """The model's Python cannot be made into one graph."""


def export(
    model: Callable[..., Any], form: TreeSpec, tensors: Sequence[torch.Tensor], dtype: torch.dtype | None
) -> tuple[torch.export.ExportedProgram, dict[str, Any], TreeSpec]:
    """A program that writes to nothing, the model's own tensors by its names, and the form of the result."""
    flat = _Flat(model, form)
    with TRACING, torch.no_grad():
        own: dict[str, Any] = dict(flat.named_parameters(remove_duplicate=False))
        own |= flat.named_buffers(remove_duplicate=False)
        with _standing_in(flat, tensors, dtype) as (examples, originals):
            program = _export(flat, examples)
    own = {name: originals.get(id(tensor), tensor) for name, tensor in program.constants.items()} | own
    return program, own, flat.results[-1]


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors, so that export need not know its containers."""

    def __init__(self, model: Callable[..., Any], form: TreeSpec) -> None:
        super().__init__()
        owner = getattr(model, "__self__", None)
        self.model = owner if isinstance(owner, torch.nn.Module) else model
        results: list[TreeSpec] = []

        def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            args, kwargs = form.fill(tensors)
            with _StaticShapes():
                returned = model(*args, **kwargs)
            outputs, result = flatten(returned)
            results.append(result)
            return tuple(outputs)

        self._call, self._results = call, lambda: results  # Export restores attributes that change.

    @property
    def results(self) -> list[TreeSpec]:
        return self._results()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(*tensors)


class _StaticShapes(torch.overrides.TorchFunctionMode):
    """Refuses what export would accept and we cannot run, while the model's line is still on the stack."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.as_strided, torch.Tensor.as_strided) and not _is_dense(args[0]):
            raise NotImplementedError("as_strided depends on how a view lies in memory")
        result = func(*args, **(kwargs or {}))
        if is_symbolic(result):
            raise NotImplementedError(ON_VALUES)
        if func is torch.lstm and isinstance(args[1], list | tuple):  # Torch 2.11 fakes an axis too many.
            return result[0], *map(torch.Tensor.reshape_as, result[1:], args[1])
        return result


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def is_symbolic(result: Any) -> bool:
    if isinstance(result, torch.Tensor):
        result = result.shape
    if isinstance(result, list | tuple):
        return any(map(is_symbolic, result))
    return isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool)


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
        with quietly(), _without_stack_traces():
            program = torch.export.export(flat, tuple(examples), strict=False)
            if _writes_or_casts(program.graph_module):
                program = program.run_decompositions({})
    except Exception as error:
        frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
        ours = [i for i, frame in enumerate(frames) if frame[0] == __file__]
        frames = frames[ours[min(2, len(ours) - 1)] :]  # From `_Flat`'s call of the model on.
        if isinstance(error, TypeError) and (
            Path(frames[-1][0]).parent == Path(__file__).parent or not place_of(frames)
        ):
            raise TypeError(str(error)) from None  # The arguments do not fit, or the result is no container.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        advice = f"Check that the model itself takes these inputs. If it does, {ADVICE}"
        if "DataDependent" in type(error).__name__ or "data-dependent" in reason or reason == ON_VALUES:
            reason, advice = ON_VALUES, ADVICE
        raise CaptureError(
            f"The model cannot be captured{place_of(frames)}: {reason.rstrip('.')}. {advice}"
        ) from error
    return program


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Noting one for each node takes a sixth of the time, and errors here come with their own."""
    before = getattr(fx_config, "do_not_emit_stack_traces", False)
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def quietly() -> Iterator[None]:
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
            warnings.filterwarnings("ignore", r"The tensor attributes? \S*\._flat_weights")  # An RNN's own.
            yield
    finally:
        for logger, state in zip(loggers, states, strict=True):
            logger.disabled = state


def place_of(frames: Sequence[tuple[str, Any, str | None]]) -> str:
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
            if node.target is AUTOCAST and node.args[2]:
                return True
    return False
