"""Jobs that train an adapter: over a GGUF file, a Hugging Face folder, or an earlier adapter."""

import json
import re
import shutil
import sys
import warnings
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
import transformers
import typer
from backends.vulkan.conftest import driver  # noqa: F401
from models.gguf_models import logits, text, tiny, tokenizer
from recipes.test_finetune import Notes, metrics, run
from safetensors.torch import load_file
from typer.testing import CliRunner

import potluck
from potluck.cli.commands import peers as peers_command
from potluck.cli.job_display import JobDisplay
from potluck.compiler.trace import captures
from potluck.devices.vulkan import adapters
from potluck.recipes.finetune import plan_job, run_job
from potluck.recipes.held_out import HeldOut
from potluck.recipes.job import prepare_job, with_job_that_fits
from potluck.recipes.options import JobOptions
from potluck.training.replicas.device_model import DeviceModel
from potluck.weights import digests, gguf
from potluck.weights.quantized import QuantizedTensor

pytestmark = pytest.mark.slow

ANSWERS = {"cat": "red", "dog": "small bird", "bird": "the cat sleeps", "café": "a dog runs"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("bases"), tiny("llama", 64, num_hidden_layers=1)
    for name, kind in (("q4.gguf", "q4_0"), ("f16.gguf", "f16"), ("bf16", "bf16")):
        potluck.save(model, tokenizer(), folder / name, kind)
    return folder


@pytest.fixture
def options(bases, tmp_path):
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()
    ]
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    flags = {"steps": 4, "lr": 1e-2, "batch_size": 4, "devices": "cpu"}
    return JobOptions(model=str(bases / "q4.gguf"), data=data, eval_data=data, out=tmp_path / "out", **flags)


def train(job):
    return run_job(job, potluck.train, on_step=lambda record: None)


def weights(options):
    return load_file(options.out / "adapter_model.safetensors")


def formats(model):
    return {each.format for each in model.parameters() if isinstance(each, QuantizedTensor)}


