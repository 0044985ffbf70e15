"""What the host does with a token's scores: log-probabilities, and keeping to a grammar."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from potluck.inference.serving.constraint import Constraint
from potluck.inference.serving.messages import Chance, Event, Job, JobFailed, Ready
from potluck.ir.sampling import NO_TOKEN, SAMPLE

_LEAST_LOGPROB = -9999.0  # OpenAI's, for a token that cannot come: JSON has no infinity.


NOT_FINITE = (
    "The scores of the next token hold NaN or infinity, or forbid every token. If the model overflows in "
    "float16, serve it with --dtype bf16 or fp32."
)


def chances(scores: Tensor, tokens: Sequence[int], alternatives: int) -> list[Chance]:
    """Of a token for each row of scores."""
    logprobs = scores.float().log_softmax(-1).nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
    own = logprobs[range(len(tokens)), list(tokens)].tolist()
    values, indices = (each.tolist() for each in logprobs.topk(min(alternatives, scores.shape[1])))
    return [Chance(a, list(zip(i, v, strict=True))) for a, i, v in zip(own, indices, values, strict=True)]


class Progress:
    """Turns a job's scores, or the tokens that the devices chose, into its events."""

    def __init__(self, job: Job, model: Ready) -> None:
        self.job, self._model = job, model
        self.wants_scores = job.alternatives is not None or job.grammar is not None
        self.scores_prompt = job.scores_prompt and not job.made
        self._prompt_chances: list[Chance] = []

    @cached_property
    def _constraint(self) -> Constraint | None:
        return Constraint(self.job, self._model) if self.job.grammar else None

    def score_prompt(self, start: int, scores: Tensor) -> None:
        """Takes the scores of the prompt's tokens from `start` on."""
        tokens = self.job.prompt[start : start + len(scores)]
        self._prompt_chances[start - 1 :] = chances(scores, tokens, self.job.alternatives or 0)

    def choose(self, scores: Tensor, drawn: int | None = None) -> Event:
        """`drawn` is the devices' choice, which knew nothing of the grammar."""
        job = self.job
        allowed = self._constraint.masked(scores.float()) if self._constraint else scores.float()
        token = drawn if drawn is not None and self._stands(drawn, allowed) else self._draw(allowed)
        if token == NO_TOKEN:
            raise JobFailed(NOT_FINITE)
        if self._constraint:
            self._constraint.consume(token)
        wanted = job.alternatives is not None
        return self.add(token, chances(scores[None], [token], job.alternatives or 0)[0] if wanted else None)

    def add(self, token: int, chance: Chance | None = None) -> Event:
        job = self.job
        prompt_chances = self._prompt_chances if self.scores_prompt and not job.made else None
        job.made.append(token)
        ended = token in job.sampling.ends or (self._constraint and self._constraint.is_complete)
        finish = "stop" if ended else "length" if len(job.made) >= job.max_tokens else None
        return Event(job.id, token, chance, finish, prompt_chances=prompt_chances)

    def _stands(self, drawn: int, allowed: Tensor) -> bool:
        """Without filters, an allowed token is the one that a draw among the allowed would give."""
        if self._constraint is None or drawn == NO_TOKEN:
            return True
        temperature, *filters = self.job.sampling.settings
        return (not temperature or filters == [0, 1, 0]) and bool(allowed[drawn].isfinite())

    def _draw(self, scores: Tensor) -> int:
        sampling = self.job.sampling
        if not sampling.temperature:
            return int(scores.argmax()) if scores.max().isfinite() else NO_TOKEN
        seed = torch.tensor([sampling.seed_for(len(self.job.made))])
        return int(SAMPLE(scores[None], torch.tensor([sampling.settings], dtype=torch.float32), seed))
