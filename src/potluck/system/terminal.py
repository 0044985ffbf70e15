"""The terminal, and commands that its user can paste. On Windows they are for PowerShell."""

import ctypes
import io
import os
import re
import shlex
import sys
from collections.abc import Sequence

_WINDOWS = sys.platform == "win32"
_VIRTUAL_TERMINAL = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def write_utf8() -> None:
    """Windows gives pipes and files a code page, which lacks most of what a model may write."""
    for stream in (sys.stdout, sys.stderr) if _WINDOWS and "PYTHONIOENCODING" not in os.environ else ():
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def obeys_escapes(descriptor: int) -> bool:
    """Whether a terminal moves its cursor for escape codes. Windows' console does once this has asked it."""
    if sys.platform == "win32":
        import msvcrt

        kernel, mode = ctypes.windll.kernel32, ctypes.c_ulong()
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        known = kernel.GetConsoleMode(handle, ctypes.byref(mode))
        return bool(known and kernel.SetConsoleMode(handle, mode.value | _VIRTUAL_TERMINAL))
    return True


def quote(word: str) -> str:
    if not _WINDOWS:
        return shlex.quote(word)
    if re.fullmatch(r"[\w./\\:-]+", word):
        return word
    # Double quotes serve in cmd too, but PowerShell reads these characters inside them.
    return _literal(word) if re.search('[$`"\u201c-\u201e]', word) else f'"{word}"'


def writing(lines: Sequence[str], file: str) -> str:
    """A command that writes these lines to a file, whose name is quoted already."""
    if _WINDOWS:
        return f"Set-Content -Encoding utf8 -LiteralPath {file} -Value {', '.join(map(_literal, lines))}"
    return f"printf '%s\\n' {shlex.join(lines)} > {file}"


def in_turn(*commands: str) -> str:
    return ("; " if _WINDOWS else " && ").join(commands)


def _literal(text: str) -> str:
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
