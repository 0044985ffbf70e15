"""With dropout and other noise on, every layout trains to the weights that one worker does."""

import os
import random

import numpy as np
import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from training import families

import potluck
from potluck.training.draws.sites import MicroBatch

pytestmark = pytest.mark.filterwarnings("error:This run may depend", "ignore:.* runs on the host")
# Workers and Vulkan take long to start, so only `make test-families` tries everything on them.
EVERY = os.environ.get("POTLUCK_SWEEP") == "all"
WIDTH = 4  # It is also the batch's size and the longest sample's length, so that no shape tells them apart.


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def train(model, data, loss_fn=None, **options):
    options = {"devices": "cpu", "batch_size": 4, "steps": 2, "optimizer": sgd, "verbose": False} | options
    return potluck.train(model, data, loss_fn, **options)


def assert_same(result, expected, model, tolerance=1e-4):
    assert result.loss_history == pytest.approx(expected.loss_history, rel=tolerance)
    first, ours, theirs = (
        torch.cat([p.detach().flatten() for p in each.parameters()])
        for each in (model, result.model, expected.model)
    )
    assert (ours - theirs).norm() < 10 * tolerance * (theirs - first).norm()


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def attend(model, x):
    y = F.scaled_dot_product_attention(*[heads(x)] * 3, dropout_p=0.3, is_causal=True)
    return y.transpose(1, 2).flatten(2)


def drop_path(model, x):
    return (
        x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.6) + x * (0.6 + torch.rand(x.shape[0], 1, 1)).floor()
    )


def recomputed(reentrant):
    return lambda model, x: F.dropout(checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=reentrant))


# Each takes and gives [batch, length, WIDTH].
NOISES = {
    "dropout": lambda model, x: F.dropout(F.dropout(x, 0.3).sin() * 2, 0.2, inplace=True),
    "features": lambda model, x: F.dropout1d(x.mT, 0.4).mT,
    "alpha": lambda model, x: F.feature_alpha_dropout(F.alpha_dropout(x, 0.3, True).mT, 0.3, True).mT,
    "attention": attend,
    "drop path": drop_path,
    "sequence first": lambda model, x: F.dropout(x.transpose(0, 1)).transpose(0, 1),
    "batch last": lambda model, x: F.dropout(x.permute(1, 2, 0)).permute(2, 0, 1),
    "batch by length": lambda model, x: F.dropout(x.flatten(0, 1)).view_as(x),
    "batch by heads": lambda model, x: (
        F.dropout(heads(x).flatten(0, 1)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)
    ),
    "length by batch": lambda model, x: (
        F.dropout(x.transpose(0, 1).flatten(0, 1)).view(-1, x.shape[0], WIDTH).transpose(0, 1)
    ),
    "joined twice": lambda model, x: F.dropout(torch.cat([x, x])).unflatten(0, (2, -1)).prod(0),
    "shared table": lambda model, x: x @ F.dropout(model.table) + F.dropout(model.table[None, : x.shape[1]]),
    "shared numbers": lambda model, x: x * torch.rand(()) + x.sin() * torch.rand(1),
    "normal": lambda model, x: x + torch.randn_like(x) + torch.randn(x.shape) * torch.normal(x.detach(), 2.0),
    "discrete": lambda model, x: x * torch.randint(3, x.shape) + torch.bernoulli(torch.full_like(x, 0.4)),
    "gumbel": lambda model, x: F.gumbel_softmax(x) + torch.empty_like(x).uniform_(1, 2),
    "checkpoint": recomputed(False),
    "reentrant checkpoint": recomputed(True),
}


class Noisy(nn.Module):
    def __init__(self, *noises):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight, self.table = (
            nn.Parameter(torch.randn(WIDTH, WIDTH, generator=generator) / 2) for _ in "ab"
        )
        self.noises = noises

    def forward(self, x):
        x = x @ self.weight
        return sum(noise(self, x) for noise in self.noises)


def sequences():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(length, WIDTH, generator=generator) for length in (2, 4, 1, 3, 4, 3, 2, 1)]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def over_tokens(model, x):
    real = (x != 0).any(2)
    return (model(x).sub(1).square().mean(2) * real).sum(), real.sum()


def on_sequences(model, **options):
    return train(model, sequences(), over_tokens, collate_fn=padded, **options)


