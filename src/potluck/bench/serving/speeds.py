"""One client, many clients and a long chat, on one Q4_K_M file: potluck's server, and then llama.cpp's."""

import gc
import logging
import random
import shutil
import statistics
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from potluck.bench.generation import llama_cpp
from potluck.bench.generation.trials import MIX, Request, Trial
from potluck.bench.harness.models import LLAMAS
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.bench.serving.clients import Streamed, in_clients, stream
from potluck.bench.serving.servers import POTLUCK, serving
from potluck.errors import Error

GROUPS = ("one", "many", "chat")
_SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.0}
_TURNS = 10
_PROMPTS_ALONE = 5
_RIVAL = "llama-server"


@dataclass(frozen=True)
class Benchmark:
    groups: Collection[str]
    model: str
    device: str
    clients: int
    longest: int  # Prompt. The shortest has a twentieth of its tokens, and the chat twice as many.
    tokens: int  # Of a reply.
    rounds: int
    llama_server: Path | None

    def rows(self) -> Iterator[Row]:
        rival = self._rival()
        with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
            request = Request(round(statistics.mean(self._lengths(_PROMPTS_ALONE))), self.tokens, _SAMPLING)
            trial = Trial(self.model, self.device, True, {MIX: {"alone": request}}, self.rounds, Path(folder))
            # llama-server fails a reply that is not UTF-8.
            llama_cpp.write_model(self.model, trial.file(), mix=MIX, words_only=True)
            ours = self._measure(
                [*POTLUCK, "--model", trial.file(), "--devices", self.device, "--max-batch", self.clients]
            )
            theirs = self._measure([*rival, "-m", trial.file()]) if rival else {}
            if "one" in self.groups:
                (generated,) = run_fresh([(trial.measure, {})], gc.collect)

        def row(case: str, unit: str, key: str, target: float | None) -> Row:
            alone = Row(
                f"{self.model}, {case}", unit, ours[key], lower_is_better=unit == "ms", device=self.device
            )
            return replace(alone, rival=_RIVAL, theirs=theirs[key], target=target) if theirs else alone

        if "one" in self.groups:
            yield row("one client, first token", "ms", "wait", 1)
            yield (speed := row("one client", "tokens/s", "speed", None))
            yield replace(speed, rival="generate", theirs=generated[MIX]["alone"], target=0.95)
        if "many" in self.groups:
            yield row(f"{self.clients} clients", "tokens/s", "throughput", 2)
            yield row(f"{self.clients} clients, first token, 99th percentile", "ms", "tail", 1)
        if "chat" in self.groups:
            case = f"tenth turn of a chat of {2 * self.longest:,}, first token"
            yield (tenth := row(case, "ms", "tenth", None))
            yield replace(tenth, rival="the first turn", theirs=ours["first"], target=2)

    def _rival(self) -> list[object] | None:
        """Each slot holds the chat. Copying caches to the host, its default, would only slow it here."""
        if (program := shutil.which(self.llama_server or _RIVAL)) is None:
            problem = f"{self.llama_server or _RIVAL} was not found. Put it on PATH, or give --llama-server."
            if self.llama_server:
                raise Error(problem)
            logging.getLogger(__name__).warning(f"The rows will lack llama.cpp's figures. {problem}")
            return None
        slots = ["-np", self.clients, "-c", self.clients * (2 * self.longest + self.tokens), "--cache-ram", 0]
        return [program, "-ngl", 999, *llama_cpp.device_flags(program, self.device), "-fa", "on", *slots]

    def _lengths(self, count: int) -> list[int]:
        return np.linspace(self.longest // 20, self.longest, count).round().astype(int).tolist()

    def _measure(self, command: Sequence[object]) -> dict[str, float]:
        """Both servers get the same prompts, each new to the cache. A group's first round warms up."""
        draws, vocabulary, found = random.Random(0), LLAMAS[self.model][0][0], {}

        def prompts(lengths: Sequence[int]) -> list[list[int]]:
            return [draws.choices(range(llama_cpp.FIRST_WORD, vocabulary), k=length) for length in lengths]

        def ask(clients: int, texts: Sequence[list[int]], tokens: int = self.tokens) -> list[Streamed]:
            bodies = [
                {"prompt": text, "max_tokens": tokens, "ignore_eos": True, **_SAMPLING} for text in texts
            ]
            replies = in_clients(server.url, clients, stream, bodies)
            if any(reply.tokens != tokens for reply in replies):
                raise Error(f"A reply of {command[0]} did not have the {tokens} tokens that were asked for.")
            return replies

        with serving(command) as server:
            if "one" in self.groups:
                alone = ask(1, prompts(self._lengths(_PROMPTS_ALONE) * (self.rounds + 1)))[_PROMPTS_ALONE:]
                found["wait"] = 1000 * statistics.median(reply.wait for reply in alone)
                found["speed"] = statistics.median(reply.speed for reply in alone)
            if "many" in self.groups:
                for count in (self.clients, self.clients * self.rounds):
                    many = ask(self.clients, prompts(draws.sample(self._lengths(count), count)))
                seconds = max(reply.last for reply in many) - min(reply.sent for reply in many)
                found["throughput"] = len(many) * self.tokens / seconds
                found["tail"] = 1000 * float(np.percentile([reply.wait for reply in many], 99))
            if "chat" in self.groups:
                # A turn adds a message, and a reply that is read again as if its text encoded otherwise.
                size = 2 * self.longest // _TURNS
                chats = [
                    ask(1, [text[: size * turn] for turn in range(1, _TURNS + 1)], 2)
                    for text in prompts([size * _TURNS] * (self.rounds + 1))
                ]
                for name, turn in (("first", 0), ("tenth", -1)):
                    found[name] = 1000 * statistics.median(chat[turn].wait for chat in chats[1:])
        return found
