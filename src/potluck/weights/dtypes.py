"""The `dtype` option of whatever opens or runs a model."""

from typing import Any

import torch

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
}
DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def check_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype in list(DTYPES.values()):
        return dtype
    if isinstance(dtype, str) and dtype in DTYPES:
        return DTYPES[dtype]
    raise (ValueError if isinstance(dtype, str | torch.dtype) else TypeError)(
        f"dtype must be float32, float16, bfloat16 or float64, not {dtype!r}."
    )
