import json
import subprocess
import sys

import pytest
import torch

import potluck
from potluck.cli.app import main
from potluck.cli.output import print_table, printable
from potluck.optim.kernels import reference


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["potluck", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_importing_and_help_load_neither_torch_nor_an_extra():
    script = """
import sys, potluck
from potluck.cli.app import main
sys.argv = ["potluck", "--help"]
try:
    main()
finally:
    assert not {"torch", "transformers", "grpc", "cryptography", "matplotlib"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert "devices" in done.stdout


def test_every_public_name_loads():
    assert all(callable(getattr(potluck, name)) for name in potluck.__all__)


def test_devices_lists_each_device_with_its_kernels(command):
    status, out, _ = command("devices", "--json")
    listed = json.loads(out)
    assert status == 0 and [row["id"] for row in listed] == [device.id for device in potluck.list_devices()]
    assert listed[-1]["kernels"]["optimizer"].startswith("C (")
    assert 0 < listed[-1]["memory_free"] <= listed[-1]["memory_total"]
    assert listed[-1]["name"] in command("devices")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda:99"], "potluck devices"),
        (["--dtype", "int8"], "fp32, bf16 or fp16"),
        (["--codes", "x", "--size", "9"], '"log" or "classic"'),
        (["--size", "0"], "--size"),
    ],
)
def test_a_mistake_prints_one_message_and_exits_2(command, arguments, message):
    status, _, err = command("bench", "adamw", *arguments)
    assert status == 2 and message in err and "Traceback" not in err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "dtype", "codes"), [(1, "fp32", "log"), (9001, "bf16", "classic")])
def test_the_optimizers_benchmark_passes(command, device, size, dtype, codes):
    flags = f"--size {size} --steps 3 --device {device} --dtype {dtype} --codes {codes} --compare"
    status, out, _ = command("bench", "adamw", *flags.split())
    assert status == 0 and "\nPASS\n" in out and "torch fused AdamW" in out and "of a plain copy" in out


@pytest.mark.parametrize("part", ["param", "first", "second"])
def test_the_optimizers_benchmark_fails_on_one_wrong_value(command, monkeypatch, part):
    update = reference.update

    def faulty(piece, rule):
        update(piece, rule)
        tensor = getattr(piece, part).view(-1)
        tensor[7] = tensor[7] + 3e-6 if tensor.dtype == torch.float32 else tensor[7] ^ 8

    monkeypatch.setattr(reference, "update", faulty)
    status, out, _ = command("bench", "adamw", "--size", "9000", "--steps", "1", "--device", "cpu", "--json")
    assert status == 1 and json.loads(out)["result"] == "FAIL"


def test_text_is_never_markup_or_a_control_code(capsys):
    assert printable("é\x1b[2J\r\u202e\udcff\n") == "é\\x1b[2J\\r\\u202e\\udcff\n"
    print_table(["name"], [["[bold]a[/b]:smile:\x07"]])
    assert "[bold]a[/b]:smile:\\x07" in capsys.readouterr().out