def test_a_quantized_model_gets_an_adapter_that_peft_and_the_engine_open(options):
    import peft

    from potluck.inference.pretrained import Setup

    summary = run(replace(options, steps=60))
    assert summary.held_out_loss < summary.held_out_before / 2
    adapted = {name.split(".")[-3] for name in weights(options)}
    assert adapted == {f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")}
    ours, its_tokenizer = potluck.load(options.out, "fp32")
    assert "Q4_0" in formats(ours)
    theirs = peft.PeftModel.from_pretrained(potluck.load(options.model, "fp32")[0], options.out)
    assert torch.equal(logits(ours), logits(theirs))
    asked = {"chat": True, "system": None, "stops": (), "max_new_tokens": 9, "write": None}
    replies = Setup(str(options.out), "cpu").generate(list(ANSWERS), **asked).texts
    for question, reply in zip(ANSWERS, replies, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = its_tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = theirs.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        assert its_tokenizer.decode(new) == f"{reply}</s>"
        assert reply.strip() in ANSWERS.values()


@pytest.mark.parametrize(
    ("base", "flags", "kept"),
    [("bf16", {"lora": 4}, "BF16"), ("f16.gguf", {"lora": 4}, "F16"), ("bf16", {"quantize": "q4_0"}, "Q4_0")],
)
def test_a_frozen_base_is_not_widened_and_opens_again_as_it_was_trained(options, bases, base, flags, kept):
    options = replace(options, model=str(bases / base), **flags)
    with prepare_job(options, Notes()) as job:
        frozen = [each for each in job.base.model.parameters() if each.ndim > 1 and not each.requires_grad]
        assert all(isinstance(each, QuantizedTensor) for each in frozen)
        assert kept in formats(job.base.model)
    summary = run(options)
    assert HeldOut.read(options.out).loss(str(options.out)) == pytest.approx(summary.held_out_loss, abs=0.02)


@pytest.mark.parametrize("base", ["bf16", "f16.gguf"])
def test_without_lora_all_weights_train_and_save_dtype_keeps_their_size(options, bases, base):
    run(replace(options, model=str(bases / base), save_dtype="auto"))
    saved, dtype = (
        load_file(options.out / "model.safetensors"),
        torch.bfloat16 if base == "bf16" else torch.half,
    )
    assert {each.dtype for each in saved.values()} == {dtype} == {potluck.load(options.out)[0].dtype}
    before = potluck.load(bases / base)[0].state_dict()
    assert not any(torch.equal(each, before[name]) for name, each in saved.items())


def test_a_stopped_run_resumes_to_the_same_adapter_from_a_base_that_has_moved(options, tmp_path):
    options = replace(options, lora_dropout=0.1, lora_targets="q_proj, mlp.up_proj")
    run(whole := replace(options, out=tmp_path / "whole"))
    assert run(options, stop_at=2).stopped
    with pytest.raises(potluck.Error, match="--lora is 16 there and 8 here"):
        run(replace(options, lora=8))
    moved = shutil.copy(options.model, tmp_path / "moved.gguf")
    assert run(replace(options, model=str(moved))).resumed_from == 2
    assert len(weights(options)) == 4
    torch.testing.assert_close(weights(options), weights(whole), rtol=0, atol=0)
    assert metrics(options, "loss") == metrics(whole, "loss")
    assert potluck.load(options.out)[0].name_or_path == str(moved)


def test_training_goes_on_from_an_adapter_and_leaves_one_over_the_same_base(options, tmp_path):
    first = run(replace(options, lora=4, lora_alpha=6))
    further = replace(options, model=str(options.out), out=tmp_path / "further")
    with pytest.raises(ValueError, match=r"is a LoRA of rank 4 and alpha 6 .*potluck convert"):
        run(replace(further, lora=8))
    second = run(further)
    assert second.held_out_before == pytest.approx(first.held_out_loss, rel=1e-5)
    assert second.held_out_loss < first.held_out_loss
    shutil.rmtree(options.out)
    model, _ = potluck.load(further.out)
    assert (model.name_or_path, model.active_peft_config.r) == (options.model, 4)


@pytest.mark.parametrize(
    ("base", "flags", "message"),
    [
        ("q4.gguf", {"lora_targets": "q_proj,querry"}, "--lora-targets: .* no layer querry .* down_proj"),
        ("bf16", {"lora_alpha": 8}, "--lora-alpha .* Add --lora 16"),
        ("bf16", {"quantize": "q9"}, "q9"),
    ],
)
def test_an_adapters_flags_are_checked_before_the_folder_is_made(options, bases, base, flags, message):
    with pytest.raises(ValueError, match=message):
        run(replace(options, model=str(bases / base), **flags))
    assert not options.out.exists()


@pytest.mark.parametrize(
    ("base", "flags"),
    [("q4.gguf", {}), ("bf16", {"quantize": "q4_0"}), ("bf16", {})],
)
def test_a_plan_needs_no_weights_writes_nothing_and_is_the_one_that_runs(
    options, bases, base, flags, tmp_path
):
    options = replace(options, model=str(bases / base), memory="1GiB", eval_data=None, held_out=0, **flags)
    asked = replace(options, plan=True)
    if base == "bf16":
        bare = shutil.copytree(
            bases / base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
        )
        asked = replace(asked, model=str(bare))
    plan = with_job_that_fits(asked, Notes(), plan_job)
    assert not options.out.exists()
    ran = with_job_that_fits(options, Notes(), train).plan
    assert (plan.weight_bytes, plan.peak_bytes) == (ran.weight_bytes, ran.peak_bytes)


def test_a_job_that_does_not_fit_names_flags_that_make_it_fit(options, bases):
    options = replace(options, model=str(bases / "bf16"), memory="300KiB")
    with pytest.raises(MemoryError, match=r"is missing.*--memory 1MiB.*--lora 16"):
        run(options)
    assert not options.out.exists()
    options = replace(options, lora=16, memory="20KiB")
    with pytest.raises(MemoryError, match=r"--memory (\w+)") as error:
        run(options)
    assert run(replace(options, memory=re.search(r"--memory (\w+)", str(error.value))[1])).steps == 4
    with pytest.raises(ValueError, match="--memory has 2 sizes, but the devices are cpu"):
        run(replace(options, memory="1GiB,none"))


def test_an_example_too_long_for_the_memory_is_trained_in_pieces_and_a_resumed_run_keeps_them(options):
    options.data.write_text(json.dumps({"prompt": "a", "completion": text(500)}))
    options, notes = replace(options, batch_size=1, recompute="always"), Notes()
    short = with_job_that_fits(replace(options, plan=True, seq_len=128, memory="1GiB"), Notes(), plan_job)
    options = replace(options, memory=str(short.peak_bytes[0] + 4096))
    with_job_that_fits(options, notes, train)
    assert "so --seq-len is 128" in "".join(notes)
    assert run(replace(options, steps=5, memory=None)).resumed_from == 4
    with pytest.raises(MemoryError, match=r"so --seq-len .*would need a new --out"):
        run(replace(options, steps=6, memory=str(short.peak_bytes[0] - 4096)))


def test_patience_keeps_the_best_adapter_and_tensorboard_has_every_step(options, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    other = tmp_path / "other.jsonl"
    other.write_text(options.data.read_text().replace("red", "naïve").replace("sleeps", "follows"))
    options = replace(options, eval_data=other, steps=200, eval_every=2, patience=2, tensorboard=True)
    run(options, stop_at=3)
    summary = run(options)
    losses = [loss for loss in metrics(options, "eval_loss") if loss is not None]
    assert (summary.steps, summary.held_out_loss) == (summary.best_step + 4, min(losses))
    assert HeldOut.read(options.out).loss(str(options.out)) == pytest.approx(min(losses), abs=0.02)
    events = EventAccumulator(str(options.out / "tensorboard")).Reload()
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(metrics(options, "loss"))
    assert [each.value for each in events.Scalars("eval/loss")] == pytest.approx(losses)


def test_every_ending_names_the_step_that_patience_kept(options, capsys):
    def fail(record):
        if record.step == 2:
            raise RuntimeError("from on_step")

    options = replace(options, lr=1e-20, steps=9, eval_every=1, patience=4)  # Too low to change the loss.
    with (
        prepare_job(options, Notes()) as job,
        pytest.warns(UserWarning, match="The model of step 0 is saved"),
        pytest.raises(RuntimeError, match="from on_step"),
    ):
        run_job(job, potluck.train, on_step=fail)
    for stop_at, words in ((3, "Stopped after step 3, and kept step 0"), (None, "what is kept is untrained")):
        JobDisplay(sys.stdout, None).end(run(options, stop_at))
        assert words in capsys.readouterr().out
        assert not any(each.any() for name, each in weights(options).items() if "lora_B" in name)


def test_a_job_in_micro_batches_traces_only_its_step_and_its_evaluation(options, monkeypatch):
    traced, capture = [], captures.capture
    monkeypatch.setattr(captures, "capture", lambda *given: traced.append(given[0]) or capture(*given))
    options.data.write_text("\n".join([json.dumps({"prompt": "a", "completion": text(9)})] * 7))
    run(replace(options, memory="1GiB", pack=False, batch_size=6, micro_batch_size=3, steps=1))
    assert [bool(each.parameters) for each in traced] == [True, False]


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its experts cannot be captured")
def test_trained_experts_that_vulkan_leaves_to_the_cpu_are_named_in_the_plan_and_before_they_run(
    options,
    tmp_path,
    driver,  # noqa: F811
):
    potluck.save(tiny("mixtral", 64, num_hidden_layers=1), tokenizer(), tmp_path / "moe.gguf", "f16")
    options = replace(
        options, model=str(tmp_path / "moe.gguf"), devices="vulkan:0", eval_data=None, held_out=0
    )
    plan = with_job_that_fits(replace(options, plan=True), Notes(), plan_job)
    assert re.search("run on the CPU.*grouped_mm", str(plan))
    frozen = with_job_that_fits(replace(options, plan=True, quantize="q4_0"), Notes(), plan_job)
    assert "run on the CPU" not in str(frozen)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="They run on the CPU"):
        warnings.filterwarnings("error", ".*experts")
        run(options)


@pytest.mark.gpu
def test_a_long_job_on_a_small_quantized_model_is_compiled_on_cuda(options, tmp_path, monkeypatch):
    options = replace(options, devices="cuda:0", precision="fp32", optimizer="adamw", lr=1e-3, steps=50)
    plain = replace(options, out=tmp_path / "plain")
    with prepare_job(options, Notes()) as job:
        assert train(job).plan.activation_bytes[0] > 0
    monkeypatch.setattr("potluck.training.planning.limits._MANY_STEPS", 51)
    with prepare_job(plain, Notes()) as job:
        assert train(job).plan.activation_bytes == [0]
    assert metrics(options, "loss") == pytest.approx(metrics(plain, "loss"), rel=1e-4)


def test_a_rare_long_example_is_planned_for_before_anything_runs(options, monkeypatch):
    rows = [{"prompt": "a", "completion": text(length)} for length in (*[5] * 30, 500)]
    options.data.write_text("\n".join(map(json.dumps, rows)))
    options = replace(options, batch_size=1, pack=False, seq_len=512)  # So small a model would run eagerly.
    monkeypatch.setattr("potluck.training.planning.limits.free_bytes", lambda device: 2 << 20)
    monkeypatch.setattr(DeviceModel, "run", None)
    with pytest.raises(MemoryError, match="--seq-len"):
        run(options)


@pytest.mark.parametrize("base", ["q4.gguf", "bf16"])
def test_the_adapter_and_its_checkpoints_share_one_reading_of_the_base(
    options, bases, base, tmp_path, monkeypatch
):
    read, hashed = [], digests._sha256
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setattr(digests, "_sha256", lambda given: read.append(given[0].nbytes) or hashed(given))
    run(replace(options, model=str(bases / base), lora=2, steps=1))
    if base == "bf16":
        stored = load_file(bases / base / "model.safetensors")
    else:
        stored = {name: each.rows() for name, each in gguf.read(bases / base)[1].items()}
    size = sum(each.nbytes for each in stored.values())
    assert size <= sum(read) < 1.3 * size  # Vectors are cast, and a GGUF file's queries and keys reordered.
    lines = [
        f"{name} {sha256(stored[name].view(torch.uint8).numpy()).hexdigest()}\n" for name in sorted(stored)
    ]
    record = json.loads((options.out / "adapter_base.json").read_bytes())
    assert record["sha256"] == sha256("".join(lines).encode()).hexdigest()


@pytest.mark.parametrize(
    ("limits", "precision"),
    [
        ({"cooperative": (16, 16, 16)}, "bf16"),
        ({"fp16_arithmetic": True}, "bf16"),
        ({"fp16_arithmetic": True, "few_registers": True}, "fp32"),
        ({"fp16_arithmetic": True, "software": True}, "fp32"),
    ],
)
def test_auto_is_mixed_on_vulkan_gpus_that_gain_unless_the_run_began_in_fp32(
    options, limits, precision, monkeypatch
):
    run(began := replace(options, out=options.out.with_name("began"), steps=1))
    card = adapters.Adapter(0, "A card", "discrete", "", limits=adapters.Limits(**limits))
    monkeypatch.setattr(adapters, "adapter", lambda index: card)
    for each, expected in ((options, precision), (began, "fp32")):
        with prepare_job(replace(each, devices="vulkan:0"), Notes()) as job:
            assert job.precision == expected


def test_peers_train_an_adapter_within_a_limit_and_refuse_by_name_what_they_cannot_do(options):
    app = typer.Typer()
    peers_command.register(app)
    given = ["--model", options.model, "--data", options.data, "--out", options.out, "--steps", 3]
    given = ["peers", "simulate", *map(str, given), "--peers", "2", "--devices", "cpu", "--held-out", "1"]
    for refused in (["--patience", "2"], ["--plan"]):
        assert str(CliRunner().invoke(app, given + refused).exception).startswith(refused[0])
    flags = (
        "--lora 2 --no-pack --memory 1GiB --recompute always --save-dtype bf16 --tensorboard --batch-size 1"
    )
    CliRunner().invoke(app, given + flags.split(), catch_exceptions=False)
    assert all(each.dtype == torch.bfloat16 and each.any() for each in weights(options).values())
    assert potluck.load(options.out)[0].active_peft_config.r == 2
    assert any((options.out / "tensorboard").iterdir())
    small = [*given, "--out", str(options.out.with_name("small")), "--memory", "20KiB"]
    assert "--memory" in str(CliRunner().invoke(app, small).exception)
