"""Run the C kernel on torch's threads."""

import ctypes
from collections.abc import Sequence

import torch

from potluck.devices.kernels import load_c_kernel, on_torchs_threads
from potluck.devices.verdicts import until_next_verdict
from potluck.optim.work import GRAD, Piece, Rule, pack_rules, tabulate

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TILE = 1 << 16  # elements that a thread takes at a time


class _Job(ctypes.Structure):
    """`Job` in csrc/job.h."""

    _fields_ = (
        ("rows", ctypes.c_void_p),
        ("owners", ctypes.c_void_p),
        ("rules", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("tiles", "tile_size", "dtype", "log", "instructions", "next")),
    )


@until_next_verdict
def _library() -> ctypes.CDLL:
    library = load_c_kernel("potluck.optim.kernels._adamw")
    library.potluck_adamw.argtypes = (ctypes.c_void_p,)
    library.potluck_adamw.restype = None
    library.potluck_instruction_sets.restype = ctypes.c_char_p
    return library


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the best last."""
    return tuple(_library().potluck_instruction_sets().decode().split(","))


class Launch:
    def __init__(self, pieces: Sequence[Piece], codes: str, *, instructions: str) -> None:
        self._rows, self._owners = tabulate(pieces, _TILE)
        self._useful_threads = -(-sum(piece.param.numel() for piece in pieces) // _TILE)
        self._job = _Job(
            rows=self._rows.ctypes.data,
            owners=self._owners.ctypes.data,
            tiles=len(self._owners),
            tile_size=_TILE,
            dtype=_DTYPES.index(pieces[0].param.dtype),
            log=codes == "log",
            instructions=instruction_sets().index(instructions),
        )

    def __call__(self, grads: Sequence[int], rules: Sequence[Rule]) -> None:
        self._rows[:, GRAD] = grads
        self._job.rules, self._job.next = pack_rules(rules), 0
        on_torchs_threads(_library().potluck_adamw, ctypes.addressof(self._job), self._useful_threads)
