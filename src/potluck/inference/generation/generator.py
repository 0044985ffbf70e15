"""`Program.generate` on the engine: each prompt is a request, and new tokens come a column at a time."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.compiler.generation import StepCompiler, StepShape
from potluck.compiler.inference import Compiler
from potluck.compiler.planning.plan import Plan
from potluck.devices.shares import divide
from potluck.errors import Error, NotForTheEngine
from potluck.inference.generation.batching import Engine
from potluck.inference.generation.requests import Request
from potluck.inference.generation.sampling import Sampling, check_logit_bias, check_seed, mixed_seed
from potluck.ir.sampling import NO_TOKEN, SAMPLE
from potluck.models.decoding import DecodingStep, check_length
from potluck.models.generate_options import Options, OptionsReader
from potluck.runtime.session import Session

OWN_OPTIONS = ("seed", "presence_penalty", "frequency_penalty", "logit_bias")  # Which transformers lacks.


class Generator:
    def __init__(
        self, model: Any, compiler: Compiler, session: Session, max_batch: int | None, max_length: int | None
    ) -> None:
        self.model, self._compiler, self._session = model, compiler, session
        self.max_batch, self.max_length = max_batch, max_length
        self._options = OptionsReader(model)
        self._refusal: str | None = None
        self._interrupted = False  # Whether a call stopped halfway, when the cache's records may be wrong.

    @cached_property
    def _step(self) -> DecodingStep:
        return DecodingStep(self.model)

    @cached_property
    def engine(self) -> Engine:
        """Raises `NotForTheEngine`, at once if it has before."""
        if self._refusal:
            raise NotForTheEngine(self._refusal)
        try:
            compiler = StepCompiler(self._compiler, self._step, self._step.context, self._step.has_window)
            compiler.check()
        except NotForTheEngine as refusal:
            self._refusal = str(refusal)
            raise
        return Engine(compiler, self._session, self._step.boundaries)

    def takes_model(self) -> bool:
        try:
            return bool(self.engine)
        except (TypeError, NotForTheEngine):
            return False

    def close(self) -> None:
        """Let go of the model's tensors."""
        vars(self).pop("engine", None)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None, streamer: Any = None, **given: Any
    ) -> Tensor:
        def work() -> Tensor:
            _ = self._step  # Refuses a model that cannot generate, before its options are read.
            own = {name: value for name in OWN_OPTIONS if (value := given.pop(name, None)) is not None}
            options = self._options.read(input_ids, attention_mask, given)
            batch, prompt = options.prompts.shape
            new = options.new_tokens
            self.check(batch, prompt + new, f"The prompt's {prompt} tokens and {new} new ones")
            return self._run(options, self._requests(options, **own), streamer).to(input_ids.device)

        try:
            return self._session.use(work, alone=True)
        except NotForTheEngine:
            streamer = None  # Another path takes over.
            raise
        finally:
            # Also on failure, or a thread that reads the stream would wait for ever.
            if streamer is not None:
                streamer.end()

    def plan(self, batch: int, length: int) -> Plan:
        """The plan of one decoding step, with the peak memory of reading the prompts if that is higher."""

        def work() -> Plan:
            engine = self.engine
            self.check(batch, length, f"{length} tokens")
            return engine.plan(self._rows(batch), length)

        return self._session.use(work)

    def reserve(self, batch: int, prompt: int, length: int) -> None:
        """Allocate the cache, and what prompts of this shape take."""
        replicas = self._replicas(batch)
        requests = [
            Request([row] * min(prompt, length - 1), length, Sampling(), r) for row, r in enumerate(replicas)
        ]
        self._make_room(requests)
        self.engine.reserve(requests)

    def check(self, batch: int, length: int, subject: str) -> None:
        if self.max_batch and batch > self.max_batch:
            raise ValueError(f"There are {batch} prompts, but this program's max_batch is {self.max_batch}.")
        check_length(self.model, length, self.max_length, subject)

    def _rows(self, batch: int) -> list[int]:
        """How many requests each replica takes."""
        compiler, layout = self.engine.compiler, self._compiler.layout
        if layout.replicas == 1:
            return [batch]
        return divide(
            batch, layout.speeds(lambda: compiler.graph(StepShape(1, 1, 1), 2, False), self._compiler.machine)
        )

    def _replicas(self, batch: int) -> list[int]:
        return [replica for replica, count in enumerate(self._rows(batch)) for _ in range(count)]

    def _make_room(self, requests: Sequence[Request]) -> None:
        length = self.max_length and min(self.max_length, self.engine.compiler.context)
        self.engine.make_room(requests, length)

    def _requests(
        self, options: Options, seed: Any = None, logit_bias: Any = None, **penalties: Any
    ) -> list[Request]:
        """A row's random numbers depend on the seed, on its prompt, and on how often that came before."""
        check_seed(seed)
        if seed is None and options.sampling["temperature"]:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        vocabulary = self.engine.compiler.vocabulary
        sampling = Sampling(**options.sampling, **penalties, ends=options.ends)
        biases = Counter(check_logit_bias(sampling.logit_bias, vocabulary))
        biases.update(check_logit_bias({} if logit_bias is None else logit_bias, vocabulary))
        requests, met = [], Counter[bytes]()
        for row, real, replica in zip(
            options.prompts, options.mask, self._replicas(len(options.mask)), strict=True
        ):
            prompt = row[real]
            met[key := prompt.numpy().tobytes()] += 1
            own = replace(sampling, logit_bias=biases, seed=mixed_seed(f"{seed}/{met[key]}/".encode() + key))
            limit = len(prompt) + options.new_tokens
            requests.append(
                Request(prompt.tolist(), limit, own, replica, wants_scores=bool(options.processors))
            )
        return requests

    def _run(self, options: Options, requests: list[Request], streamer: Any) -> Tensor:
        engine, width = self.engine, options.prompts.shape[1]
        if self._interrupted:
            engine.forget()
        self._interrupted = True
        self._make_room(requests)
        tokens = torch.nn.functional.pad(options.prompts, (0, options.new_tokens), value=options.pad or 0)
        written, live = tokens.numpy(), dict(enumerate(requests))
        done = np.zeros(len(requests), bool)
        if streamer is not None:
            streamer.put(options.prompts)
        for made in _columns(engine, live, options.new_tokens):
            end = width + made
            if options.processors:
                _choose_on_host(options, live, tokens[:, : end - 1])
            for row, request in live.items():
                if len(request.tokens) < request.prompt + made:
                    raise Error(
                        f"The scores of prompt {row}'s next token hold NaN or infinity, or forbid every "
                        'token. If the model overflows in float16, give dtype="bfloat16" or "float32".'
                    )
                written[row, end - 1] = token = request.tokens[request.prompt + made - 1]
                done[row] |= token in options.ends
            if streamer is not None:
                streamer.put(tokens[:, end - 1].clone())
            if options.criteria:
                done |= options.criteria(tokens[:, :end], None).numpy()
            if (over := done.all() or made == options.new_tokens) or options.pad is not None:
                for row in [row for row in live if over or done[row]]:
                    engine.release(live.pop(row))
        self._interrupted = False
        return tokens[:, :end].contiguous()


