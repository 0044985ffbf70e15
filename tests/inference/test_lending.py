"""A small card streams the CPU's layers for a long prompt, and leaves them to the CPU for decoding."""

import math

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver  # noqa: F401
from training.planning.test_limits import measured

import potluck
from potluck.backends.rates import Rates
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.compiler.planning import machine
from potluck.runtime import streaming
from potluck.runtime.host_memory import HostMemory

pytestmark = pytest.mark.slow
LIMIT = 4 << 20


@pytest.fixture(autouse=True)
def a_fast_card(driver, monkeypatch):  # noqa: F811
    """Whose link is slower than the CPU's memory."""
    card, cpu = Rates(1e13, 1e13, 3e11, 5e9, 1e-8, 1e-7), Rates(1e11, 1e11, 2e10, 1e11, 1e-8, 1e-7)
    monkeypatch.setattr(machine, "rates_of", lambda backend: cpu if backend.id == "cpu" else card)


@pytest.fixture
def streamed(monkeypatch):
    """Grows by each run that copies go with."""
    runs, alongside = [], VulkanBackend.alongside
    monkeypatch.setattr(VulkanBackend, "alongside", lambda *given: runs.append(1) or alongside(*given))
    return runs


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=131, num_hidden_layers=6, initializer_range=0.1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_long_prompt_is_streamed_and_decoding_is_not(model, streamed, monkeypatch):
    prompt, counts = torch.randint(3, 131, (1, 600)), []
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}

    def generate():
        with potluck.schedule(model, devices=["vulkan:0", "cpu"], memory=[LIMIT, None]) as program:
            long = program.generate(prompt, **options)
            counts.append(len(streamed))
            return long, program.generate(prompt[:, :1] - 1, **options)

    (long, short), peak = measured(generate, "vulkan:0", monkeypatch)
    assert counts == [len(streamed)] and streamed
    assert torch.equal(long, model.generate(prompt, **options))
    assert torch.equal(short, model.generate(prompt[:, :1] - 1, **options))
    assert peak <= LIMIT + (512 << 10)  # Inference's limit leaves out the tables of sizes.


@pytest.mark.parametrize("copied", [False, True], ids=["staged", "pinned"])
def test_a_call_streams_weights_as_they_are_now_and_its_plan_says_so(copied, streamed, monkeypatch):
    monkeypatch.setattr(streaming, "_BUSY", 0 if copied else math.inf)
    pinned, copies = [], HostMemory.copies
    monkeypatch.setattr(HostMemory, "copies", lambda *given: pinned.append(1) or copies(*given))
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12))), torch.randn(128, 256)
    with (
        potluck.schedule(model, devices=["vulkan:0", "cpu"], memory=["2MiB", None]) as program,
        torch.no_grad(),
    ):
        torch.testing.assert_close(program(x[:1]), model(x[:1]))
        assert not streamed
        for _ in range(2):
            torch.testing.assert_close(program(x), model(x))
            model[-1].weight.neg_()
        plan = program.plan(x)
    assert len(pinned) == copied
    assert streamed and "streams" in plan.notes[0] and plan.peak_bytes[0] <= 2 << 20
    assert {split.device for split in plan.splits} == {0} and plan.weight_bytes[1] > 1 << 20
