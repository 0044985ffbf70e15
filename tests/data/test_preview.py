import numpy as np
from models.tiny_models import sentence_piece_tokenizer

from potluck.data.preview import show_sample
from potluck.data.store import IGNORED
from potluck.data.tokenizers import ByteTokenizer
from potluck.models.pretrained import PretrainedTokenizer


def shown(tokenizer, *parts):
    """The lines for stretches of tokens, of which every second is trained on."""
    tokens = np.concatenate(parts)
    trained = np.repeat(np.arange(len(parts)) % 2, [len(part) for part in parts])
    return show_sample((tokens[:-1], np.where(trained, tokens, IGNORED)[1:]), tokenizer).split("\n")[1:]


def test_special_tokens_and_the_space_before_a_reply_are_shown():
    tokenizer = PretrainedTokenizer(sentence_piece_tokenizer())
    cat, red = tokenizer.encode(["cat", "red"])
    assert shown(tokenizer, tokenizer.start + cat, red + tokenizer.end) == [
        "        | <s> cat",
        "trained |  red</s>",
    ]


def test_text_can_neither_steer_the_terminal_nor_pose_as_a_mark():
    text = "\x1b[2J\r\u202e\u2028\x9bé\ntrained | no"
    assert shown(ByteTokenizer(), [*text.encode()], [*b"a"]) == [
        r"        | \x1b[2J\r\u202e\u2028\x9bé\n",
        "        | trained | no",
        "trained | a",
    ]


def test_a_long_stretch_shows_its_two_ends():
    lines = shown(ByteTokenizer(), [*b"a"], [*"".join(f"{i}\n" for i in range(100)).encode()])
    assert [line[10:] for line in (lines[1], lines[9], lines[-1])] == [r"0\n", "[84 more lines]", r"99\n"]
