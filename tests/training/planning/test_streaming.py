"""A job that recomputation cannot fit streams from the host: within its limit, and with the same update.

A part runs by default. POTLUCK_SWEEP=all, as in `make test-families`, runs every model and every plan.
"""

import functools
import os

import peft
import pytest
import torch
import transformers
from backends.vulkan.conftest import driver, lanes  # noqa: F401
from training.planning import hollow
from training.planning.test_limits import MIB, Stack, measured, options, rows, summed
from training.replicas.architectures import TEXT, own_loss, shaken

import potluck
from potluck.backends.torch.cuda import CudaBackend
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.bench.harness.models import peak_bytes
from potluck.ir.ops import blocks_in, unrolled
from potluck.runtime.streaming import Crossing
from potluck.training.planning import host
from potluck.training.planning.fitting import described
from potluck.training.planning.plan import JobDoesNotFit
from potluck.training.replicas.device_model import DeviceModel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* runs on the host", "ignore:fan_in")]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 8}
EVERY = os.environ.get("POTLUCK_SWEEP") == "all"
GPUS = ["vulkan:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def tokens():
    return [{"input_ids": row, "labels": row} for row in torch.randint(3, 131, (4, 8))]


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **TEXT)), tokens(), own_loss


def gpt2():
    config = transformers.GPT2Config(n_embd=128, n_layer=6, n_head=4, n_positions=8, **TEXT)
    return transformers.GPT2LMHeadModel(config), tokens(), own_loss


def bert():
    config = transformers.BertConfig(max_position_embeddings=8, **SIZES, **TEXT)
    return transformers.BertForMaskedLM(config), tokens(), own_loss


def t5():
    sizes = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 4}
    config = transformers.T5Config(vocab_size=131, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), tokens(), own_loss


def vit():
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, num_labels=4, **SIZES)
    )
    return (
        model,
        [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(i)} for i in range(4)],
        own_loss,
    )


def unet():
    import diffusers  # It takes seconds.

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = diffusers.UNet2DModel(4, block_out_channels=(64, 64), norm_num_groups=4, **blocks)

    def denoising(model, batch):
        return (model(*batch).sample - batch[0]).square().mean()

    return model, [(torch.randn(3, 4, 4), torch.tensor(i)) for i in range(4)], denoising


def adapted(model):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return (
        peft.get_peft_model(model, config)
        if hasattr(model, "base_model")
        else peft.LoraModel(model, config, "a")
    )


@pytest.fixture
def device(request):
    if request.param == "vulkan:0":
        request.getfixturevalue("driver")
    if request.param == "lanes":
        request.getfixturevalue("lanes")
        return "vulkan:0"
    return request.param


def train_within(limit, device, monkeypatch, model, data, loss_fn, atol=2e-5, **changes):
    """Holds the run to its limit by the device's allocations, and its update to the eager CPU's."""
    given = options(device, **changes) | {"memory": limit}
    if device == "vulkan:0":
        result, peak = measured(lambda: potluck.train(model, data, loss_fn, **given), device, monkeypatch)
        assert peak <= result.plan.peak_bytes[0]
    else:  # cuBLAS's workspace is larger than these models.
        results = []
        peak_bytes(lambda: results.append(potluck.train(model, data, loss_fn, **given)), device)
        (result,) = results
    assert result.plan.peak_bytes[0] <= limit
    expected = potluck.train(model, data, loss_fn, **options("cpu", **changes))
    assert result.loss_history == pytest.approx(expected.loss_history, rel=5e-5)
    torch.testing.assert_close(result.params, expected.params, rtol=0, atol=atol)
    return result, expected


