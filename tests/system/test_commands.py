"""Every command, briefly, for Windows and macOS. `.ci/windows` runs these under Wine."""

import contextlib
import copy
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest
import torch
import transformers
import typer
from models.tiny_models import byte_pair_tokenizer
from typer.testing import CliRunner

import potluck
from potluck import peers
from potluck.cli.commands import chat, convert, devices, doctor, generate, train

pytestmark = pytest.mark.skipif(
    sys.platform == "linux" and os.environ.get("POTLUCK_TEST_COMMANDS") != "1",
    reason="the other tests cover Linux; POTLUCK_TEST_COMMANDS=1 runs these too",
)
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}" + (
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PROMPT, GREEDY = "Crème * 鍋?", ("--temperature", 0, "--max-new-tokens", 6)


def run(*words, typed=""):
    """In this process, which saves importing torch and transformers for each."""
    app = typer.Typer()
    for command in (chat, convert, devices, doctor, generate, train):
        command.register(app)
    result = CliRunner().invoke(app, list(map(str, words)), input=typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def squared_error(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def regression():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    return model, [(x, x.sum(0, keepdim=True)) for x in torch.randn(64, 4)]


@pytest.fixture(params=["cpu", "vulkan:0"])
def device(request):
    if request.param not in (each.id for each in potluck.list_devices()):
        (pytest.fail if os.environ.get("POTLUCK_REQUIRE_VULKAN") == "1" else pytest.skip)("needs Vulkan")
    return request.param


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A chat model's folder, with a GGUF file and chats beside it, and transformers' reply to the prompt."""
    folder = tmp_path_factory.mktemp("llama") / "Zoë's 模型"
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, initializer_range=0.3, eos_token_id=0, **sizes)
    model, tokenizer = transformers.LlamaForCausalLM(config).eval(), byte_pair_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "Dumplings."}]
    line = json.dumps({"messages": turns}, ensure_ascii=False)
    folder.with_suffix(".jsonl").write_text(f"{line}\n" * 8, "utf-8")
    run("convert", folder, folder.with_suffix(".gguf"), "--quantize", "q8_0")
    ids = torch.tensor([tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids])
    reply = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return folder, tokenizer.decode(reply, skip_special_tokens=True)


def test_doctor_passes_the_cpu():
    assert "quantized, every format" in run("doctor", "--devices", "cpu")


def test_devices_lists_the_device_and_the_c_kernel(device):
    found = {each["id"]: each for each in json.loads(run("devices", "--json"))}
    assert 0 < found[device]["memory_free"] <= found[device]["memory_total"]
    assert found["cpu"]["kernels"]["optimizer"].startswith("C (")


@pytest.mark.filterwarnings("error:generate takes the general path")
def test_generate_says_what_transformers_says(llama, device):
    output = run("generate", "--model", llama[0], "--devices", device, *GREEDY, "--json", PROMPT)
    assert json.loads(output)["outputs"][0]["text"] == llama[1]


def test_chat_reads_and_writes_utf8_through_pipes(llama):
    command = [sys.executable, "-m", "potluck", "chat", "--model", llama[0], "--devices", "cpu", *GREEDY]
    ended = subprocess.run(list(map(str, command)), input=f"{PROMPT}\r\n".encode(), capture_output=True)
    assert ended.returncode == 0, ended.stderr
    assert not llama[1].isascii()
    here = run("chat", *command[4:], typed=f"{PROMPT}\n")
    assert ended.stdout.decode().replace("\r\n", "\n") == here


def test_lora_on_a_gguf_file_resumes_and_converts(llama, device, tmp_path):
    base, out = llama[0].with_suffix(".gguf"), tmp_path / "tuned é"
    job = ("train", "--model", base, "--data", llama[0].with_suffix(".jsonl"), "--out", out)
    job += ("--devices", device, "--batch-size", 2, "--lr", 1e-2, "--checkpoint-every", 1)
    run(*job, "--steps", 3)
    first = losses(out)
    run(*job, "--steps", 6)
    assert losses(out)[:3] == first and len(losses(out)) == 6 and losses(out)[-1] < first[0]
    assert "llama-cli" in run("convert", out, merged := tmp_path / "tuned.gguf", "--devices", device)
    assert run("chat", "--model", merged, "--devices", device, *GREEDY, typed=f"{PROMPT}\n").strip()


def test_two_workers_train_as_one_does_and_leave_no_process(llama, device, tmp_path):
    job = ("train", "--model", llama[0].with_suffix(".gguf"), "--data", llama[0].with_suffix(".jsonl"))
    job += ("--batch-size", 4, "--steps", 3, "--precision", "fp32", "--checkpoint-every", 2)
    earlier = set(psutil.Process().children(recursive=True))  # Such as multiprocessing's resource tracker.
    run(*job, "--out", tmp_path / "one", "--devices", "cpu")
    run(*job, "--out", tmp_path / "two", "--devices", f"cpu,{device}", "--shares", "1,1")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    assert not psutil.wait_procs(set(psutil.Process().children(recursive=True)) - earlier, timeout=10)[1]


def test_a_worker_that_dies_is_dropped(tmp_path):
    def loss_fn(model, batch):
        if os.getpid() != caller:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "died").touch(exist_ok=False)
                os._exit(1)
        return squared_error(model, batch)

    caller, options = os.getpid(), {"steps": 3, "batch_size": 8}
    with pytest.warns(UserWarning, match="was killed, or crashed, and is dropped"):
        two = potluck.train(*regression(), loss_fn, devices="cpu,cpu", **options)
    one = potluck.train(*regression(), loss_fn, devices="cpu", **options)
    assert two.loss_history == pytest.approx(one.loss_history, rel=1e-5)


@pytest.mark.parametrize("device", ["vulkan:0"], indirect=True)
@pytest.mark.filterwarnings("ignore:SGD runs on the host")
@pytest.mark.parametrize("is_streamed", [False, True], ids=["in stages", "streamed"])
def test_a_model_that_does_not_fit_trains_as_one_that_does(device, is_streamed):
    torch.manual_seed(0)
    layers = (layer for _ in range(16) for layer in (torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)))
    job = torch.nn.Sequential(*layers), [(x, x) for x in torch.randn(8, 256)], squared_error
    options = {"steps": 3, "batch_size": 4, "optimizer": lambda weights: torch.optim.SGD(weights, 0.1)}
    layout = {"devices": device, "memory": "6MiB"} if is_streamed else {"replicas": [["cpu", device]]}
    ours, one = (potluck.train(*job, **options, **each) for each in (layout, {"devices": "cpu"}))
    assert ours.plan.streamed_bytes[0] if is_streamed else len(ours.plan.devices) == 2
    torch.testing.assert_close(ours.model.state_dict(), one.model.state_dict())


def test_the_demo_trains_and_saves_again_over_its_model(tmp_path):
    for steps in (2, 4):
        run("train", "--out", tmp_path, "--devices", "cpu", "--steps", steps, "--batch-size", 2)
    assert len(losses(tmp_path)) == 4
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "llama"


def test_a_wrapped_model_has_torchs_gradients(device):
    model, data = regression()
    batch, wrapped = torch.utils.data.default_collate(data), potluck.wrap(copy.deepcopy(model), device)
    for each in (model, wrapped):
        squared_error(each, batch).backward()
    for ours, theirs in zip(wrapped.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_two_peers_end_with_one_model(device, tmp_path):
    def site(name, on, model, data):
        files = {"roster": tmp_path / "roster.toml", "key": tmp_path / f"{name}.key"}
        return peers.train(model, data, squared_error, name=name, devices=on, steps=20, lr=0.02, **files)

    entries = []
    for name in "ab":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        entries.append(peers.keygen(name, address, tmp_path / f"{name}.key").entry())
    (tmp_path / "roster.toml").write_text("\n".join(['topology = "ring"', *entries]))
    with ThreadPoolExecutor() as pool:
        sites = [pool.submit(site, name, on, *regression()) for name, on in (("a", "cpu"), ("b", device))]
        a, b = (each.result() for each in sites)
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict())
    assert a.bytes_sent and a.loss_history[-1] < a.loss_history[0] / 2


def test_the_server_answers_as_transformers_does_and_its_replica_ends_with_it(llama, device):
    command = [sys.executable, "-m", "potluck", "serve", "--model", llama[0], "--devices", device]
    command += ["--port", "0", "--name", "tiny", "--context", "128", "--max-batch", "1"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as server:
        try:
            said = ""
            while not (address := re.search(r"at http://(.*)/v1", said)):
                said += (line := server.stdout.readline().decode())
                assert line, said
            body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 6, "temperature": 0}
            connection = HTTPConnection(address[1], timeout=120)
            connection.request("POST", "/v1/chat/completions", json.dumps(body | {"model": "tiny"}))
            assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == llama[1]
            others = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    assert others and not psutil.wait_procs(others, timeout=30)[1]
