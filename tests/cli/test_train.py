import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from potluck.recipes.metrics import MetricsFile

POTLUCK = [sys.executable, "-m", "potluck", "train", "--devices", "cpu"]
SMALL = ["--seq-len", "16", "--batch-size", "4"]


def wait_for_step(process, out, step):
    while len(MetricsFile(out / "metrics.jsonl").read()) < step:
        assert process.poll() is None
        time.sleep(0.02)


def test_the_demo_needs_no_extra_and_prints_plain_lines_in_a_pipe(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'tokenizers', 'matplotlib']));"
        "from potluck.cli.app import main; main()"
    )
    command = [sys.executable, "-c", program, *POTLUCK[3:], *SMALL, "--steps", "30"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Optimizer: AdamW4bit.* kernel on cpu", done.stdout)
    assert re.search(r"step 30/30  loss [\d.]+  [\d,]+ tokens/s  0:00 left  held-out loss", done.stdout)
    after, before = re.search(r"Held-out loss: ([\d.]+) .* from ([\d.]+)", done.stdout).groups()
    assert float(after) < float(before) - 1.5
    assert re.search(r"Optimizer memory: 6\d\d.\d KiB, against 4.6 MiB for fp32 AdamW", done.stdout)
    assert "Sample:\n  | " in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_same_command_resumes_after_a_kill_a_termination_and_ctrl_c(tmp_path):
    out = tmp_path / "out[red]"
    command = [*POTLUCK, *SMALL, "--out", out, "--steps", "1000000", "--checkpoint-every", "5"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for_step(process, out, 8)
        process.kill()

    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_for_step(process, out, len(MetricsFile(out / "metrics.jsonl").read()) + 2)
        process.terminate()
        outcome = json.loads(process.communicate()[0])
    assert process.returncode == 128 + signal.SIGTERM
    assert outcome["stopped"] and 5 <= outcome["resumed_from"] < outcome["steps"]

    terminal, child = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown, pressed = b"", False
    with subprocess.Popen(command, stdout=child, stderr=child, env=environment) as process:
        os.close(child)
        with suppress(OSError):  # The terminal closes with the process.
            while chunk := os.read(terminal, 4096):
                shown += chunk
                if not pressed and b"tokens/s" in shown:
                    pressed = True
                    process.send_signal(signal.SIGINT)
    os.close(terminal)
    text = shown.decode()
    assert process.returncode == 128 + signal.SIGINT, text
    assert f"Resumed from step {outcome['steps']}." in text
    assert re.search(r"━.*loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", text)
    assert str(out) in text
    last = int(re.search(r"Stopped after step (\d+)\. Run the same command", text)[1])
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, last + 1))
    assert (out / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--steps", "0"], "--steps must be"),
        (["--data", "a\x1b[2J.jsonl", "--out", "out"], r"a\x1b[2J.jsonl, line 2"),
    ],
)
def test_a_mistake_prints_one_message_and_exits_2(tmp_path, flags, cause):
    (tmp_path / "a\x1b[2J.jsonl").write_text('{"text": "a"}\nnonsense\n')
    done = subprocess.run([*POTLUCK, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize("flag", ["--data", "--out"])
def test_an_empty_path_is_not_the_current_folder(tmp_path, flag):
    done = subprocess.run([*POTLUCK, flag, ""], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and re.search(f"{flag}.*the path is empty", done.stderr)


@pytest.mark.slow
def test_closing_the_terminal_saves_a_checkpoint_and_the_model(tmp_path):
    terminal, child = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        os.login_tty(child)

    command = [*POTLUCK, *SMALL, "--out", tmp_path, "--steps", "1000000"]
    with subprocess.Popen(command, preexec_fn=take_terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(child)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(terminal, 4096)
        os.close(terminal)
    last = MetricsFile(tmp_path / "metrics.jsonl").read()[-1]["step"]
    assert process.returncode > 0 and (tmp_path / f"checkpoints/step-{last:08d}").is_dir()
    assert (tmp_path / "model.safetensors").exists()
