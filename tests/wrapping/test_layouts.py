"""Several devices, and limits too small for the job, give what a plain model gives, within those limits."""

import pytest
import torch
from torch import nn
from wrapping.loops import DEVICE, batch, llama, loss_of, products_on_the_host, same_as_plain, tokens, train

import potluck
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.wrapping.methods import wrappings_of

pytestmark = pytest.mark.slow
KIB = 1 << 10
gpu = pytest.mark.gpu
one_gpu = pytest.mark.parametrize("device", [DEVICE, pytest.param("cuda:0", marks=gpu)])


@pytest.fixture
def peaks(monkeypatch):
    """The most that each opened Vulkan device has had from its driver."""
    held, allocate = {}, VulkanDevice.allocate

    def counting(self, nbytes):
        buffer = allocate(self, nbytes)
        held[self] = max(held.get(self, 0), sum(each.nbytes for each in self._buffers if each.host is None))
        return buffer

    potluck.unwrap(potluck.wrap(nn.Linear(1, 1), DEVICE))  # The first use checks the driver.
    monkeypatch.setattr(VulkanDevice, "allocate", counting)
    return held


def devices_of(model):
    return [device for each in wrappings_of(model) for device in each.mirrors.stages.devices]


def deep(layers=10, width=60):
    """A layer has 15 KiB, and is small enough for `AdamW4bit` to keep its moments unrounded."""
    middle = [
        each for _ in range(layers) for each in (nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh())
    ]
    return nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), *middle, nn.Linear(width, 3))


def adamw(model):
    return potluck.AdamW4bit(model.parameters(), lr=1e-3, eps=1e-3)


def accumulating(model, optimizer=None, steps=2, rows=5):
    optimizer, seen = optimizer or adamw(model), []
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step != 1)
        (loss_of(model, step, rows) + loss_of(model, 9, rows)).backward()
        loss_of(model, 7, rows).backward()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
    with torch.no_grad():
        return seen, model.eval()(batch()[0])


@pytest.mark.parametrize(
    "devices",
    [
        [DEVICE, DEVICE],
        pytest.param(["cuda:0", "cuda:0"], marks=gpu),
        pytest.param(["cuda:0", DEVICE], marks=gpu),
    ],
    ids="+".join,
)
@pytest.mark.filterwarnings("error:.*streamed from the host")
def test_a_model_too_large_for_either_device_trains_on_both(devices, peaks, traffic):
    limits = [330 * KIB, 660 * KIB]

    def loop(model):
        seen = accumulating(model, optimizer := adamw(model))
        if own := devices_of(model):
            first, second = (device.memory.reserved for device in own)
            assert first + second > max(limits) and 1.5 < second / first < 2.5
        traffic.reset()
        with products_on_the_host() as products:
            train(model.train(), optimizer, 1)
        assert traffic.down < 8 * KIB and (not products or not own or "cuda:0" in devices)
        return seen

    same_as_plain(loop, deep, devices, atol=1e-4, memory=limits)
    assert all(peak <= limit for peak, limit in zip(peaks.values(), limits[-len(peaks) :], strict=False))


@pytest.mark.parametrize("devices", ["cpu,cpu,cpu", pytest.param(f"cuda:0,{DEVICE}", marks=gpu)])
def test_a_tied_language_model_trains_in_stages_and_its_parts_can_be_called(devices):
    def loop(model):
        optimizer, seen = potluck.AdamW4bit(model.parameters(), lr=0.01, eps=1e-3), []
        for step in range(2):
            outputs = model(**tokens(step, vocabulary=1024))
            outputs.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        seen.append(outputs.logits)  # They are made now, from the weights of before the step.
        states = model.model(tokens()["input_ids"], output_hidden_states=True).hidden_states
        (model.lm_head(states[-1]).square().mean() + states[1].mean()).backward()
        assert all(device.memory.reserved for device in devices_of(model))
        return seen, model.generate(tokens()["input_ids"], max_new_tokens=3, eos_token_id=None)

    same_as_plain(loop, lambda: llama(1024, 3, tie_word_embeddings=True), devices, atol=1e-4)


def test_stages_draw_the_masks_of_one_device_and_give_the_gradients_of_inputs():
    seen = []
    for devices in ("cpu", "cpu,cpu"):
        torch.manual_seed(0)
        layers = (
            nn.Linear(6, 32),
            nn.Dropout(),
            nn.Linear(32, 8),
            nn.Dropout(),
            nn.Linear(8, 32),
            nn.Dropout(),
        )
        model, x = potluck.wrap(nn.Sequential(*layers), devices), batch()[0].requires_grad_()
        (y := model(x)).square().sum().backward()
        seen.append((y, x.grad, [parameter.grad.clone() for parameter in model.parameters()]))
    torch.testing.assert_close(*seen)


