import json
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from models.tiny_models import byte_pair_tokenizer, prose, save_gpt2
from safetensors.torch import load_file

import potluck
from potluck.models.pretrained import load_model, load_tokenizer
from potluck.recipes import demo
from potluck.recipes.finetune import run_job, summarize
from potluck.recipes.folder import RunFolder
from potluck.recipes.job import prepare_job
from potluck.recipes.metrics import MetricsFile
from potluck.recipes.options import JobOptions
from potluck.training.checkpoint.folder import Checkpoints


class Notes(list):
    def note(self, text):
        self.append(text)

    def tokenizing(self, done, total):
        assert 0 < done <= total


def run(options, stop_at=None):
    stop = threading.Event()
    with prepare_job(options, Notes()) as job:
        result = run_job(
            job, potluck.train, on_step=lambda record: record.step == stop_at and stop.set(), stop=stop
        )
        return summarize(job, result)


def metrics(options, key):
    return [row.get(key) for row in MetricsFile(options.out / "metrics.jsonl").read()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("base"))


@pytest.fixture
def options(base, tmp_path):
    (tmp_path / "data.txt").write_text(prose(3000), "utf-8")
    return JobOptions(
        model=str(base), data=tmp_path / "data.txt", out=tmp_path / "out", steps=6, lr=1e-2, devices="cpu"
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_folder_gets_the_trained_model_its_metrics_and_a_plot(options, device):
    options = replace(options, steps=30, plot=True, eval_data=options.data, devices=device)
    outcome = run(options)
    assert outcome.held_out_loss < outcome.held_out_before - 2
    assert metrics(options, "step") == list(range(1, 31))
    assert [loss is not None for loss in metrics(options, "eval_loss")] == [n % 10 == 0 for n in range(1, 31)]
    assert (options.out / "loss.png").read_bytes().startswith(b"\x89PNG")

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(options.out),
        AutoTokenizer.from_pretrained(options.out),
    )
    tokens = torch.tensor([*tokenizer(prose(3000))["input_ids"], tokenizer.eos_token_id])
    total = sum(
        torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
        for inputs, targets in zip(tokens[:-1].split(32), tokens[1:].split(32), strict=True)
    )
    assert total / (len(tokens) - 1) == pytest.approx(
        outcome.held_out_loss, rel=1e-5 if device == "cpu" else 5e-3
    )


