"""Launch the Triton kernel."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from potluck.errors import Error
from potluck.optim.codecs import BLOCK
from potluck.optim.work import GRAD, RULE, Piece, Rule, pack_rules, tabulate

_LITTLE = 64 << 10  # Bytes that NVIDIA's driver takes from ordinary memory without waiting for the GPU.


def configuration(dtype: torch.dtype, codes: str, *, nvidia: bool) -> dict[str, Any]:
    """The kernel's compile-time arguments, from a sweep on an H200. Those for AMD are not tuned."""
    wide = dtype == torch.float32
    return {
        "DTYPE": str(dtype).removeprefix("torch."),
        "LOG": codes == "log",
        "BLOCKS": 8,
        "FOLDS": 2,
        "ROUNDS": 4 if wide else 16,
        "STAGES": 3 if nvidia else 1,
        "PTX": nvidia,
        "num_warps": 4 if wide else 2,
        "enable_fp_fusion": False,  # Every path through the kernel must round alike.
    } | ({"maxnreg": 64 if wide else 128} if nvidia else {})


class Launch:
    def __init__(self, pieces: Sequence[Piece], codes: str) -> None:
        from potluck.optim.kernels.triton_kernel import adamw

        self._device = pieces[0].param.device
        self._on_gpu = self._device.type == "cuda"  # Otherwise Triton interprets.
        options = configuration(pieces[0].param.dtype, codes, nvidia=self._on_gpu and not torch.version.hip)
        self._rows, owners = tabulate(pieces, options["ROUNDS"] * options["BLOCKS"] * BLOCK)
        grid = (len(owners), 1, 1)
        # Gradients tend to come back at the same addresses, and then only the table's rules are new.
        self._grads: Sequence[int] = ()
        self._table = self._rules = torch.empty(0, device="cpu")
        self._sends_little = not torch.version.hip
        with self._current():
            self._refuse_capture()
            self._owners = self._upload(owners)
            if self._on_gpu:  # The compiled kernel itself, since Triton is slow to look it up at each call.
                compiled = adamw.warmup(torch.int64, self._rows.size, self._owners, grid=grid, **options)
                self._kernel = compiled[grid]
            else:
                self._kernel = adamw[grid]
        self._constants = [options[name] for name in adamw.arg_names if name in options]

    def _current(self) -> AbstractContextManager[object]:
        elsewhere = self._on_gpu and torch.cuda.current_device() != self._device.index
        return torch.cuda.device(self._device) if elsewhere else nullcontext()

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._on_gpu else host

    def __call__(self, grads: Sequence[int], rules: Sequence[Rule]) -> None:
        # A learning rate that lives on a GPU is copied into the table there: reading it would wait.
        remote = {i: r.lr for i, r in enumerate(rules) if isinstance(r.lr, torch.Tensor) and not r.lr.is_cpu}
        if remote:
            rules = [rule._replace(lr=0.0) if i in remote else rule for i, rule in enumerate(rules)]
        words = np.frombuffer(bytearray(pack_rules(rules)), np.int64)
        with self._current():
            self._refuse_capture()
            if grads == self._grads and self._sends_little and words.nbytes <= _LITTLE:
                self._rules.copy_(torch.from_numpy(words), non_blocking=True)
            else:
                self._rows[:, GRAD] = grads
                self._table = self._upload(np.concatenate([self._rows.ravel(), words]))
                self._grads, self._rules = grads, self._table[self._rows.size :]
            for index, lr in remote.items():
                self._rules.view(torch.float32)[index * RULE.size // 4].copy_(lr.reshape(()))
            self._kernel(self._table, self._rows.size, self._owners, *self._constants)

    def _refuse_capture(self) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise Error("AdamW4bit counts steps on the host. Call step() outside the CUDA graph's capture.")
