"""Each backward operation under the options that the real architectures leave out."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training.replicas.against_autograd import Pair, check

from potluck.compiler.passes.training import tiles


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class After(nn.Module):
    """A layer whose input is a parameter, so that the input's gradient is compared too."""

    def __init__(self, layer, *shape):
        super().__init__()
        self.x, self.layer = nn.Parameter(torch.randn(shape)), layer
        for parameter in self.parameters():
            nn.init.normal_(parameter)


def check_layer(layer, *shape, **options):
    model = After(layer, *shape)
    with torch.no_grad():
        weights = torch.rand_like(layer(model.x)) + 0.5
    check(model, lambda model, weights: (model.layer(model.x) * weights).square().sum(), weights, **options)


LAYERS = {
    "grouped convolution": lambda: (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), 2, 4, 8, 7),
    "transposed convolution": lambda: (nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), 2, 3, 4, 5),
    "convolution in time": lambda: (nn.Conv1d(3, 5, 4, 3, 1), 2, 3, 12),
    "max pool": lambda: (nn.MaxPool2d(3, (2, 1), 1, (2, 1), ceil_mode=True), 2, 2, 10, 7),
    "average pool": lambda: (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), 2, 2, 8, 7),
    "average pool with gaps": lambda: (nn.AvgPool2d(2, 3, 1, ceil_mode=True), 2, 9, 8),
    "adaptive pool": lambda: (nn.AdaptiveAvgPool2d((3, 7)), 2, 2, 8, 5),
    "plain layer norm": lambda: (nn.LayerNorm((3, 5), elementwise_affine=False), 4, 3, 5),
    "group norm": lambda: (nn.GroupNorm(2, 4), 3, 4, 5),
    "untracked batch norm": lambda: (nn.BatchNorm1d(3, affine=False, track_running_stats=False), 9, 3),
    "frozen batch norm": lambda: (nn.BatchNorm1d(3).eval(), 4, 3, 5),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_a_layers_gradients(name):
    check_layer(*LAYERS[name]())


def test_a_convolution_in_mixed_precision():
    check_layer(nn.Conv2d(4, 8, 3, padding=1), 2, 4, 6, 6, precision="bf16", tolerance=2e-3)


@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_mixed_precision_neither_overflows_nor_underflows(size):
    model = After(nn.Linear(16, 16, bias=False), 16, 16)
    loss_fn = lambda model, size: model.layer(model.x * size).square().sum()  # noqa: E731
    check(model, loss_fn, torch.tensor(size), precision="bf16", tolerance=2e-3)


def test_padded_and_divided_products_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(tiles, "_WORTH_PADDING", 0)
    monkeypatch.setattr(tiles, "_SHORTEST_PART", 8)
    check_layer(nn.Linear(16, 29), 128, 16)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 5), {"weight": torch.arange(1.0, 6), "label_smoothing": 0.1}),
        ((2, 5, 3, 2), {"reduction": "none", "ignore_index": 3}),
    ],
)
def test_cross_entropy_leaves_ignored_labels_out(shape, options):
    labels = torch.randint(5, shape[:1] + shape[2:])
    labels[0] = options.get("ignore_index", -100)
    model = After(None, *shape)
    check(model, lambda model, labels: F.cross_entropy(model.x, labels, **options).square().sum(), labels)


@pytest.mark.parametrize(("rows", "columns", "places"), [(7, 6, 50), (2100, 4, 66_000), (3, 1100, 9)])
@pytest.mark.slow
def test_an_embeddings_gradient_skips_padding_and_repeats_to_the_bit(rows, columns, places):
    model = nn.Embedding(rows, columns, padding_idx=1)
    batch = torch.randint(rows, (places,)), torch.rand(places, columns)
    with Pair(
        model, lambda model, batch: (model(batch[0]) * batch[1]).square().sum() + model(batch[0]).sum()
    ) as pair:
        pair.check(batch)
        first = model.weight.grad
        pair.check(batch)
    assert torch.equal(first, model.weight.grad) and not first[1].any()


def test_attention_gives_a_row_that_sees_nothing_no_gradient():
    mask = torch.rand(5, 5) < 0.6
    mask[2] = False

    def loss_fn(model, mask):
        return F.scaled_dot_product_attention(*model.x, mask).square().sum()

    check(After(None, 3, 2, 2, 5, 4), loss_fn, mask)


def test_dropout_keeps_its_share_and_follows_the_seed():
    model = After(nn.Dropout(0.25), 200, 200)
    with Pair(model, lambda model, _: model.layer(model.x).sum()) as pair:
        masks = []
        for seed in (1, 1, 2, 2**64 - 1):
            pair.device_model.clear_gradients()
            pair.device_model.run(pair.function, (), seed=seed, gradients=True)
            pair.device_model.download_gradients()
            assert model.x.grad.unique().tolist() == pytest.approx([0, 4 / 3])
            masks.append((model.x.grad > 0).float().flatten())
    assert torch.equal(masks[0], masks[1])
    others = torch.stack([*masks[1:], masks[0].roll(1), masks[0].roll(200)])
    assert (others.mean(1) - 0.75).abs().max() < 0.01
    assert (torch.corrcoef(others) - torch.eye(5)).abs().max() < 0.02


def test_a_gradient_of_zeros_that_have_no_memory_is_zero():
    def loss(model, x):
        return model.weight.sgn().sum() + (model.bias.sgn() * model.bias * x).sum()

    check(nn.Linear(4, 3), loss, torch.randn(5, 3))


class Reversible(torch.autograd.Function):
    """Keeps no activations, and reaches the layer's weights by a backward pass of its own."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.requires_grad_()).backward(grad)
        return x.grad, None


@pytest.mark.parametrize(
    "run", [partial(checkpoint, use_reentrant=True), lambda f, x: Reversible.apply(x, f)]
)
def test_a_backward_pass_inside_the_backward_pass_reaches_its_weights(run):
    def loss(model, x):
        hidden = run(model[0], x.detach().requires_grad_())
        return model[1](run(model[1], teacher(hidden))).square().sum()

    teacher = nn.Linear(4, 4)
    check(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), loss, torch.randn(5, 4), torch.randn(3, 4))
    assert type(teacher.weight.grad) is torch.Tensor  # The eager twin's, and nothing that the trace made.


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks_of_dropout(reentrant):
    def loss(model, x):
        x = model[0](x)
        for layer in model[1:]:
            x = checkpoint(layer, x, use_reentrant=reentrant) if model is pair.model else layer(x)
        return x.square().sum()

    layers = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8)) for _ in range(3)]
    with Pair(nn.Sequential(*layers), loss) as pair:
        pair.check(torch.randn(5, 8), seed=3)
