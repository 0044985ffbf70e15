# ruff: noqa: RUF001
import codecs
import json
import os
import subprocess
import sys

import pytest

from potluck import Error
from potluck.data import files
from potluck.data.corpus import open_corpus
from potluck.data.files import check_encoding, detect_encoding, read_text, read_whole

SENTENCES = {
    "cp1250": "Każdy przynosi własną potrawę, a później wszyscy jedzą wspólnie przy długim stole.",
    "cp1251": "Каждый приносит своё блюдо, и все едят вместе за длинным столом.",
    "cp1252": "Chacun apporte un plat préparé à la maison, et l’on dîne tous ensemble près du château.",
    "cp1253": "Ο καθένας φέρνει ένα φαγητό και όλοι τρώνε μαζί στο μεγάλο τραπέζι.",
    "shift_jis": "みんなが料理を一品ずつ持ち寄って、長いテーブルで一緒に食べます。",
    "gbk": "每个人都带一道自己做的菜，然后大家坐在长桌旁一起吃饭。",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.txt"


@pytest.mark.parametrize("encoding", SENTENCES)
@pytest.mark.parametrize("plain_lines", [0, 30_001])
@pytest.mark.slow
def test_a_code_page_is_found_however_late_its_first_letter_comes(path, encoding, plain_lines):
    texts = ["plain ASCII"] * plain_lines + [SENTENCES[encoding] + '\n"quoted"'] * 3
    path.write_bytes("\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in texts).encode(encoding))
    assert [record.text for _, record in open_corpus(path)] == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "shift_jis", "gbk"])
@pytest.mark.parametrize("shift", range(3))
def test_a_sample_that_ends_inside_a_character_misleads_nobody(path, encoding, shift):
    text = "x" * shift + (SENTENCES.get(encoding, "naïve 😀 料理") + "\n") * 20_000
    path.write_bytes(text.encode(encoding))
    assert "".join(read_text(path, detect_encoding(path))) == text


@pytest.mark.parametrize(
    "text",
    ["", "1 +AGE- 2 ~{<:~}", "\x1b[31mred\x1b[0m\n" * 9, "page\x0c" * 9, '<meta charset="koi8-r">café'],
)
def test_utf_8_is_read_without_a_word(path, caplog, text):
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_bytes(text.encode(encoding))
        assert read_whole(path) == text
    assert not caplog.messages


@pytest.mark.parametrize(("encoding", "title"), [("utf-16", "UTF-16"), ("cp1251", "Windows-1251")])
def test_another_encoding_is_named(path, caplog, encoding, title):
    path.write_bytes(SENTENCES["cp1251"].encode(encoding))
    assert read_whole(path) == SENTENCES["cp1251"]
    assert caplog.messages == [f"Not UTF-8, so read as {title}: {path}."]


def test_a_named_encoding_overrules_but_leaves_a_folders_pictures_out(path):
    path.write_bytes("café".encode())
    (path.parent / "b.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    assert read_whole(path, "Latin-1") == "cafÃ©"
    for where in (path, path.parent):
        assert [record.text for _, record in open_corpus(where, encoding="cp1252")] == ["cafÃ©"]


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        ("ok\nПривет".encode("cp1251"), "utf-8", "line 2: the byte 0xcf is not UTF-8"),
        (codecs.BOM_UTF8 + b"a\n\n\n\xff", "utf-8-sig", "line 4: the byte 0xff is not UTF-8 text"),
        (codecs.BOM_UTF16_BE + b"\0a\0\n" * 40 + b"\xdc\0\0a", "utf-16", "line 41"),
        ("料理\n".encode("gbk") * 40 + b"\xff", "gbk", "line 41"),
        ("ok".encode("utf-16-le"), "utf-16", "--encoding"),
        ("ok".encode("utf-16-le"), "cp1252", "line 1: a zero byte"),
    ],
)
def test_a_wrong_encoding_is_reported_with_the_line(path, monkeypatch, content, encoding, cause):
    monkeypatch.setattr(files, "_BLOCK", 63)
    path.write_bytes(content)
    with pytest.raises(Error, match=cause):
        read_whole(path, encoding)


@pytest.mark.parametrize("name", ["klingon", "base64", "undefined", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match="is unknown"):
        check_encoding(name)


def test_a_small_file_may_be_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, "Hi\r\nYo".encode("utf-16"))
    os.close(writer)
    assert read_whole(tmp_path / f"/dev/fd/{reader}") == "Hi\nYo"
    os.close(reader)


def test_chardet_is_imported_only_to_detect():
    program = "import sys, potluck.cli.commands.generate; assert 'chardet' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
