"""Find out where the samples lie in each draw, by running the loss on two small batches.

They are the stream's first samples, as [a, b] and as [a, a, b]. Both are padded alike, so only an axis that
holds the samples grows, and by half. Every worker tries the same, and so finds the same, whatever its share.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from potluck.compiler.trace.draws import BatchAxis, Draws, random_substitutes
from potluck.training.draws.eager import Interceptor, scores_size
from potluck.training.draws.sites import MicroBatch, Site, Sites, Tie, site_here
from potluck.training.parallel.trial import Trial, few_tokens
from potluck.training.randomness import preserved_randomness

_ALIKE = 0.02  # The relative difference that rounding in 16 bits may put between a sample and its copy.


def survey(sites: Sites, model: nn.Module, run: Callable[[Any], object], piece: MicroBatch) -> None:
    """Give every new site its ties. `run` calls the loss on a batch, as it was called on `piece`."""
    device = next(model.parameters()).device
    for shorten in (few_tokens, lambda batch: batch):
        # A loss that fails on these batches leaves its draws untied, which a divided run reports.
        with suppress(Exception), preserved_randomness(device):
            earlier: dict[Site, list[Sequence[int]]] = {}
            for places in ([0, 1], [0, 0, 1]):
                batch = shorten(piece.stream.batch(places))
                with Trial(model).undone():
                    observer = _Observer(piece, earlier, piece.reseed(device))
                    with observer:
                        run(batch)
                earlier = observer.sizes
            sites.ties = {**observer.ties, **sites.ties}
        if sites.new <= sites.ties.keys():
            break
    sites.give_up_on_new()


class _Observer(Interceptor):
    """Notes each draw, and adds no noise that would tell a sample from its copy.

    A draw is one number throughout: the first of those it would have if it were shared. So a branch on a
    shared number, as in LayerDrop, goes as it did in the step.
    """

    def __init__(self, piece: MicroBatch, earlier: dict[Site, list[Sequence[int]]], first_seed: int) -> None:
        super().__init__(first_seed)
        self.substitutes = random_substitutes(self)
        self.sizes: dict[Site, list[Sequence[int]]] = defaultdict(list)
        self.ties: dict[Site, list[Tie]] = defaultdict(list)
        self._earlier, self._shared = earlier, Draws(torch.tensor(piece.step_seed(), device="cpu"))
        self._runs: dict[int, int] = {}  # by the length of the batch's axis

    def uniform(self, size: Sequence[int], device: Any = None) -> Tensor:
        self._shared.count = self._note(size, None)
        return torch.full(size, self._shared.uniform(()).item(), dtype=torch.float32, device=device)

    def dropout(self, x: Tensor, p: float) -> Tensor:
        self._note(x.shape, x)
        return x.clone()

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *rest: Any, **options: Any
    ) -> Any:
        self._note(scores_size(query, key), query)
        return torch.ops.aten.scaled_dot_product_attention(query, key, value, mask, 0.0, *rest, **options)

    def _note(self, size: Sequence[int], values: Tensor | None) -> int:
        site = site_here(len(size))
        before, visit = self._earlier.get(site, []), len(self.sizes[site])
        self.sizes[site].append(size)
        self.ties[site].append(self._tie(before[visit], size, values) if visit < len(before) else "untied")
        return self.next_ordinal()

    def _tie(self, of_two: Sequence[int], of_three: Sequence[int], values: Tensor | None) -> Tie:
        grown = [axis for axis, (two, three) in enumerate(zip(of_two, of_three, strict=True)) if two != three]
        if not grown:
            return "untied" if 0 in of_three else "shared"
        axis, length = grown[0], of_three[grown[0]]
        if len(grown) > 1 or 3 * of_two[axis] != 2 * length:
            return "untied"
        if length > 3 and values is not None and values.shape[axis] == length:
            if (runs := _runs(values.movedim(axis, 0).reshape(length, -1))) is None:
                return "untied"
            self._runs[length] = runs
        return BatchAxis(axis, self._runs.get(length, 1))


def _runs(rows: Tensor) -> int | None:
    """The `BatchAxis.runs` with which the first two of three samples have the same rows, if there is one."""
    rows, each = rows.detach().nan_to_num(0, 0, 0).float(), len(rows) // 3
    differences = {
        runs: rows.reshape(runs, 3, -1)[:, :2].diff(dim=1).norm().item()
        for runs in range(1, each + 1)
        if each % runs == 0
    }
    runs = min(differences, key=differences.__getitem__)
    if differences[runs] > _ALIKE * rows.norm():
        return None
    return -1 if runs == each else runs
