"""Every gradient of the real architectures, with no operation on the CPU."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from training.replicas.against_autograd import check
from training.replicas.architectures import bert, gpt2, images, llama, own_loss, resnet18, text


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_perceptron_at_every_batch_size_takes_two_captures():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    batches = [(torch.randn(n, 4), torch.randint(2, (n,))) for n in (32, 7, 1, 16)]
    assert check(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), *batches) == 2


@pytest.mark.slow
def test_gpt2_with_dropout_and_padding():
    check(gpt2(), own_loss, text(3, 40), seed=5)


@pytest.mark.parametrize("build", [llama, bert])
@pytest.mark.slow
@pytest.mark.sweep(keep=1)
def test_a_transformer_with_padding(build):
    check(build(), own_loss, text(3, 40), seed=5)


@pytest.mark.slow
def test_resnet18_and_its_running_statistics():
    check(resnet18(), own_loss, images(4), tolerance=2e-4)


@pytest.mark.slow
def test_mixed_precision_is_as_close_as_eleven_bits_allow():
    check(gpt2(), own_loss, text(3, 40), seed=5, precision="bf16", tolerance=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("bf16", 5e-3)])
def test_a_gpt2_large_enough_for_every_fast_path(precision, tolerance):
    """Its products are padded and cut into parts, and take the largest tiles."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, vocab_size=9001)).train()
    tokens = torch.randint(9001, (4, 512))
    check(
        model,
        own_loss,
        {"input_ids": tokens, "labels": tokens},
        seed=5,
        precision=precision,
        tolerance=tolerance,
    )