@pytest.mark.parametrize("noise", NOISES)
def test_micro_batches_and_their_padding_change_no_draw(noise):
    model = Noisy(NOISES[noise])
    whole = on_sequences(model, shuffle=False)
    for size in (1, 3):
        assert_same(on_sequences(model, shuffle=False, micro_batch_size=size), whole, model, 1e-5)
    assert on_sequences(model, shuffle=False, seed=1).loss_history[0] != pytest.approx(whole.loss_history[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("divided", [False, True] if EVERY else [False])
def test_vulkan_draws_what_the_cpu_does(divided):
    model, options = Noisy(*NOISES.values()), {"steps": 1, "eval_data": sequences() if divided else None}
    options["optimizer"] = lambda parameters: torch.optim.SGD(parameters, lr=1e-3)
    result = on_sequences(model, devices="vulkan:0", micro_batch_size=3 if divided else None, **options)
    assert_same(result, expected := on_sequences(model, **options), model)
    ours, theirs = ([record.loss for record in each.eval_history] for each in (result, expected))
    assert ours == pytest.approx(theirs, rel=1e-4) and bool(ours) == divided


@pytest.mark.gpu
def test_a_gpu_draws_what_the_cpu_does():
    model, options = Noisy(*NOISES.values()), {"optimizer": lambda p: torch.optim.SGD(p, lr=1e-3)}

    def loss_fn(model, x):
        with torch.device(x.device):
            return over_tokens(model, x)

    expected = on_sequences(model, **options)
    for size in (None, 3):
        result = train(
            model, sequences(), loss_fn, collate_fn=padded, devices="cuda:0", micro_batch_size=size, **options
        )
        assert_same(result, expected, model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks(reentrant):
    model = Noisy(lambda model, x: F.dropout(F.dropout(x).sin()))
    assert_same(on_sequences(Noisy(recomputed(reentrant))), on_sequences(model), model, 1e-6)


def test_layer_drop_skips_the_same_layers_in_every_micro_batch():
    def layers(model, x):
        for _ in range(3):
            x = x if torch.rand(1) < 0.5 else F.dropout(x.transpose(0, 1)).transpose(0, 1) @ model.table
        return F.dropout(x)

    model = Noisy(layers)
    assert_same(on_sequences(model, steps=6, micro_batch_size=1), on_sequences(model, steps=6), model, 1e-5)


def test_evaluation_draws_alike_in_batches_of_any_size():
    model, options = Noisy(NOISES["normal"], NOISES["shared table"]), {"steps": 1, "eval_data": sequences()}
    whole, divided = (on_sequences(model, micro_batch_size=size, **options) for size in (None, 3))
    assert divided.eval_history[-1].loss == pytest.approx(whole.eval_history[-1].loss, rel=1e-5)


def masks_of_places(batch_size, steps):
    """For each place in a stream of equal samples, those of its two draws."""
    seen = []

    def loss_fn(model, x):
        masks = torch.stack([F.dropout(x, 0.25), F.dropout(x, 0.25)], 1) > 0
        seen.append(masks)
        return model(x).sum()

    train(nn.Linear(2000, 1), [torch.ones(2000)], loss_fn, batch_size=batch_size, steps=steps)
    return torch.cat(seen[-steps:])


def test_a_place_has_its_own_masks_whatever_the_batch_size():
    masks = masks_of_places(4, 6)
    assert torch.equal(masks, masks_of_places(12, 2))
    rows = masks.flatten(0, 1).double()
    assert abs(rows.mean() - 0.75) < 0.007  # five standard deviations, as below
    assert torch.corrcoef(rows).fill_diagonal_(0).abs().max() < 5 / 2000**0.5


def test_a_places_seed_is_its_own_however_the_stream_is_cut():
    def seeds(start, stop):
        return MicroBatch(None, range(start, stop), (0, "step")).sample_seeds()

    whole = seeds(0, 5000)
    assert torch.equal(torch.cat([seeds(start, start + 625) for start in range(0, 5000, 625)]), whole)
    flips = ((whole[1:] ^ whole[:-1])[:, None] >> torch.arange(64) & 1).float().mean(0)
    assert (flips - 0.5).abs().max() < 0.04  # Neighbours differ in each bit half of the time.


@pytest.mark.slow
def test_shared_batch_norm_and_dropout_train_alike_on_workers():
    model, data = (
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)),
        torch.randn(8, 4),
    )
    options = {"batch_size": 5, "steps": 3, "optimizer": sgd, "shuffle": False}
    one, two = (
        train(model, data, lambda model, x: model(x).square().mean(), **options | layout)
        for layout in ({}, {"devices": "cpu,cpu", "shares": [4, 1]})
    )
    assert_same(two, one, model)
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict())


def test_finding_the_batch_axis_leaves_no_trace_in_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    result = train(model, list(torch.randn(8, 4)), lambda model, x: model(x).square().mean(), steps=3)
    assert result.model[1].num_batches_tracked == 3


def test_finding_the_batch_axis_leaves_no_trace_in_attributes():
    def loss_fn(model, x):
        model.sizes.append(len(x))
        return model(x).square().mean()

    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    model.sizes = []
    assert train(model, list(torch.ones(4, 2)), loss_fn).model.sizes == [4, 4]


