"""A loop of the user's own gives what it gives without `wrap`."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from wrapping.loops import (
    DEVICE,
    batch,
    gradients,
    loss_of,
    perceptron,
    products_on_the_host,
    same_as_plain,
    train,
)

import potluck

slow = pytest.mark.slow
devices = pytest.mark.parametrize(
    "device", [pytest.param(DEVICE, marks=slow), "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
)


@devices
@pytest.mark.parametrize(
    ("kind", "set_to_none"),
    [(potluck.AdamW4bit, True), pytest.param(torch.optim.AdamW, False, marks=slow)],
)
def test_a_loop_with_clipping_accumulation_and_a_schedule_is_unchanged(device, kind, set_to_none):
    def loop(model):
        optimizer, seen = kind(model.parameters(), lr=1e-2), []
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        for step in range(6):
            loss = loss_of(model, step, rows=4 + step % 3)
            (loss / 2 if loss.item() > 0 else loss).backward()
            if step % 2:
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad(set_to_none)
        return seen, optimizer.state_dict()["state"]

    same_as_plain(loop, devices=device)


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.01, fused=True),
        lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3),
    ],
)
def test_any_optimizer_steps(make):
    def loop(model):
        optimizer = make(model.parameters())

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)]

    same_as_plain(loop, atol=2e-4)


@slow
def test_with_adamw4bit_only_the_batch_and_the_results_cross(traffic):
    model = perceptron(256)
    optimizer = potluck.AdamW4bit(model.parameters())  # Made before, as it may be.
    potluck.wrap(model, DEVICE)
    for step in range(4):
        traffic.reset()
        with products_on_the_host() as products:
            loss_of(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        assert not products
    # Forward, zeroing, backward, norms and the step.
    assert traffic.runs == 5 and traffic.up + traffic.down < 512


@slow
def test_an_unread_result_crosses_only_if_the_inputs_would_cost_more_to_keep(traffic):
    class Scored(nn.Linear):
        def forward(self, x):
            return (scores := super().forward(x)).mean(), scores

    for inputs, outputs, crosses in [(256, 128, True), (128, 256, False)]:
        model, x = potluck.wrap(Scored(inputs, outputs), DEVICE), torch.randn(256, inputs)
        expected = F.linear(x, model.weight, model.bias)
        traffic.reset()
        _, scores = model(x)
        assert traffic.down == 4 + crosses * expected.nbytes
        x.zero_()
        torch.testing.assert_close(scores, expected)


@slow
def test_with_another_optimizer_only_what_is_trained_crosses(traffic):
    model = potluck.wrap(perceptron(256), DEVICE)
    model[:3].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 2)
    traffic.reset()
    train(model, optimizer, 1)
    trained = sum(p.nbytes for p in model[4].parameters())
    assert trained <= traffic.up < trained + 512 and trained <= traffic.down < trained + 512


def normed():
    return nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 3)
    )


@slow
@devices
def test_modes_and_freezing_take_effect_midway(device):
    def loop(model):
        optimizer = potluck.AdamW4bit(model.parameters(), lr=0.01)
        model[3].requires_grad_(False)
        seen = train(model, optimizer, 2)
        with torch.no_grad():
            seen.append(model.eval()(batch()[0]))
            assert not seen[-1].requires_grad
        model.train().requires_grad_(True)[0].requires_grad_(False)
        seen += train(model, optimizer, 2)
        with torch.inference_mode():
            seen.append(model(batch(9)[0]))
        model[3].requires_grad_(False)
        return seen, train(model, optimizer, 1)

    same_as_plain(loop, normed, device)


@slow
@devices
def test_several_forward_passes_keep_their_activations(device, traffic):
    def loop(model):
        for step in range(3):
            traffic.reset()
            model.zero_grad()
            a, b, c = (model(batch(step + i)[0]) for i in range(3))
            ((a - b).square().sum() + (b * c).sum()).backward()

    same_as_plain(loop, normed, device)
    assert traffic.runs == (7 if device == DEVICE else 0)  # Three of each pass, and the zeroing.


@slow
def test_a_gan_trains_with_spectral_norm_and_a_retained_graph():
    def make():
        critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 8)), nn.LeakyReLU(), nn.Linear(8, 1))
        return nn.ModuleList([perceptron(), critic])

    def loop(both, wrap):
        maker, critic = (potluck.wrap(each, DEVICE) if wrap else each for each in both)
        optimizers = potluck.AdamW4bit(maker.parameters()), torch.optim.Adam(critic.parameters())
        for step in range(3):
            x, _ = batch(step)
            fake = critic(maker(x))
            real = critic(x[:, :3])
            both.zero_grad()
            (F.softplus(fake) + F.softplus(-real)).mean().backward(retain_graph=True)
            maker.zero_grad()
            F.softplus(-fake).mean().backward(inputs=list(maker.parameters()))
            for optimizer in optimizers:
                optimizer.step()
        return both.state_dict(), gradients(both), critic[0].weight.detach()

    torch.manual_seed(0)
    plain = make()
    torch.manual_seed(0)
    torch.testing.assert_close(loop(make(), True), loop(plain, False), atol=2e-5, rtol=1e-4)


@slow
def test_inputs_get_gradients_and_autograd_grad_leaves_grad_alone():
    def loop(model):
        x = batch()[0].requires_grad_()
        (saliency,) = torch.autograd.grad(model(x * 2).max(), x)
        assert all(p.grad is None for p in model.parameters())
        asked = torch.autograd.grad(loss_of(model), [model[0].weight, model[4].bias])
        assert all(p.grad is None for p in model.parameters())
        model(x).square().sum().backward()
        return saliency, asked, x.grad

    same_as_plain(loop)


@slow
@pytest.mark.parametrize("kind", [torch.optim.SGD, potluck.AdamW4bit])
def test_parameters_may_be_used_outside_the_model_and_have_hooks(kind):
    def loop(model):
        optimizer, seen = kind(model.parameters(), lr=0.05), []
        model[0].bias.register_hook(lambda gradient: gradient * 3)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for step in range(3):
            optimizer.zero_grad(set_to_none=step == 1)
            for part in range(2):
                (loss_of(model, step + part) + model[2].weight.square().sum()).backward()
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
        return seen

    same_as_plain(loop)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(6, 8), nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 4)])
        self.scale = 1.0

    def forward(self, x):
        hidden = self.body(x).tanh() * self.scale
        self.penalty = hidden.square().mean()
        return {"small": self.heads[0](hidden), "large": self.heads[1](hidden), "x": x, "hidden": hidden}


@slow
@devices
def test_any_result_may_get_the_gradient_even_after_the_model_has_changed(device):
    def loop(model):
        seen = []
        for names in (["large"], ["small", "hidden"], ["large"]):
            model.zero_grad()
            results = model(batch()[0])
            model.scale += 1
            (sum(results[name].square().sum() for name in names) + model.penalty).backward()
            seen.append(gradients(model))
        return seen

    assert same_as_plain(loop, TwoHeads, device)[0]["heads.0.weight"] is None


class Sorting(nn.Linear):
    """Vulkan has no sort, so values wait on the host between the passes."""

    def forward(self, x):
        return super().forward(x.mul_(2)).sort(-1).values * self.bias.sort().values


@slow
def test_operations_that_fall_back_and_writes_to_inputs_are_right():
    def loop(model):
        leaf = batch()[0].requires_grad_()
        first, second = leaf * 1, leaf * 3
        loss = (model(first) * model(second)).sum() + first.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return first, leaf.grad

    same_as_plain(loop, lambda: Sorting(6, 4))


@slow
def test_dropout_follows_torchs_seed_and_a_repeated_pass_draws_the_same():
    model = potluck.wrap(nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.5)), DEVICE)
    x = batch()[0]
    torch.manual_seed(3)
    first, second = model(x), model(x)  # The arena grows for the second, which loses the first's activations.
    first.sum().backward()
    assert not torch.equal(first, second) and 0.3 < (first == 0).float().mean() < 0.7
    torch.testing.assert_close(model[0].bias.grad, 2.0 * (first != 0).sum(0))
    for reentrant in (False, True):
        model.zero_grad()
        torch.manual_seed(3)
        (again := checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant)).sum().backward()
        torch.testing.assert_close((again, model[0].bias.grad), (first, 2.0 * (first != 0).sum(0)))


@slow
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_mixed_precision_rounds_a_little(device, precision):
    plain = perceptron(32)
    model = potluck.wrap(copy.deepcopy(plain), device, precision=precision)
    loss_of(plain).backward()
    x, y = batch()
    with torch.autocast("cpu", enabled=not precision):
        scores = model(x if precision else x.bfloat16())
        loss = F.cross_entropy(scores, y)
    loss.backward()
    assert scores.dtype == (torch.bfloat16 if device == "cpu" and not precision else torch.float32)
    error = (model[0].weight.grad - plain[0].weight.grad).norm() / plain[0].weight.grad.norm()
    assert 1e-5 < error < 3e-2


def _act(model, optimizer, held, choice, seed):
    parameter = list(model.parameters())[seed % 5]
    match choice:
        case 0 | 1 | 2:
            loss_of(model, seed).backward()
        case 3 | 4:
            optimizer.step()
        case 5:
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
        case 6:
            return nn.utils.clip_grad_norm_(model.parameters(), 0.3, norm_type=[2, 2, 1][seed % 3])
        case 7:
            parameter.data.mul_(0.9)
        case 8:
            parameter.requires_grad_(not parameter.requires_grad or parameter is model[3].bias)
        case 9 if parameter.grad is not None:
            parameter.grad /= 3
        case 10:
            parameter.grad = torch.full_like(parameter, 0.1)
        case 11:
            held.append([parameter.detach(), parameter.grad, model[1].running_var[1:]][seed % 3])
        case 12:
            return [each if each is None else each.clone() for each in (held.pop() if held else None,)]
        case 13:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        case 14:
            model.train(seed % 3 > 0)
    return None


@slow
@pytest.mark.parametrize("seed", range(6))
def test_random_sequences_of_what_loops_do_are_unchanged(seed):
    def loop(model):
        dice, held = random.Random(seed), []
        optimizer = potluck.AdamW4bit(model.parameters(), lr=0.01, eps=1e-3)
        return [_act(model, optimizer, held, dice.randrange(15), dice.randrange(60)) for _ in range(80)]

    same_as_plain(loop, normed, [DEVICE, "cpu"][seed % 2], atol=2e-4, rtol=1e-3)
