"""Jobs of real sizes that can be planned on any machine: their weights are never touched, nor is a GPU."""

import dataclasses

import peft
import torch
import transformers
from torch import nn

from potluck.backends.torch import cuda, cuda_attention
from potluck.backends.vulkan import backend as vulkan
from potluck.bench.harness.models import LLAMAS
from potluck.devices.vulkan.adapters import Limits
from potluck.training.parallel import choice
from potluck.weights.formats import FORMATS
from potluck.weights.mixes import check_mix, format_for
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.roles import matrices


def _on_meta(name, changes):
    (vocabulary, width, inner, layers, heads), groups = LLAMAS[name]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        max_position_embeddings=8192,
    )
    config.update(changes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def llama(name, **changes):
    """In bfloat16. The weights are address space that no page backs."""
    model = _on_meta(name, changes).bfloat16().to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def adapted_llama(name, rank=16, **changes):
    """In Q4_K_M. The blocks are address space that no page backs."""
    model = _on_meta(name, changes)
    config, width = model.config, model.config.hidden_size
    for matrix in matrices(model):
        rows, columns = matrix.tensor.shape
        form = format_for(check_mix("q4_k_m"), matrix.role, columns, matrix.facts)
        blocks = torch.empty(rows, FORMATS[form].row_bytes(columns), dtype=torch.uint8)
        weight = nn.Parameter(QuantizedTensor(blocks, form, (rows, columns)), requires_grad=False)
        model.get_submodule(matrix.name.removesuffix(".weight")).weight = weight
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            module.weight = nn.Parameter(torch.ones(width))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def pretend_gpus(monkeypatch, bf16=False, allocation_bytes=2 << 30):
    """cuda:0 exists and has Triton, and vulkan:0 has the limits of a card with cooperative matrices."""
    monkeypatch.setattr(choice, "resolve_devices", lambda request, **_: [request])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a card")
    monkeypatch.setattr(cuda, "_KERNELS", [*cuda._KERNELS, "CPU"])  # A build without CUDA lists none for it.
    for module in (cuda, cuda_attention):
        monkeypatch.setattr(module, "has_triton", lambda device: True)
    limits = Limits(
        32, 1024, 48 << 10, allocation_bytes=allocation_bytes, cooperative=(16, 16, 16), cooperative_bf16=bf16
    )
    card = dataclasses.replace(
        vulkan.adapter(0), name=f"a card, {bf16}", limits=limits, copy_queues=((1, 0),)
    )
    monkeypatch.setattr(vulkan, "adapter", lambda index: card)
