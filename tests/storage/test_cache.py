import multiprocessing
import os
import pwd

import pytest

from potluck.storage import cache
from potluck.storage.cache import Cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "potluck" / "compiled"


def test_an_entry_is_found_only_under_its_kind_its_key_and_the_same_code(monkeypatch):
    Cache("a").write(b"key", b"content")
    assert Cache("a").read(b"key") == b"content"
    assert Cache("a").read(b"other") is None and Cache("b").read(b"key") is None
    monkeypatch.setattr(cache, "code_digest", lambda: b"edited")
    assert Cache("a").read(b"key") is None


@pytest.mark.parametrize("size", [1, 9000])
def test_the_least_recently_used_entries_make_room(folder, size):
    limit = 200_000
    entries = Cache("a", limit)
    for index in range(120):
        entries.write(b"%d" % index, bytes(size))
        for path in folder.iterdir():  # Time passes, whatever the resolution of the file system's clock.
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert entries.read(b"0") == bytes(size)
        assert sum(max(path.stat().st_size, 4096) for path in folder.iterdir()) <= limit
    assert entries.read(b"1") is None and entries.read(b"110") == bytes(size)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:10], lambda data: data[:-1], lambda data: data[:-1] + b"?"],
    ids=["emptied", "cut in the checksum", "cut in the content", "changed"],
)
def test_a_damaged_entry_is_missing_until_it_is_written_again(folder, damage):
    entries = Cache("a")
    entries.write(b"key", b"content")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert entries.read(b"key") is None
    entries.write(b"key", b"content")
    assert entries.read(b"key") == b"content"


def test_an_entry_under_the_name_of_another_is_missing(folder):
    entries = Cache("a")
    entries.write(b"one", b"1")
    entries.write(b"two", b"2")
    first, second = folder.iterdir()
    first.replace(second)
    assert entries.read(b"one") is None and entries.read(b"two") is None


def test_a_folder_that_cannot_be_made_only_misses(folder):
    folder.parent.write_text("A file is in the way.")
    Cache("a").write(b"key", b"content")
    assert Cache("a").read(b"key") is None


def test_a_user_with_no_home_only_misses(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    Cache("a").write(b"key", b"content")
    assert Cache("a").read(b"key") is None


def write_and_read(own, limit, start):
    entries, whole = Cache("a", limit), [bytes([each]) * 100_000 for each in (1, 2)]
    start.wait(60)
    for index in range(150):
        entries.write(b"shared", whole[own])
        entries.write(b"%d %d" % (own, index), b"mine")
        found = entries.read(b"shared")
        assert found in whole or (found is None and limit < 1 << 20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("limit", [1 << 30, 300_000], ids=["roomy", "trimmed meanwhile"])
def test_two_processes_at_once_see_only_whole_entries_and_keep_each_others(folder, limit):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(2)
    processes = [context.Process(target=write_and_read, args=(own, limit, start)) for own in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    kept = [Cache("a").read(b"%d %d" % (own, index)) for own in range(2) for index in range(150)]
    assert all(kept) == (limit > 1 << 20)
