"""The QLoRA that people run on CUDA: peft on bitsandbytes' NF4, with Liger's kernels and recomputation."""

import statistics
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from potluck.bench.finetune.trials import WARM_UP, Measured
from potluck.bench.harness.models import random_model
from potluck.bench.harness.timing import timer, waiter
from potluck.errors import Error

NAME = "peft, NF4 and Liger"


def check() -> None:
    if not all(map(find_spec, ("bitsandbytes", "liger_kernel"))):
        raise Error("The rival needs: pip install bitsandbytes liger-kernel. Or give --no-rival.")


def measure(name: str, device: str, rank: int, shape: tuple[int, int], steps: int) -> Measured:
    torch.cuda.set_device(device)
    import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    model, peft = _in_nf4(random_model(name, torch.bfloat16, device), device), import_module("peft")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    ids = torch.randint(3, model.config.vocab_size, shape, device=device)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    seconds = [timer(step, waiter(device))() for _ in range(steps)]
    return Measured(
        ids.numel() / statistics.median(seconds[WARM_UP:]), torch.cuda.max_memory_reserved(device)
    )


def _in_nf4(model: Any, device: str) -> Any:
    """As transformers loads a model with `load_in_4bit`: all linear layers but the output."""
    layers = import_module("bitsandbytes.nn")
    for path in [path for path, module in model.model.named_modules() if type(module) is nn.Linear]:
        weight = model.model.get_submodule(path).weight.data
        with torch.device("meta"):
            layer = layers.Linear4bit(*weight.shape[::-1], False, torch.bfloat16, quant_type="nf4")
        layer.weight = layers.Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(
            device
        )
        model.model.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
    return model
