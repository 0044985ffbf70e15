"""`potluck chat`, on a pseudo-terminal and on a pipe."""

import fcntl
import functools
import io
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import pyte
import pytest
import transformers
from models.tiny_models import prose, save_gpt2

from potluck.cli.app import main
from potluck.cli.output import printable
from potluck.inference.conversation import Conversation
from potluck.inference.pretrained import Setup

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_gpt2(tmp_path_factory.mktemp("model"), n_positions=8192, initializer_range=0.5)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@functools.cache
def opened(folder):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )


def replies(folder, texts, count, opening=()):
    """What transformers itself answers, turn by turn."""
    (model, tokenizer), messages = opened(folder), list(opening)
    for text in texts:
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(new, skip_special_tokens=True).lstrip()}
        )
    return [message["content"] for message in messages if message["role"] == "assistant"]


@pytest.fixture
def piped(monkeypatch, capsys, folder):
    def run(data, *flags):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        arguments = ["chat", "--model", folder, "--devices", "cpu", "--max-new-tokens", 8, *flags]
        monkeypatch.setattr(sys, "argv", ["potluck", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_piped_line_is_answered_in_the_light_of_the_earlier_ones(piped, folder, encoding):
    data = "the café\r\n\r\na dog\r\n/clear\r\na dog".encode(encoding)
    status, out, err = piped(data, "--system", "red")
    system = [{"role": "system", "content": "red"}]
    expected = replies(folder, ["the café", "a dog"], 8, system) + replies(folder, ["a dog"], 8, system)
    assert (status, out) == (0, printable("\n".join(expected) + "\n"))
    assert expected[1] != expected[2] and "cut off by --max-new-tokens" in err


def test_a_conversation_that_outgrows_the_context_forgets_its_oldest_turns_and_says_so(piped, folder):
    texts = [prose(6, seed).replace("\n", " ") for seed in range(3)]
    status, out, err = piped("\n".join([*texts, "cat " * 90]).encode(), "--context", 64)
    assert "outgrew the context of 64 tokens: its oldest" in err
    assert any(out.endswith(printable(replies(folder, texts[first:], 8)[-1] + "\n")) for first in (1, 2))
    assert status == 2 and "but the context is 64. Shorten it." in err


def conversation_on(setup, notes, max_new_tokens):
    model, tokenizer = setup.open()
    options = {"system": None, "context": None, "stops": (), "sampling": {}, "notify": notes.append}
    return setup.start(model), Conversation(model, tokenizer, max_new_tokens=max_new_tokens, **options)


def test_a_turn_reads_only_what_is_new_even_after_an_interrupted_reply(folder):
    program, conversation = conversation_on(Setup(str(folder), "cpu"), [], 8)
    with program:
        assert conversation.reply(program, prose(300), print, lambda: True).tokens == 1
        first = program._generator.engine.tokens_read
        conversation.reply(program, "a dog", print, lambda: False)
        assert first > 300 and program._generator.engine.tokens_read - first < 30


def test_the_context_shrinks_to_what_memory_holds(folder):
    notes, weights = [], sum(each.nbytes for each in opened(folder)[0].parameters())
    program, conversation = conversation_on(
        Setup(str(folder), "cpu", memory=str(weights + 400_000)), notes, 4000
    )
    with program:
        conversation.reply(program, "a dog", print, lambda: True)
    assert notes and all(note.startswith("Memory is short") for note in notes)
    assert conversation.messages[1]["content"] == replies(folder, ["a dog"], 1)[0]


class Terminal:
    def __init__(self, *arguments):
        self.own, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 120, 0, 0))
        # Only a controlling terminal turns Ctrl-C into a signal.
        script = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); import potluck.__main__"
        self.process = subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"},
        )
        os.close(theirs)
        self.screen, self.raw = pyte.Screen(120, 50), b""
        self.screen.write_process_input = self.type
        self.stream = pyte.ByteStream(self.screen)

    def type(self, keys):
        os.write(self.own, keys.encode())

    def until(self, seen):
        """Read until `seen` holds of the screen's lines."""
        deadline = time.monotonic() + 200
        while not seen(lines := [line.rstrip() for line in self.screen.display if line.strip()]):
            assert time.monotonic() < deadline, lines
            if select.select([self.own], [], [], 1)[0]:
                self.raw += (data := os.read(self.own, 65536))
                self.stream.feed(data)
        return lines


def test_on_a_terminal_lines_are_edited_and_ctrl_c_ends_only_the_reply(folder, tmp_path):
    model, tokenizer = opened.__wrapped__(folder)
    model.generation_config.sequence_bias = [[[tokenizer.encode("\x1b")[0]], 1000.0]]  # All that it writes.
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    terminal = Terminal("chat", "--model", tmp_path, "--devices", "cpu", "--max-new-tokens", 8000)
    try:
        terminal.until(lambda lines: lines[-1:] == [">"])
        terminal.type("discarded\x03")
        terminal.until(lambda lines: lines[-2:] == ["> discarded", ">"])
        terminal.type("ct\x1b[Da\x05 sees\x1b\rdog")  # Left, end of the line, and Alt-Enter.
        terminal.until(lambda lines: lines[-2:] == ["> cat sees", "  dog"])
        for _ in range(2):
            terminal.type("\r")
            terminal.until(lambda lines: "\\x1b\\x1b" in lines[-1])
            terminal.type("\x03")
            assert terminal.until(lambda lines: lines[-1] == ">")[-2].endswith("interrupted)")
            terminal.type("\x1b[A")  # Up, for the last message.
            terminal.until(lambda lines: lines[-2:] == ["> cat sees", "  dog"])
        terminal.type("\x03")
        terminal.until(lambda lines: lines[-1] == ">")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
        assert b"\x1b\x1b" not in terminal.raw and b"Traceback" not in terminal.raw
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.own)
