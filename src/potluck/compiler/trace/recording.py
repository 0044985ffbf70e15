"""What every trace of a forward pass with its backward pass needs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from potluck import torch_private
from potluck.compiler.trace.checkpoints import with_checkpoints_marked
from potluck.compiler.trace.draws import Draws, random_substitutes
from potluck.compiler.trace.effects import Effects
from potluck.compiler.trace.patches import rewinding
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.substitutes import SUBSTITUTES
from potluck.compiler.trace.tape import Tape


@contextlib.contextmanager
def recording(
    shapes: Shapes, tape: Tape, effects: Effects, function: object, gradients: bool
) -> Iterator[tuple[Callable[[Draws], None], list[str]]]:
    """Gives a function that sets where random numbers come from, and the list of `Effects.refused`."""
    with (
        torch.set_grad_enabled(gradients),
        torch_private.replaying_views(True),  # Or writes to views go through as_strided.
        sdpa_kernel(SDPBackend.MATH),
        effects.undone(),
        effects.refused(tape, function) as counters,
        shapes.mode,
        tape,
        contextlib.ExitStack() as stack,
    ):

        def draw_from(draws: Draws) -> None:
            stack.enter_context(rewinding(draws))
            tape.substitutes = SUBSTITUTES | random_substitutes(draws)

        yield draw_from, counters


def gradients_of(
    results: Sequence[Tensor], leaves: Sequence[Tensor], tape: Tape, seeds: Sequence[Tensor] | None = None
) -> Sequence[Tensor | None]:
    """What `backward(results, seeds)` would put in each leaf's `grad`. No tensor's `grad` changes."""
    forward, differentiable = len(tape.ops), tape.differentiable
    gradients = _gradients(results, leaves, tape, seeds)
    if tape.differentiable > differentiable + 1:  # Autograd itself makes only the first 1 so.
        tape.ops = with_checkpoints_marked(tape.ops[:forward], tape.ops[forward:])
    return gradients


def _gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], tape: Tape, seeds: Sequence[Tensor] | None
) -> Sequence[Tensor | None]:
    if not _has_python_backward(results):
        return torch.autograd.grad(results, leaves, seeds, allow_unused=True)
    # Such a step may call `backward` itself, for parameters that the loss's own graph does not show.
    # Reentrant checkpointing and reversible layers do.
    before = {t: t.grad for t in (*leaves, *tape.tensors()) if t.requires_grad and t.is_leaf}
    try:
        for leaf in before:
            leaf.grad = None
        torch.autograd.backward(results, seeds)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient


def _has_python_backward(results: Sequence[Tensor]) -> bool:
    """Whether any was computed through a `torch.autograd.Function`."""
    seen: set[Any] = set()
    nodes: set[Any] = {result.grad_fn for result in results}
    while nodes := nodes - seen - {None}:
        seen |= nodes
        nodes = {earlier for node in nodes for earlier, _ in node.next_functions}
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)