@pytest.mark.sweep
@pytest.mark.parametrize(("memory", "is_used"), [(None, False), (300 * KIB, True)])
def test_a_cpu_beside_a_gpu_takes_only_what_would_crowd_it(memory, is_used):
    def loop(model):
        loss_of(model).backward()
        assert all(bool(cpu.memory.reserved) == is_used for cpu in devices_of(model)[1:])

    same_as_plain(loop, deep, [DEVICE, "cpu"], atol=1e-4, memory=[memory, None])


@one_gpu
def test_an_adapter_trains_and_generates_on_a_quantized_model_that_is_streamed(device, peaks):
    import peft

    def make():
        base = potluck.quantize(llama(layers=6, hidden_size=64, intermediate_size=1024), "q8_0")
        return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))

    def loop(model):
        optimizer, seen = potluck.AdamW4bit(model.parameters(), lr=0.01, eps=1e-3), []
        for step in range(2):
            (loss := model(**tokens(step, (2, 8))).loss).backward()
            optimizer.step()
            seen.append(loss)
            if not step:
                seen.append(model.generate(tokens()["input_ids"][:1], max_new_tokens=2, eos_token_id=None))
        assert all(each.streamed and not each.on_host for each in devices_of(model))
        return seen

    with pytest.warns(UserWarning, match="weights or activations are streamed"):
        same_as_plain(
            loop, make, device, atol=2e-4, rtol=1e-3, memory=1200 * KIB
        )  # The weights have 1.3 MiB.
    assert max(peaks.values(), default=0) <= 1200 * KIB


@one_gpu
@pytest.mark.parametrize("limit", [200 * KIB, 500 * KIB], ids=["weights", "optimizer"])
def test_what_is_trained_moves_to_the_host_when_it_does_not_fit(device, limit, peaks):
    with pytest.warns(UserWarning, match="optimizer state do not fit"):
        same_as_plain(accumulating, deep, device, atol=1e-4, memory=limit)
    assert max(peaks.values(), default=0) <= limit


@one_gpu
def test_activations_are_streamed_and_a_batch_that_cannot_fit_changes_nothing(device, peaks):
    def loop(model):
        for own in devices_of(model):
            with pytest.raises(MemoryError, match="use a smaller batch"):
                loss_of(model, rows=1 << 14)
            assert not (own.on_host or own.streams)
        (loss_of(model, 0, 2048) + loss_of(model, 1, 2048)).backward()

    limit = (2400 if device == "cuda:0" else 1500) * KIB  # With its weights, CUDA takes 2,304 KiB at least.
    with pytest.warns(UserWarning, match="weights or activations are streamed"):
        same_as_plain(loop, lambda: deep(32, 16), device, atol=1e-4, memory=limit)
    assert max(peaks.values(), default=0) <= limit


class Tapped(nn.Sequential):
    """Every layer gives a result, which leaves the device while the next layer's weights come."""

    def forward(self, x):
        return [(x := layer(x)).sin() for layer in self]


@one_gpu
@pytest.mark.filterwarnings("ignore:.*streamed from the host")
def test_results_between_streamed_layers_are_right(device):
    def make():
        return Tapped(nn.Linear(6, 64), *(nn.Linear(64, 64) for _ in range(5))).requires_grad_(False)

    same_as_plain(lambda model: model(batch(rows=16)[0]), make, device, memory=64 * KIB)


class Broad(nn.Sequential):
    def forward(self, x, copies):
        return (y := super().forward(x)).square().mean(), y.repeat(1, copies)


@pytest.mark.filterwarnings("ignore:.*streamed from the host")
def test_a_result_that_is_read_after_streamed_weights_have_changed_is_right_or_refused():
    def loop(model):
        results = [model(batch()[0], copies) for copies in (60, 6000)]
        sum(loss for loss, _ in results).backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        if wrappings_of(model):
            with pytest.raises(MemoryError, match="not read before the weights changed"):
                results[1][1].sum()
        return results[0][1]

    same_as_plain(
        loop, lambda: Broad(nn.Linear(6, 60), *(nn.Linear(60, 60) for _ in range(8))), memory=200 * KIB
    )


@pytest.mark.filterwarnings("ignore:.*streamed from the host")
def test_gradients_are_right_when_the_weights_leave_between_a_call_and_its_backward_pass():
    def make():
        return nn.Sequential(nn.Linear(6, 64), *(nn.Linear(64, 64) for _ in range(10)), nn.Linear(64, 3))

    def loop(model):
        def loss(rows):
            return model(torch.randn(rows, 6)).square().mean()

        loss(4).backward()
        small = loss(4)
        assert not any(device.on_host for device in devices_of(model))
        large = loss(128)
        assert all(device.on_host for device in devices_of(model))
        (small + large).backward()

    same_as_plain(loop, make, memory=430 * KIB)
