"""Prompts and decoding at batch 1: beside a rival, sampled, in bf16, quantized, and with no matrix units."""

import itertools
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from potluck.bench.generation import llama_cpp, memory
from potluck.bench.generation.trials import EAGER, MIX, Request, Trial
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.errors import Error

GROUPS = ("rivals", "sampling", "bf16", "no-matrices", "quantized")
_NO_MATRICES = {"POTLUCK_VULKAN_COOPERATIVE": "0"}
_FRESH = 32  # Tokens before decoding that is not at depth.
_SAMPLING = {
    "top-k 50 and top-p 0.9": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"temperature": 0.8, "top_k": 0, "top_p": 0.9},
}
_QUANTIZED_TARGETS = {  # In the order of `Benchmark._greedy`.
    "cpu": (0.7, 0.7, 0.8, None),
    "vulkan": (1, 1, 1.1, 1.1),
    "cuda": (None, None, 1.3, None),
    "no matrices": (0.9, 0.9, 0.9, 0.9),
}

Speeds = Mapping[str, float]  # By case.


@dataclass(frozen=True)
class Benchmark:
    groups: Collection[str]
    depth: int  # The long prompt's tokens. The short one has an eighth of them.
    tokens: int
    rounds: int
    llama_bench: Path | None

    def rows(self, models: Sequence[str], devices: Sequence[str]) -> Iterator[Row]:
        trials = [trial for model in models for device in devices for trial in self._trials(model, device)]
        if not trials:
            raise ValueError("Only Vulkan devices have rows with no matrices. Name one with --device.")
        with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
            trials = [replace(trial, folder=Path(folder)) for trial in trials]
            quantized = [trial for trial in trials if MIX in trial.sides]
            rivalled = [
                t for t in trials if t in quantized or (t.device.startswith("vulkan") and self._has_rival(t))
            ]
            commands = self._llama_commands({trial.device for trial in rivalled})
            rivalled = [trial for trial in rivalled if trial.device in commands]
            writers = {trial.file(): trial for trial in (*rivalled, *quantized)}.values()

            def write(trial: Trial, short: bool = False) -> None:
                llama_cpp.write_model(
                    trial.model, trial.file(short), short, MIX if trial in quantized else None
                )

            def rehearse_llama(trial: Trial) -> None:
                with suppress(Error):  # The timed run reports it.
                    self._llama(trial, commands[trial.device], trial.file(short=True))

            def prepare_llama() -> None:
                with ThreadPoolExecutor() as threads:
                    rehearsed = threads.map(rehearse_llama, [t for t in rivalled if t.device != "cpu"])
                    list(itertools.chain(threads.map(write, writers), rehearsed))

            for trial in writers:
                write(trial, short=True)
            jobs = [(trial.measure, {} if trial.matrices else _NO_MATRICES) for trial in trials]
            results = run_fresh(jobs, [trial.rehearse for trial in trials], prepare_llama)
            for trial, sides in zip(trials, results, strict=True):
                rival, theirs = EAGER, dict(sides.get(EAGER, {}))
                if trial in rivalled:
                    try:
                        command = commands[trial.device]
                        theirs = self._llama(trial, command, trial.file())
                        detour = trial.device.startswith("cuda") and command[-1].startswith("Vulkan")
                        rival = "llama.cpp on Vulkan" if detour else "llama.cpp"
                    except Error as error:
                        _go_on_without_llama(trial.device, error)
                yield from self._rows(trial, sides, rival, theirs)
                if trial in quantized and trial.matrices and trial.device.startswith("vulkan") and theirs:
                    reading = theirs[f"a prompt of {self.depth:,}"]
                    yield from self._memory_rows(trial, commands[trial.device], reading)

    def _memory_rows(self, trial: Trial, command: Sequence[str], their_speed: float) -> Iterator[Row]:
        try:
            their_bytes = llama_cpp.device_bytes([*command, "-m", str(trial.file())], self.depth)
        except Error as error:
            _go_on_without_llama(trial.device, error)
        else:
            yield from memory.rows(trial, self.depth, their_bytes, their_speed)

    @property
    def _greedy(self) -> dict[str, Request]:
        """In the order of `llama_cpp.speeds`."""
        return {
            **{f"a prompt of {length:,}": Request(length) for length in (self.depth // 8, self.depth)},
            "decoding": Request(_FRESH, self.tokens),
            f"decoding after {self.depth:,}": Request(self.depth, self.tokens),
        }

    def _has_rival(self, trial: Trial) -> bool:
        return "rivals" in self.groups or not trial.matrices

    def _trials(self, model: str, device: str) -> Iterator[Trial]:
        sides, greedy = {}, self._greedy
        if "rivals" in self.groups or "bf16" in self.groups:
            sides["fp16"] = greedy
        if "sampling" in self.groups:
            sampled = {case: Request(_FRESH, self.tokens, options) for case, options in _SAMPLING.items()}
            sides["fp16"] = sides.get("fp16", {"decoding": greedy["decoding"]}) | sampled
        if "bf16" in self.groups:
            sides["bf16"] = greedy
        if "rivals" in self.groups and not device.startswith("vulkan"):
            sides[EAGER] = {case: request for case, request in greedy.items() if request.tokens == 1}
        if sides:
            yield Trial(model, device, True, sides, self.rounds)
        if "no-matrices" in self.groups and device.startswith("vulkan"):
            yield Trial(model, device, False, {"fp16": greedy}, self.rounds)
        if "quantized" in self.groups:
            yield Trial(model, device, True, {MIX: greedy}, self.rounds)
            if device.startswith("vulkan"):
                yield Trial(model, device, False, {MIX: greedy}, self.rounds)

    def _llama_commands(self, devices: Collection[str]) -> dict[str, list[str]]:
        commands = {}
        for device in devices:
            try:
                program = llama_cpp.find(self.llama_bench)
                commands[device] = [program, *llama_cpp.device_flags(program, device)]
            except Error as error:
                if self.llama_bench:
                    raise
                _go_on_without_llama(device, error)
        return commands

    def _llama(self, trial: Trial, command: Sequence[str], model: Path) -> dict[str, float]:
        variables, prompts = {} if trial.matrices else llama_cpp.NO_MATRICES, (self.depth // 8, self.depth)
        command = [*command, "-m", str(model)]
        speeds = llama_cpp.speeds(command, variables, prompts, self.tokens, self.depth, self.rounds)
        return dict(zip(self._greedy, speeds, strict=True))

    def _rows(self, trial: Trial, sides: Mapping[str, Speeds], rival: str, theirs: Speeds) -> Iterator[Row]:
        def row(case: str, ours: float, rival: str, theirs: float | None, target: float | None) -> Row:
            alone = Row(f"{trial.model}, {case}", "tokens/s", ours, device=trial.device)
            return replace(alone, rival=rival, theirs=theirs, target=target) if theirs else alone

        kind = trial.device.partition(":")[0]
        if MIX in sides:
            goals = _QUANTIZED_TARGETS[kind if trial.matrices else "no matrices"]
            for (case, speed), goal in zip(sides[MIX].items(), goals, strict=True):
                named = f"{case}, {MIX}" if trial.matrices else f"{case}, {MIX}, no matrices"
                yield row(named, speed, rival, theirs.get(case), goal)
            return
        fp16 = sides["fp16"]
        targets = {"vulkan": (1, 1, None, 1.15), "cuda": (None, 1, None, None)}.get(kind, [None] * 4)
        for case, target in zip(self._greedy, targets, strict=True) if self._has_rival(trial) else ():
            if trial.matrices:
                yield row(case, fp16[case], rival, theirs.get(case), target)
            else:
                yield row(f"{case}, no matrices", fp16[case], rival, theirs.get(case), 1)
        for case in (case for case in _SAMPLING if case in fp16):
            yield row(f"decoding with {case}", fp16[case], "greedy", fp16["decoding"], 0.95)
        for case, speed in sides.get("bf16", {}).items():
            yield row(f"{case}, bf16", speed, "fp16", fp16[case], None if kind == "cpu" else 0.95)


def _go_on_without_llama(device: str, error: Error) -> None:
    logging.getLogger(__name__).warning(f"Rows of {device} will lack llama.cpp's figures. {error}")
