"""A bad driver costs speed, and never a wrong result."""

import copy
import warnings

import pytest
import torch
import transformers

import potluck
from potluck.backends.vulkan.runtime.pipelines import Pipelines
from potluck.checks import cases, first_use, trials
from potluck.devices import verdicts
from potluck.devices.verdicts import FastPath, Verdict
from potluck.errors import OutOfMemory
from potluck.storage.cache import code_digest, folder
from potluck.weights.kernels import cpu


def only(monkeypatch, *names):
    monkeypatch.setattr(cases, "CHECKS", {name: cases.CHECKS[name] for name in names})


def miscompile(monkeypatch, shader):
    """The driver gets a shader that sums only half of its terms."""
    real = Pipelines._stage

    def stage(self, kernel, module):
        if kernel.shader == shader:
            halved = tuple(
                (n, value // 2 if n in ("K", "K_CODE") else value) for n, value in kernel.constants
            )
            kernel = kernel._replace(constants=halved)
        return real(self, kernel, module)

    monkeypatch.setattr(Pipelines, "_stage", stage)


@pytest.fixture
def attempts(monkeypatch):
    made, real = [], trials.Trials.__call__
    monkeypatch.setattr(trials.Trials, "__call__", lambda *given: made.append(given[1]) or real(*given))
    return made


def quantized_layer():
    torch.manual_seed(0)
    layer, x = (
        potluck.quantize(torch.nn.Sequential(torch.nn.Linear(256, 256)), "q8_0"),
        torch.randn(1, 256),
    )
    return layer, x, layer(x).detach()


def test_a_device_is_checked_once_and_again_after_an_upgrade(attempts, new_process, monkeypatch):
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"), torch.inference_mode(), torch.autocast("cpu"):
        potluck.schedule(torch.neg, "cpu").close()
    assert torch.equal(torch.get_rng_state(), state) and (count := len(attempts))
    new_process()
    potluck.schedule(torch.neg, "cpu").close()
    assert len(attempts) == count
    monkeypatch.setattr(first_use, "code_digest", lambda: b"later")
    potluck.schedule(torch.neg, "cpu").close()
    assert len(attempts) == 2 * count


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "verdict": {}}', '{"version": 2}'])
def test_a_damaged_verdict_is_reached_again(text, attempts, new_process):
    first_use.check_devices(["cpu"])
    next((folder() / "checks").iterdir()).write_text(text)
    new_process()
    attempts.clear()
    first_use.check_devices(["cpu"])
    assert attempts


def test_what_was_off_stays_off_after_an_upgrade():
    verdicts.store("cpu", Verdict((FastPath.C_KERNELS,), code="earlier"))
    with pytest.warns(UserWarning, match="C kernels failed a check"):
        first_use.check_devices(["cpu"])
    assert verdicts.verdict_of("cpu") == Verdict((FastPath.C_KERNELS,), code=code_digest().hex())


def test_a_want_of_memory_blames_no_kernel(monkeypatch):
    def full(*_):
        raise OutOfMemory("full")

    monkeypatch.setattr(cases.Work, "run", full)
    with pytest.warns(UserWarning, match="too little free memory"):
        first_use.check_devices(["cpu"])
    assert verdicts.verdict_of("cpu") == Verdict()


def test_the_switch_skips_the_checks_and_their_verdicts(attempts, new_process, monkeypatch):
    verdicts.store("cpu", Verdict((FastPath.C_KERNELS,), ("sampling",)))
    new_process()
    monkeypatch.setenv("POTLUCK_CHECKS", "0")
    potluck.schedule(torch.neg, "cpu").close()
    assert not attempts and cpu.instruction_sets()
    monkeypatch.setenv("POTLUCK_CHECKS", "no")
    with pytest.raises(ValueError, match=r"POTLUCK_CHECKS is 'no'\. Set it to 0 or 1"):
        potluck.schedule(torch.neg, "cpu")


