"""Compiled steps on the CPU and on CUDA, and frozen weights in any compiled step, against a plain loop."""

import copy

import peft
import pytest
import torch
import transformers
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from torch import nn
from training import toy_models as toy
from training.test_vulkan import ROUNDING, four_bit, mlp, normalised, points

import potluck
from potluck.backends.torch.cpu import CpuBackend
from potluck.training.replicas.device_model import DeviceModel
from potluck.training.replicas.eager import EagerReplica

CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)
pytestmark = pytest.mark.filterwarnings("ignore:.* runs on the host")


@pytest.fixture(params=["cpu", "a cpu that copies", CUDA])
def device(request, monkeypatch):
    """A card's memory is apart from the model's, and the CPU's is not unless it is made to be."""
    monkeypatch.setattr(EagerReplica, "_loss", None)
    if request.param == "a cpu that copies":
        monkeypatch.setattr(
            CpuBackend, "upload", lambda _, region, x: region.block.update({region: x.clone()})
        )
        return "cpu"
    return request.param


def train(model, data, loss_fn, device, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": False, "recompute": True, **options}
    return potluck.train(model, data, loss_fn, devices=device, **options)


@pytest.mark.parametrize(
    ("optimizer", "loss_fn", "micro_batch_size"),
    [(four_bit, toy.squared_error, None), pytest.param(toy.sgd, toy.masked_error, 1, marks=pytest.mark.slow)],
)
def test_one_device_equals_a_plain_loop(device, optimizer, loss_fn, micro_batch_size):
    options = {"batch_size": 9, "epochs": 1, "optimizer": optimizer, "scheduler": toy.decay, "max_norm": 0.3}
    result = train(mlp(), points(), loss_fn, device, micro_batch_size=micro_batch_size, **options)
    expected = toy.plain_loop(mlp(), points(), loss_fn, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", CUDA])
def test_workers_share_batch_norm_and_equal_a_plain_loop(name):
    data, options = toy.images(dtype=torch.float32), {"batch_size": 8, "steps": 3, "optimizer": toy.sgd}
    result = train(normalised(), data, toy.squared_error, [name] * 3, shares=[1, 0, 3], **options)
    expected = toy.plain_loop(normalised(), data, toy.squared_error, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


@pytest.mark.slow
def test_dropout_resumes_bit_for_bit(device, tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 80), nn.Dropout(), nn.Linear(80, 80), nn.Linear(80, 2))

    whole = train(network, points(), toy.squared_error, device, steps=4)
    train(network, points(), toy.squared_error, device, steps=2, checkpoint_dir=tmp_path)
    rest = train(network, points(), toy.squared_error, device, steps=4, checkpoint_dir=tmp_path)
    toy.assert_same(rest.model, rest.loss_history, (whole.model, whole.loss_history), 0)


class Distilled(nn.Module):
    """Its teacher is frozen, and follows the student."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            self.teacher.weight.lerp_(self.student.weight, 0.25)
        return self.student(x) + self.teacher(x)


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", ["cpu", "vulkan:0", CUDA])
def test_a_frozen_weight_that_the_model_writes_stays_written(name):
    model, options = toy.seeded(Distilled, torch.float32), {"batch_size": 8, "steps": 3, "optimizer": toy.sgd}
    before = copy.deepcopy(model.state_dict())
    result = train(model, points(), toy.squared_error, name, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = toy.plain_loop(model, points(), toy.squared_error, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


def adapted_llama():
    """A LoRA over quantized weights, and the same over their dequantized values."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes))
    small = potluck.quantize(dense, "q4_0")
    dense.load_state_dict({name: tensor.clone() for name, tensor in small.state_dict().items()})
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    small, dense = (peft.get_peft_model(model, copy.deepcopy(config)) for model in (small, dense))
    peft.set_peft_model_state_dict(dense, peft.get_peft_model_state_dict(small))
    return small, dense


def next_token(model, ids):
    return (model(input_ids=ids, labels=ids, use_cache=False).loss,)


def loss_and_gradients(model, ids, autocast):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        (loss,) = next_token(model, ids)
    return loss.item(), torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def farthest(gradients, exact):
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(gradients, exact, strict=True))


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", ["cpu", "vulkan:0", CUDA])
@pytest.mark.sweep(keep=2)
def test_quantized_weights_stay_in_blocks_and_give_the_dequantized_gradients(name, precision):
    (small, dense), ids = adapted_llama(), torch.randint(96, (2, 19))
    expected, exact = loss_and_gradients(dense, ids, autocast=False)
    # In 16 bits the yardstick is the error of torch's own autocast.
    tolerance = 2 * farthest(loss_and_gradients(dense, ids, autocast=True)[1], exact) if precision else 1e-4
    device_model = DeviceModel(small, name)
    try:
        (loss,) = device_model.run(next_token, ids, seed=0, gradients=True, precision=precision)
        device_model.download_gradients()
        frozen = [weight for weight in device_model.session.homes() if len(weight.shape) > 1]
    finally:
        device_model.close()
    assert frozen and {weight.dtype for weight in frozen} == {torch.uint8}
    assert device_model.fallbacks == set() and loss == pytest.approx(expected, rel=tolerance / 10)
    assert farthest([p.grad for p in small.parameters() if p.requires_grad], exact) <= tolerance
