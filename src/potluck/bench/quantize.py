"""What quantizing costs a real model, beside `llama-quantize`.

Both start from one 16-bit GGUF file. Every file is unpacked and run in fp32, so only the weights differ.
"""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from potluck.bench.harness.rows import Row
from potluck.errors import Error
from potluck.models.loading import load
from potluck.models.saving import convert
from potluck.recipes.demo import write_manual

TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
WINDOW = 256  # Tokens.
_RIVAL = "llama-quantize"


def rows(source: str, types: Sequence[str], tokens: int) -> Iterator[Row]:
    if shutil.which(_RIVAL) is None:
        raise Error(
            f"{_RIVAL} was not found. Install llama.cpp, as "
            "`micromamba install -c conda-forge 'llama.cpp=*=cpu_mkl*'` does, and put its programs on PATH."
        )
    with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
        original, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("original", "ours", "theirs"))
        convert(source, original, "f16")
        model, tokenizer = _unpacked(original)
        windows = _windows(tokenizer, write_manual(Path(folder)).read_text("utf-8"), tokens)
        expected = [_log_probabilities(model, window) for window in windows]
        del model
        for type in types:
            start = time.perf_counter()
            convert(str(original), ours, type)
            middle = time.perf_counter()
            _llama_quantize(original, theirs, type)
            seconds = middle - start, time.perf_counter() - middle
            sizes = [path.stat().st_size / 2**20 for path in (ours, theirs)]
            losses = [_divergence(path, windows, expected) for path in (ours, theirs)]
            for case, unit, (own, other), target in (
                ("divergence", "nats a token", losses, 1.05),
                ("size", "MiB", sizes, 1.02),
                ("time", "s", seconds, None),
            ):
                met = None if target is None else own <= target * other
                yield Row(f"{type}, {case}", unit, own, _RIVAL, other, target, lower_is_better=True, met=met)


def _llama_quantize(source: Path, destination: Path, type: str) -> None:
    command = [_RIVAL, str(source), str(destination), type, str(torch.get_num_threads())]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise Error(f"`{' '.join(command)}` failed. It ended with:\n{ended.stderr[-2000:]}")


def _unpacked(path: Path) -> tuple[Any, Any]:
    """With its tokenizer."""
    model, tokenizer = load(path, torch.float32)
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)
    return model, tokenizer


def _windows(tokenizer: Any, text: str, tokens: int) -> list[Tensor]:
    """Passages from all through the text."""
    count = -(-tokens // WINDOW)
    passages = (text[index * len(text) // count :][: 16 * WINDOW] for index in range(count))
    return [torch.tensor([tokenizer(each, verbose=False).input_ids[:WINDOW]]) for each in passages]


@torch.no_grad()
def _log_probabilities(model: Any, window: Tensor) -> Tensor:
    return model(window, use_cache=False).logits[0].log_softmax(-1)


def _divergence(path: Path, windows: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Kullback and Leibler's, of a file's predictions from the original's, as a mean over the tokens."""
    found = map(partial(_log_probabilities, _unpacked(path)[0]), windows)
    each = [(p.exp() * (p - q)).sum(-1) for p, q in zip(expected, found, strict=True)]
    return torch.cat(each).mean().item()
