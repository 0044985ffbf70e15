"""`sample` on the CPU and in Triton, beside the reference; and the reference beside transformers."""

import os
import subprocess
import sys

import pytest
import torch
from backends.sampling_cases import cases, penalty_case
from backends.vulkan.harness import needs

import potluck
from potluck.backends.torch import cpu_sampling
from potluck.ir import penalties, sampling

SIZES = [(1, torch.float32, 20), (1031, torch.float16, None), (8192, torch.float32, 60)]
LARGE = [(128256, torch.bfloat16), (262145, torch.float32)]
LIMIT = 4.5  # Standard deviations of a chi-square statistic.


@pytest.mark.parametrize(("vocabulary", "dtype", "rows"), [*SIZES, (*LARGE[0], 12)])
def test_the_cpus_tokens_are_the_references(vocabulary, dtype, rows):
    inputs = cases(vocabulary, dtype, rows)
    assert torch.equal(*cpu_sampling.sample(*inputs), sampling.sample(*inputs))


@pytest.mark.slow
def test_tritons_tokens_are_the_references_in_the_interpreter():
    script = """
import torch
from backends.sampling_cases import cases, penalty_case
from potluck.backends.torch.triton.sampling import penalize, sample
from potluck.ir import penalties, sampling
inputs = penalty_case(2500, torch.float16)
torch.testing.assert_close(*penalize(*inputs), penalties.penalize(*inputs))
for inputs in cases(1, rows=4), cases(1000, torch.float16, 30), cases(9001, torch.bfloat16, 6):
    torch.testing.assert_close(*sample(*inputs), sampling.sample(*inputs))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.gpu
@pytest.mark.parametrize(("vocabulary", "dtype"), [SIZES[1][:2], *LARGE])
def test_tritons_tokens_are_the_references_in_a_cuda_graph(vocabulary, dtype):
    from potluck.backends.torch.triton.sampling import sample

    inputs, graph = [x.cuda() for x in cases(vocabulary, dtype, seed=1)], torch.cuda.CUDAGraph()
    sample(*inputs)
    with torch.cuda.graph(graph):
        (tokens,) = sample(*inputs)
    for held, fresh in zip(inputs, cases(vocabulary, dtype), strict=True):
        held.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(tokens, sampling.sample(*inputs))


class Sampler(torch.nn.Module):
    def forward(self, scores, settings, seeds):
        return sampling.SAMPLE(scores, settings, seeds)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_program_samples_without_a_sort(device):
    batches = [cases(1031, torch.float16, 30, seed) for seed in range(3)]
    with potluck.schedule(Sampler(), devices=device) as program, torch.profiler.profile() as profile:
        tokens = [program(*inputs) for inputs in batches]
    names = {event.name for event in profile.events()}
    assert "aten::sort" not in names and names & {"aten::topk", "_pick"}
    torch.testing.assert_close(tokens, [sampling.sample(*inputs) for inputs in batches])


@pytest.mark.parametrize("device", ["vulkan:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_devices_penalties_are_the_references(device):
    needs(any(found.id == device for found in potluck.list_devices()), device)
    inputs = penalty_case(2500, torch.float16)
    with potluck.schedule(lambda *inputs: penalties.PENALIZE(*inputs), devices=device) as program:
        assert not program.plan(*inputs).fallbacks
        torch.testing.assert_close(program(*inputs), penalties.penalize(*inputs))


def test_a_rows_token_does_not_depend_on_the_other_rows():
    """The kernels are held to the reference on such mixed batches."""
    inputs = cases(300, rows=40)
    alone = [sampling.sample(*(x[row, None] for x in inputs)) for row in range(40)]
    assert torch.equal(torch.cat(alone), sampling.sample(*inputs))


def draws(scores, settings, seeds):
    return sampling.sample(scores.expand(len(seeds), -1), torch.tensor([settings] * len(seeds)), seeds)


def misfit(tokens, chances):
    """Pearson's statistic, in standard deviations above its mean. A token that cannot come makes it inf."""
    counts, expected = tokens.bincount(minlength=len(chances)), chances * len(tokens)
    freedom = (chances > 0).sum() - 1
    return (((counts - expected) ** 2 / expected).nan_to_num(0, torch.inf).sum() - freedom) / (
        2 * freedom
    ) ** 0.5


@pytest.mark.parametrize(
    "settings", [(1.0, 0, 1, 0), (0.7, 20, 1, 0), (1.3, 0, 0.8, 0), (1.0, 0, 1, 0.1), (1.5, 30, 0.9, 0.15)]
)
def test_tokens_have_the_distribution_of_transformers_processors(settings):
    import transformers

    def chances(temperature, top_k, top_p, min_p):
        warpers = [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or scores.shape[1]),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
        return transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0]

    scores = torch.randn(1, 48, generator=torch.Generator().manual_seed(0))
    tokens = draws(scores, settings, torch.arange(20000))
    temperature, top_k, top_p, min_p = settings
    assert misfit(tokens, chances(*settings)) < LIMIT
    assert misfit(tokens, chances(temperature * 1.15, top_k, top_p, min_p)) > LIMIT
    assert misfit(tokens, chances(temperature, top_k, top_p * 0.7, min_p)) > LIMIT


def test_neighbouring_seeds_give_independent_tokens():
    tokens = draws(torch.zeros(1, 8), (1.0, 0, 1, 0), torch.arange(40000))
    pairs = torch.full((64,), 1 / 64)
    assert misfit(8 * tokens[::2] + tokens[1::2], pairs) < LIMIT
    assert misfit(8 * tokens + tokens, pairs) > LIMIT
