import dataclasses
import math

import pytest
from backends.vulkan.harness import needs

import potluck
from potluck.backends.vulkan.compiler import kernels
from potluck.bench import graph
from potluck.bench.kernels import SMALL
from potluck.bench.kernels import rows as kernel_rows
from potluck.devices.vulkan import adapters


@pytest.fixture(autouse=True)
def driver():
    needs(adapters.adapters(), "a Vulkan driver")


@pytest.mark.slow
def test_every_row_is_measured_beside_its_rival():
    rows = [*kernel_rows("vulkan:0", SMALL), graph.forward("tiny", "vulkan:0", rounds=1)]
    for case in (
        "cubed, fp32",
        "cubed, fp16",
        "cubed, bf16",
        "no matrix units",
        "matrix-vector",
        "dispatches: 1",
        "replaying",
        "upload",
        "download",
        "forward",
    ):
        assert any(case in row.case for row in rows), case
    assert all(0 < row.ratio < math.inf for row in rows)


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    elementwise = kernels.elementwise
    monkeypatch.setattr(
        kernels, "elementwise", lambda *given: dataclasses.replace(elementwise(*given), count=4)
    )
    with pytest.raises(potluck.Error, match="is off by"):
        list(kernel_rows("vulkan:0", SMALL))
