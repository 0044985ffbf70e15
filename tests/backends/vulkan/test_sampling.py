import pytest
import torch
from backends.sampling_cases import cases
from backends.vulkan.harness import compare, marked, record, shaders

from potluck.backends.vulkan.compiler import lowering
from potluck.ir.sampling import SAMPLE


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "rows"),
    [
        (1, torch.float32, 20),
        (1031, torch.float16, None),
        (8192, torch.float32, None),
        pytest.param(128256, torch.bfloat16, 30, marks=pytest.mark.slow),
        pytest.param(262145, torch.float32, 16, marks=pytest.mark.slow),
    ],
)
def test_tokens_are_the_references(vulkan, vocabulary, dtype, rows):
    lowered = compare(vulkan, SAMPLE, *cases(vocabulary, dtype, rows))
    assert shaders(lowered)[:2] == ["sample_blocks", "sample"]


@pytest.mark.slow
def test_with_a_gpus_workgroups_and_scores_that_are_sliced_and_computed(vulkan):
    def sample(scores, settings, seeds):
        return SAMPLE(scores[:, 1:], settings, seeds), SAMPLE(scores[:, 1:] * 2, settings, seeds) + 1

    compare(vulkan, sample, *cases(2049, rows=24), mark=marked, software=False)


def test_another_number_of_rows_needs_no_new_kernel(vulkan):
    few, many = (record(SAMPLE, cases(300, rows=rows), vulkan.limits)[0] for rows in (2, 9))
    kernels = [
        [dispatch.kernel for level in lowering.lower(split, vulkan.limits).code.levels for dispatch in level]
        for split in (marked(few, many), marked(many, few))
    ]
    assert kernels[0][:2] == kernels[1][:2]
