"""Fused attention gives autograd's gradients on Vulkan, in memory that is linear in the length."""

import pytest
import torch
from compiler.test_attention import language_model
from compiler.test_attention_gradients import LENGTH, MODELS, Attends, counts, grouped, hiding
from compiler.test_masks import is_square
from training.replicas.against_autograd import Pair, check
from training.replicas.architectures import own_loss

import potluck
from potluck.ir.ops import unrolled

pytestmark = pytest.mark.slow


# Compiling a model's shaders takes a software driver long, so it gets one of them.
@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("llama, packed", "bf16", 5e-3),
        pytest.param("mistral, padded on the left", None, 2e-5, marks=pytest.mark.gpu),
        pytest.param("gemma2", None, 2e-5, marks=pytest.mark.gpu),
    ],
)
def test_the_device_runs_the_fused_operations(name, precision, tolerance):
    torch.manual_seed(0)
    build, batch = MODELS[name]
    with Pair(build().train(), own_loss) as pair:
        pair.check(batch(), seed=5, precision=precision, tolerance=tolerance)
        (schedule,) = pair.device_model.session._bound
    ops = list(unrolled(schedule.graph.ops))
    assert counts(ops) == [pair.model.config.num_hidden_layers] * 2
    assert not (schedule.fallbacks or is_square(ops, LENGTH))


def test_in_mixed_precision_attention_neither_overflows_nor_underflows():
    def loss_fn(m, sizes):
        q, k, v = (x * size for x, size in zip((m.q, m.k, m.v), sizes, strict=False))
        return grouped(q, k, v, is_causal=True, dropout_p=0.2).square().sum() * sizes[3]

    torch.manual_seed(0)
    sizes = torch.tensor([(1, 1, 1, 1), (1e-9, 1e9, 1e8, 1e-12), (1e6, 1e-6, 1e-9, 1e12)])
    check(Attends(None), loss_fn, *sizes, seed=5, precision="bf16", tolerance=5e-3)


@pytest.mark.parametrize("name", ["spans", pytest.param("two terms", marks=pytest.mark.gpu)])
def test_a_query_whose_keys_a_finite_number_hides_gets_their_mean(name):
    torch.manual_seed(0)
    model = Attends(lambda m, padding: hiding(name, m.q, m.k, m.v, padding))
    check(model, lambda model, x: model(x), torch.arange(5) < torch.tensor([[2], [5]]))


def test_a_label_that_padding_predicts_has_torchs_gradient_and_a_warning():
    tokens, model = torch.arange(3, 8), language_model("gemma2")
    sample = {"input_ids": tokens, "attention_mask": tokens > 4, "labels": tokens.where(tokens > 4, -100)}

    def change(device):
        options = {"batch_size": 1, "steps": 1, "optimizer": lambda p: torch.optim.SGD(p, lr=1.0)}
        trained = potluck.train(model, [sample], own_loss, devices=device, verbose=False, **options).model
        pairs = zip(trained.parameters(), model.parameters(), strict=True)
        return torch.cat([(new - old).flatten() for new, old in pairs])

    with pytest.warns(UserWarning, match="A label that follows padding"):
        found = change("vulkan:0")
    expected = change("cpu")
    assert (found - expected).norm() < 1e-4 * expected.norm()
