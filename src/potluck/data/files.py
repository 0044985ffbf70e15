"""The text in a file, however it was saved: any common encoding, any line ending, gzipped or not."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from potluck.errors import Error

MAX_LINE = 16_000_000  # characters

_BLOCK = 1 << 18  # bytes that are read at a time
_HEAD = 1 << 10  # bytes that chardet sees of every file's beginning
_SAMPLE = 1 << 15  # bytes that it sees in all, at most
_STRETCH = 1 << 8  # bytes that join the sample together; a multiple of UTF-32's four
_BLANKED = bytes.maketrans(b"\f\x1b", b"  ")  # Page breaks and a log's colour codes would mislead chardet.


def detect_encoding(path: Path) -> str | None:
    """Python's name for the file's encoding, or None for a picture, an archive or the like."""
    return _detect(_blocks(path))


def check_encoding(name: str) -> str:
    """Python's own name for the encoding that a user named.

    >>> check_encoding("Windows-1252")
    'cp1252'
    """
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"--encoding {name} is unknown. Give one such as utf-8, cp1252 or gbk.") from None
    return codecs.lookup(name).name


def encoding_note(encoding: str, files: str) -> str | None:
    """What to tell the user about files that were read in this encoding; nothing for UTF-8."""
    return None if encoding.startswith("utf-8") else f"Not UTF-8, so read as {_title(encoding)}: {files}."


def read_whole(path: Path, encoding: str | None = None) -> str:
    """A small file's text. It is read once, so it may be a pipe. An encoding other than UTF-8 is logged."""
    return decode_whole(b"".join(_blocks(path)), path, encoding)


def decode_whole(data: bytes, path: Path | str, encoding: str | None = None) -> str:
    """As `read_whole`, for bytes in hand. `path` says in messages where they came from."""
    blocks = [data, b""]
    encoding = check_encoding(encoding) if encoding else _detect(blocks)
    if encoding is None:
        raise Error(f"{path} is not a text file. If it is one, name its --encoding.")
    if note := encoding_note(encoding, str(path)):
        logging.getLogger(__name__).warning(note)
    return "".join(_decode(blocks, encoding, path))


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text in blocks, with no byte-order mark and every line ending as a newline."""
    return _decode(_blocks(path), encoding, path)


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line with its number. Only line endings divide: U+2028 and its kin may stand in a JSON string."""
    number, length = 1, 0
    parts: list[str] = []
    for text in read_text(path, encoding):
        for index, part in enumerate(text.split("\n")):
            if index:
                yield number, "".join(parts)
                number, length, parts = number + 1, 0, []
            parts.append(part)
            length += len(part)
            if length > MAX_LINE:
                raise Error(
                    f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters. "
                    "Divide it into several records, or give long documents as text files."
                )
    yield number, "".join(parts)


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's bytes. The last block is empty, which tells a decoder to finish."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(_BLOCK):
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Error(f"{path} is not a whole gzip file ({error}). Compress or fetch it again.") from None
    yield b""


def _detect(blocks: Iterable[bytes]) -> str | None:
    import chardet

    # With old DOS, Mac and ISO code pages to choose from, chardet mistakes more Windows-1252 files.
    # Shift JIS 2004 would turn JSON's backslashes into yen signs; Windows' cp932 reads the same files.
    encoding = chardet.detect(
        _sample(blocks).translate(_BLANKED),
        max_bytes=_SAMPLE,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["shift_jis_2004"],
        compat_names=False,
    )["encoding"]
    return "utf-8" if encoding == "ascii" else encoding


def _sample(blocks: Iterable[bytes]) -> bytes:
    """What chardet sees of a file of any size: its beginning, then the stretches that are not plain ASCII.

    The first accent may come after gigabytes. The stretch after a telling one is kept too, since a
    character may end in it.
    """
    sample, telling = bytearray(), False
    for block in blocks:
        if len(sample) >= _HEAD and not telling and block.isascii():
            continue
        for start in range(0, len(block), _STRETCH):
            stretch = block[start : start + _STRETCH]
            follows, telling = telling, not stretch.isascii()
            if telling or follows or len(sample) < _HEAD:
                sample += stretch
        if len(sample) > _SAMPLE:
            break
    return bytes(sample)


def _decode(blocks: Iterable[bytes], encoding: str, path: Path | str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    remedy = "Mend the line, name the file's --encoding, or save it as UTF-8."
    line = 1
    for index, block in enumerate(blocks):
        state = decoder.getstate()
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            decoder.setstate(state)  # Decode again up to the fault, to count the lines before it.
            sound = max(0, len(block) - len(error.object) + error.start)
            line += newlines.decode(decoder.decode(block[:sound]), final=True).count("\n")
            byte = f"0x{error.object[error.start]:02x}"
            raise Error(
                f"{path}, line {line}: the byte {byte} is not {_title(encoding)} text. {remedy}"
            ) from None
        except UnicodeError as error:  # "utf-16" and "utf-32" need a byte-order mark.
            raise Error(f"{path}: {error}. Name another --encoding, such as utf-16-le.") from None
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise Error(f"{path}, line {line}: a zero byte is not text. {remedy}")
        line += text.count("\n")
        yield text.removeprefix("\ufeff") if index == 0 else text


def _title(encoding: str) -> str:
    return encoding.upper().replace("CP125", "Windows-125").removesuffix("-SIG")
