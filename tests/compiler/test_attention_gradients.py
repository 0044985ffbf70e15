"""A step's graph has attention as two operations, stores nothing of length squared, and is still right."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers
from compiler.test_attention import GROUPED, Spelled, language_model, run
from compiler.test_masks import is_square
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training.replicas.against_autograd import same_draws
from training.replicas.architectures import ENCODER, bert, gpt2, images, llama, own_loss, shaken, text

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.compiler.trace.capture import capture
from potluck.compiler.trace.gradients import Gradients
from potluck.compiler.trace.tree_spec import flatten
from potluck.compiler.training import fuse_step
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, attention
from potluck.ir.graph import Weight
from potluck.ir.symbols import Binding, specialize
from potluck.weights.sources import Sources

LENGTH, SEED = 13, 5


def fused_step(model, loss_fn, batch, random=True):
    """The graph's operations, once their references have given the loss and gradients of a plain loop."""
    twin, sources, parameters = copy.deepcopy(model.train()), Sources(), list(model.parameters())
    weights = {
        id(t): Weight(sources.of("", t), tuple(t.shape), t.dtype) for t in (*parameters, *model.buffers())
    }
    subject = Gradients(lambda *given: (loss_fn(*given),), model, parameters, weights, sources)
    tensors, spec = flatten(batch)
    captured = capture(subject, spec, tensors, {})
    graph = fuse_step(specialize(captured.graph, Binding({})))
    step = compile_split(
        Split(graph.ops, (*graph.inputs, *graph.weights), graph.outputs), torch.device("cpu")
    )
    loss, *gradients = step(
        *tensors, torch.tensor(SEED), *(weight.load() for weight in graph.weights.values())
    )
    with same_draws(SEED) if random else contextlib.nullcontext():
        expected = loss_fn(twin, batch)
    expected.backward()
    torch.testing.assert_close(loss[0], expected.detach())
    theirs = [parameter.grad for parameter in twin.parameters() if parameter.grad is not None]
    largest = max(gradient.abs().max().item() for gradient in theirs)
    torch.testing.assert_close(gradients, theirs, rtol=0, atol=1e-5 * largest)
    return graph.ops


def counts(ops):
    return [sum(op.target is target for op in ops) for target in (ATTENTION, ATTENTION_BACKWARD)]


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
    "bloom": (lambda: language_model("bloom"), lambda: text(3, LENGTH)),
    "bert": (lambda: bert(1), lambda: text(3, LENGTH)),
    "vit": (vit, lambda: images(2, 16)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_gradients_come_from_the_fused_operations(name):
    build, batch = MODELS[name]
    ops = fused_step(model := build(), own_loss, batch())
    assert counts(ops) == [model.config.num_hidden_layers] * 2
    assert not is_square(ops, 5 if name == "vit" else LENGTH)


@pytest.mark.slow
def test_t5_keeps_the_plain_form_only_where_its_bias_needs_a_gradient():
    config = transformers.T5Config(
        vocab_size=131, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    batch = text(2, LENGTH) | {"labels": torch.randint(131, (2, 5))}
    assert counts(fused_step(transformers.T5ForConditionalGeneration(config), own_loss, batch)) == [1, 1]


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


def both_ways(m, x, depth, early):
    """The weights also mix the queries' side, as a gradient of the values would."""
    with torch.no_grad():
        weights = (m.q[:, :2] @ m.k.mT).softmax(-1)
        products = [lambda: weights @ m.v.sin(), lambda: weights.mT @ m.k[..., :depth]]
        return m.v.sum() + sum(product().sum() for product in products[:: -1 if early else 1])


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
    "transposed first": lambda m, x: m.q * both_ways(m, x, 4, early=True),
    "transposed, of another depth": lambda m, x: m.q * both_ways(m, x, 3, early=False),
}


@pytest.mark.parametrize("name", [*FUSED, *PLAIN])
def test_attention_is_fused_unless_more_than_its_gradients_is_asked_of_it(name):
    torch.manual_seed(0)
    model, x = Attends((FUSED | PLAIN)[name]), torch.randn(2, 5, 8)
    ops = fused_step(model, lambda model, x: model(x), x, random=name != "checkpointed")
    assert counts(ops) == [int(name in FUSED)] * 2


def test_a_query_that_sees_no_key_under_booleans_gives_zeros_and_no_gradient():
    def loss_fn(m, mask):
        return grouped(m.q, m.k, m.v, attn_mask=mask).square().sum()

    fused_step(Attends(None), loss_fn, torch.ones(5, 5).tril(-1).bool())


def future():
    return torch.ones(5, 5).triu(1).bool()


LOWEST = torch.finfo().min
# Each hides keys of some scores, given where the padding is.
HIDING = {
    "spans": lambda scores, padding: scores.masked_fill(future() | padding, LOWEST),
    "padding alone": lambda scores, padding: scores.masked_fill(padding, LOWEST),
    "any mask": lambda scores, padding: scores.masked_fill(future() ^ padding, LOWEST),
    "two terms": lambda scores, padding: scores.masked_fill(padding, -1e9).masked_fill(future(), -torch.inf),
    "two fills": lambda scores, padding: scores.masked_fill(padding, -1e9).masked_fill(future(), -1e9),
    "unequal fills": lambda scores, padding: scores.masked_fill(padding, -1e9).masked_fill(future(), LOWEST),
}


def hiding(name, q, k, v, padding):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return HIDING[name](q @ k.mT, padding[:, None, None]).softmax(-1) @ v


@pytest.mark.parametrize("name", HIDING)
@pytest.mark.parametrize("padded", [(2, 5), (0, 1)])
def test_a_query_whose_keys_a_finite_number_hides_gets_their_mean_and_its_gradient(name, padded):
    torch.manual_seed(0)
    model = Attends(lambda m, padding: hiding(name, m.q, m.k, m.v, padding))
    padding = torch.arange(5) < torch.tensor(padded)[:, None]
    assert counts(fused_step(model, lambda model, x: model(x), padding)) == [1, 1]
    run(Spelled(functools.partial(hiding, name)), model.q.data, model.k.data, model.v.data, padding)


def test_the_reference_gives_the_mean_to_a_row_that_a_finite_number_hides():
    query, key, value = torch.randn(3, 1, 2, 5, 4)
    result, _ = attention(query, key, value, torch.full((1, 1, 5, 5), LOWEST), None, 1.0, 0.0, None, 0.0)
    torch.testing.assert_close(result, value.mean(2, keepdim=True).expand_as(result))
