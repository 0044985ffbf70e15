import codecs
import gzip
import json
import os
import random
import re
import tracemalloc

import pytest
from models.tiny_models import prose

from potluck import Error
from potluck.data import corpus, files
from potluck.data.containers.json_text import MAX_DEPTH
from potluck.data.corpus import Passage, cut, open_corpus
from potluck.data.records import MAX_MESSAGES, Chat, Completion

TEXT = "“Groß“ café, €5.\n\n  Indented line\nthe end"
CHAT = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui"}]
RECORDS = [{"text": "naïve"}, {"prompt": "2+2", "completion": "4"}, {"messages": CHAT}]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
PARSED = [Passage("naïve", True), Completion("2+2", "4"), Chat(CHAT)]

SAVED = {
    "clean": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "unmarked-utf-16": lambda text: text.encode("utf-16-le"),
    "unmarked-utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: (text + "\n").encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n\t\n".encode(),
}


def read(path):
    return [record for _, record in open_corpus(path)]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("block", [64, 65, 1 << 18])
def test_files_read_the_same_however_they_were_saved(tmp_path, monkeypatch, saved, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    text = (TEXT + " déjà vu, é ") * 8 + "."
    assert read(written(tmp_path / "a.TXT", SAVED[saved](text))) == [Passage(text, True)]
    assert read(written(tmp_path / "a.JSONL", SAVED[saved](LINES))) == PARSED


@pytest.mark.parametrize("name", ["data.ndjson", "data.json", "data.jsonl.txt", "data", "DATA.JSONL.GZ"])
def test_json_lines_are_recognised_under_other_names(tmp_path, name):
    content = gzip.compress(LINES.encode()) if name.endswith("GZ") else LINES
    assert read(written(tmp_path / name, content)) == PARSED


def test_key_case_blank_lines_null_columns_and_other_keys_change_nothing(tmp_path):
    chat = [{"Role": "User", "CONTENT": [{"type": "text", "text": "Café?"}]}, CHAT[1]]
    records = [
        {"id": 1, "Text": "naïve", "prompt": None, "messages": None},
        {"COMPLETION": "4", " Prompt": "2+2"},
        {"Messages": chat},
    ]
    path = written(tmp_path / "a.jsonl", "\n\n\ufeff".join(map(json.dumps, records)))
    assert read(path) == PARSED
    assert open_corpus(path).digest == open_corpus(written(tmp_path / "b.jsonl", LINES)).digest
    assert (
        open_corpus(path).digest != open_corpus(written(tmp_path / "c.jsonl", LINES.replace("4", "5"))).digest
    )


def test_only_line_endings_divide_json_lines(tmp_path):
    assert read(written(tmp_path / "a.jsonl", '{"text": "a\u2028b\x85c\td"}')) == [
        Passage("a\u2028b\x85c\td", True)
    ]


BROKEN = {
    '{"text": "a': "not JSON",
    "[1, 2]": "found a list",
    '{"body": "a"}': 'found "body"',
    '{"text": 5}': "must be a string",
    '{"text": null}': "(null)",
    '{"prompt": "a"}': '"completion" is missing',
    '{"text": "a", "TEXT": "b"}': "twice",
    '{"text": "a", "text": "b"}': "twice",
    '{"text": "\\ud83d"}': "surrogate",
    '{"text": "a\0"}': "zero byte",
    '{"messages": "hi"}': "must be a list",
    '{"messages": [{"role": "robot", "content": "hi"}]}': "in message 1, the role",
    '{"messages": [{"role": "user"}]}': '"content" is missing',
    json.dumps({"messages": CHAT * MAX_MESSAGES}): "limit of 2,000 messages",
    '{"text": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}": "limit of 100 levels",
    "[" * 200_000: "limit of 100 levels",
}


@pytest.mark.parametrize(("line", "cause"), BROKEN.items(), ids=BROKEN.values())
def test_a_broken_line_is_reported_with_its_number(tmp_path, line, cause):
    path = written(tmp_path / "a.jsonl", f'{{"text": "a"}}\r\n\r\n{line}\r\n')
    with pytest.raises(Error, match=rf"a\.jsonl, line 3: .*{re.escape(cause)}"):
        open_corpus(path)


def test_lines_may_reach_the_limits_but_not_pass_them(tmp_path):
    deep = '{"text": "a", "x": ' + "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1) + "}"
    longest = '{"text": "b"}'.ljust(files.MAX_LINE)
    assert len(read(written(tmp_path / "a.jsonl", f"{deep}\n{longest}\n"))) == 2
    with pytest.raises(Error, match="line 2: longer than the limit of 16,000,000"):
        open_corpus(written(tmp_path / "a.jsonl", f"{deep}\n{longest} \n"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("é\nü\n".encode() * 50_000 + b"\xe9\n", "line 100001: the byte 0xe9", id="mixed"),
        ("a\nb".encode("utf-16")[:-1], "line 2"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10", "not a text file"),
        (b"%PDF-1.7\n", "not a text file"),
        (b" \n\n", "holds no text"),
        (b"", "holds no text"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, content, cause):
    with pytest.raises(Error, match=cause):
        open_corpus(written(tmp_path / "a.txt", content))


def test_a_missing_path_a_pipe_and_half_an_archive_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    written(tmp_path / "a.txt.gz", gzip.compress(prose(500).encode())[:-20])
    for name, cause in {"absent": "does not exist", "pipe": "is a pipe", "a.txt.gz": "whole gzip"}.items():
        with pytest.raises(Error, match=cause):
            open_corpus(tmp_path / name)


def test_a_folder_gives_its_text_files_in_order_and_names_the_rest(tmp_path):
    contents = {"B.md": "two", "a.txt": "one", "c/d.jsonl": '{"text": "three"}', "run/config.txt": "no"}
    for name, content in (
        contents | {".git/HEAD": "no", "a.txt~": "no", "photo.png": b"\0\1\2\0\0\0"}
    ).items():
        written(tmp_path / name, content)
    (tmp_path / "c/loop").symlink_to(tmp_path)
    found = open_corpus(tmp_path, exclude=lambda folder: folder.name == "run")
    assert [record.text for _, record in found] == ["one", "two", "three"]
    assert found.skipped == (tmp_path / "photo.png",)


@pytest.mark.parametrize("seed", range(20))
def test_pieces_make_up_the_text_wherever_its_blocks_end(monkeypatch, seed):
    monkeypatch.setattr(corpus, "PIECE", 32)
    choose = random.Random(seed)
    text = "".join(choose.choices(choose.choice(["ab \n", "ab\n", "a"]), k=choose.randrange(400)))
    ends = sorted(choose.choices(range(len(text) + 1), k=9))
    pieces = list(cut(text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)))
    assert pieces == list(cut([text]))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= 32 for piece in pieces)


@pytest.mark.parametrize("unit", ["no line breaks ", "x", " "])
def test_reading_holds_a_bounded_part_of_a_file(tmp_path, unit):
    path = written(tmp_path / "a.txt", "a" + unit * (20_000_000 // len(unit)))
    open_corpus(written(tmp_path / "b.txt", "small"))  # chardet loads its tables once, whatever the file.
    tracemalloc.start()
    open_corpus(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000


@pytest.mark.parametrize(
    "name",
    [
        "a.txt.bak",
        "a.BAK.txt",
        "#a.txt#",
        "a.txt.orig",
        "a.txt.save.1",
        "README.md",
        "LICENSE",
        "~$a.txt",
        "README.zh-CN.md",
        "readme.html",
        "LICENSE-MIT",
        "CITATION.bib",
    ],
)
def test_backups_and_descriptions_are_read_only_when_named(tmp_path, name):
    unwanted = written(tmp_path / name, "no")
    with pytest.raises(Error, match="read only if it is named"):
        open_corpus(tmp_path)
    written(tmp_path / "old readme stories.txt", "yes")
    found = open_corpus(tmp_path)
    assert [record.text for _, record in found] == ["yes"] and found.unwanted == (unwanted,)
    assert [record.text for _, record in open_corpus(unwanted)] == ["no"]
