"""llama.cpp as a rival: a GGUF file of a Llama with random weights, and what `llama-bench` makes of it."""

import json
import os
import re
import shutil
import statistics
import subprocess
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from potluck import list_devices
from potluck.bench.harness.models import LLAMAS
from potluck.errors import Error

NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def find(program: Path | None) -> str:
    """The path of `llama-bench`, or an Error that says how to get what is missing."""
    if (found := shutil.which(program or "llama-bench")) is None:
        raise Error(
            f"{program or 'llama-bench'} was not found. Install llama.cpp with its Vulkan backend, as "
            "`micromamba install -c conda-forge 'llama.cpp=*=cpu_mkl*'` does, and put llama-bench on PATH "
            "or name it with --llama-bench."
        )
    if find_spec("gguf") is None:
        raise Error("Writing a model for llama-bench needs gguf. Run: pip install 'potluck[bench]'")
    return found


def device_name(program: str, device: str) -> str:
    """What llama.cpp calls one of our Vulkan devices. Identical cards are taken to be in the same order."""
    names = {found.id: found.name for found in list_devices() if found.kind == "vulkan"}
    twins = [other for other, name in names.items() if name == names[device]]
    theirs = re.findall(rf"(Vulkan\d+): {re.escape(names[device])} \(", _run([program, "--list-devices"], {}))
    if len(theirs) < len(twins):
        raise Error(f"`{program} --list-devices` does not show the {names[device]} as a Vulkan device.")
    return theirs[twins.index(device)]


def write_model(name: str, path: Path, short: bool = False) -> None:
    """One of `LLAMAS` in f16, with no tokenizer. Every matrix is a window on one run of random numbers.

    A `short` one has two layers and few tokens, which is enough to make a driver compile the same shaders.
    """
    (vocabulary, width, inner, layers, heads), key_heads = LLAMAS[name]
    if short:
        vocabulary, layers = inner, 2
    writer = import_module("gguf").GGUFWriter(path, "llama")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_dimension_count(width // heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    keys = width // heads * key_heads
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, width), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    layer |= {"ffn_down": (width, inner)}
    matrices = dict.fromkeys(
        ["token_embd", "output"] if name == "8b" else ["token_embd"], (vocabulary, width)
    )
    matrices |= {f"blk.{i}.{key}": shape for i in range(layers) for key, shape in layer.items()}
    run = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    numbers = np.resize(run, vocabulary * width)
    for key, (rows, columns) in matrices.items():
        writer.add_tensor(f"{key}.weight", numbers[: rows * columns].reshape(rows, columns))
    for key in ["output", *(f"blk.{i}.{part}" for i in range(layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{key}_norm.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speeds(
    command: Sequence[str],
    variables: Mapping[str, str],
    prompts: Sequence[int],
    tokens: int,
    depth: int,
    rounds: int,
) -> list[float]:
    """Tokens a second: on each prompt, and then in decoding, fresh and at that depth."""
    # As for potluck, the first round does not count: llama.cpp's own warm-up is shorter.
    command = [*command, "-fa", "1", "-r", str(rounds + 1), "-o", "json"]
    reading = ["-p", ",".join(map(str, prompts)), "-n", "0"]
    decoding = ["-p", "0", "-n", str(tokens), "-d", f"0,{depth}"]
    tests = [
        test for flags in (reading, decoding) for test in json.loads(_run([*command, *flags], variables))
    ]
    return [statistics.median(test["samples_ts"][1:]) for test in tests]


def _run(command: Sequence[str], variables: Mapping[str, str]) -> str:
    ended = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    if ended.returncode:
        raise Error(f"`{' '.join(command)}` failed. It ended with:\n{ended.stderr[-2000:]}")
    return ended.stdout