def test_a_loss_that_seeds_torchs_generator_gets_the_numbers_that_it_chose():
    drawn = []

    def loss_fn(model, x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            drawn.append(torch.rand(4))
        return F.dropout(model(x)).sum()

    train(nn.Linear(4, 4), list(torch.ones(4, 4)), loss_fn)
    assert all(map(torch.rand(4, generator=torch.Generator().manual_seed(3)).equal, drawn))


@pytest.mark.slow
def test_a_compiled_model_gets_new_masks_in_every_step():
    drop = torch.compile(lambda x: F.dropout(x), backend="aot_eager")
    options = {"steps": 4, "optimizer": lambda p: torch.optim.SGD(p, lr=0)}
    result = train(nn.Linear(4, 50), [torch.ones(4)], lambda model, x: drop(model(x)).sum(), **options)
    assert len(set(result.loss_history)) == 4


@pytest.mark.slow
def test_an_operation_that_torch_dispatches_in_python_still_runs():
    def loss_fn(model, x):
        return F.dropout(model(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))).sum()

    assert len(train(nn.Linear(4, 4), [torch.ones(4)], loss_fn).loss_history) == 2


def only_real_tokens(model, x):
    real = (x != 0).any(2)
    return x.masked_scatter(real[..., None], F.dropout(x[real]))


UNTIED = {
    "tokens": (only_real_tokens, r"drawn at .*test_layouts\.py:\d+"),
    "python": (lambda model, x: x * random.random(), "from `random`"),
    "numpy": (lambda model, x: x * np.random.rand(), "`np.random`"),
    "randperm": (lambda model, x: F.dropout(x[..., torch.randperm(WIDTH)]), "torch.randperm"),
}


@pytest.mark.parametrize("noise", UNTIED)
def test_draws_that_belong_to_no_sample_repeat_and_a_divided_run_says_so_once(noise):
    model, results = Noisy(UNTIED[noise][0]), []
    on_sequences(model, shuffle=False)
    for _ in range(2):
        with pytest.warns(UserWarning, match=UNTIED[noise][1]) as said:
            results.append(on_sequences(model, shuffle=False, micro_batch_size=1))
        assert len(said) == 1
    assert results[0].loss_history == results[1].loss_history


def encoder():
    torch.manual_seed(0)
    layers = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.2), 2, enable_nested_tensor=False
    )

    def loss_fn(model, x):
        real = (x != 0).any(2)
        y = model(x.transpose(0, 1), src_key_padding_mask=~real).transpose(0, 1)
        return ((y - x.flip(2)).square().mean(2) * real).sum(), real.sum()

    return layers, sequences(), loss_fn, padded


def family(name, **options):
    """Samples of unequal lengths, so that each layout pads them otherwise."""
    model, data = families.build(name, **options)
    if "input_ids" in data[0]:
        data = [
            {key: value[: sample["attention_mask"].sum()] for key, value in sample.items()} for sample in data
        ]
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2
    return model, data, None, None


def lora():
    import peft

    base, data, *_ = family("CausalLM/llama", attention_dropout=0.2)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.3, init_lora_weights=False)
    return peft.get_peft_model(base, config), data, None, None


MODELS = {
    "encoder": encoder,
    "gpt2": lambda: family("CausalLM/gpt2"),
    "bert": lambda: family("MaskedLM/bert"),
    "vit with drop path": lambda: family(
        "ImageClassification/dinov2", drop_path_rate=0.4, attention_probs_dropout_prob=0.2
    ),
    "lora": lora,
}
LAYOUTS = {
    "micro": {"micro_batch_size": 3},
    "workers": {"devices": "cpu,cpu", "shares": [3, 1]},
    "vulkan": {"devices": "vulkan:0"},
    "cuda": {"devices": "cuda:0", "micro_batch_size": 3},
}


def cases():
    for name in MODELS:
        yield pytest.param(name, "cuda", marks=pytest.mark.gpu)
        for layout in "micro", "workers", "vulkan":
            if EVERY or layout == "micro" or (name, layout) in {("encoder", "workers"), ("gpt2", "vulkan")}:
                yield name, layout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_models_train_to_the_same_weights(name, layout, request):
    if layout == "vulkan":
        request.getfixturevalue("driver")
    model, data, loss_fn, collate_fn = MODELS[name]()
    one, other_seed, result = (
        train(model, data, loss_fn, collate_fn=collate_fn, shuffle=False, **options)
        for options in ({}, {"seed": 1}, LAYOUTS[layout])
    )
    assert_same(result, one, model)
    with pytest.raises(AssertionError):
        assert_same(other_seed, one, model)