@pytest.mark.parametrize("device", GPUS, indirect=True)
@pytest.mark.parametrize(
    ("make", "trained"),
    [(make, trained) for make in (llama, gpt2, bert, t5, vit, unet) for trained in ("lora", "all")]
    if EVERY
    else [(llama, "lora"), (llama, "all")],
)
@pytest.mark.sweep(keep=1)
def test_a_model_that_is_larger_than_the_limit_gets_one_devices_update(make, trained, device, monkeypatch):
    torch.manual_seed(0)
    (model, data, loss_fn), lora = make(), trained == "lora"
    limit = sum(parameter.nbytes for parameter in model.parameters()) * (3 if lora else 5) // 4
    model, slow = shaken(adapted(model) if lora else model), functools.partial(torch.optim.SGD, lr=0.01)
    changes = {"collate_fn": None, "optimizer": slow, "max_norm": 1.0}
    changes |= {"micro_batch_size": 2} if make is llama else {}  # Then gradients are added to.
    plan = train_within(limit, device, monkeypatch, model, data, loss_fn, **changes)[0].plan
    assert ("frozen weights" if lora else "trained weights and gradients") in str(plan)
    assert plan.streamed_bytes[0] > limit / 4 and plan.link_seconds[0] > 0 and plan.host_bytes[0] > 0


@pytest.mark.parametrize("device", ["lanes", GPUS[1]], indirect=True)
def test_saved_activations_wait_on_the_host_for_samples_of_any_length(device, monkeypatch):
    data, changes = rows(1024, 200, 30, 900), {"batch_size": 2, "eval_data": rows(1000, 10)}
    limit, given = 5632 << 10, options(device, **changes)
    while not (found := potluck.plan_training(Stack(16), data, summed, **given, memory=limit)).streamed_bytes[
        0
    ]:
        limit = found.peak_bytes[0] - (256 << 10)  # How far recomputation goes depends on the backend.
    result, expected = train_within(limit, device, monkeypatch, Stack(16), data, summed, **changes)
    assert "saved activations" in str(result.plan) and "trained" not in str(result.plan)
    assert result.eval_history[-1].loss == pytest.approx(expected.eval_history[-1].loss, rel=5e-5)


def squared(model, x):
    return model(x).square().sum(), x.numel()


SMALL = {"batch_size": 4, "micro_batch_size": 2, "steps": 3, "shuffle": False, "verbose": False}
WIDE = [torch.randn(4, 128, generator=torch.Generator().manual_seed(i)) for i in range(12)]


@pytest.fixture
def updates(monkeypatch):
    """For each step of an `AdamW4bit` that has gradients: how many, and whether a graph is running."""
    steps, running, run, step = [], [], DeviceModel.run, potluck.AdamW4bit._update

    def watched_run(*given, **named):
        running.append(True)
        try:
            return run(*given, **named)
        finally:
            running.pop()

    def watched_step(self):
        if count := sum(p.grad is not None for group in self.param_groups for p in group["params"]):
            steps.append((count, bool(running)))
        step(self)

    monkeypatch.setattr(DeviceModel, "run", watched_run)
    monkeypatch.setattr(potluck.AdamW4bit, "_update", watched_step)
    return steps


@pytest.mark.parametrize("device", ["lanes", GPUS[1]], indirect=True)
def test_a_layer_is_updated_during_the_backward_pass_unless_it_is_clipped(device, updates, monkeypatch):
    train = functools.partial(potluck.train, Stack(6, 128), WIDE, squared, devices=device, memory=5 * MIB)
    late = train(**SMALL, max_norm=1e9, scheduler=halving)
    assert updates == [(36, False)] * 3
    updates.clear()
    early = train(**SMALL, scheduler=halving)
    assert sum(count for count, _ in updates) == 3 * 36
    assert all(count <= 12 and during for count, during in updates[-6:])
    assert early.loss_history == pytest.approx(late.loss_history, rel=1e-5)
    torch.testing.assert_close(early.params, late.params, rtol=0, atol=1e-6)
    for backend in VulkanBackend, CudaBackend:  # Then all is staged.
        monkeypatch.setattr(backend, "pin", lambda self, pages: None)
    with pytest.warns(UserWarning, match="does not pin"):
        staged = train(**SMALL, scheduler=halving)
    torch.testing.assert_close(staged.params, early.params, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["lanes", GPUS[1]], indirect=True)
def test_with_no_room_for_the_next_layer_the_device_waits_for_its_copies(device, monkeypatch):
    model, changes = Stack(6, 128), {"collate_fn": None, "micro_batch_size": 2}
    with pytest.raises(JobDoesNotFit) as caught:
        potluck.plan_training(model, WIDE, squared, **options(device, **changes), memory=MIB)
    overlaps, crossing = [], Crossing.__init__
    monkeypatch.setattr(
        Crossing, "__init__", lambda *given: overlaps.append(given[1].overlaps) or crossing(*given)
    )
    train_within(caught.value.remedies["memory"], device, monkeypatch, model, WIDE, squared, **changes)
    assert overlaps and not all(overlaps)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize("bad", [4, 7], ids=["first micro-batch", "last"])
