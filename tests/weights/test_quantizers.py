import ctypes
import shutil
from pathlib import Path

import gguf
import pytest
import torch

from potluck.weights import quantizers
from potluck.weights.formats import FORMATS
from potluck.weights.quantizers import encode

each_format = pytest.mark.parametrize("name", FORMATS)


def decoded(blocks, name):
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[name]))


def error(blocks, name, weight):
    return (decoded(blocks, name).double() - weight).norm() / weight.double().norm()


@pytest.fixture(scope="module")
def ggml_encode(llama_cpp):
    """What llama-quantize calls."""
    folder = Path(shutil.which("llama-quantize")).resolve().parent
    found = [*folder.glob("libggml-base.so"), *folder.parent.glob("lib/libggml-base.so")]
    function = ctypes.CDLL(found[0]).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def run(weight, name):
        blocks = torch.empty(len(weight), FORMATS[name].row_bytes(weight.shape[1]), dtype=torch.uint8)
        function(
            gguf.GGMLQuantizationType[name], weight.data_ptr(), blocks.data_ptr(), 0, *weight.shape, None
        )
        return blocks

    return run


@each_format
def test_the_error_is_below_llama_cpps(name, ggml_encode):
    torch.manual_seed(0)
    normal, heavy_tails = torch.randn(64, 1024), torch.distributions.StudentT(3.0).sample((64, 1024))
    for weight in (0.02 * normal, 0.02 * heavy_tails, normal + 1, torch.rand(64, 1024) - 0.5):
        assert error(encode(weight, name), name, weight) < error(ggml_encode(weight, name), name, weight)


@pytest.mark.hub
def test_the_error_on_a_real_models_weights_is_below_llama_cpps(ggml_encode):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "pt") as file:
        weight = file.get_slice("model.layers.11.mlp.down_proj.weight")[:64].float()
    for name in FORMATS:
        assert error(encode(weight, name), name, weight) < error(ggml_encode(weight, name), name, weight)


@each_format
def test_every_number_that_a_field_holds_is_read_as_it_was_written(name):
    torch.manual_seed(0)
    form = FORMATS[name]
    groups, out, written = form.size // form.group, torch.zeros(form.nbytes, 500, dtype=torch.uint8), []
    for field, count in ((form.codes, form.size), (form.group_scales, groups), (form.group_offsets, groups)):
        if field:
            numbers = field.read(torch.randint(256, (500, form.nbytes), dtype=torch.uint8), count)
            quantizers._write(out, field, numbers.T)
            written.append((field, count, numbers))
    assert all(torch.equal(field.read(out.T, count), numbers) for field, count, numbers in written)


@each_format
def test_zeros_and_constants_are_kept(name):
    weight = torch.tensor([0.0, 1.0, -1.0, 0.37, -250.0])[:, None].repeat(1, 512)
    weight[1:, 64:128] = 0
    tolerance = 0.2 if name == "MXFP4" else 0.01
    torch.testing.assert_close(decoded(encode(weight, name), name), weight, rtol=tolerance, atol=0)


@each_format
def test_huge_and_tiny_values_come_out_as_near_as_the_format_allows(name):
    torch.manual_seed(0)
    weight = torch.randn(8, 512)
    usual = error(encode(weight, name), name, weight)
    for size in (1e4, 1e-3):
        assert error(encode(size * weight, name), name, size * weight) < 1.2 * usual
    for size in (5e37, 1e20, 1e7, 1e-6, 1e-9, 1e-25, 1e-42):  # Never further off than zeros would be.
        assert error(encode(size * weight, name), name, size * weight) <= 1
    weight[:, ::256] = 1e4
    assert error(encode(weight, name), name, weight) < (0.2 if FORMATS[name].levels else 0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(bad):
    weight = torch.ones(4, 256)
    weight[2, 77] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        encode(weight, "Q4_K")


def test_a_row_that_blocks_do_not_fill_is_refused():
    with pytest.raises(ValueError, match="row of 576"):
        encode(torch.ones(4, 576), "Q4_K")


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ4_XS"])
def test_the_bytes_depend_on_the_numbers_alone(name, monkeypatch):
    torch.manual_seed(0)
    weight = torch.randn(2, 8, 1024).bfloat16()
    original, expected = weight.clone(), encode(weight.float().flatten(0, 1), name).view(2, 8, -1)
    monkeypatch.setattr(quantizers, "_PIECE_PER_THREAD", 1024)
    assert torch.equal(encode(weight.mT.contiguous().mT, name), expected)
    assert torch.equal(encode(weight[1, 3], name), expected[1, 3])
    assert torch.equal(weight, original)


@pytest.mark.gpu
@each_format
def test_a_gpu_quantizes_as_well_as_the_cpu(name):
    torch.manual_seed(0)
    weight = torch.randn(64, 1024)
    blocks = encode(weight.cuda(), name)
    assert blocks.is_cuda and torch.equal(blocks, encode(weight.cuda(), name))
    assert error(blocks, name, weight) < 1.002 * error(encode(weight, name), name, weight)
