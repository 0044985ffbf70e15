"""Embeddings equal those of sentence-transformers."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers
from models.tiny_models import byte_pair_tokenizer, prose
from server.served import served

import potluck
from potluck.inference.pretrained import Setup
from potluck.models.embedding import pooling_of

pytestmark = pytest.mark.slow

TEXTS = [prose(words, words) for words in (1, 30, 2, 9, 3)]


def saved(folder, mode):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=320, max_position_embeddings=100, initializer_range=0.5, **sizes
    )
    tokenizer = byte_pair_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(folder)
    if mode:
        SentenceTransformer(str(folder), device="cpu").save(str(folder), create_model_card=False)
        settings = folder / "1_Pooling" / "config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pooling_mode": mode}))
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=True)


def test_a_server_embeds_texts_and_tokens_until_its_only_replica_is_lost(tmp_path):
    expected = saved(tmp_path, None)
    with served(tmp_path) as server:
        ids = byte_pair_tokenizer()(TEXTS).input_ids
        for given, options in ((TEXTS, {}), (ids, {"encoding_format": "float"})):
            reply = server.client.embeddings.create(model="tiny", input=given, **options)
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
            assert reply.usage.total_tokens == sum(map(len, ids))
        for options, words in (
            ({"input": "x" * 101}, "length of 100"),
            ({"input": "a", "dimensions": 4}, "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                server.client.embeddings.create(model="tiny", **options)
        with pytest.raises(openai.BadRequestError, match="makes embeddings"):
            server.chat([{"role": "user", "content": "a"}])
        server.replicas()[0].kill()
        assert server.process.wait(60) == 2 and "Every replica is lost" in server.log.read_text()


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken"])
def test_each_way_of_pooling_is_the_models_own(tmp_path, mode):
    expected, setup = saved(tmp_path, mode), Setup(str(tmp_path), "cpu")
    model, tokenizer = setup.open_embedder()
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with setup.start(model) as program:
        np.testing.assert_allclose(program(batch.input_ids, batch.attention_mask), expected, atol=1e-5)


def test_a_way_of_pooling_that_we_lack_is_refused(tmp_path):
    saved(tmp_path, "weightedmean")
    with pytest.raises(potluck.Error, match="pools by weightedmean"):
        pooling_of(str(tmp_path))