@pytest.mark.sweep(keep=1)
def test_a_step_that_diverges_has_updated_no_layer(bad, lanes, updates):  # noqa: F811
    data = [row * torch.nan if i == bad else row for i, row in enumerate(WIDE)]
    with pytest.raises(potluck.Error, match="The loss is nan at step 2") as caught:
        potluck.train(Stack(6, 128), data, squared, devices="vulkan:0", memory=5 * MIB, **SMALL)
    assert sum(count for count, _ in updates) == 36 and all(during for _, during in updates)
    assert len(caught.value.result.loss_history) == 1


@pytest.mark.usefixtures("lanes")
def test_a_step_that_fails_after_some_updates_leaves_the_last_checkpoint(updates, monkeypatch, tmp_path):
    given = SMALL | {"devices": "vulkan:0", "memory": 5 * MIB, "checkpoint_dir": tmp_path}
    wait, after_first = VulkanDevice.wait, []

    def failing(self, ticket):
        if sum(count for count, _ in updates) > 36:
            updates.clear()
            raise MemoryError("The driver gave up.")
        wait(self, ticket)

    def optimizer(parameters):
        trained.extend(parameters)
        return potluck.AdamW4bit(trained)

    def note(record):
        after_first.extend(parameter.detach().clone() for parameter in trained)

    trained = []
    monkeypatch.setattr(VulkanDevice, "wait", failing)
    with pytest.raises(MemoryError) as caught:
        potluck.train(
            Stack(6, 128), WIDE, squared, **given, checkpoint_every=1, optimizer=optimizer, on_step=note
        )
    assert "Step 2 had updated some" in caught.value.__notes__[0]
    torch.testing.assert_close(list(caught.value.result.model.parameters()), after_first, rtol=0, atol=0)


@pytest.mark.sweep
def test_a_quantized_model_resumes_with_its_blocks_streamed(driver, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"intermediate_size": 768, "num_hidden_layers": 12}, **TEXT)
    model, data = adapted(potluck.quantize(transformers.LlamaForCausalLM(config), "q8_0")), tokens()
    given = {"batch_size": 2, "verbose": False, "eval_data": data}
    whole = potluck.train(model, data, devices="vulkan:0", steps=2, **given)
    potluck.train(model, data, devices="vulkan:0", steps=1, checkpoint_dir=tmp_path, **given)
    result = potluck.train(
        model, data, devices="vulkan:0", steps=2, checkpoint_dir=tmp_path, memory=4 * MIB, **given
    )
    assert "frozen weights" in str(result.plan)
    assert result.loss_history == pytest.approx(whole.loss_history, rel=1e-5)
    assert result.eval_history[-1].loss == pytest.approx(whole.eval_history[-1].loss, rel=1e-5)


def frozen_stack():
    model = Stack(12, 128).requires_grad_(False)
    for layer in model.layers:
        layer[0].requires_grad_(True)
    return model


def plan(model, **changes):
    given = {"devices": "vulkan:0", "batch_size": 1} | changes
    return potluck.plan_training(model, [torch.ones(16, 128)], lambda model, x: model(x).mean(), **given)


def test_only_what_does_not_fit_is_streamed(driver):  # noqa: F811
    model = frozen_stack()
    whole = plan(model, recompute=True).peak_bytes[0]
    limits = [whole, whole - MIB, whole - 3 * MIB]
    plans = [plan(model, memory=limit) for limit in limits]
    assert plans[0].streamed_bytes == plans[0].host_bytes == [0] and "streamed" not in str(plans[0])
    assert MIB < plans[1].streamed_bytes[0] < 2.1 * MIB and 3 * MIB < plans[2].streamed_bytes[0] < 4.6 * MIB
    assert all(0 <= limit - each.peak_bytes[0] < 0.3 * MIB for each, limit in zip(plans, limits, strict=True))
    assert plans[0].seconds < plans[1].seconds < plans[2].seconds


