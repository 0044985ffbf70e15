"""The splits that a quantized Llama of 8B's widths gives a Vulkan device, found without running any."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import potluck
from potluck.backends.interface import InTurn, Lowering, Replay, Split
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime.device import Buffer
from potluck.devices.vulkan import adapters
from potluck.training.replicas.device_model import DeviceModel
from potluck.weights.formats import FORMATS
from potluck.weights.quantized import QuantizedTensor

_FINER = ("v_proj", "down_proj", "lm_head")  # As in Q4_K_M.


def llama() -> torch.nn.Module:
    """Three layers, since more only repeat them. The blocks are never read, so they take no memory."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=3, max_position_embeddings=8192, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name, module in model.named_modules():
        if (weight := getattr(module, "weight", None)) is None:
            continue
        tensor = torch.ones(weight.shape[-1])
        if weight.ndim == 2:
            form = "Q6_K" if name.endswith(_FINER) else "Q4_K"
            blocks = torch.empty(len(weight), FORMATS[form].row_bytes(weight.shape[1]), dtype=torch.uint8)
            tensor = QuantizedTensor(blocks, form, weight.shape, exact=False)
        module.weight = torch.nn.Parameter(tensor, requires_grad=False)
    return model.eval()


@contextlib.contextmanager
def _noting(splits: list[Split]) -> Iterator[None]:
    """Vulkan devices have memory without end, compile nothing, and give zeros."""

    def bind(_: object, lowering: Lowering, *__: object) -> Replay:
        splits.append(lowering.split)
        return InTurn([])

    idle: dict[str, Any] = {
        "bind": bind,
        "allocate": lambda _, nbytes: Buffer(0, 0, 0, nbytes),
        "upload": lambda *_: None,
        "download": lambda _, __, value: lambda: torch.zeros(value.shape, dtype=value.dtype),
    }
    with (
        mock.patch.multiple(VulkanBackend, **idle),
        mock.patch.object(adapters, "memory", lambda _: (1 << 36, 1 << 36)),
    ):
        yield


def _loss(model: torch.nn.Module, ids: torch.Tensor) -> tuple[torch.Tensor]:
    return (model(input_ids=ids, labels=ids, use_cache=False).loss,)


def workload() -> list[Split]:
    """Sampling for one chat and for four, and a LoRA step in each precision."""
    splits: list[Split] = []
    with _noting(splits):
        with potluck.schedule(llama(), "vulkan:0") as program:
            for chats, length in [(1, 600), (4, 40)]:
                ids = torch.ones(chats, length, dtype=torch.int64)
                program.generate(ids, max_new_tokens=3, do_sample=True, top_p=0.9, pad_token_id=0)
        tuned = peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules="all-linear")).train()
        ids = torch.ones(2, 300, dtype=torch.int64)
        with contextlib.closing(DeviceModel(tuned, "vulkan:0")) as model:
            for precision in (None, "bf16"):
                model.run(_loss, ids, seed=0, gradients=True, precision=precision)
    return splits
