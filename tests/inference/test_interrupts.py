"""Ctrl-C is sent at chosen moments: where Python handles signals, at the start and the end of a call."""

import signal
import sys
from itertools import count

import pytest
import torch
from torch import nn

import potluck
from potluck.interrupts import heed, shielded

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(work, moment):
    """Run `work` with Ctrl-C at that moment. Returns how many moments it saw, and the interrupt."""
    moments = count()

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt as interrupt:
        return moment, interrupt
    finally:
        sys.setprofile(None)
    return next(moments), None


def assert_survives(work, expected, most):
    total = min(interrupted(work, None)[0] for _ in range(3))  # Early calls on a card record more.
    moments, kept = range(0, total, -(-total // most)), []  # A prompt keeps the last traceback alive too.
    for moment in moments:
        kept.append(interrupted(work, moment)[1])
        assert torch.is_grad_enabled() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        torch.testing.assert_close(work(), expected)
    assert kept.count(None) <= len(moments) // 10  # Python drops one that comes in a finaliser.


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "replica",
    ["cpu", "cpu+cpu", *(pytest.param(r, marks=pytest.mark.slow) for r in ("vulkan:0", "vulkan:0+cpu"))],
)
def test_a_program_works_after_ctrl_c_at_any_moment_of_a_call(replica):
    model, x = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 64)), torch.randn(2, 64)
    with potluck.shard(model, replica, shares=[1] * len(replica.split("+"))) as program:
        program(x)
        assert_survives(lambda: program(x), model(x), 100 if "vulkan" in replica else 250)


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan:0", marks=pytest.mark.slow)])
def test_a_program_works_after_ctrl_c_in_its_first_call(device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(2, 4)
    for _ in range(2):
        with potluck.schedule(model, device) as program:
            total, _ = interrupted(lambda: program(x), None)
    for moment in range(0, total, total // 25):
        with potluck.schedule(model, device) as program:
            interrupted(lambda: program(x), moment)
            assert model.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
            torch.testing.assert_close(program(x), model[0](x))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "vulkan:0"])
def test_a_program_works_after_ctrl_c_in_generate(device):
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_positions=64, n_embd=8, n_layer=1, n_head=2)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    with potluck.schedule(model, device) as program:
        expected = program.generate(prompt, max_new_tokens=4)
        program.generate(
            prompt, max_new_tokens=4
        )  # The first call to find the prompt in the cache is longer.
        assert_survives(lambda: program.generate(prompt, max_new_tokens=4), expected, 60)


@pytest.mark.parametrize(("then", "reached"), [("nothing", 2), ("heed", 1), ("again", 1)])
def test_a_shield_holds_ctrl_c_until_it_is_heeded_or_repeated(then, reached):
    steps = []

    def work():
        signal.raise_signal(signal.SIGINT)
        steps.append(1)
        {"nothing": int, "heed": heed, "again": lambda: signal.raise_signal(signal.SIGINT)}[then]()
        steps.append(2)

    with pytest.raises(KeyboardInterrupt):
        shielded(work)
    assert steps[-1] == reached and shielded(heed) is None
