"""The global switches that change what torch computes, which a worker takes over from its caller."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Numerics:
    dtype: torch.dtype
    precisions: tuple[str, ...]
    deterministic: tuple[bool, bool]
    cudnn: tuple[bool, bool, bool]
    default_device: bool  # whether one is set, so that the model may count on new tensors landing beside it

    @staticmethod
    def _backends() -> list[Any]:
        backends: Any = torch.backends
        return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]

    @classmethod
    def current(cls) -> "Numerics":
        cudnn = torch.backends.cudnn
        return cls(
            torch.get_default_dtype(),
            tuple(backend.fp32_precision for backend in cls._backends()),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            torch.get_default_device().type != "cpu",
        )

    def apply(self, device: torch.device) -> None:
        if self.default_device and device.type != "cpu":
            torch.set_default_device(device)
        torch.set_default_dtype(self.dtype)
        if self.precisions != self.current().precisions:
            matmul, conv = self.precisions[:2]
            # torch refuses to read its older switches while they disagree with the newer ones.
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = (
                matmul == "tf32",
                conv == "tf32",
            )
            for backend, precision in zip(self._backends(), self.precisions, strict=True):
                backend.fp32_precision = precision
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        cudnn = torch.backends.cudnn
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = self.cudnn
