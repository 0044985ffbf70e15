"""The container agrees with the gguf package, and a bad file gets an error that names what is wrong."""

import random
import struct

import gguf as package
import pytest
import torch
from weights.random_blocks import random_blocks

from potluck import Error
from potluck.weights import gguf

METADATA = {
    "general.architecture": "llama",
    "count": 7,
    "negative": -1,
    "half": 0.5,
    "flag": True,
    "words": ["", "naïve", "▁"],
    "kinds": [1, -2],
    "scores": [0.25, -8.0],
}
TENSORS = {"a": ("Q8_0", (2, 3, 32)), "norm": ("F32", (5,)), "b": ("Q8_0", (2, 3, 32)), "c": ("BF16", (2, 3))}


@pytest.fixture
def contents():
    a, b = random_blocks("Q8_0", 2, 2, 3, 32)
    return [a, torch.randn(5), b, torch.randn(2, 3).bfloat16()]


@pytest.fixture
def path(tmp_path, contents):
    gguf.write(tmp_path / "a.gguf", METADATA, TENSORS, contents)
    return tmp_path / "a.gguf"


def test_what_is_written_is_read_back_here_and_by_the_gguf_package(path, contents):
    (metadata, tensors), theirs = gguf.read(path), package.GGUFReader(path)
    assert metadata == METADATA == {key: theirs.fields[key].contents() for key in METADATA}
    assert {name: each[:2] for name, each in tensors.items()} == TENSORS
    for ours, other, content in zip(tensors.values(), theirs.tensors, contents, strict=True):
        assert torch.equal(ours.rows(), content.view(torch.uint8))
        assert ours.rows().numpy().tobytes() == other.data.tobytes()


def test_tensors_are_views_of_the_file_that_cannot_change_it(path, contents):
    before, tensors = path.read_bytes(), gguf.read(path)[1]
    a, b = tensors["a"], tensors["b"]
    assert torch.equal(a.beside(b), torch.stack([contents[0], contents[2]], 1))
    assert torch.equal(b.beside(a), torch.stack([contents[2], contents[0]], 1))
    both = a.beside(b)
    b.rows().zero_()
    assert not both[:, 1].any() and path.read_bytes() == before


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(path, contents):
    def failing():
        yield contents[0]
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        gguf.write(path, METADATA, TENSORS, failing())
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole) - 20):  # The rest is padding.
        path.write_bytes(whole[:length])
        with pytest.raises(Error, match="cut short" if length >= 4 else "not a GGUF file"):
            gguf.read(path)


@pytest.mark.parametrize(
    ("after", "skipped", "new", "cause"),
    [
        (b"", 0, b"version https", "git lfs pull"),
        (b"", 0, b"PK", "not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "declares at least"),
        (b"words", 8, struct.pack("<Q", 1 << 60), "declares at least"),
        (b"words", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"norm", 4, struct.pack("<Q", 1 << 40), "declares at least"),
        (b"norm", 12, struct.pack("<I", 999), "type 999"),
        (b"norm", 12, struct.pack("<I", 8), r"norm cannot be \[5\] of Q8_0"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(path, after, skipped, new, cause):
    whole = path.read_bytes()
    at = whole.index(after) + len(after) + skipped
    path.write_bytes(whole[:at] + new + whole[at + len(new) :])
    with pytest.raises(Error, match=cause):
        gguf.read(path)


def test_a_changed_byte_gives_an_error_of_ours_or_tensors_within_the_file(path):
    whole, choose, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        changed = bytearray(whole)
        changed[choose.randrange(500)] = choose.choice([0, 1, 9, 127, 255])
        path.write_bytes(changed)
        try:
            assert all(each.rows().nbytes == each.nbytes for each in gguf.read(path)[1].values())
        except Error:
            refused += 1
    assert 100 < refused < 500


def test_parts_are_read_as_one_and_a_missing_one_is_named(llama_cpp, path, contents):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 2, path, path.with_name("m"))
    first, second = sorted(path.parent.glob("m-*"))
    for ours, content in zip(gguf.read(first)[1].values(), contents, strict=True):
        assert torch.equal(ours.rows(), content.view(torch.uint8))
    with pytest.raises(Error, match=f"Give .*{first.name}"):
        gguf.read(second)
    second.write_bytes(path.read_bytes())
    with pytest.raises(Error, match="is not part 2"):
        gguf.read(first)
    second.unlink()
    with pytest.raises(Error, match=f"{second.name} is missing"):
        gguf.read(first)
    with pytest.raises(Error, match="one of 2 parts"):
        gguf.read(first.rename(path))
