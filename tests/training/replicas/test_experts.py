"""Frozen experts train through the device's own kernels, and quantized ones are never unpacked whole."""

import copy

import pytest
import torch
import transformers

import potluck
from potluck.backends import blocks
from potluck.ir.ops import unrolled
from potluck.models.adapters.lora import layers_named, with_lora
from potluck.training.replicas.device_model import DeviceModel

pytestmark = pytest.mark.slow

CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)
VULKAN = pytest.param("vulkan:0", marks=pytest.mark.sweep)
TOKENS = torch.randint(128, (3, 20), generator=torch.Generator().manual_seed(0))


def mixture(family="mixtral", spelling="grouped_mm", mix="q4_0", dtype=torch.float32):
    if spelling == "grouped_mm" and transformers.__version__.startswith("5.17."):
        spelling = "batched_mm"  # Its grouped products read counts in the backward pass, which no trace can.
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, num_local_experts=4, num_experts_per_tok=2, initializer_range=0.2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=spelling, dtype=dtype
    )
    model = potluck.quantize(model, mix) if mix else model
    model = with_lora(model, layers_named(model, None), rank=4, alpha=8, dropout=0, seed=0)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.05)
    return model.train()


def loss_of(model, tokens):
    return (model(input_ids=tokens, labels=tokens).loss,)


def operations_of_a_step(model, device, precision=None, tolerance=2e-5):
    """After checking its gradients against autograd's."""
    twin, device_model = copy.deepcopy(model), DeviceModel(model, device)
    loss_of(twin, TOKENS)[0].backward()
    try:
        device_model.run(loss_of, TOKENS, seed=0, gradients=True, precision=precision)
        device_model.download_gradients()
    finally:
        device_model.close()
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in (model, twin)
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert not device_model.fallbacks
    ops = list(unrolled(device_model.largest[True].graph.ops))
    assert not [op.name for op in ops if "sort" in op.name or "grouped_mm" in op.name]
    return ops


@pytest.mark.parametrize("device", ["cpu", VULKAN, CUDA])
@pytest.mark.parametrize(
    ("family", "spelling"), [("mixtral", "grouped_mm"), ("gpt_oss", "grouped_mm"), ("mixtral", "batched_mm")]
)
def test_quantized_experts_are_read_in_their_blocks_in_both_passes(family, spelling, device, monkeypatch):
    monkeypatch.setattr(blocks, "SCRATCH_BYTES", 64 << 10)  # A third of the larger stack.
    ops = operations_of_a_step(mixture(family, spelling), device)
    names = [op.name.split(".")[1] for op in ops if "expert" in op.name]
    assert names == ["quantized_expert_linear"] * 2 + ["quantized_expert_linear_backward"] * 2
    assert not [op for op in ops if "dequantize" in op.name and op.outputs[0].shape[0] == 4]


@pytest.mark.parametrize(
    ("device", "spelling"),
    [
        ("cpu", "grouped_mm"),
        ("cpu", "batched_mm"),
        ("vulkan:0", "grouped_mm"),
        pytest.param("cuda:0", "grouped_mm", marks=pytest.mark.gpu),
    ],
)
def test_they_multiply_in_16_bits_where_the_other_layers_do(device, spelling):
    ops = operations_of_a_step(mixture(spelling=spelling), device, "bf16", tolerance=0.1)
    assert [op.args[0].dtype.itemsize for op in ops if "expert" in op.name] == [2] * 4


@pytest.mark.parametrize("device", ["cpu", VULKAN, CUDA])
def test_frozen_experts_that_are_not_quantized_stay_on_the_device_too(device):
    ops = operations_of_a_step(mixture(mix=None), device)
    assert [op.name for op in ops if "expert" in op.name] == ["potluck.expert_linear.default"] * 4


def test_a_scheduled_model_that_reads_its_experts_gradients_gets_them():
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("this transformers has no such operation")

    class Backward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = torch.nn.Parameter(torch.randn(4, 16, 32), requires_grad=False)

        def forward(self, x, experts, gradient):
            chosen, order = torch.sort(experts)
            ends = torch.histc(chosen.float(), bins=4, min=0, max=3).cumsum(0, dtype=torch.int32)
            backward = torch.ops.transformers.grouped_mm_fallback_backward
            of_rows, of_stack = backward(x[order], self.stack, ends, gradient[order])
            return torch.empty_like(of_rows).index_copy(0, order, of_rows), of_stack + 1

    torch.manual_seed(0)
    model, inputs = Backward(), (torch.randn(8, 16), torch.randint(4, (8,)), torch.randn(8, 32))
    with potluck.schedule(model, devices="cpu") as program:
        torch.testing.assert_close(program(*inputs), model(*inputs))
