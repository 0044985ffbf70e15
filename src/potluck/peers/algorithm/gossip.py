"""One peer's side of `rules.py`: its weights x, its tracked gradient y, and what it holds for each edge."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from potluck.peers.algorithm import kernels
from potluck.peers.algorithm.codecs import BLOCK, Codec, Plain, Quantised, slices
from potluck.peers.algorithm.flat import Flattening, copy_all
from potluck.peers.algorithm.rules import pull, tracked
from potluck.peers.protocol.wire import BadMessage
from potluck.peers.site.options import Options


@dataclass(eq=False)
class Copy:
    """One peer's x, then any y, as both ends of an edge know them: the sum of what was sent so far."""

    vector: Tensor | None = None


@dataclass(eq=False)
class Edge:
    """One end of an edge. If it fails, both ends drop it, and their opposite corrections cancel."""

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
        self._flat = flat = Flattening(parameters)
        # Quantised, y begins a block. In a block with one scale for both, large gradients would shake the
        # weights, which would enlarge the gradients, at any learning rate.
        self._y_start = flat.length + (-flat.length % BLOCK if options.bits else 0)
        length = self._y_start + flat.length if options.tracks else flat.length
        self.codec: Codec = (
            Plain(flat.runs * (2 if options.tracks else 1), flat.dtype, flat.device)
            if options.bits is None
            else Quantised(options.bits, length, flat.dtype, flat.device)
        )
        self._value = torch.zeros(length, dtype=flat.dtype, device=flat.device)
        self._x, self._y = self._value[: flat.length], self._value[self._y_start :]
        # The latest step's y. With local steps `_y` holds their mean, which is sent, so this is separate.
        self._latest = self._y if options.local_steps == 1 else torch.empty_like(self._y)
        # Made once: for a small model, cutting a vector into views costs more than copying it.
        self._x_parts = flat.views(self._x)
        self._latest_parts = flat.views(self._latest) if options.tracks else []
        self._slices = slices(flat.length, flat.device)
        self.restart()

    def restart(self) -> None:
        """Begin again from the parameters as they are now."""
        self._residual: Tensor | None = None  # What rounding x to 16-bit parameters has lost.
        self._read_weights()
        self._tracked_steps = 0

    def track(self, edges: Sequence[Edge], scale: float) -> None:
        """Replace each parameter's gradient g by y, for the optimizer to step on."""
        local = [p.grad.to_dense() if p.grad is not None else torch.zeros_like(p) for p in self._parameters]
        copy_all(self._latest_parts, local)
        corrections = [edge.correction for edge in edges if edge.correction is not None]
        for where in self._slices:
            gradient = self._latest[where]
            gradient.copy_(
                tracked(gradient if scale == 1 else gradient * scale, (c[where] for c in corrections))
            )
        self._tracked_steps += 1
        if self._latest is not self._y:
            self._y.lerp_(self._latest, 1 / self._tracked_steps)
        copy_all(local, self._latest_parts)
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
                payloads[edge.mine], edge.mine.vector = self.codec.publish(self._value, edge.mine.vector)
                try:
                    self.codec.check(payloads[edge.mine])
                except BadMessage:
                    raise FloatingPointError from None
        self._tracked_steps = 0
        return [payloads[edge.mine] for edge in edges if edge.mine]

    def mix(self, edges: Sequence[Edge]) -> None:
        """Take each edge's update, and move x and the edge's correction towards the neighbour."""
        if not self._options.adapt_first:
            self._read_weights()
        for edge in edges:
            theirs = edge.theirs.vector = self.codec.apply(edge.inbox.popleft(), edge.theirs.vector)
            assert edge.mine and edge.mine.vector is not None
            self._add_pull(self._x, edge.mine.vector, theirs, 0, edge.weight)
            if self._options.tracks:
                if edge.correction is None:
                    edge.correction = torch.zeros_like(self._y)
                self._add_pull(edge.correction, edge.mine.vector, theirs, self._y_start, edge.weight)
        copy_all(self._parameters, self._x_parts)
        if not self._flat.uniform:
            self._residual = self._flat.gather(self._parameters).neg_().add_(self._x)

    def distance(self, edges: Sequence[Edge]) -> float:
        """The mean Euclidean distance to the neighbours' weights, as last exchanged."""
        n = self._flat.length
        distances = [
            torch.dist(edge.mine.vector[:n], edge.theirs.vector[:n]).item()
            for edge in edges
            if edge.mine and edge.mine.vector is not None and edge.theirs.vector is not None
        ]
        return sum(distances) / len(distances) if distances else 0.0

    def _add_pull(self, target: Tensor, mine: Tensor, theirs: Tensor, first: int, weight: float) -> None:
        """Add the pull between the copies' x, or their y, which begins at element `first`."""
        if kernels.serve(self._flat.dtype, self._flat.device):
            return kernels.add_pull(target, mine, theirs, first, weight)
        for where in self._slices:
            target[where].add_(pull(mine[first:][where], theirs[first:][where], weight))

    def _read_weights(self) -> None:
        """Bring x to where the optimizer has moved the parameters."""
        copy_all(self._x_parts, self._parameters)
        if self._residual is not None:
            self._x += self._residual
