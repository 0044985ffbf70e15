"""From a corpus's records to tokens, and which of them the model is trained to predict."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from potluck.data.corpus import RULES, Passage, cut
from potluck.data.records import Chat, Completion, WeightedChat, with_arguments_as_text
from potluck.data.tokenizers import Tokenizer
from potluck.errors import Error

_BATCH = 1 << 18  # characters for one call of the tokenizer, which spreads them over the cores
_CONTEXT = 32  # characters before a span, at most, that are tokenized with it and then dropped
_LAST_WORD = re.compile(r"\s\S+\s*\Z")


@dataclass(frozen=True)
class Encoded:
    """An example's tokens, or with `trained=None` a stretch of running text, all of which is trained on."""

    tokens: np.ndarray  # int32
    trained: np.ndarray | None  # for each token, whether the model learns to predict it
    records: int  # of the corpus that have been read so far, to show progress


@dataclass(frozen=True)
class _Span:
    """Text whose tokens are all trained on, or none of them."""

    before: str  # the end of the text that this continues
    text: str
    trained: bool


@dataclass(frozen=True)
class _Sequence:
    """What will become one `Encoded`: spans of text, between the tokenizer's start and end tokens."""

    start: list[int]
    spans: list[_Span]
    end: list[int]
    example: bool  # a completion or a chat, and not a passage of a document
    records: int


def encode(
    records: Iterable[tuple[str, Passage | Completion | Chat]], tokenizer: Tokenizer, rules: int = RULES
) -> Iterator[Encoded]:
    batch: list[_Sequence] = []
    size = 0
    for sequence in _sequences(records, tokenizer, rules):
        batch.append(sequence)
        size += sum(len(span.text) + 2 * _CONTEXT for span in sequence.spans)
        if size >= _BATCH:
            yield from _encode_batch(batch, tokenizer)
            batch, size = [], 0
    yield from _encode_batch(batch, tokenizer)


def _sequences(
    records: Iterable[tuple[str, Passage | Completion | Chat]], tokenizer: Tokenizer, rules: int
) -> Iterator[_Sequence]:
    before = ""
    for count, (place, record) in enumerate(records, start=1):
        if isinstance(record, Passage):
            start, end = [] if before else tokenizer.start, tokenizer.end if record.last else []
            yield _Sequence(start, [_Span(before, record.text, True)], end, False, count)
            before = "" if record.last else _tail(record.text)
        elif isinstance(record, Completion):
            spans = _spans([(record.prompt, False), (record.completion, True)])
            yield _Sequence(tokenizer.start, spans, tokenizer.end, True, count)
        else:
            try:  # The template writes the model's start and end tokens itself.
                examples = _with_calls(record, tokenizer) if rules > 2 else list(_turns(record, tokenizer))
            except ValueError as error:
                raise Error(f"{place}: {error}") from None
            yield from (_Sequence([], _spans(parts), [], True, count) for parts in examples)


def _with_calls(chat: Chat, tokenizer: Tokenizer) -> list[list[tuple[str, bool]]]:
    """As `_turns`, with the arguments of tool calls in the form that the template takes."""
    calls = [message for message in chat.messages if message.get("tool_calls")]
    try:
        examples = list(_turns(chat, tokenizer))
    except ValueError:
        if not calls:
            raise
        examples = list(_turns(chat := with_arguments_as_text(chat), tokenizer))
    if calls:
        bare = [{key: item for key, item in each.items() if key != "tool_calls"} for each in chat.messages]
        with suppress(ValueError):  # A template that needs the calls does not ignore them.
            if examples == list(_turns(replace(chat, messages=bare), tokenizer)):
                examples = []
        if not examples:
            raise ValueError(
                "the model's chat template leaves out tool calls, so their replies would be trained as "
                "empty. Choose a model that can call tools, or write the calls as content."
            )
    return examples


def _turns(chat: Chat, tokenizer: Tokenizer) -> Iterator[list[tuple[str, bool]]]:
    """The chat as (text, trained) parts. What is trained is what the template adds for each reply.

    Some templates rewrite earlier turns once another follows (they drop reasoning, say). A new example
    begins there, so that every reply is trained after exactly the text that would precede it in use.
    """
    parts: list[tuple[str, bool]] = []
    written = ""
    untrained = chat.untrained if isinstance(chat, WeightedChat) else ()
    for index, message in enumerate(chat.messages):
        if index == 0 or index in untrained or message["role"] != "assistant":
            continue
        asked = tokenizer.render(Chat(chat.messages[:index], chat.tools), invite_reply=True)
        answered = tokenizer.render(Chat(chat.messages[: index + 1], chat.tools), invite_reply=False)
        prompt = asked if answered.startswith(asked) else os.path.commonprefix([asked, answered])  # noqa: RUF071
        if not prompt.startswith(written):
            yield parts
            parts, written = [], ""
        parts += [(prompt[len(written) :], False), (answered[len(prompt) :], True)]
        written = answered
    if parts:
        yield parts


def _spans(parts: list[tuple[str, bool]]) -> list[_Span]:
    spans: list[_Span] = []
    for text, trained in parts:
        for piece in cut([text]):
            spans.append(_Span(_tail(spans[-1].text) if spans else "", piece, trained))
    return spans


def _tail(text: str) -> str:
    tail = text[-_CONTEXT:]
    word = _LAST_WORD.search(tail)
    return word[0] if word else tail


def _encode_batch(batch: list[_Sequence], tokenizer: Tokenizer) -> Iterator[Encoded]:
    encoded = _encode_spans([span for sequence in batch for span in sequence.spans], tokenizer)
    for sequence in batch:
        parts = [(sequence.start, False), *((next(encoded), span.trained) for span in sequence.spans)]
        parts.append((sequence.end, True))
        tokens = np.concatenate([np.fromiter(part, np.int32, len(part)) for part, _ in parts])
        trained = np.repeat([flag for _, flag in parts], [len(part) for part, _ in parts])
        yield Encoded(tokens, trained if sequence.example else None, sequence.records)


def _encode_spans(spans: list[_Span], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each span's tokens as a continuation: alone, SentencePiece would put a space before it."""
    for first in range(0, len(spans), 256):
        group = spans[first : first + 256]
        contexts = tokenizer.encode([span.before for span in group])
        joined = tokenizer.encode([span.before + span.text for span in group])
        for span, context, tokens in zip(group, contexts, joined, strict=True):
            if tokens[: len(context)] != context:
                # One token joins the context's end to the span's start. At inference a prompt is encoded
                # alone, so no token may: use a context that joins with nothing.
                context, tokens = tokenizer.encode(["\x01", "\x01" + span.text])
            yield (
                tokens[len(context) :]
                if tokens[: len(context)] == context
                else tokenizer.encode([span.text])[0]
            )
