"""Logits that nobody reads, adapters, quantized weights, a memory limit and generation."""

import copy

import pytest
import torch
from models.tiny_models import byte_pair_tokenizer
from wrapping.loops import DEVICE, llama, products_on_the_host, same_as_plain, tokens

import potluck
from potluck.wrapping.methods import wrappings_of

pytestmark = pytest.mark.slow
WIDE = 1024  # A vocabulary whose logits are large enough not to be made unasked.


def device_of(model):
    return wrappings_of(model)[0].mirrors.stages.first


@pytest.mark.parametrize("kind", [torch.optim.SGD, potluck.AdamW4bit])
def test_logits_that_are_read_late_are_those_of_their_own_step(kind):
    plain = llama(WIDE, 1)
    model = potluck.wrap(copy.deepcopy(plain), "cpu")
    optimizer, kept = kind(model.parameters(), lr=0.05), []
    for step in range(3):
        plain.load_state_dict(model.state_dict())
        kept.append([each(**tokens(step, vocabulary=WIDE)) for each in (model, plain)])
        kept[-1][0].loss.backward()
        optimizer.step()
    for ours, theirs in reversed(kept):
        torch.testing.assert_close(ours.logits, theirs.logits)


def test_logits_that_nobody_reads_never_cross_and_the_weights_are_saved(traffic, tmp_path):
    torch.manual_seed(0)
    model = potluck.wrap(llama(WIDE, 1), DEVICE)
    optimizer, losses = potluck.AdamW4bit(model.parameters(), lr=0.01), []
    for _ in range(4):
        traffic.reset()
        outputs = model(**tokens(vocabulary=WIDE))
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(outputs.loss.item())
    assert traffic.down == 4 and traffic.up < 1024 and losses[-1] < losses[0] - 0.5
    with pytest.raises(potluck.Error, match=r"model\.generate"):
        outputs.past_key_values.get_seq_length()
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)(**tokens(vocabulary=WIDE))
    ours = model(**tokens(vocabulary=WIDE))
    torch.testing.assert_close((ours.loss, ours.logits), (again.loss, again.logits), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:generate takes the general path")
def test_a_quantized_model_takes_adapters_after_wrap_and_generates_with_them():
    import peft

    def loop(base):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model, seen = peft.get_peft_model(base, config), []
        optimizer = torch.optim.SGD(model.parameters(), 3.0)
        options = {"input_ids": tokens()["input_ids"][:, :4], "max_new_tokens": 4, "eos_token_id": None}
        with products_on_the_host() as products:
            for step in range(2):
                model(**tokens(step)).loss.backward()
                optimizer.step()
                for parameter in model.parameters():
                    if step and parameter.requires_grad:
                        parameter.data.mul_(-3)
                seen.append(model.generate(**options))
            with model.disable_adapter(), torch.no_grad():
                seen += [model(**tokens()).logits, model.generate(**options)]
            seen.append(model(**tokens()).logits)
        assert bool(products) != bool(wrappings_of(base))
        assert not torch.equal(seen[0], seen[3]) and not torch.equal(seen[0], seen[1])
        return seen

    def make():
        model = potluck.quantize(llama(layers=1), "q8_0")
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        return model

    same_as_plain(loop, make, atol=2e-4, rtol=1e-3)


def test_a_memory_limit_is_kept_by_computing_again_and_changes_no_gradient():
    torch.manual_seed(0)
    plain, batch = llama(layers=4), tokens(shape=(8, 64))
    plain(**batch).loss.backward()
    peaks = []
    for _ in range(2):
        limit = int(0.75 * peaks[0]) if peaks else None
        model = potluck.wrap(copy.deepcopy(plain), "cpu", memory=limit)
        model.zero_grad()
        model(**batch).loss.backward()
        memory = device_of(model).memory
        (route, *_) = [each for each in device_of(model).session._bound if each.memory[0].blocks[:1] == (0,)]
        peaks.append(memory.held_bytes + route.memory[0].private)
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    assert peaks[1] <= limit


@pytest.mark.parametrize("name", ["folder", "model.gguf"])
def test_weights_that_are_mapped_from_a_file_do_not_count_as_lent(tmp_path, name):
    tokenizer = byte_pair_tokenizer()
    potluck.save(llama(320, 1), tokenizer, tmp_path / name)
    model = potluck.wrap(potluck.load(tmp_path / name, dtype=torch.float32)[0], "cpu")
    model.model.norm.requires_grad_(False)
    mirrors = wrappings_of(model)[0].mirrors
    assert not mirrors.lent
    state = model.state_dict()
    assert mirrors.lent
    del state
    assert not any(mirror.is_shared for mirror in mirrors.lent)