def test_a_wrong_c_kernel_is_turned_off(monkeypatch):
    layer, x, expected = quantized_layer()
    monkeypatch.setattr(cpu, "_NUMBERS", cpu._NUMBERS | dict.fromkeys(["Q6_K", "Q8_0"], cpu._NUMBERS["Q4_0"]))
    assert not torch.allclose(layer(x), expected, atol=0.05)
    with pytest.warns(UserWarning) as caught, potluck.schedule(layer, "cpu") as program:
        torch.testing.assert_close(program(x), expected, atol=0.05, rtol=0)
    assert "its C kernels failed a check" in str(caught[0].message)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_good_driver_keeps_every_fast_path(driver, attempts):
    potluck.schedule(torch.neg, "vulkan:0").close()
    assert verdicts.verdict_of("vulkan:0") == Verdict(code=code_digest().hex()) and "attention" in attempts


@pytest.mark.slow
def test_a_miscompiled_shader_is_turned_off_in_this_process_and_the_next(driver, new_process, monkeypatch):
    layer, x, expected = quantized_layer()
    only(monkeypatch, "quantized, 1 row")
    miscompile(monkeypatch, "quantized_matvec")
    with monkeypatch.context() as unchecked:
        unchecked.setenv("POTLUCK_CHECKS", "0")
        new_process()
        with potluck.schedule(layer, "vulkan:0") as program:
            assert not torch.allclose(program(x), expected, atol=0.05)
    for _ in range(2):
        new_process()
        with pytest.warns(UserWarning) as caught, potluck.schedule(layer, "vulkan:0") as program:
            torch.testing.assert_close(program(x), expected, atol=0.05, rtol=0)
        assert "its quantized shaders failed a check" in str(caught[0].message)


@pytest.mark.slow
def test_a_device_that_cannot_multiply_is_refused_for_every_kind_of_job(driver, monkeypatch):
    only(monkeypatch, "product, 1 row")
    miscompile(monkeypatch, "matvec")
    model, data = torch.nn.Linear(4, 1), list(torch.ones(4, 4))
    for job in (
        lambda: potluck.schedule(model, "vulkan:0"),
        lambda: potluck.shard(model, [["vulkan:0", "cpu"]]),
        lambda: potluck.wrap(model, "vulkan:0"),
        lambda: torch.compile(model, backend="potluck", options={"devices": "vulkan:0"})(data[0]),
        lambda: potluck.train(model, data, lambda m, x: m(x).mean(), steps=1, devices="vulkan:0"),
        lambda: potluck.train(model, data, lambda m, x: m(x).mean(), steps=1, replicas=[["vulkan:0", "cpu"]]),
    ):
        with pytest.raises(Exception, match=r"vulkan:0 computes wrong numbers.*potluck doctor"):
            job()


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_with_every_fast_path_off_a_model_generates_and_trains_as_on_the_cpu(driver, monkeypatch):
    verdicts.store("vulkan:0", Verdict(tuple(FastPath), code=code_digest().hex()))
    shaders, real = set(), Pipelines._stage
    monkeypatch.setattr(Pipelines, "_stage", lambda *given: shaders.add(given[1].shader) or real(*given))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9000, initializer_range=0.3, **sizes)
    model = potluck.quantize(transformers.LlamaForCausalLM(config).eval(), "q8_0")
    tokens = torch.randint(9000, (2, 12))
    with potluck.schedule(model, "vulkan:0", dtype="fp32") as program:
        assert torch.equal(*(each.generate(tokens, max_new_tokens=3) for each in (program, model)))

    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    options = {"steps": 2, "batch_size": 2, "lr": 0.01, "precision": "fp32"}
    ours, plain = (potluck.train(model, data, devices=each, **options).model for each in ("vulkan:0", "cpu"))
    torch.testing.assert_close(ours.model.norm.weight, plain.model.norm.weight, atol=1e-3, rtol=0)

    layers = [torch.nn.Linear(8, 8)]
    layers.append(potluck.wrap(copy.deepcopy(layers[0]), "vulkan:0"))
    for layer in layers:
        layer(torch.ones(2, 8)).square().sum().backward()
        potluck.AdamW4bit(layer.parameters()).step()
    torch.testing.assert_close(layers[0].weight, potluck.unwrap(layers[1]).weight)
    assert "matmul" in shaders
    assert not [name for name in shaders if name.startswith(("att", "quant", "dequant", "sample", "adamw"))]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_a_good_card_keeps_triton():
    first_use.check_devices(["cuda:0"])
    assert verdicts.verdict_of("cuda:0") == Verdict(code=code_digest().hex())
