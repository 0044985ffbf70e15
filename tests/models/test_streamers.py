import random

import pytest
from models.tiny_models import byte_pair_tokenizer, prose, sentence_piece_tokenizer

from potluck.models.streamers import Reply, continuation


@pytest.mark.parametrize("make", [byte_pair_tokenizer, sentence_piece_tokenizer])
def test_a_streamed_reply_is_the_text_before_its_first_stop(make):
    tokenizer, choose = make(), random.Random(0)
    for seed in range(150):
        tokens = tokenizer.encode("the " + prose(8, seed) + " ☃ end")
        whole, written = continuation(tokenizer, tokens[:1], tokens[1:]), []
        starts = choose.sample(range(len(whole)), 2)
        stops = [whole[at : at + choose.randint(1, 9)] + choose.choice(["", "!"]) for at in starts]
        reply = Reply(tokenizer, written.append, stops, tokens[:1])
        for token in tokens[1:]:
            reply.add(token)
        reply.flush(last=True)
        ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
        cut = [whole[: ends[0]].removesuffix(stop) for stop in stops] if ends else [whole]
        assert ("".join(written), reply.stopped) == (min(cut, key=len), bool(ends))
