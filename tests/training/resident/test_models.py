"""Every gradient of the real architectures, with no operation on the CPU."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from training.resident.against_autograd import check

TEXT = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shaken(model):
    """Biases start at zero and norms at one, which would hide a factor that is left out."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def gpt2(**options):
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=64, **TEXT, **options)
    return shaken(transformers.GPT2LMHeadModel(config))


def llama():
    config = transformers.LlamaConfig(num_key_value_heads=2, **ENCODER, **TEXT)
    return shaken(transformers.LlamaForCausalLM(config))


def bert():
    return shaken(transformers.BertForMaskedLM(transformers.BertConfig(**ENCODER, **TEXT)))


def resnet18(width=8):
    sizes = [width, 2 * width, 4 * width, 8 * width]
    config = transformers.ResNetConfig(
        embedding_size=width, hidden_sizes=sizes, depths=[2, 2, 2, 2], layer_type="basic", num_labels=10
    )
    return shaken(transformers.ResNetForImageClassification(config))


def text(rows, length):
    """Padded rows, whose padding is ignored."""
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    tokens = torch.randint(131, (rows, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def images(rows, side=64):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


def own_loss(model, batch):
    return model(**batch).loss


def test_a_perceptron_at_every_batch_size_takes_three_captures():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    batches = [(torch.randn(n, 4), torch.randint(2, (n,))) for n in (32, 7, 1, 16, 2, 4)]
    assert check(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), *batches) == 3


@pytest.mark.parametrize("build", [gpt2, llama, bert])
def test_a_transformer_with_dropout_and_padding_takes_new_shapes_without_a_capture(build):
    assert check(build(), own_loss, text(2, 8), text(3, 40), text(4, 13), seed=5) == 2


def test_gpt2_without_a_mask_and_with_its_own_attention():
    tokens = torch.randint(131, (2, 40))
    for implementation in ("sdpa", "eager"):
        model = gpt2(attn_implementation=implementation).eval()
        check(model, own_loss, {"input_ids": tokens, "labels": tokens})


def test_resnet18_and_its_running_statistics():
    assert check(resnet18(), own_loss, images(4), images(3), tolerance=2e-4) == 2


@pytest.mark.parametrize(("build", "batch"), [(gpt2, lambda: text(3, 40)), (llama, lambda: text(3, 40))])
def test_mixed_precision_is_as_close_as_eleven_bits_allow(build, batch):
    check(build(), own_loss, batch(), seed=5, precision="bf16", tolerance=5e-3)