def _columns(engine: Engine, live: dict[int, Request], count: int) -> Iterator[int]:
    """Gives 1, 2 and so on, each once the requests in `live` have so many new tokens, until none is left."""
    queued: deque[Callable[[], None]] = deque()

    def lacking(made: int) -> list[Request]:
        return [request for request in live.values() if request.length < request.prompt + made]

    def awaited(request: Request, made: int) -> bool:
        return (
            len(request.tokens) < request.prompt + made and request.scores is None and not request.overflowed
        )

    for made in range(1, count + 1):
        while live and any(awaited(request, made) for request in live.values()):
            if behind := [request for request in lacking(made) if awaited(request, made)]:
                queued.append(engine.step(behind))
            elif (made > 1 or engine.has_decoded) and made < count and len(queued) == 1:
                # The devices work on while the host handles a token. The first does not wait for a compile.
                queued.append(engine.step(lacking(made + 1)))
            if not behind or len(queued) > 1:
                queued.popleft()()
        if live:
            yield made


def _choose_on_host(options: Options, live: dict[int, Request], tokens: Tensor) -> None:
    """Processors expect every row, so those that have ended get zeros."""
    rows = {row: request.scores for row, request in live.items() if request.scores is not None}
    scores = torch.zeros(len(tokens), len(next(iter(rows.values()))), dtype=torch.float32, device="cpu")
    scores[list(rows)] = torch.stack(list(rows.values())).float()
    settings = torch.tensor([request.sampling.settings for request in live.values()], dtype=torch.float32)
    seeds = [request.sampling.seed_for(request.length - request.prompt) for request in live.values()]
    # A processor may force a token with an infinite score.
    scores = options.processors(tokens, scores)[list(live)].nan_to_num(math.nan, neginf=-math.inf)
    for request, token in zip(
        live.values(), SAMPLE(scores, settings, torch.tensor(seeds)).tolist(), strict=True
    ):
        request.scores = None
        request.tokens += [token] * (token != NO_TOKEN)
