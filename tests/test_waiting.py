"""Each test runs a program on a real pseudo-terminal, and reads the screen that an emulator draws."""

import os
import pty
import select
import subprocess
import sys
import textwrap

import pytest

pyte = pytest.importorskip("pyte")

PRELUDE = """
import contextlib, io, os, sys, threading, time
from potluck import waiting
from potluck.waiting import waiting_for
"""
HASTY = "waiting._PATIENCE = 0.05\n"


class Terminal:
    """The program stops at each `sys.stdin.readline()`, until the test has seen what it expects."""

    def __init__(self, program, **environment):
        self._master, theirs = pty.openpty()
        self._screen = pyte.Screen(80, 50)
        self._stream = pyte.ByteStream(self._screen)
        self.written = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + program],
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "80"} | environment,
        )
        os.close(theirs)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def _read(self):
        assert select.select([self._master], [], [], 60)[0], self.text
        try:
            data = os.read(self._master, 4096)
        except OSError:  # The program has ended.
            return False
        self.written += data
        self._stream.feed(data)
        return bool(data)

    def expect(self, text):
        while text not in self.text:
            assert self._read(), self.text
        seen = self.text
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return seen

    def finish(self):
        while self._read():
            pass
        assert self.process.wait() == 0, self.text
        return self.text

    def close(self):
        self.process.kill()
        self.process.communicate()
        os.close(self._master)


@pytest.fixture
def terminal(request):
    def start(program, *, hasty=True, **environment):
        started = Terminal(HASTY * hasty + textwrap.dedent(program), **environment)
        request.addfinalizer(started.close)
        return started

    return start


def test_a_wait_is_named_after_two_seconds_and_then_erased(terminal):
    shown = terminal(
        """
        began = time.monotonic()
        with contextlib.redirect_stderr(io.StringIO()), waiting_for("tracing the model"):
            sys.stdin.readline()
        print(time.monotonic() - began >= 2)
        """,
        hasty=False,
    )
    shown.expect("Tracing the model...")
    assert shown.finish() == "True"


def test_the_innermost_reason_shows_as_soon_as_the_outermost_wait_is_long(terminal):
    shown = terminal("""
        with waiting_for("compiling"):
            sys.stdin.readline()
            waiting._PATIENCE = 1000
            with contextlib.suppress(KeyError), waiting_for("linking\\a"):
                sys.stdin.readline()
                raise KeyError
            sys.stdin.readline()
        """)
    for note in ("Compiling...", "Linking...", "Compiling..."):
        assert shown.expect(note).strip() == note
    assert shown.finish() == ""


def test_streamed_text_survives_a_note_wider_than_the_screen(terminal):
    shown = terminal("""
        print("Once upon", end="", flush=True)
        with waiting_for("compiling" + " more" * 40):
            sys.stdin.readline()
        print(" a time")
        """)
    shown.expect("Once upon Compiling more")
    assert shown.finish() == "Once upon a time"


def test_the_live_bar_keeps_its_line(terminal):
    shown = terminal("""
        from potluck.cli.job_display import job_display
        with job_display() as display:
            display.tokenizing(1, 1)
            with waiting_for("compiling"):
                sys.stdin.readline()
                display.note("Noted")
        """)
    bar, note = shown.expect("Compiling...").split("\n")
    assert bar.startswith("Tokenizing") and note == "Compiling..."
    assert shown.finish() == "Noted"


@pytest.mark.slow
def test_train_names_the_wait_for_its_workers_and_leaves_no_note(terminal):
    shown = terminal("""
        from potluck.cli.app import main
        sys.argv[1:] = "train --devices cpu,cpu --shares 1,1 --steps 2 --seq-len 8 --held-out 0".split()
        main()
        """)
    shown.expect("Loading PyTorch...")
    shown.expect("Starting the workers")
    shown.finish()
    assert shown.written.count(b"Optimizer memory") == 1
    assert not any(note in shown.text for note in ("Loading", "Checking", "Starting"))


def test_short_waits_in_many_threads_show_nothing_and_share_one_timer(terminal):
    shown = terminal("""
        waiting._PATIENCE = 1000
        def calls():
            for _ in range(500):
                with waiting_for("nothing"):
                    pass
        threads = [threading.Thread(target=calls) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(threading.active_count())
        """)
    shown.finish()
    assert shown.written == b"2\r\n"


def test_no_thread_stays(terminal):
    shown = terminal("""
        with waiting_for("compiling"):
            sys.stdin.readline()
        [thread.join() for thread in threading.enumerate() if thread is not threading.main_thread()]
        print(threading.active_count())
        """)
    shown.expect("Compiling...")
    assert shown.finish() == "1"


def test_a_fork_is_silent_and_leaves_its_parents_note(terminal):
    shown = terminal(
        """
        with waiting_for("starting"):
            sys.stdin.readline()
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                with waiting_for("forked"):
                    time.sleep(0.2)
        """,
        PYTHONWARNINGS="ignore",
    )
    shown.expect("Starting...")
    assert shown.finish() == ""
    assert b"Forked" not in shown.written and shown.written.count(b"\x1b[K") == 2


SLOW = "with waiting_for('compiling'): time.sleep(0.3)"


@pytest.mark.parametrize("environment", [{"LOCAL_RANK": "1"}, {"TERM": "dumb"}])
def test_other_ranks_and_plain_terminals_get_nothing(terminal, environment):
    shown = terminal(SLOW, **environment)
    shown.finish()
    assert shown.written == b""


def test_a_pipe_gets_nothing():
    done = subprocess.run([sys.executable, "-c", PRELUDE + HASTY + SLOW], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""
