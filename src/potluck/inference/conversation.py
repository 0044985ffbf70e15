"""A conversation with a language model, kept within its context. `potluck chat` puts it on a terminal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from potluck.data.records import Chat
from potluck.data.tokenizers import PLAIN_NEXT_TURN
from potluck.errors import OutOfMemory
from potluck.inference.pretrained import end_tokens, opening_messages
from potluck.inference.program import Program
from potluck.models.pretrained import PretrainedTokenizer, context_length
from potluck.models.streamers import TextStream

_LONGEST = 1 << 20  # The context of a model that states none.
_SHORTEST = 64  # A cache of fewer tokens takes no less memory.

Messages = list[dict[str, Any]]


class TooLong(ValueError):
    """A message does not fit the context even alone. The conversation is as it was."""


@dataclass(frozen=True)
class Turn:
    tokens: int
    tokens_per_second: float
    cut_by: str | None  # The flag whose limit ended the reply.


class Conversation:
    """Each turn gives `generate` the whole chat, of which the engine reads only what its cache lacks.

    `notify` is told when earlier turns are forgotten.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        system: str | None,
        context: int | None,
        max_new_tokens: int,
        stops: Sequence[str],
        sampling: Mapping[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        most = context_length(model.config) or _LONGEST
        if context and context > most:
            raise ValueError(f"--context {context} is more than the {most} tokens that this model reads.")
        self._tokenizer, self._plain = tokenizer, PretrainedTokenizer(tokenizer)
        self._context, self._max_new_tokens = context or most, max_new_tokens
        self._sampling, self._notify = sampling, notify
        self._stops = [*stops] if tokenizer.chat_template else [*stops, PLAIN_NEXT_TURN]
        self._ends = sorted(end_tokens(model, tokenizer, stops) | {*self._plain.end_of_turn()})
        self._opening = opening_messages(self._plain, system)
        self.messages: Messages = []  # The user's and the model's, in turns.

    def reply(
        self, program: Program, text: str, write: Callable[[str], None], interrupted: Callable[[], bool]
    ) -> Turn:
        """Stream the answer to `write`, until `interrupted` says so, which is asked after each token."""
        while True:
            messages, tokens = self._fitting([*self.messages, {"role": "user", "content": text}])
            room = min(self._max_new_tokens, self._context - len(tokens))
            try:
                answer, turn = self._answer(program, tokens, room, write, interrupted)
            except OutOfMemory:
                if len(tokens) + room <= _SHORTEST:
                    raise
                self._context = max(_SHORTEST, (len(tokens) + room) * 3 // 4)
                self._notify(f"Memory is short, so the context is now {self._context} tokens.")
            else:
                self.messages = [*messages, {"role": "assistant", "content": answer}]
                return turn

    def _fitting(self, messages: Messages) -> tuple[Messages, list[int]]:
        """Forgetting a turn makes the cache useless, so enough go at once to leave half the context free."""
        tokens, start = self._encoded(messages), 0
        if len(tokens) + max(1, min(self._max_new_tokens, self._context // 4)) <= self._context:
            return messages, tokens
        while start < len(messages) - 1 and len(tokens) > self._context // 2:
            start += 2
            tokens = self._encoded(messages[start:])
        if len(tokens) >= self._context:
            raise TooLong(
                f"This message takes {len(tokens)} tokens, but the context is {self._context}. Shorten it."
            )
        if start:
            turns = "turn is" if start == 2 else f"{start // 2} turns are"
            self._notify(
                f"The conversation outgrew the context of {self._context} tokens: "
                f"its oldest {turns} forgotten."
            )
        return messages[start:], tokens

    def _encoded(self, messages: Messages) -> list[int]:
        return self._plain.encode([self._plain.render(Chat(self._opening + messages), invite_reply=True)])[0]

    def _answer(
        self,
        program: Program,
        tokens: list[int],
        room: int,
        write: Callable[[str], None],
        interrupted: Callable[[], bool],
    ) -> tuple[str, Turn]:
        pieces: list[str] = []

        def show(text: str) -> None:
            if text := text if pieces else text.lstrip():
                pieces.append(text)
                write(text)

        stream, ids = TextStream(self._tokenizer, show, self._stops), torch.tensor([tokens])
        result = program.generate(
            ids,
            torch.ones_like(ids),
            max_new_tokens=room,
            num_beams=1,
            eos_token_id=self._ends or None,
            pad_token_id=min(self._ends, default=0),
            streamer=stream,
            stopping_criteria=[stream, lambda *_, **__: torch.tensor([interrupted()])],
            **self._sampling,
        )
        (reply,) = stream.replies
        cut = reply.count == room and not reply.stopped and int(result[0, -1]) not in self._ends
        limit = "--max-new-tokens" if room == self._max_new_tokens else "--context"
        return "".join(pieces), Turn(reply.count, stream.steps_per_second, limit if cut else None)
