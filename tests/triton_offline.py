"""Triton's kernels without a GPU: run in its interpreter, or compiled for a card that is not here."""

import os
import subprocess
import sys
from types import SimpleNamespace


def pass_in_the_interpreter(file, chosen):
    """Run a file's tests that match `chosen`. Triton decides at its import whether it interprets."""
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", file, "-k", chosen]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout


def mend_interpreter(monkeypatch):
    from triton.runtime import interpreter

    def patch(tensor, scope, usual=interpreter._patch_lang_tensor):
        """For a loop's bound, Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    called = set()

    def call(function, *args, usual=interpreter.InterpretedFunction.__call__, **kwargs):
        """Triton patches its whole language again at each nested call, which is most of the time."""
        if function.fn in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function.fn)
        return usual(function, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


def compile_only(monkeypatch, target):
    """Launches now compile for `target` and run nothing. The list gets each one's compiled kernel."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget(*target),
    )
    built = []

    def run(kernel, *args, warmup, usual=triton.JITFunction.run, **options):
        built.append(usual(kernel, *args, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", run)
    return built
