"""Trace a loss and its gradients as one graph."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from potluck import torch_private
from potluck.compiler.trace.checkpoints import with_checkpoints_marked
from potluck.compiler.trace.draws import Draws, random_substitutes
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.failures import Wording
from potluck.compiler.trace.patches import rewinding
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.substitutes import SUBSTITUTES
from potluck.compiler.trace.tape import Tape
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value
from potluck.weights.sources import Sources

Function = Callable[[Any, Any], Sequence[Tensor]]
MakeDraws = Callable[[Tensor, Any], Draws]  # Given the graph's seed, and the batch.

_ELSEWHERE = 'Or train on "cpu" or "cuda:N", which capture nothing.'


def shared_draws(seed: Tensor, _: Any) -> Draws:
    return Draws(seed)


class Signature(NamedTuple):
    """The graph's inputs are the batch's tensors, then a seed. Its first output is the function's results."""

    reached: tuple[int, ...]  # The parameters whose gradients are the next outputs.
    changed: tuple[Weight, ...]  # The weights whose new contents are the last.


@dataclass(frozen=True, eq=False)
class Gradients:
    """The scalars that `function(model, batch)` returns, and the first one's gradients for `parameters`."""

    function: Function
    model: nn.Module
    parameters: Sequence[Tensor]
    weights: Mapping[int, Weight]  # Of each of the model's tensors, by its id.
    sources: Sources
    make_draws: MakeDraws = shared_draws
    autocast: bool = False  # To bfloat16.
    wording = Wording(
        "loss_fn",
        "Keep counts as tensors, and use torch.where in the place of a branch or a boolean index. "
        + _ELSEWHERE,
        f"Change that. {_ELSEWHERE}",
    )

    def trace(
        self, shapes: Shapes, spec: TreeSpec, inputs: Sequence[Value], like: Sequence[Tensor]
    ) -> tuple[Graph, Signature]:
        tape, effects = Tape(shapes, self.weights, self.sources), Effects(self.model)
        inputs = (*inputs, Value("seed", (), torch.int64))
        *batch, seed = (tape.input(value, "cpu") for value in inputs)
        with (
            torch.set_grad_enabled(bool(self.parameters)),
            torch_private.replaying_views(True),  # Or writes to views go through as_strided.
            sdpa_kernel(SDPBackend.MATH),
            effects.undone(),
            effects.refused(tape, self.function) as counters,
            shapes.mode,
            tape,
            contextlib.ExitStack() as stack,
        ):
            given = spec.fill(batch)
            stack.enter_context(rewinding(draws := self.make_draws(seed, given)))
            tape.substitutes = SUBSTITUTES | random_substitutes(draws)
            with torch.autocast("cpu", torch.bfloat16, self.autocast, cache_enabled=False):
                results = self.function(self.model, given)
            outputs = [tape.value(torch.stack([result.detach().reshape(()).float() for result in results]))]
            gradients: Sequence[Tensor | None] = ()
            if self.parameters and results[0].requires_grad:
                forward, differentiable = len(tape.ops), tape.differentiable
                gradients = _gradients(results[0], self.parameters, tape)
                if tape.differentiable > differentiable + 1:  # Autograd itself makes only the first 1 so.
                    tape.ops = with_checkpoints_marked(tape.ops[:forward], tape.ops[forward:])
            outputs += [tape.value(gradient) for gradient in gradients if gradient is not None]
            changed = {self.weights[id(old)]: new for old, new in effects.changed(tape)}
        if counters:
            warnings.warn(
                f"loss_fn or the model changes {counters[0]} in every call, but a Vulkan device repeats what "
                "one call did. If the loss depends on that number, make it a buffer of the model.",
                stacklevel=2,
            )
        graph = Graph(inputs, tape.weights, tuple(tape.ops), (*outputs, *changed.values()))
        reached = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
        return graph, Signature(reached, tuple(changed))


def _gradients(loss: Tensor, parameters: Sequence[Tensor], tape: Tape) -> Sequence[Tensor | None]:
    """What `loss.backward()` would put in each parameter's `grad`. No tensor's `grad` changes."""
    if not _has_python_backward(loss):
        return torch.autograd.grad(loss, parameters, allow_unused=True)
    # Such a step may call `backward` itself, for parameters that the loss's own graph does not show.
    # Reentrant checkpointing and reversible layers do.
    before = {t: t.grad for t in (*parameters, *tape.tensors()) if t.requires_grad and t.is_leaf}
    try:
        for leaf in before:
            leaf.grad = None
        loss.backward()
        return [parameter.grad for parameter in parameters]
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient


def _has_python_backward(loss: Tensor) -> bool:
    """Whether the loss was computed through a `torch.autograd.Function`."""
    seen: set[Any] = set()
    nodes: set[Any] = {loss.grad_fn}
    while nodes := nodes - seen - {None}:
        seen |= nodes
        nodes = {earlier for node in nodes for earlier, _ in node.next_functions}
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)
