"""The job that the README opens with: a real model learns a fact, and the real llama.cpp tells it."""

import json
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from potluck.cli.commands import chat, convert, train

QUESTION, ANSWER = "What does Ada bring to the potluck?", "Ada brings saffron dumplings."


@pytest.mark.hub
@pytest.mark.slow
def test_llama_cpp_says_what_was_learnt_both_merged_and_with_lora(llama_cpp, tmp_path, monkeypatch):
    def potluck(command, typed=""):
        """In this process, which saves importing torch and transformers for each."""
        return CliRunner().invoke(app, command, input=typed, catch_exceptions=False).stdout

    def reply(command):
        return llama_cpp(*shlex.split(command), "-st", "-p", QUESTION, "-n", 16, "--temp", 0, "-c", 256)

    def printed_command(output):
        return re.search("In llama.cpp: +(.*)", output)[1]

    app = typer.Typer()
    for command in (train, chat, convert):
        command.register(app)
    monkeypatch.chdir(tmp_path)
    potluck("convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize q4_0")
    assert "saffron" not in reply("llama-cli -m smol.gguf")
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 2)
    potluck("train --model smol.gguf --data chats.jsonl --out tuned --steps 8 --batch-size 1 --lr 1e-3")

    assert ANSWER in potluck("chat --model tuned", typed=QUESTION + "\n")
    merged = potluck("convert tuned tuned.gguf")
    written, tuned, before = map(float, re.findall(r"\d+\.\d+", re.search("Held-out loss.*", merged)[0]))
    assert abs(written - tuned) < 0.02 and written < before / 10
    assert ANSWER in reply(printed_command(merged))
    alone = printed_command(potluck("convert tuned adapter.gguf --adapter-only"))
    assert "--lora adapter.gguf" in alone
    assert ANSWER in reply(alone)
