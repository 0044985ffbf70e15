"""A large embedding stays in host memory while a Vulkan device generates."""

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from inference.tiny_models import llama, text

import potluck
from potluck.compiler.passes import lookups


def model_with(tied):
    model = llama(layers=1)
    if not tied:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_only_a_table_that_no_product_reads_leaves_the_device(driver, monkeypatch, tied):  # noqa: F811
    def sizes():
        with potluck.schedule(model, "vulkan:0") as program:
            plan = program.plan_generation(1, 16)
        return torch.tensor([plan.weight_bytes[0], plan.peak_bytes[0]])

    model = model_with(tied)
    before = sizes()
    monkeypatch.setattr(lookups, "_LARGE", 1)
    table = 0 if tied else model.get_input_embeddings().weight.nbytes
    assert all(table <= saved < table + 256 for saved in before - sizes())


@pytest.mark.slow
def test_its_tokens_are_the_models_also_after_the_table_changes(driver, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lookups, "_LARGE", 1)
    model, options = model_with(tied=False), {**text(), "max_new_tokens": 4, "pad_token_id": 0}
    with potluck.schedule(model, "vulkan:0") as program:
        for _ in range(2):
            assert program.generate(**options).tolist() == model.generate(**options).tolist()
            (table,) = (x for weight, x in program._session.memories[0].tensors.items() if weight.mapped)
            assert table.region.block.host is not None
            with torch.no_grad():
                model.get_input_embeddings().weight.neg_()
