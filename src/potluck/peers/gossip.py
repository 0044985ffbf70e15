"""One peer's numbers: its weights, its tracker, and the copies and correction on each edge."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from potluck.peers.codecs import Codec, Plain, Quantised
from potluck.peers.layout import Layout, copy_all
from potluck.peers.options import Options
from potluck.peers.rules import mixed, tracked
from potluck.peers.wire import BadMessage


@dataclass(eq=False)
class Copy:
    """A public copy of one peer's x, followed by its y where the algorithm tracks."""

    vector: Tensor | None = None


@dataclass(eq=False)
class Edge:
    """One end of an edge. Forgetting it is the whole repair: the other end drops the opposite correction."""

    weight: float
    start: int  # The first step whose exchange it takes part in.
    due: int  # The step of the next update to arrive.
    inbox: deque[Tensor] = field(default_factory=deque)
    mine: Copy | None = None  # Shared by the edges that began together, which are sent the same bytes.
    theirs: Copy = field(default_factory=Copy)
    correction: Tensor | None = None


class Gossip:
    def __init__(self, parameters: list[nn.Parameter], options: Options) -> None:
        self._parameters, self._options = parameters, options
        self._layout = layout = Layout(parameters)
        parts = 2 if options.rule.tracks else 1
        self.codec: Codec = (
            Plain(layout.runs * parts, layout.dtype, layout.device)
            if options.bits is None
            else Quantised(options.bits, layout.length * parts, layout.dtype, layout.device)
        )
        self._value = torch.zeros(parts * layout.length, dtype=layout.dtype, device=layout.device)
        self._x, self._y = self._value[: layout.length], self._value[layout.length :]
        self._scratch = torch.empty_like(self._x)
        # Made once: for a small model, cutting a vector into views costs more than copying it.
        self._x_parts, self._scratch_parts = layout.views(self._x), layout.views(self._scratch)
        self.restart()

    def restart(self) -> None:
        """Begin again from the parameters as they are now."""
        self._residual: Tensor | None = None  # What a bf16 parameter could not hold of the mixed x.
        self._read_weights()
        self._tracked_steps = 0

    def track(self, edges: Sequence[Edge], scale: float) -> None:
        """Replace each parameter's gradient g by y, for the optimizer to step on."""
        local = [p.grad.to_dense() if p.grad is not None else torch.zeros_like(p) for p in self._parameters]
        copy_all(self._scratch_parts, local)
        gradient = self._scratch if scale == 1 else self._scratch.mul_(scale)
        y = tracked(gradient, (edge.correction for edge in edges if edge.correction is not None))
        self._tracked_steps += 1
        if self._tracked_steps == 1:
            self._y.copy_(y)
        else:  # Over local steps, the mean y is sent.
            self._y.lerp_(y, 1 / self._tracked_steps)
        self._scratch.copy_(y)
        copy_all(local, self._scratch_parts)
        for parameter, part in zip(self._parameters, local, strict=True):
            # A parameter that no peer uses keeps no gradient, and so escapes weight decay as on one device.
            if parameter.grad is not None or part.any():
                parameter.grad = part

    def publish(self, edges: Sequence[Edge]) -> list[Tensor]:
        """This round's payload for each edge. Raises FloatingPointError rather than send a non-finite one."""
        if self._options.adapt_first:
            self._read_weights()
        fresh, payloads = Copy(), {}
        for edge in edges:
            edge.mine = edge.mine or fresh
            if edge.mine not in payloads:
                payloads[edge.mine] = payload = self.codec.encode(self._value, edge.mine.vector)
                try:
                    self.codec.check(payload)
                except BadMessage:
                    raise FloatingPointError from None
                edge.mine.vector = self.codec.apply(payload, edge.mine.vector)
        self._tracked_steps = 0
        return [payloads[edge.mine] for edge in edges if edge.mine]

    def mix(self, edges: Sequence[Edge]) -> None:
        """Take each edge's update, and move x and the edge's correction towards the neighbour."""
        if not self._options.adapt_first:
            self._read_weights()
        x, n = self._x, self._layout.length
        for edge in edges:
            theirs = edge.theirs.vector = self.codec.apply(edge.inbox.popleft(), edge.theirs.vector)
            assert edge.mine and edge.mine.vector is not None
            mine = edge.mine.vector
            x = mixed(x, mine[:n], theirs[:n], edge.weight)
            if self._options.rule.tracks:
                correction = torch.zeros_like(x) if edge.correction is None else edge.correction
                edge.correction = mixed(correction, mine[n:], theirs[n:], edge.weight)
        self._x.copy_(x)
        copy_all(self._parameters, self._x_parts)
        if not self._layout.uniform:
            self._residual = x - self._layout.gather(self._parameters)

    def distance(self, edges: Sequence[Edge]) -> float:
        """The mean Euclidean distance to the neighbours' weights, as last exchanged."""
        n = self._layout.length
        distances = [
            torch.dist(edge.mine.vector[:n], edge.theirs.vector[:n]).item()
            for edge in edges
            if edge.mine and edge.mine.vector is not None and edge.theirs.vector is not None
        ]
        return sum(distances) / len(distances) if distances else 0.0

    def _read_weights(self) -> None:
        """Bring x to where the optimizer has moved the parameters."""
        copy_all(self._x_parts, self._parameters)
        if self._residual is not None:
            self._x += self._residual