def test_a_job_that_streaming_cannot_fit_is_refused_with_remedies_that_work(driver):  # noqa: F811
    model = frozen_stack()
    with pytest.raises(JobDoesNotFit) as caught:
        plan(model, memory=MIB)
    assert plan(model, memory=caught.value.remedies["memory"]).peak_bytes[0] < 3 * MIB
    with pytest.raises(JobDoesNotFit, match='recompute="auto"'):
        plan(model, memory=3 * MIB, recompute=False)


def test_no_plan_is_over_its_limit_for_the_micro_batches_that_add_to_gradients(lanes):  # noqa: F811
    model, data, loss_fn = gpt2()
    limit = sum(parameter.nbytes for parameter in model.parameters())
    given = options("vulkan:0", collate_fn=None)
    try:
        found = potluck.plan_training(model, data, loss_fn, **given, memory=limit)
    except JobDoesNotFit as error:
        found = potluck.plan_training(model, data, loss_fn, **given, memory=error.remedies["memory"])
    assert found.peak_bytes[0] <= found.limit_bytes[0]


def test_state_goes_to_the_host_where_it_fits_only_without_the_step(driver):  # noqa: F811
    model, data = Stack(12, 128), [torch.randn(16, 128)] * 2
    limit = 2 * sum(parameter.nbytes for parameter in model.parameters()) + 1000
    given = {
        "batch_size": 2,
        "steps": 2,
        "verbose": False,
        "loss_fn": lambda model, x: model(x).square().mean(),
    }
    result = potluck.train(model, data, devices="vulkan:0", memory=limit, **given)
    assert result.plan.state_bytes == plan(model, memory=limit).state_bytes == [0]
    expected = potluck.train(model, data, devices="cpu", **given)
    assert result.loss_history == pytest.approx(expected.loss_history, rel=1e-4)


def test_too_little_host_memory_is_an_error_before_the_first_step(driver, monkeypatch):  # noqa: F811
    monkeypatch.setattr(host, "available_memory", lambda: 2 * MIB)
    given = {"devices": "vulkan:0", "memory": 5 * MIB, "batch_size": 1, "steps": 1, "verbose": False}
    job = Stack(12, 128), [torch.ones(16, 128)], lambda model, x: model(x).mean()
    # The run's own copy of the weights, of 6 MiB, is a part of what it needs. The caller's is not.
    with pytest.raises(MemoryError, match=r"MiB of host memory, and 8(\.0)? MiB is free") as caught:
        potluck.train(*job, **given)
    assert caught.value.result.loss_history == []
    with pytest.raises(MemoryError, match=r"MiB of host memory, and 2(\.0)? MiB is free"):
        potluck.plan_training(*job, **given)
    monkeypatch.setattr("potluck.training.models.available_memory", lambda: 2 * MIB)
    with pytest.raises(MemoryError, match="cannot hold the copy of the model"):
        potluck.train(*job, **given)


JOBS = {
    "long": (hollow.adapted_llama, (1, 32768), 11),
    "qlora": (hollow.adapted_llama, (2, 2048), 3),
    "all": (hollow.llama, (8, 2048), 16),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("device", "allocation_bytes"), [("vulkan:0", 2 << 30), ("vulkan:0", 4094 * MIB), ("cuda:0", 2 << 30)]
)
@pytest.mark.parametrize("job", JOBS)
def test_an_8b_model_is_planned_on_a_small_card(job, device, allocation_bytes, driver, monkeypatch):  # noqa: F811
    make, shape, gib = JOBS[job]
    hollow.pretend_gpus(monkeypatch, True, allocation_bytes)
    monkeypatch.setattr(host, "available_memory", lambda: 64 << 30)
    steps = []
    monkeypatch.setattr(
        "potluck.training.planning.workers.described",
        lambda *given: steps.append(given[1]) or described(*given),
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, shape)]
    given = {"batch_size": shape[0], "devices": device, "precision": "bf16", "memory": gib << 30}
    plan = potluck.plan_training(make("8b", max_position_embeddings=32768), data, **given)
    print(plan)
    assert plan.peak_bytes[0] <= gib << 30 and plan.streamed_bytes[0] > 1 << 30
    ops = steps[-1].schedule.graph.ops
    assert len(ops) + sum(len(block.ops) for block in blocks_in(ops)) < len(list(unrolled(ops))) / 4
