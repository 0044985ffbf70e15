"""One call works wherever it is made, and nothing outlives its caller."""

import glob
import os
import signal
import subprocess
import sys

import pytest
from training import processes

from potluck.training.checkpoint.folder import Checkpoints

UNGUARDED = """
import torch, potluck

class Local(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE

SCALE = 2
print("top level ran")
result = potluck.train(
    lambda: Local(1, 1), torch.linspace(-1, 1, 8)[:, None],
    lambda model, x: (model(x) - 3 * x).square().mean(),
    batch_size=8, steps=80, lr=0.1, devices="cpu,cpu", verbose=False,
)
print(type(result.model) is Local, abs(result.model.weight.item() - 1.5) < 0.1)
"""
EXPECTED = "top level ran\nTrue True\n"

ENDLESS = """
import sys, potluck
from training import processes, toy_models as toy

def loss_fn(model, batch):
    if model.training:  # The caller tries the loss too, in eval mode.
        processes.note_pids(sys.argv[1])
    return toy.squared_error(model, batch)

potluck.train(
    toy.mlp(), toy.points(), loss_fn, steps=10**9, devices="cpu,cpu", checkpoint_every=50, verbose=False,
    checkpoint_dir=sys.argv[2] or None,
)
"""


@pytest.mark.slow
def test_from_a_script_with_no_main_guard(tmp_path, script_env):
    (tmp_path / "script.py").write_text(UNGUARDED)
    ended = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=script_env, capture_output=True, text=True
    )
    assert (ended.stdout, ended.stderr, ended.returncode) == (EXPECTED, "", 0)


@pytest.mark.slow
def test_from_a_jupyter_kernel(script_env):
    from jupyter_client.manager import KernelManager

    manager, printed = KernelManager(transport="ipc", ip=os.path.join(script_env["TMPDIR"], "k")), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=script_env)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            UNGUARDED,
            timeout=240,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(printed) == EXPECTED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.slow
def test_nothing_outlives_a_caller_in_python_dash_c(tmp_path, script_env, number):
    folder = tmp_path / "run" if number == signal.SIGINT else ""
    caller = subprocess.Popen(
        [sys.executable, "-c", ENDLESS, tmp_path, folder], env=script_env, start_new_session=True
    )
    try:
        processes.eventually(
            lambda: glob.glob(f"{tmp_path}/**/step-*", recursive=True) or caller.poll() is not None
        )
        os.killpg(caller.pid, number)  # the whole group, as a terminal does
        assert caller.wait(120) == -number
    finally:
        caller.kill()
    assert len(processes.noted(tmp_path)) == 3
    processes.eventually(lambda: not any(map(processes.alive, processes.noted(tmp_path))))
    assert not list((tmp_path / "tmp").glob("potluck*"))
    if folder:
        assert Checkpoints(folder).latest().step >= 50