def test_a_model_trained_on_chats_answers_through_its_saved_template(options, tmp_path):
    answers = {"cat": "red", "dog": "small bird"}
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    run(replace(options, data=tmp_path / "chats.jsonl", steps=100, batch_size=2, held_out=0))
    model, tokenizer = load_model(str(options.out)), load_tokenizer(str(options.out))
    for question, answer in chats:
        asked = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**asked, max_new_tokens=6)[0, asked["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == f" {answer['content']}</s>"


def test_a_stopped_run_resumes_to_the_same_weights_even_from_a_resaved_file(options, tmp_path):
    whole = replace(options, out=tmp_path / "whole")
    run(whole)
    assert run(options, stop_at=3).stopped
    with (options.out / "metrics.jsonl").open("a") as file:  # as a kill after later steps leaves it
        file.write('{"step": 4, "loss": 9.0}\n{"step": 5, "lo')
    options.data.write_bytes(prose(3000).replace("\n", "\r\n").encode("utf-16"))
    assert run(options).resumed_from == 3
    for key in ("step", "loss", "lr", "eval_loss"):
        assert metrics(options, key) == metrics(whole, key)
    weights = [load_file(each.out / "model.safetensors") for each in (options, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_finished_run_stays_as_it_is_and_goes_on_with_more_steps_at_a_new_rate(options):
    first, before = run(options), contents(options.out)
    assert run(options) == replace(first, resumed_from=6)
    assert contents(options.out) == before
    run(replace(options, steps=8, lr=1e-5))
    assert metrics(options, "step") == list(range(1, 9))
    assert 1e-5 > metrics(options, "lr")[6] > metrics(options, "lr")[7] == pytest.approx(1e-6)


def test_epochs_train_on_every_token_once_each(options):
    options = replace(options, steps=None, epochs=2, held_out=0, batch_size=50)
    run(options)
    assert sum(metrics(options, "tokens")) == 2 * len(byte_pair_tokenizer()(prose(3000))["input_ids"])
    assert metrics(options, "lr")[-1] == pytest.approx(1e-3)


@pytest.mark.parametrize(
    "layout",
    [
        {"micro_batch_size": 3},
        {"devices": "cpu,cpu", "shares": "3,1"},
        {"devices": "vulkan:0", "precision": "fp32"},
        pytest.param({"devices": "cuda:0,cpu", "shares": "3,1", "precision": "fp32"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_layout_gives_one_devices_losses_on_padded_examples(options, tmp_path, layout, request):
    if "vulkan" in layout.get("devices", ""):
        request.getfixturevalue("driver")
    lines = (json.dumps({"prompt": prose(1 + n % 3, n), "completion": prose(n % 11, n)}) for n in range(40))
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    one = replace(options, data=tmp_path / "pairs.jsonl", optimizer="adamw", lr=1e-3)
    divided = replace(one, out=tmp_path / "divided", **layout)
    assert run(divided).held_out_loss == pytest.approx(run(one).held_out_loss, rel=1e-5)
    assert metrics(divided, "loss") == pytest.approx(metrics(one, "loss"), rel=1e-5)


def test_another_run_is_refused_with_the_difference_and_nothing_changes(options, tmp_path):
    run(options)
    before = contents(options.out)
    (tmp_path / "other.txt").write_text(prose(3000).replace("cat", "dog"), "utf-8")
    changes = {
        "the model has other content": {"model": str(save_gpt2(tmp_path / "other", seed=1))},
        "the data has other content": {"data": tmp_path / "other.txt"},
        "--seq-len is 32 there and 16 here": {"seq_len": 16},
        "--batch-size is 8 there and 4 here": {"batch_size": 4},
        "--seed is 0 there and 1 here": {"seed": 1},
        "--optimizer is adamw4bit there and adamw here": {"optimizer": "adamw"},
    }
    for difference, change in changes.items():
        with pytest.raises(potluck.Error, match=difference):
            run(replace(options, **change))
    assert contents(options.out) == before
    shutil.rmtree(options.out / "checkpoints")
    with pytest.raises(potluck.Error, match="a trained model but no checkpoint"):
        run(options)


def test_an_attempt_that_saved_nothing_may_be_repeated_with_other_settings(options):
    with pytest.raises(ValueError, match="more than half"):
        run(replace(options, held_out=10_000))
    assert run(replace(options, seq_len=16)).steps == 6


def test_a_folder_that_is_not_potlucks_is_left_alone(options, base, tmp_path):
    (tmp_path / "lookalike").mkdir()
    (tmp_path / "lookalike/potluck.json").write_text('{"dishes": []}')
    before = contents(tmp_path) | contents(base)
    for out in (base, tmp_path, tmp_path / "lookalike", options.data):
        with pytest.raises(potluck.Error, match="not a folder"):
            run(replace(options, out=out))
    assert contents(tmp_path) | contents(base) == before


def test_two_runs_cannot_share_a_folder(options):
    with prepare_job(options, Notes()), pytest.raises(potluck.Error, match="Another run is using"):
        run(options)


def test_a_version_1_folder_is_recognised_as_the_same_run(tmp_path):
    shutil.copytree(Path(__file__).parent / "run_v1", tmp_path / "out")
    (tmp_path / "data.txt").write_text("a stitch in time saves nine")
    options = JobOptions(data=tmp_path / "data.txt", out=tmp_path / "out", seq_len=4, devices="cpu")
    (options.out / "checkpoints/step-00000002").mkdir(parents=True)
    with prepare_job(options, Notes()):
        assert metrics(options, "step") == [1, 2]
    with pytest.raises(potluck.Error, match="--seq-len is 4 there"):
        run(replace(options, seq_len=5))


def test_bad_data_or_a_bad_model_makes_no_folder(options, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertForMaskedLM(BertConfig(vocab_size=320, **sizes)).save_pretrained(tmp_path / "bert")
    byte_pair_tokenizer().save_pretrained(tmp_path / "bert")
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text"\n')
    changes = {
        "line 2": {"data": tmp_path / "broken.jsonl"},
        "reads at most 32 tokens": {"seq_len": 33},
        "reads later tokens": {"model": str(tmp_path / "bert")},
        "the model has only 100": {"model": str(save_gpt2(tmp_path / "narrow", vocab_size=100))},
        "2 entries for 1 devices": {"shares": "1,1"},
    }
    for cause, change in changes.items():
        with pytest.raises((potluck.Error, ValueError), match=cause):
            run(replace(options, **change))
    assert not options.out.exists()


def test_results_and_evaluation_data_inside_the_data_folder_are_not_trained_on(options, tmp_path):
    (tmp_path / "eval.txt").write_bytes("café au lait".encode("cp1252"))
    options = replace(options, data=tmp_path, eval_data=tmp_path / "eval.txt")
    run(options)
    with prepare_job(options, notes := Notes()) as job:
        assert job.data.store.tokens == len(byte_pair_tokenizer()(prose(3000))["input_ids"]) + 1
    assert notes == [f"Not UTF-8, so read as Windows-1252: {tmp_path / 'eval.txt'}."]


def test_a_named_encoding_overrules_the_detected_one(options):
    options.data.write_bytes(prose(3000).encode() + b" \xe9t\xe9")
    with prepare_job(replace(options, encoding="Mac-Roman"), notes := Notes()) as job:
        assert job.base.tokenizer.decode(job.data.store[len(job.data.store) - 1][1].tolist()).endswith("È")
    assert notes == [f"Not UTF-8, so read as MAC-ROMAN: {options.data}."]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 0}, "--steps must be"),
        ({"encoding": "klingon"}, "--encoding klingon is unknown"),
        ({"epochs": 1}, "Give one of them"),
        ({"lr": float("nan")}, "--lr must be"),
        ({"max_norm": float("nan")}, "--max-norm must be"),
        ({"optimizer": "sgd"}, "adamw4bit-classic"),
        ({"precision": "fp16"}, "bf16"),
        ({"data": None}, "--model needs --data"),
        ({"out": None}, "--data needs --out"),
    ],
)
def test_a_wrong_option_is_named(options, change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(options, **change)


def test_the_manual_repeats_no_paragraph_for_the_held_out_text_to_share(tmp_path):
    paragraphs = demo.write_manual(tmp_path).read_text("utf-8").split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_a_run_keeps_the_rules_for_reading_data_that_it_began_under(tmp_path, monkeypatch):
    reply = {"role": "assistant", "content": "Go away", "weight": 0}
    (data := tmp_path / "data").mkdir()
    (data / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}, reply]}))
    for name in ("a.txt", "README.md"):
        (data / name).write_text("a stitch in time saves nine")
    options = JobOptions(data=data, out=tmp_path / "old", seq_len=8, steps=1, batch_size=2, devices="cpu")
    with monkeypatch.context() as patch:
        patch.setattr("potluck.recipes.job_data.RULES", 1)
        run(options)
    marker = json.loads((options.out / "potluck.json").read_text())
    del marker["reading"]  # as release 0.1.0 wrote it
    (options.out / "potluck.json").write_text(json.dumps(marker))
    assert [run(replace(options, steps=steps)).resumed_from for steps in (2, 3)] == [1, 2]
    with prepare_job(options, Notes()) as job:
        assert len(job.sources.corpus.files) == 3 and job.data.store.examples
    with prepare_job(replace(options, out=tmp_path / "new"), notes := Notes()) as job:
        assert list(job.sources.files_read()) == [
            f"as text: {data / 'a.txt'}",
            f"as JSON Lines: {data / 'a.jsonl'}",
        ]
        assert not job.data.store.examples
    assert notes == [f"Backups or descriptions, so left out: {data / 'README.md'}."]


def test_the_saved_model_stops_where_its_template_ends_a_turn(options, tmp_path):
    tokenizer = byte_pair_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <|eot|>\n{% endfor %}"
    tokenizer.save_pretrained(base := save_gpt2(tmp_path / "chatty", vocab_size=len(tokenizer)))
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "red"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    run(replace(options, model=str(base), data=tmp_path / "chats.jsonl", steps=1))
    ends = load_model(str(options.out)).generation_config.eos_token_id
    assert {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|eot|>")} <= set(ends)


def test_an_error_leaves_the_model_so_far(options):
    with (
        prepare_job(options, Notes()) as job,
        pytest.warns(match="model of step 3 is saved"),
        pytest.raises(ZeroDivisionError),
    ):
        run_job(job, potluck.train, on_step=lambda record: 1 / (record.step - 3))
    saved = load_model(str(options.out)).state_dict()
    torch.testing.assert_close(saved, Checkpoints(options.out / "checkpoints").read(3).state["model"])


def test_a_model_of_several_files_is_old_or_new_wherever_installing_stops(base, tmp_path, monkeypatch):
    folder, model, rename = RunFolder(tmp_path), load_model(str(base)), os.replace

    def install(value):
        for parameter in model.parameters():
            parameter.data.fill_(value)
        folder.install(lambda staging: model.save_pretrained(staging, max_shard_size="20KB"))

    def dying(*paths):
        if next(left, None) is None:
            raise SystemExit
        rename(*paths)

    install(0)
    files, now = len(os.listdir(tmp_path)), 0
    assert files > 4
    for renames in range(files + 1):
        left = iter(range(renames))
        with monkeypatch.context() as patch, suppress(SystemExit):
            patch.setattr(os, "replace", dying)
            install(renames + 1)
        [found] = torch.cat([p.flatten() for p in load_model(str(tmp_path)).parameters()]).unique().tolist()
        assert found in (now, renames + 1)
        now = found
    assert now == files + 1 and len(os.listdir(tmp_path)) == files
