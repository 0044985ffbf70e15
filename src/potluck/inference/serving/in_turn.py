"""Jobs that the engine does not take: the general path's, one at a time, and embeddings, by the batch."""

import warnings
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from potluck.errors import OutOfMemory
from potluck.inference.generation.requests import power_of_two
from potluck.inference.generation.sampling import PenaltyTable
from potluck.inference.program import Program
from potluck.inference.serving.choosing import Progress
from potluck.inference.serving.messages import Event, Inbox, Job, JobFailed, Ready, Report
from potluck.ir.penalties import penalize

_EMBEDDED = 4096  # Tokens in one call, with their padding.
_SHORTEST_ROW = 16
# A job says how its tokens are chosen, so the model's own generation_config must not.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}


def generate_in_turn(program: Program, inbox: Inbox, model: Ready) -> None:
    warnings.filterwarnings("ignore", message="generate takes the general path")  # The server has said so.
    while True:
        inbox.update(wait=True)
        job = next(iter(inbox.jobs.values()))
        inbox.send(Report([], running=1, unread=len(job.prompt)))
        try:
            _Turn(job, inbox, model).run(program)
        except (JobFailed, OutOfMemory, ValueError) as failure:
            inbox.send(Report([Event(job.id, finish="error", error=str(failure).partition("\n")[0])]))
        inbox.send(Report([]))


class _Turn:
    """transformers drives, but the job's tokens are chosen as on the engine, and then forced on it."""

    def __init__(self, job: Job, inbox: Inbox, model: Ready) -> None:
        self._job, self._inbox, self._model, self._progress = job, inbox, model, Progress(job, model)
        self._table = PenaltyTable(job.sampling, len(job.prompt), len(job.prompt) + job.max_tokens)
        self._given = 0

    def run(self, program: Program) -> None:
        ids = torch.tensor([self._job.prompt])
        if self._progress.scores_prompt:
            self._progress.score_prompt(1, program(ids).logits[0, :-1])
        program.generate(
            ids,
            torch.ones_like(ids),
            max_new_tokens=self._job.max_tokens,
            eos_token_id=None,
            forced_eos_token_id=None,
            logits_processor=[self._forcing],
            stopping_criteria=[self._is_over],
            **_NEUTRAL,
        )

    def _forcing(self, _: Tensor, scores: Tensor) -> Tensor:
        job = self._job
        if self._given == len(job.made):  # Or else it goes over the tokens that a lost replica made.
            event = self._progress.choose(self._penalized(scores)[0])
            self._inbox.send(Report([event], running=int(not event.finish)))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, job.made[self._given]] = 0
        self._given += 1
        return forced

    def _penalized(self, scores: Tensor) -> Tensor:
        if not self._table.capacity:
            return scores
        tokens = self._job.prompt + self._job.made
        penalties, counted, amounts = self._table.row(tokens, len(tokens))
        table = (torch.tensor(each)[None] for each in (penalties, counted.clip(max=scores.shape[1]), amounts))
        return penalize(scores, torch.tensor(tokens[-1:]), *table)

    def _is_over(self, *_: Any, **__: Any) -> Tensor:
        self._inbox.update(wait=False)
        return torch.tensor([self._job.id not in self._inbox.jobs])


def embed(program: Program, inbox: Inbox, model: Ready) -> None:
    """The oldest job goes with others that round to its length. Powers of two keep the shapes few."""

    def width(job: Job) -> int:
        return min(max(_SHORTEST_ROW, power_of_two(len(job.prompt))), model.capacity.context)

    room = _EMBEDDED
    while True:
        inbox.update(wait=True)
        length = width(next(iter(inbox.jobs.values())))
        alike = (job for job in inbox.jobs.values() if width(job) == length)
        jobs = list(islice(alike, max(1, min(model.capacity.batch, room // length))))
        tokens = torch.full((power_of_two(len(jobs)), length), model.tokenizer.pad_token_id or 0)
        mask = torch.ones_like(tokens)
        for row, job in enumerate(jobs):
            tokens[row, : len(job.prompt)], mask[row, len(job.prompt) :] = torch.tensor(job.prompt), 0
        try:
            events = [_embedded(*each) for each in zip(jobs, program(tokens, mask), strict=False)]
        except OutOfMemory as error:
            if len(jobs) > 1:
                room = tokens.numel() // 2
                continue
            events = [Event(jobs[0].id, finish="error", error=str(error).partition("\n")[0])]
        inbox.send(Report(events))


def _embedded(job: Job, vector: Tensor) -> Event:
    if not vector.isfinite().all():
        message = "The embedding holds NaN. If the model overflows in float16, serve it with --dtype fp32."
        return Event(job.id, finish="error", error=message)
    return Event(job.id, finish="stop", vector=vector.numpy().tobytes())
