"""Models of real shapes with random weights, so that benchmarks download nothing, and their memory."""

import itertools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from potluck.models.pretrained import import_transformers, load_model

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {  # The sizes above, and the key-value heads.
    "135m": ((49152, 576, 1536, 30, 9), 3),  # SmolLM2
    "1b": ((128256, 2048, 8192, 16, 32), 8),  # Llama 3.2
    "8b": ((128256, 4096, 14336, 32, 32), 8),  # Llama 3.1
    "tiny": ((512, 64, 128, 2, 4), 2),
}
_GPT2_LAYERS = {"gpt2": 12, "distilgpt2": 6}
_MINILM = (30522, 384, 1536, 6, 12)
_PERIOD = 131071  # A prime above every vocabulary, so that no two rows of a weight are equal.


def language_model(name: str) -> Any:
    """To train in fp32: a model's folder or name, or "random:" and a shape, as in "random:gpt2"."""
    if not name.startswith("random:"):
        return load_model(name).train()
    known = [f"random:{shape}" for shape in (*_GPT2_LAYERS, *LLAMAS)]
    if name not in known:
        raise ValueError(f"The models with random weights are {', '.join(known)}, not {name!r}.")
    return random_model(name.removeprefix("random:"), torch.float32).train()


def random_model(name: str, dtype: torch.dtype, device: str = "cpu", **changes: int) -> Any:
    """One of `LLAMAS`, "gpt2", "distilgpt2" or "minilm", in evaluation mode. A Llama never ends its text.

    `changes` are made to its configuration.
    """
    transformers = import_transformers()
    if name in _GPT2_LAYERS:
        config = transformers.GPT2Config(n_layer=_GPT2_LAYERS[name])
    elif name == "minilm":
        config = transformers.BertConfig(**dict(zip(_SIZES, _MINILM, strict=True)))
    else:
        sizes, heads = LLAMAS[name]
        config = transformers.LlamaConfig(
            **dict(zip(_SIZES, sizes, strict=True)),
            num_key_value_heads=heads,
            tie_word_embeddings=name != "8b",
            eos_token_id=None,
        )
    config.update(changes)
    family = transformers.AutoModel if name == "minilm" else transformers.AutoModelForCausalLM
    with torch.device(device), import_module("transformers.initialization").no_init_weights():
        model = family.from_config(config, dtype=dtype)
    model.tie_weights()
    for key, parameter in model.named_parameters():
        if parameter.dim() == 1:  # A norm's scale, or a bias.
            parameter.data.fill_(key.endswith("weight"))
        else:
            _fill_randomly(parameter.data.view(-1))
    return model.eval()


def _fill_randomly(flat: torch.Tensor) -> None:
    """Repeat one run of random numbers: drawing all of an 8B model's would take minutes."""
    run = (0.02 * torch.randn(min(len(flat), _PERIOD))).to(flat)
    repeats, rest = divmod(len(flat), len(run))
    flat[:rest] = run[:rest]
    flat[rest:].view(repeats, -1).copy_(run)


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most memory that torch holds on a device during `work`, beyond what it held before."""
    if device != "cpu":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
