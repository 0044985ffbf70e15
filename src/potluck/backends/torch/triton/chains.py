"""Write and launch the Triton kernel of a `Chain`. A block takes some rows, whole or in part."""

import functools
import hashlib
import linecache
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from potluck.backends.torch.chains import MIRRORED, RANK, Chain

_ELEMENTS = 2048  # For each block, unless a row that is summed is wider.
_START = """\
row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
inside = (row < rows) & (column < WIDTH)
i = (row // inner // middle).to(tl.int64)
j = (row // inner % middle).to(tl.int64)
k = (row % inner).to(tl.int64)"""


def run(
    chain: Chain, tensors: Sequence[Tensor], numbers: Sequence[float], out: Tensor | None = None
) -> list[Tensor]:
    results = (
        [_result(chain, place, tensors) for place in range(len(chain.results))] if out is None else [out]
    )
    *_, middle, inner, width = (1, 1, *chain.shape)
    rows, whole = math.prod(chain.shape[:-1]), triton.next_power_of_2(width)
    columns = whole if chain.sums else min(whole, _ELEMENTS)
    together = max(1, _ELEMENTS // columns)
    operands = [*tensors, *results]
    # A tensor with one element in each row is read or written as a column.
    wide = tuple(x.ndim > 0 and x.shape[-1] > 1 for x in operands)
    kernel = _kernel(chain.lines, tuple(name for name, _, _ in chain.results), wide, len(numbers))
    kernel[triton.cdiv(rows, together), triton.cdiv(width, columns)](
        *(item for x in operands for item in (x, *_strides(x))),
        *numbers,
        *map(int, (rows, middle, inner, width, together, columns)),
        num_warps=min(16, max(4, columns // 512)),
    )
    return results


def _result(chain: Chain, place: int, tensors: Sequence[Tensor]) -> Tensor:
    """Laid out as an input is, as torch's results are, so that attention's heads need no copy to merge."""
    if chain.overwrites and (dying := chain.overwrites[place]) is not None:
        return tensors[dying]
    _, shape, dtype = chain.results[place]
    like = next((x for x in tensors if x.shape == shape and x.stride(-1) == 1 and 0 not in x.stride()), None)
    return tensors[0].new_empty(shape, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)


def _strides(x: Tensor) -> list[int]:
    return [0] * (RANK - x.ndim) + [step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)]


def _mirrored(line: str) -> str:
    """
    >>> _mirrored("v1 = x0 * mirrored_v0")
    'mirrored_v1 = mirrored_x0 * v0'
    """
    return re.sub(rf"\b({MIRRORED})?([xv]\d+|column)\b", lambda m: m[2] if m[1] else MIRRORED + m[2], line)


@functools.cache
def _kernel(lines: tuple[str, ...], results: tuple[str, ...], wide: tuple[bool, ...], numbers: int) -> Any:
    def at(place: int) -> str:
        row = f"p{place} + i * i{place} + j * j{place} + k * k{place}"
        return f"{row} + column.to(tl.int64) * step{place}" if wide[place] else row

    inputs = len(wide) - len(results)
    body = _START.splitlines()
    for place in range(inputs):
        mask = "inside" if wide[place] else "row < rows"
        body.append(f"x{place} = tl.load({at(place)}, {mask}, 1.0).to(tl.float32)")
    body += lines
    if any(MIRRORED in line for line in lines):  # The compiler drops the twins that nothing reads.
        start = len(_START.splitlines())
        body[start:] = [each for line in body[start:] for each in (line, _mirrored(line))]
        body.insert(start, f"{MIRRORED}column = (column + WIDTH // 2) % WIDTH")
    for place, name in enumerate(results, inputs):
        mask = "inside" if wide[place] else "(row < rows) & (tl.program_id(1) == 0)"
        body.append(f"tl.store({at(place)}, {name}, {mask})")
    parameters = [f"{name}{place}" for place in range(len(wide)) for name in ("p", "i", "j", "k", "step")]
    parameters += [*(f"c{place}" for place in range(numbers)), "rows", "middle", "inner"]
    parameters += [f"{name}: tl.constexpr" for name in ("WIDTH", "ROWS", "COLUMNS")]
    source = f"def chain({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
    # Triton compiles a function's source, which it asks `linecache` for.
    file = f"<potluck chain {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return triton.jit(scope["chain"], do_not_specialize=["rows", "middle", "inner"])
