"""From a job's events to one of a response's choices, piece by piece or whole."""

import json
import secrets
import string
from collections.abc import Callable
from typing import Any

from potluck.inference.serving.messages import Chance, Event, Ready
from potluck.models.streamers import Reply
from potluck.server import schemas
from potluck.server.prompts import Order

Json = dict[str, Any]
Spell = Callable[[int], bytes]  # A token's bytes.
_ID_LETTERS = 9  # Mistral's templates take no other ids of calls.


class Choice:
    """Gathers what `add` is given, until `take` empties it into a chunk or a whole choice."""

    def __init__(self, order: Order, index: int, model: Ready, spell: Spell, earlier: list[int]) -> None:
        self.job, self._index, self._hidden, self._spell = order.jobs[index], index, order.hidden, spell
        self._texts: list[str] = []
        self._chances: list[tuple[int, Chance | None]] = []
        self._reply = Reply(model.tokenizer, self._texts.append, order.stops, earlier, special=True)
        self.tokens = self.found = 0
        self.finish: str | None = None

    def add(self, event: Event) -> None:
        assert event.token is not None
        self.tokens, self.found = self.tokens + 1, self.found + event.found
        if event.chance:
            self._chances.append((event.token, event.chance))
        if event.token not in self._hidden and event.token not in self.job.sampling.ends:
            self._reply.add(event.token)
        if event.finish:
            self._reply.flush(last=True)
        self.finish = "stop" if self._reply.stopped else event.finish

    def take(self, streaming: bool) -> Json | None:
        """None if a chunk would say nothing."""
        text, chances = "".join(self._texts), self._chances
        self._texts.clear()
        self._chances = []
        if (fields := self._fields(text, chances, streaming)) is None:
            return None
        return {"index": self._index, **fields, "finish_reason": self.finish}

    def _fields(self, text: str, chances: list[tuple[int, Chance | None]], streaming: bool) -> Json | None:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """As OpenAI does, a part of a character is named by its bytes."""
        try:
            return self._spell(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spell(token))


class TextChoice(Choice):
    def __init__(
        self, body: schemas.Completion, order: Order, index: int, model: Ready, spell: Spell
    ) -> None:
        super().__init__(
            order, index, model, spell, [] if model.has_encoder else order.jobs[index].prompt[-4:]
        )
        self._echo = order.echoes[index] if body.echo else ""
        self._only_echoes, self._offset = body.max_tokens == 0, 0

    def add(self, event: Event) -> None:
        if not self.tokens:
            self._texts.append(self._echo)
        if event.prompt_chances is not None:
            self._chances += zip(self.job.prompt, [None, *event.prompt_chances], strict=True)
        if self._only_echoes:
            self.finish = "length"
        else:
            super().add(event)

    def _fields(self, text: str, chances: list[tuple[int, Chance | None]], streaming: bool) -> Json | None:
        if not (text or chances or self.finish):
            return None
        return {"text": text, "logprobs": None if self.job.alternatives is None else self._logprobs(chances)}

    def _logprobs(self, chances: list[tuple[int, Chance | None]]) -> Json:
        offsets = []
        for token, _ in chances:
            offsets.append(self._offset)
            if token not in self._hidden or self._name(token) in self._echo:
                self._offset += sum(byte & 0xC0 != 0x80 for byte in self._spell(token))  # Characters begun.
        return {
            "tokens": [self._name(token) for token, _ in chances],
            "token_logprobs": [chance and chance.logprob for _, chance in chances],
            "top_logprobs": [chance and self._likeliest(token, chance) for token, chance in chances],
            "text_offset": offsets,
        }

    def _likeliest(self, token: int, chance: Chance) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stands."""
        named: dict[str, float] = {}
        for each, logprob in (*chance.likeliest, (token, chance.logprob)):
            named.setdefault(self._name(each), logprob)
        return named


class ChatChoice(Choice):
    def __init__(
        self, body: schemas.ChatCompletion, order: Order, index: int, model: Ready, spell: Spell
    ) -> None:
        super().__init__(order, index, model, spell, [])
        self._reader = order.call_reader and order.call_reader()
        self._most_calls, self._opened = None if body.parallel_tool_calls else 1, False

    def _fields(self, text: str, chances: list[tuple[int, Chance | None]], streaming: bool) -> Json | None:
        calls: list[Json] = []
        if self._reader:
            text = self._reader.feed(text)
            if self.finish:
                rest, found = self._reader.finish()
                text, calls = text + rest, [_call(*call) for call in found[: self._most_calls]]
                self.finish = "tool_calls" if calls and self.finish == "stop" else self.finish
        if self._opened and not (text or chances or self.finish):
            return None
        logprobs = None
        if self.job.alternatives is not None:
            shown = [(token, chance) for token, chance in chances if token not in self.job.sampling.ends]
            logprobs = {"content": [self._entry(token, chance) for token, chance in shown if chance]}
        if not streaming:
            message = {"role": "assistant", "content": text or (None if calls else "")}
            return {"message": message | ({"tool_calls": calls} if calls else {}), "logprobs": logprobs}
        delta: Json = {} if self._opened else {"role": "assistant", "content": ""}
        delta |= {"content": text} if text else {}
        delta |= {"tool_calls": [{"index": i, **call} for i, call in enumerate(calls)]} if calls else {}
        self._opened = True
        return {"delta": delta, "logprobs": logprobs}

    def _entry(self, token: int, chance: Chance) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._spell(token))}

        return described(token, chance.logprob) | {
            "top_logprobs": [described(*each) for each in chance.likeliest]
        }


def _call(name: str, arguments: Json) -> Json:
    number = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LETTERS))
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": number, "type": "function", "function": function}
