"""Write weights/formats.py as C constants, on which the CPU's kernels are specialised.

Run it after changing a format. `csrc/job.h` says what the numbers mean.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from potluck.weights.formats import FORMATS, Field, Format
from potluck.weights.kernels.cpu import CHUNK

HEADER = Path(__file__).parents[1] / "src/potluck/weights/kernels/csrc/formats.h"
RUN = 16  # Elements whose codes one load brings.


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def code_piece(form: Format, byte: torch.Tensor, shift: torch.Tensor, width: int) -> str:
    starts = torch.arange(CHUNK // form.size)[:, None] * form.nbytes
    byte, shift = (starts + byte).view(-1, RUN), shift.repeat(len(starts)).view(-1, RUN)
    in_bits = bool(((8 * byte + shift).view(-1, 2 * RUN).diff() == 1).all())
    if in_bits:  # Two runs share a load.
        byte, shift = byte[::2].repeat_interleave(2, 0), torch.arange(len(byte))[:, None] % 2 * RUN
    elif (byte.diff() != 1).any() or shift.diff().any():
        raise ValueError(f"{form.name}'s codes lie neither in runs of {RUN} bytes nor in runs of bits.")
    if byte[:, 0].max() + RUN > form.row_bytes(CHUNK):
        raise ValueError(f"A load of {form.name}'s codes would pass the end of its block.")
    return braces([width, int(in_bits), 0, braces(byte[:, 0].tolist()), braces(shift[:, 0].tolist())])


def group_piece(form: Format, byte: torch.Tensor, shift: torch.Tensor, width: int) -> str:
    base = min(int(byte.min()), form.nbytes - RUN)
    if form.size != CHUNK or byte.max() >= base + RUN:
        raise ValueError(f"{form.name}'s groups need a block of {CHUNK}, and numbers within {RUN} bytes.")
    return braces([width, 0, base, braces((byte - base).tolist()), braces(shift.tolist())])


def field(form: Format, own: Field, count: int, piece: Callable[..., str]) -> str:
    pieces = [f"        {piece(form, *place)},\n" for place in own.places(count, torch.device("cpu"))]
    return f"{{{len(pieces)}, {own.zero}, {int(own.signed)}, {{\n{''.join(pieces)}    }}}}"


def constant(form: Format) -> str:
    if form.size not in (32, CHUNK) or form.group not in (16, 32) or len(form.levels or ()) > 16:
        raise ValueError(f"The kernels lack {form.name}'s size of block, of group or of table.")
    members = {"size": form.size, "nbytes": form.nbytes, "group": form.group, "scale": form.scale}
    members["codes"] = field(form, form.codes, form.size, code_piece)
    if form.power_of_two:
        members["power_of_two"] = 1
    if form.offset is not None:
        members |= {"offset": form.offset, "offset_sign": form.offset_sign}
    if form.levels:
        members |= {"has_levels": 1, "levels": braces(form.levels)}
    for name in ("group_scales", "group_offsets"):
        if own := getattr(form, name):
            members[name] = field(form, own, form.size // form.group, group_piece)
    levels = form.levels or (-form.codes.zero, (1 << code_bits(form)) - 1 - form.codes.zero)
    low, high = (-128, 127) if form.codes.signed else (min(levels), max(levels))
    members |= {"lowest": low, "highest": high}
    lines = "".join(f"    .{name} = {value},\n" for name, value in members.items())
    return f"static const Format {form.name} = {{\n{lines}}};\n"


def code_bits(form: Format) -> int:
    return sum(width for *_, width in form.codes.places(form.size, torch.device("cpu")))


def header() -> str:
    opening = "/* Written by tools/cpu_formats.py from weights/formats.py. Do not edit. */\n"
    each = "#define EACH_FORMAT(X) " + " ".join(f"X({name})" for name in FORMATS) + "\n"
    return "\n".join([opening, *map(constant, FORMATS.values()), each])


if __name__ == "__main__":
    HEADER.write_text(header())
