"""A weight that is larger than the driver's largest allocation stays on the device, in pieces."""

import dataclasses

import pytest
import torch
import transformers

import potluck
from potluck.backends.vulkan.runtime.device import VulkanDevice

LARGEST = 96 << 10


@pytest.fixture
def small_allocations(driver, monkeypatch):
    """Kernels and plans get the limit. The runtime's own buffers, such as that for copies, do not."""
    real, opened = driver.adapters[0], VulkanDevice.__init__
    limits = dataclasses.replace(real.limits, allocation_bytes=LARGEST)
    monkeypatch.setattr(driver, "adapters", [dataclasses.replace(real, limits=limits)])
    monkeypatch.setattr(VulkanDevice, "__init__", lambda device, _, name: opened(device, real, name))


@pytest.mark.slow
@pytest.mark.usefixtures("small_allocations")
@pytest.mark.parametrize("quantized", [False, True])
def test_tied_embeddings_are_divided_once_and_give_the_same_logits(quantized):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=3001, tie_word_embeddings=True, **sizes)
    ).eval()
    model.lm_head.bias = torch.nn.Parameter(torch.randn(3001))
    model = potluck.quantize(model, "q8_0") if quantized else model
    ids = torch.tensor([[0, 375, 376, 1000, 1001, 3000]])
    with potluck.schedule(model, "vulkan:0") as program, torch.no_grad():
        torch.testing.assert_close(program(ids, use_cache=False).logits, model(ids).logits)
        plan = program.plan(ids, use_cache=False)
        assert not plan.fallbacks
        assert 2 * LARGEST < sum(plan.weight_bytes) < 1.5 * 3001 * (68 if quantized else 256) + (64 << 10)
        for bad in (-1, 3001):
            with pytest.raises(IndexError):
                program(ids.where(ids > 0, bad), use_cache=False)
