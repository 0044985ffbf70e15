"""The text in a file, however it was saved: any common encoding, any line ending, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from potluck.errors import Error

MAX_LINE = 16_000_000  # characters

_BLOCK = 1 << 18
_MARKS = (  # UTF-32's first: its little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_ESCAPED_WORD = re.compile("[\udc80-\udcff]{4,}")
_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def is_text(path: Path) -> bool:
    """Whether the file's beginning looks like text, and not like a picture, an archive or a PDF."""
    head = _head(path)
    if _wide_or_marked(head):
        return True
    return not head.startswith(b"%PDF-") and len(_CONTROL_BYTE.findall(head)) <= max(1, len(head) // 100)


def detect_encoding(path: Path) -> str:
    """The encoding that a byte-order mark or zero bytes give away; else UTF-8, or Windows-1252.

    A file that is neither comes out as UTF-8, so that reading it names the line at fault.
    """
    if encoding := _wide_or_marked(_head(path)):
        return encoding
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = in_words = 0
    for block in _blocks(path):
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            escaped = len(_ESCAPED_BYTE.findall(text))
            invalid += escaped
            valid += len(text) - len(text.encode("ascii", "ignore")) - escaped
            in_words += sum(map(len, _ESCAPED_WORD.findall(text))) if escaped else 0
    # Windows-1252 forms a valid UTF-8 sequence only by accident. Its high bytes also stand among
    # ASCII letters, where those of Cyrillic, Greek or Asian code pages make up whole words.
    return "cp1252" if invalid > 4 * valid and invalid > 2 * in_words else "utf-8"


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text in blocks, with no byte-order mark and every line ending as a newline."""
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for index, block in enumerate(_blocks(path)):
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "ignore")
            line += newlines.decode(before, final=True).count("\n")
            raise Error(
                f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not "
                f"{encoding.upper()} text. Mend the line, or save the whole file as UTF-8."
            ) from None
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise Error(f"{path}, line {line}: a zero byte is not text. Remove it, or save as UTF-8.")
        line += text.count("\n")
        yield text.removeprefix("\ufeff") if index == 0 else text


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


def _head(path: Path) -> bytes:
    with closing(block for block in _blocks(path)) as blocks:
        return next(blocks)[:8192]


def _wide_or_marked(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: ASCII characters put zeros on one side only.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(1, len(head) // 50, 8 * min(even, odd)):
        return None
    encoding = "utf-16-be" if even > odd else "utf-16-le"
    narrow = head.decode(encoding, "ignore").encode()
    return None if len(_CONTROL_BYTE.findall(narrow)) > len(narrow) // 100 else encoding
