"""`potluck generate`, `potluck plan`, their benchmarks, and the examples."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from models.tiny_models import byte_pair_tokenizer, save_gpt2
from training import families

from potluck.bench import graph
from potluck.cli.app import main
from potluck.cli.output import printable

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["potluck", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("model"), n_positions=64, initializer_range=0.5)


def continued(folder, prompt, count, **options):
    """What transformers itself writes after a prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False, **options)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def test_generate_streams_the_text_of_a_model_that_train_wrote(command, tmp_path):
    options = ["--devices", "cpu", "--seq-len", "32", "--batch-size", "4", "--steps", "30"]
    assert command("train", *options, "--out", tmp_path)[0] == 0
    status, out, err = command("generate", "--model", tmp_path, "--devices", "cpu", "The ")
    assert (status, out) == (0, continued(tmp_path, "The ", 28) + "\n")  # It stops at the context's end.
    assert re.fullmatch(r"28 tokens, [\d.]+ tokens/s\n", err)


def test_a_file_of_prompts_runs_as_one_batch_on_replicas(command, folder, tmp_path):
    prompts = ["the cat", "a small red bird sees the", "dog"]
    (tmp_path / "prompts").write_text("\n".join(prompts) + "\n\n")
    options = ["--replicas", "cpu+cpu,cpu+cpu", "--shares", "3,1", "--max-new-tokens", 8, "--json"]
    status, out, _ = command("generate", "--model", folder, "--prompts", tmp_path / "prompts", *options)
    assert status == 0
    assert json.loads(out)["outputs"] == [{"prompt": p, "text": continued(folder, p, 8)} for p in prompts]


def test_a_file_of_prompts_is_read_in_its_own_encoding_or_the_named_one(command, folder, tmp_path, caplog):
    path = tmp_path / "prompts"
    options = ["--model", folder, "--prompts", path, "--devices", "cpu", "--max-new-tokens", 1, "--json"]
    for saved, flags, read in (("utf-16", [], "café"), ("utf-8", ["--encoding", "cp1252"], "cafÃ©")):
        path.write_bytes("café\r\n".encode(saved))
        assert json.loads(command("generate", *options, *flags)[1])["outputs"][0]["prompt"] == read
    assert f"Not UTF-8, so read as UTF-16: {path}." in caplog.messages


def test_the_chat_template_applies_unless_it_is_turned_off(command, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0]['content'] }} sees the red")
    for flag, prompt in (("--chat", "a cat sees the red"), ("--no-chat", "a cat")):
        _, out, _ = command("generate", "--model", tmp_path, "a cat", "--max-new-tokens", 8, flag, "--json")
        assert json.loads(out)["outputs"][0]["text"] == continued(folder, prompt, 8)
    assert continued(folder, "a cat", 8) != continued(folder, "a cat sees the red", 8)


@pytest.fixture
def reply(command, folder):
    def run(*flags, model=folder):
        status, out, err = command(
            "generate", "--model", model, "--devices", "cpu", "--max-new-tokens", 12, *flags
        )
        assert status == 0, err
        return out.removesuffix("\n")

    return run


def text_of(out):
    return json.loads(out)["outputs"][0]["text"]


@pytest.mark.parametrize("narrow", [["--top-k", 1], ["--top-p", 0], ["--min-p", 1]])
def test_each_filter_reaches_the_sampler(reply, folder, narrow):
    flags = ["a cat", "--json", "--temperature", 5, "--seed", 0]
    assert text_of(reply(*flags, *narrow)) == continued(folder, "a cat", 12) != text_of(reply(*flags))


def test_a_filter_alone_samples_and_no_top_k_is_hidden(reply):
    assert reply("a", "--top-p", 0.99, "--seed", 1) == reply(
        "a", "--top-p", 0.99, "--seed", 1, "--temperature", 1
    )
    hot = ["a", "--temperature", 9, "--seed", 1]
    assert reply(*hot) == reply(*hot, "--top-k", 320) != reply(*hot, "--top-k", 50)


def test_a_flag_that_greedy_decoding_does_not_use_is_named(command, folder):
    flags = ["--temperature", 0, "--top-p", 0.5, "--seed", 1, "--max-new-tokens", 1]
    status, _, err = command("generate", "--model", folder, "--devices", "cpu", "a", *flags)
    assert status == 0 and "no use of --top-p, --seed" in err


