import gguf
import pytest
import torch
from weights.random_blocks import random_blocks

from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE


@pytest.mark.parametrize("name", FORMATS)
def test_blocks_hold_the_numbers_that_the_gguf_package_reads(name):
    torch.manual_seed(0)
    kind, blocks = gguf.GGMLQuantizationType[name], random_blocks(name, 2, 3, 512)
    assert (FORMATS[name].size, FORMATS[name].nbytes) == gguf.GGML_QUANT_SIZES[kind]
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    assert torch.equal(DEQUANTIZE(blocks, name, torch.float32), expected)
    assert 0.05 < expected.std() < 0.2
