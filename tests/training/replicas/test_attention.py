"""A step on Vulkan runs attention as two operations, stores nothing of length squared, and is still right."""

import pytest
import torch
import transformers
from compiler.test_attention import GROUPED, language_model
from compiler.test_masks import is_square
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training.replicas.against_autograd import Pair
from training.replicas.architectures import ENCODER, bert, gpt2, images, llama, own_loss, shaken, text

from potluck.compiler import training
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD

LENGTH = 13


@pytest.fixture
def fused(monkeypatch, tmp_path):
    """The operations of the latest step, before any that the device lacks is decomposed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ops, with_spans = [], training.with_spans

    def spy(*arguments, **options):
        graph = with_spans(*arguments, **options)
        ops[:] = graph.ops
        return graph

    monkeypatch.setattr(training, "with_spans", spy)
    return ops


def counts(ops):
    return [sum(op.target is target for op in ops) for target in (ATTENTION, ATTENTION_BACKWARD)]


def check(model, loss_fn, batch, seed=5, **options):
    with Pair(model.train(), loss_fn) as pair:
        pair.check(batch, seed=seed, **options)
        assert not pair.device_model.fallbacks


def packed():
    positions = torch.tensor([[*range(4), *range(LENGTH - 4)], [*range(2, LENGTH), 0, 5]])
    tokens = torch.randint(131, positions.shape)
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens, "use_cache": False}


def unpadded():
    tokens = torch.randint(131, (2, LENGTH))
    return {"input_ids": tokens, "labels": tokens}


def left_padded():
    batch = text(3, LENGTH)
    return {name: tensor.flip(1) for name, tensor in batch.items()}


def mistral():
    return language_model("mistral", "sdpa", sliding_window=3, attention_dropout=0.2, **GROUPED)


def vit():
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, num_labels=10, num_hidden_layers=1, **ENCODER
    )
    return shaken(transformers.ViTForImageClassification(config))


MODELS = {
    "llama": (lambda: llama(1), unpadded),
    "llama, packed": (lambda: llama(1), packed),
    "mistral, padded on the left": (mistral, left_padded),
    "gemma2": (lambda: language_model("gemma2"), lambda: text(3, LENGTH)),
    "gpt2": (lambda: gpt2(1), lambda: text(3, LENGTH)),
    "bert": (lambda: bert(1), lambda: text(3, LENGTH)),
    "vit": (vit, lambda: images(2, 16)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_gradients_come_from_the_fused_operations(name, fused):
    build, batch = MODELS[name]
    check(model := build(), own_loss, batch())
    assert counts(fused) == [model.config.num_hidden_layers] * 2 and not is_square(
        fused, training_length(fused)
    )


def training_length(ops):
    return next(op for op in ops if op.target is ATTENTION).args[0].shape[2]


@pytest.mark.slow
def test_t5_keeps_the_plain_form_only_where_its_bias_needs_a_gradient(fused):
    config = transformers.T5Config(
        vocab_size=131, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    batch = text(2, LENGTH) | {"labels": torch.randint(131, (2, 5))}
    check(transformers.T5ForConditionalGeneration(config), own_loss, batch)
    assert counts(fused) == [1, 1]


class Attends(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.MultiheadAttention(8, 2, dropout=0.25, batch_first=True)
        self.q, self.k, self.v = (nn.Parameter(torch.randn(2, heads, 5, 4)) for heads in (4, 2, 2))

    def forward(self, x):
        return self.function(self, x).sin().sum() + 100


def grouped(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def slope(m, _):
    return torch.autograd.grad(grouped(m.q, m.k, m.v).square().sum(), m.q, create_graph=True)[0]


def hooked(m, _):
    weights = (m.q[:, :2] @ m.k.mT).softmax(-1)
    weights.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return weights @ m.v


def lowest(x):
    return torch.where(x[0, :, :5] + torch.eye(5) * 9 > 0, 0.0, torch.finfo().min)


FUSED = {
    "multi-head": lambda m, x: m.layer(x, x, x, need_weights=False, key_padding_mask=x[..., 0] > 1)[0],
    "grouped and causal": lambda m, _: grouped(m.q, m.k, m.v, is_causal=True, dropout_p=0.3, scale=0.9),
    "any mask": lambda m, x: grouped(m.q, m.k, m.v, attn_mask=lowest(x)),
    "values alone": lambda m, _: grouped(m.q.detach(), m.k.detach(), m.v),
    "keys alone": lambda m, _: grouped(m.q.detach(), m.k, m.v.detach()),
    "checkpointed": lambda m, _: checkpoint(lambda q: grouped(q, m.k, m.v), m.q, use_reentrant=False),
    "reentrant": lambda m, _: checkpoint(grouped, m.q, m.k, m.v, use_reentrant=True),
    "filled": lambda m, x: (m.k @ m.k.mT / 3).masked_fill(lowest(x) < 0, -1e9).softmax(-1) * 2 @ (m.v * 3),
}
PLAIN = {
    "learned mask": lambda m, _: grouped(m.q, m.k, m.v, attn_mask=m.layer.in_proj_weight[:5, :5]),
    "second derivative": slope,
    "hook": hooked,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUSED, *PLAIN])
def test_attention_is_fused_unless_more_than_its_gradients_is_asked_of_it(name, fused):
    torch.manual_seed(0)
    check(
        Attends((FUSED | PLAIN)[name]),
        lambda model, x: model(x),
        torch.randn(2, 5, 8),
        None if name == "checkpointed" else 5,
    )
    assert counts(fused) == [int(name in FUSED)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (1e-9, 1e9, 1e8, 1e-12), (1e6, 1e-6, 1e-9, 1e12)])
def test_in_mixed_precision_attention_neither_overflows_nor_underflows(sizes):
    def loss_fn(m, sizes):
        q, k, v = (x * size for x, size in zip((m.q, m.k, m.v), sizes, strict=False))
        return grouped(q, k, v, is_causal=True, dropout_p=0.2).square().sum() * sizes[3]

    torch.manual_seed(0)
    check(Attends(None), loss_fn, torch.tensor(sizes), precision="bf16", tolerance=5e-3)


@pytest.mark.slow
def test_a_llama_in_mixed_precision_is_as_close_as_eleven_bits_allow():
    torch.manual_seed(0)
    check(llama(1), own_loss, text(3, LENGTH), precision="bf16", tolerance=5e-3)