def test_the_repetition_penalty_is_transformers(reply, folder):
    text = text_of(reply("a cat", "--json", "--repetition-penalty", 0.3))
    assert text == continued(folder, "a cat", 12, repetition_penalty=0.3) != continued(folder, "a cat", 12)


@pytest.mark.parametrize("name", ["presence", "frequency"])
def test_a_penalty_on_the_replys_tokens_reaches_the_sampler(reply, folder, name):
    first = continued(folder, "a cat", 1)
    assert (
        text_of(reply("a cat", "--json", f"--{name}-penalty", -1000))
        == first * 12
        != continued(folder, "a cat", 12)
    )


def test_a_reply_ends_before_its_stop_text(reply, folder, tmp_path):
    whole, other = continued(folder, "a cat", 12), continued(folder, "the dog", 12)
    stop = next(whole[i : i + 3] for i in range(2, len(whole)) if whole[i : i + 3].isascii())
    flags, expected = ["--stop", "never said", "--stop", stop], whole.partition(stop)[0]
    assert reply("a cat", *flags) == printable(expected)
    assert json.loads(reply("a cat", *flags, "--json"))["tokens"] < 12
    (tmp_path / "prompts").write_text("a cat\nthe dog")
    outputs = json.loads(reply("--prompts", tmp_path / "prompts", *flags, "--json"))["outputs"]
    assert [each["text"] for each in outputs] == [expected, other.partition(stop)[0]]


