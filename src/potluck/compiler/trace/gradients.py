"""Trace a loss and its gradients as one graph."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck.compiler.trace.draws import Draws
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.failures import Wording
from potluck.compiler.trace.recording import gradients_of, recording
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.tape import Tape
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value
from potluck.weights.sources import Sources

Function = Callable[[Any, Any], Sequence[Tensor]]
MakeDraws = Callable[[Tensor, Any], Draws]  # Given the graph's seed, and the batch.

_ELSEWHERE = 'Or train on "cpu" or "cuda:N", which can do without a graph.'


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
        with recording(shapes, tape, effects, self.function, bool(self.parameters)) as (draw_from, counters):
            given = spec.fill(batch)
            draw_from(self.make_draws(seed, given))
            with torch.autocast("cpu", torch.bfloat16, self.autocast, cache_enabled=False):
                results = self.function(self.model, given)
            outputs = [tape.value(torch.stack([result.detach().reshape(()).float() for result in results]))]
            gradients: Sequence[Tensor | None] = ()
            if self.parameters and results[0].requires_grad:
                gradients = gradients_of(results[:1], self.parameters, tape)
            outputs += [tape.value(gradient) for gradient in gradients if gradient is not None]
            changed = {self.weights[id(old)]: new for old, new in effects.changed(tape)}
        if counters:
            warnings.warn(
                f"loss_fn or the model changes {counters[0]} in every call, but a compiled step repeats what "
                "one call did. If the loss depends on that number, make it a buffer of the model.",
                stacklevel=2,
            )
        graph = Graph(inputs, tape.weights, tuple(tape.ops), (*outputs, *changed.values()))
        reached = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
        return graph, Signature(reached, tuple(changed))
