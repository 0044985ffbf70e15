"""llama.cpp as a rival: a GGUF file of a Llama with random weights, and what `llama-bench` makes of it."""

import functools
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
import torch

from potluck import list_devices
from potluck.bench.harness.models import LLAMAS
from potluck.errors import Error
from potluck.weights.formats import FORMATS
from potluck.weights.mixes import MixFacts, format_for
from potluck.weights.quantizers import encode

NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
FIRST_WORD = 259  # Before it come three special tokens, and one for each byte.
_QUANTIZED_RUN = 256 * 1021  # A prime number of blocks, so that neighbouring rows differ.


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


def device_flags(program: str, device: str) -> list[str]:
    """Those that put llama.cpp on one of our devices. Identical cards are taken to be in the same order.

    A build without CUDA reaches a CUDA device through Vulkan.
    """
    if device == "cpu":
        return ["-dev", "none", "-ngl", "0", "-t", str(torch.get_num_threads())]
    kind, listed = device.partition(":")[0], _run([program, "--list-devices"], {})
    names = {found.id: found.name for found in list_devices() if found.kind == kind}
    twins = [other for other, name in names.items() if name == names[device]]
    for backend in ("Vulkan",) if kind == "vulkan" else ("CUDA", "ROCm", "Vulkan"):
        if len(theirs := re.findall(rf"({backend}\d+): {re.escape(names[device])} \(", listed)) >= len(twins):
            return ["-dev", theirs[twins.index(device)]]
    raise Error(f"`{program} --list-devices` does not show the {names[device]} as a Vulkan device.")


def write_model(
    name: str, path: Path, short: bool = False, mix: str | None = None, words_only: bool = False
) -> None:
    """One of `LLAMAS` in f16 or a `mix`, with made-up words. Every matrix repeats one run of random numbers.

    A `short` one has two layers and few tokens, which is enough to make a driver compile the same shaders.
    With `words_only`, the tokens before `FIRST_WORD` score 0, so that top-k never lets invalid UTF-8 through.
    """
    (vocabulary, width, inner, layers, heads), key_heads = LLAMAS[name]
    if short:
        vocabulary, layers = min(vocabulary, max(inner, 512)), 2
    gguf = import_module("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_dimension_count(width // heads)
    writer.add_layer_norm_rms_eps(1e-5)
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*words, *(f"w{i}w" for i in range(len(words), vocabulary))])
    writer.add_token_scores([-float(i) for i in range(vocabulary)])
    kinds = [gguf.TokenType.UNKNOWN] + 2 * [gguf.TokenType.CONTROL] + 256 * [gguf.TokenType.BYTE]
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (vocabulary - len(kinds)))

    keys = width // heads * key_heads
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, width), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    layer |= {"ffn_down": (width, inner)}
    matrices = dict.fromkeys(
        ["token_embd", "output"] if name == "8b" else ["token_embd"], (vocabulary, width)
    )
    matrices |= {f"blk.{i}.{key}": shape for i in range(layers) for key, shape in layer.items()}
    run = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    facts = MixFacts(layers, heads, key_heads, experts=0, tied="output" not in matrices)

    @functools.cache
    def repeated(form: str) -> np.ndarray:
        if form == "F16":
            return np.resize(run, vocabulary * width)
        blocks = encode(torch.from_numpy(run[:_QUANTIZED_RUN]).float()[None], form)
        return np.resize(blocks.numpy(), FORMATS[form].row_bytes(vocabulary * width))

    for key, (rows, columns) in matrices.items():
        form = format_for(mix, f"{key}.weight", columns, facts) if mix else "F16"
        length = columns if form == "F16" else FORMATS[form].row_bytes(columns)
        data = repeated(form)[: rows * length].reshape(rows, length)
        if words_only and rows == vocabulary:
            data = data.copy()
            data[:FIRST_WORD] = 0
        writer.add_tensor(f"{key}.weight", data, raw_dtype=gguf.GGMLQuantizationType[form])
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
    command = [*command, "-fa", "1", "-r", str(rounds + 1), "-o", "jsonl"]
    reading = ["-p", ",".join(map(str, prompts)), "-n", "0"]
    decoding = ["-p", "0", "-n", str(tokens), "-d", f"0,{depth}"]
    lines = [
        line for flags in (reading, decoding) for line in _run([*command, *flags], variables).split("\n")
    ]
    tests = [json.loads(line) for line in lines if line.startswith("{")]  # Vulkan's layers print there too.
    return [statistics.median(test["samples_ts"][1:]) for test in tests]


def device_bytes(command: Sequence[str], context: int) -> int:
    """Its weights, cache and activations on a Vulkan device, by its log: without the driver's share."""
    log = _run(
        [*command, "-fa", "1", "-r", "1", "-p", str(context), "-n", "0", "--no-warmup", "-v"], {}, True
    )
    sizes = dict(re.findall(r"Vulkan\d+ +(model|KV|compute) buffer size = +([\d.]+) MiB", log))
    if len(sizes) != 3:
        raise Error(f"`{command[0]} -v` does not log its buffers on Vulkan, as build 9222 does.")
    return int(sum(map(float, sizes.values())) * 2**20)


def _run(command: Sequence[str], variables: Mapping[str, str], log: bool = False) -> str:
    ended = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    if ended.returncode:
        raise Error(f"`{' '.join(command)}` failed. It ended with:\n{ended.stderr[-2000:]}")
    return ended.stderr if log else ended.stdout