def test_a_system_message_goes_before_the_prompt(reply, command, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    template = tmp_path / "chat_template.jinja"
    template.write_text("{% for each in messages %}{{ each['role'] }}: {{ each['content'] }}.{% endfor %}")
    text = text_of(reply("a cat", "--system", "sleeps", "--json", model=tmp_path))
    assert text == continued(folder, "system: sleeps.user: a cat.", 12)
    template.write_text("{{ messages[-1]['content'] }}")
    assert "leaves --system out" in command("generate", "--model", tmp_path, "a", "--system", "sleeps")[2]


@pytest.mark.parametrize(("argument", "encoding"), [([], "utf-8"), (["-"], "utf-16")])
def test_a_prompt_comes_from_standard_input(reply, folder, monkeypatch, argument, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a café\r\nsleeps\r\n".encode(encoding))))
    prompt = "a café\nsleeps"
    outputs = json.loads(reply(*argument, "--json"))["outputs"]
    assert outputs == [{"prompt": prompt, "text": continued(folder, prompt, 12)}]


def test_a_long_prompts_speed_is_reported(command, folder):
    err = command("generate", "--model", folder, "--devices", "cpu", " cat" * 40, "--max-new-tokens", 2)[2]
    assert re.fullmatch(r"40 tokens of prompt, [\d.]+ tokens/s\n2 tokens, [\d.]+ tokens/s\n", err)


def test_plan_needs_only_the_configuration(command, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    options = ["--model", tmp_path, "--replicas", "cpu+cpu", "--batch-size", 4, "--context", 64]
    plan = json.loads(command("plan", *options, "--json")[1])
    assert plan["devices"] == ["cpu", "cpu"]
    assert plan["cache_bytes"] == [2 * 16 * (4 * 64 + 64) * 4] * 2
    assert plan["one_device_is_faster"]
    status, out, _ = command("plan", *options, "--dtype", "fp16")
    assert status == 0
    assert re.search(r"0  cpu .* 20.0 KiB .*Estimated speed: .*One device would be faster", out, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate"], "Give a prompt"),
        (["generate", "--prompts", "nowhere.txt"], "nowhere.txt"),
        (["generate", "cat " * 100], "context is 64"),
        (["generate", "cat", "--devices", "tpu"], "not a device"),
        (["generate", "cat", "--devices", "cpu", "--memory", "10KiB"], "is missing"),
        (["generate", "cat", "--dtype", "int4"], "dtype must be"),
        (["generate", "cat", "--temperature", "inf"], "--temperature must be a finite"),
        (["generate", "cat", "--presence-penalty", "inf"], "--presence-penalty must be a finite"),
        (["generate", "cat", "--repetition-penalty", "0"], "must be above 0"),
        (["generate", "cat", "--stop", ""], "--stop is empty"),
        (["generate", "cat", "--system", "Be brief."], "needs a chat template"),
        (["generate", "cat", "--system", "Be brief.", "--no-chat"], "Leave out --no-chat"),
        (["plan", "--replicas", "cpu+cpu", "--shares", "1,2,3"], "3 entries for 2"),
        (["plan", "--replicas", "cpu+,cpu"], "not a device"),
        (["plan", "--devices", "cpu", "--replicas", "cpu"], "either devices or replicas"),
        (["plan", "--context", "65"], "more than the 64"),
    ],
)
def test_a_mistake_prints_one_message(command, folder, arguments, words):
    status, out, err = command(*arguments, "--model", folder)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_a_plan_that_does_not_fit_prints_its_table_and_then_the_error(command, folder):
    status, out, err = command("plan", "--model", folder, "--devices", "cpu", "--memory", "10K")
    assert status == 2 and "is missing" in err and re.search(r"0 +cpu .*\[#{20}\] +10.0 KiB", out)


def test_the_generation_benchmark_measures_every_cpu_row(command):
    options = ["--device", "cpu", "--model", "tiny", "--tokens", 4, "--rounds", 1, "--json"]
    status, out, _ = command("bench", "generate", *options)
    rows = json.loads(out)
    assert (status, [row["unit"] for row in rows]) == (0, ["tokens/s", "ms/token", "rows/s", "MiB"])
    assert all(row["ours"] > 0 and row["theirs"] > 0 for row in rows)


def test_the_scheduler_benchmark_measures_a_forward_pass_and_planning():
    rows = [graph.forward("tiny", "cpu", rounds=1), *graph.planning(120)]
    assert [(row.unit, row.ratio > 0) for row in rows] == [("ms", True), ("s", True), ("s", True)]


def errors(out):
    return [float(error) for error in re.findall(r"argest error: (\S+)", out)]


@pytest.mark.slow
def test_the_multi_backend_example_runs_on_vulkan_and_exits_cleanly():
    done = subprocess.run([sys.executable, EXAMPLES / "multi_backend.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [len(at_work.split()) for at_work in re.findall(r"at work: (.*)\)", done.stdout)][2::2] == [
        2,
        2,
    ]
    assert "(at work: vulkan:" in done.stdout.split("a + b")[1]
    assert done.stdout.count("GFLOPS") == 2
    assert len(errors(done.stdout)) == 5
    assert max(errors(done.stdout)) < 2e-3


@pytest.mark.parametrize("flags", [[], ["--force-2x2"]])
def test_the_tensor_parallel_example_holds_w_once_in_each_group(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tensor_parallel.py", *flags])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(EXAMPLES / "tensor_parallel.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "W takes 4.00 MiB across a group" in out
    assert not flags or out.count("W takes 2.00 MiB on") == 4
    assert errors(out)[0] < 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:generate takes the general path")
@pytest.mark.parametrize("name", ["Seq2SeqLM/bart", "CausalLM/bloom", "CausalLM/mixtral"])
def test_generate_opens_encoder_decoders_mixtures_and_models_of_the_general_path(command, name, tmp_path):
    tokenizer, prompts = byte_pair_tokenizer(), ["the cat sleeps, " * 12, "a dog"]
    sizes = {"vocab_size": len(tokenizer), "initializer_range": 0.5, "init_std": 0.5, "eos_token_id": 0}
    model = families.build(name, **sizes)[0].eval()
    model.generation_config.forced_eos_token_id = None
    model.generation_config.suppress_tokens = [*range(257)]  # The end, and single bytes.
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "prompts").write_text("\n".join(prompts))
    options = ["--prompts", tmp_path / "prompts", "--devices", "cpu", "--max-new-tokens", 4, "--json"]
    status, out, err = command("generate", "--model", tmp_path, *options)
    assert status == 0, err
    for prompt, found in zip(prompts, json.loads(out)["outputs"], strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        assert found["text"] == tokenizer.decode(model.generate(ids, max_new_tokens=4)[0, -4:])
