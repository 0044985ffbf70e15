"""Launch the Triton kernel."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from potluck.errors import Error
from potluck.optim.codecs import BLOCK
from potluck.optim.work import GRAD, RULE, Piece, Rule, pack_rules, tabulate


def require_triton(device: torch.device) -> None:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # Builds Triton's C helper.
    except Exception as error:  # Triton has no error type of its own for a missing compiler or driver.
        raise Error(
            f"Triton does not start ({error}). It needs the triton package that goes with this torch, "
            "a C compiler and Python's headers."
        ) from error
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        raise Error(f"Triton does not support the {torch.cuda.get_device_name(device)}.")


def configuration(dtype: torch.dtype, codes: str, *, nvidia: bool) -> dict[str, Any]:
    """The kernel's compile-time arguments, from a sweep on an H100."""
    return {
        "DTYPE": str(dtype).removeprefix("torch."),
        "LOG": codes == "log",
        "BLOCKS": 16,
        "FOLDS": 4 if dtype == torch.float32 else 2,
        "ROUNDS": 1,
        "STAGES": 1,
        "PTX": nvidia,
        "num_warps": 4,
        "enable_fp_fusion": False,  # Every path through the kernel must round alike.
    } | ({"maxnreg": 64 if dtype == torch.float32 else 80} if nvidia else {})


class Launch:
    def __init__(self, pieces: Sequence[Piece], codes: str) -> None:
        from potluck.optim.triton_kernel import adamw

        self._device = pieces[0].param.device
        nvidia = self._device.type == "cuda" and not torch.version.hip
        self._options = configuration(pieces[0].param.dtype, codes, nvidia=nvidia)
        self._rows, owners = tabulate(pieces, self._options["ROUNDS"] * self._options["BLOCKS"] * BLOCK)
        self._owners = self._upload(owners)
        self._kernel = adamw[(len(owners),)]

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        host = torch.from_numpy(array)
        if self._device.type == "cpu":  # Triton's interpreter
            return host
        if torch.cuda.is_current_stream_capturing():
            raise Error("AdamW4bit counts steps on the host. Call step() outside the CUDA graph's capture.")
        return host.pin_memory().to(self._device, non_blocking=True)

    def __call__(self, grads: Sequence[int], rules: Sequence[Rule]) -> None:
        self._rows[:, GRAD] = grads
        # A learning rate that lives on a GPU is copied into the table there: reading it would wait.
        remote = {i: r.lr for i, r in enumerate(rules) if isinstance(r.lr, torch.Tensor) and not r.lr.is_cpu}
        if remote:
            rules = [rule._replace(lr=0.0) if i in remote else rule for i, rule in enumerate(rules)]
        words = np.concatenate([self._rows.ravel(), np.frombuffer(pack_rules(rules), np.int64)])
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            table = self._upload(words)
            for index, lr in remote.items():
                table.view(torch.float32)[(self._rows.nbytes + index * RULE.size) // 4].copy_(lr.reshape(()))
            self._kernel(table, self._rows.size, self._owners, **self._options)
