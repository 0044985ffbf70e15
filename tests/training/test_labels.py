import pytest
import torch
import transformers
from torch.nn import functional as F
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck.training.labels import LabelLoss

BERT = dict(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
BART = dict(
    vocab_size=20,
    d_model=8,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=8,
    decoder_ffn_dim=8,
)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=20,
        n_embd=8,
        n_layer=1,
        n_head=2,
        n_positions=8,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def padded_text():
    tokens = torch.randint(3, 20, (10, 8), generator=torch.Generator().manual_seed(0))
    masks = (torch.arange(8) < torch.tensor([8, 7, 2, 1, 3, 8, 1, 1, 5, 2])[:, None]).long()
    return [
        {"input_ids": row, "attention_mask": mask, "labels": row.masked_fill(mask == 0, -100)}
        for row, mask in zip(tokens, masks, strict=True)
    ]


def next_token_loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize(
    ("dtype", "reference", "tolerance"),
    [
        (torch.float64, next_token_loss, 1e-10),
        (torch.float32, lambda model, batch: model(**batch).loss, 2e-6),
    ],
)
def test_padded_text_with_no_loss_fn_equals_the_whole_batch(dtype, reference, tolerance):
    model, options = toy.seeded(gpt2, dtype), {"batch_size": 4, "steps": 4, "optimizer": toy.sgd}
    trained, outcome, records = train_in_threads(
        model, padded_text(), None, [3, 1], micro_batch_size=2, **options
    )
    toy.assert_same(
        trained,
        outcome.progress.losses,
        toy.plain_loop(model, padded_text(), reference, **options),
        tolerance,
    )
    assert records[0].count == 7 + 6 + 1 + 0


@pytest.mark.parametrize(
    "build",
    [
        gpt2,
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**BERT)),
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT)),
        lambda: transformers.BertLMHeadModel(transformers.BertConfig(**BERT, is_decoder=True)),
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**BERT, num_labels=20)),
        lambda: transformers.BartForCausalLM(transformers.BartConfig(**BART)),
        lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**BART)),
    ],
    ids=["gpt2", "llama", "masked", "bert-causal", "classifier", "causal-unshifted", "seq2seq"],
)
def test_the_parts_totals_add_up_to_the_models_own_loss(build):
    model, loss_fn = toy.seeded(build, torch.float32).eval(), LabelLoss()
    batch = torch.utils.data.default_collate(padded_text())
    if "Classification" in type(model).__name__:
        batch["labels"] = batch["labels"][:, 1]
    parts = [
        loss_fn(model, {key: value[rows] for key, value in batch.items()})
        for rows in (slice(2), slice(2, 10))
    ]
    mean = sum(total for total, _ in parts) / sum(count for _, count in parts)
    assert mean.item() == pytest.approx(model(**batch).loss.item(), rel=1e-6)


@pytest.mark.parametrize(("length", "padded"), [(5, 16), (17, 20)])
def test_a_batch_for_a_capture_has_a_round_length_and_the_same_loss(length, padded):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=20)
    model, loss_fn = toy.seeded(lambda: transformers.GPT2LMHeadModel(config)).eval(), LabelLoss()
    tokens = torch.arange(2 * length).view(2, length) % 20
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    ready = loss_fn.for_capture(model, batch)
    assert ready["input_ids"].shape == (2, padded)
    torch.testing.assert_close(loss_fn(model, ready), loss_fn(model, batch))


def test_a_batch_without_labels_is_named():
    data = [{"input_ids": sample["input_ids"]} for sample in padded_text()]
    with pytest.raises(ValueError, match=r'no loss for a batch with input_ids. Add "labels"'):
        potluck.train(gpt2, data, steps=1, devices="cpu", verbose=False)
