"""From a request's body to its jobs: the chat template, tokens, limits and sampling."""

import inspect
import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from pydantic_core import from_json

from potluck.data.records import Chat
from potluck.data.tokenizers import PLAIN_NEXT_TURN
from potluck.inference.generation.sampling import Sampling, mixed_seed
from potluck.inference.serving.messages import Job, Ready
from potluck.models.pretrained import PretrainedTokenizer
from potluck.server import schemas
from potluck.server.grammars import grammar
from potluck.server.refusal import Refusal
from potluck.server.tool_calls import CallFormat, CallReader, learn_format

_COMPLETION_TOKENS = 16  # OpenAI's default.
_COLDEST = 1e-5  # A lower temperature is greedy, and dividing by it could overflow.


@dataclass(frozen=True)
class Order:
    """A request's jobs, in the order of its choices, and how their tokens become text."""

    jobs: list[Job]
    stops: list[str]
    hidden: frozenset[int]  # The special tokens that leave no text.
    call_reader: Callable[[], CallReader] | None = None
    echoes: list[str] = field(default_factory=list)  # With `echo`, the text of each job's prompt.


class Prompts:
    """Its methods are slow for long texts, and may run on several threads at once."""

    def __init__(self, model: Ready) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._plain, self._numbers = PretrainedTokenizer(model.tokenizer), itertools.count()
        added = self._tokenizer.added_tokens_decoder
        self._special = {token: str(each) for token, each in added.items() if each.special}
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    def embeddings(self, body: schemas.Embeddings) -> list[Job]:
        return [Job(next(self._numbers), tokens) for tokens in self._rows(body.input, "input", 1)]

    def completion(self, body: schemas.Completion) -> Order:
        if body.best_of not in (None, body.n):
            raise Refusal("This server does not support a best_of other than n. Leave it out.", "best_of")
        scored = body.echo and body.logprobs is not None
        if scored and self._model.has_encoder:
            raise Refusal("This model's encoder gives a prompt no logprobs. Leave out echo.", "echo")
        if body.max_tokens == 0 and not body.echo:
            raise Refusal("max_tokens must be 1 or more, unless echo is set.", "max_tokens")
        rows = self._rows(body.prompt, "prompt", body.n)
        options = {"alternatives": body.logprobs, "scores_prompt": scored, "grammar": _format_grammar(body)}
        jobs = [job for row in rows for job in self._jobs(body, row, "prompt", _COMPLETION_TOKENS, **options)]
        echoes = [
            given if isinstance(given, str) else self._tokenizer.decode(given)
            for given in (_listed(body.prompt) if body.echo else ())
            for _ in range(body.n)
        ]
        return Order(jobs, body.stops, frozenset(self._special), echoes=echoes)

    def chat(self, body: schemas.ChatCompletion) -> Order:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_tokens == 0:
            raise Refusal("max_tokens must be 1 or more.", "max_tokens")
        tools = [] if body.tool_choice == "none" else body.tools
        text, reader, hidden = self._rendered(body, tools), None, {*self._special}
        options = {
            "alternatives": body.top_logprobs if body.logprobs else None,
            "grammar": _format_grammar(body),
        }
        if tools or body.tool_choice not in ("none", "auto"):
            forced = body.tool_choice != "auto"
            form, options["grammar"] = self._calling(body, forced)
            options["call_marker"] = None if forced else form.marker
            parameters = {tool.function.name: tool.function.parameters for tool in tools}
            text, reader = text + form.opener * forced, partial(CallReader, form, parameters, begun=forced)
            spelled = "".join([form.opener, form.after_name, *(form.around_value or ())])
            hidden -= {token for token, name in self._special.items() if name in spelled}
        encode = self._encoded if self._model.has_encoder else lambda text: self._plain.encode([text])[0]
        tokens = self._checked(text, encode, "messages")
        jobs = self._jobs(body, tokens, "messages", None, **options)
        stops = body.stops if self._tokenizer.chat_template else [*body.stops, PLAIN_NEXT_TURN]
        return Order(jobs, stops, frozenset(hidden), reader)

    def _rendered(self, body: schemas.ChatCompletion, tools: list[schemas.Tool]) -> str:
        messages = [_for_template(message, f"messages[{i}]") for i, message in enumerate(body.messages)]
        shown = [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools]
        taken = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        for name in body.chat_template_kwargs:
            if name in taken or name not in str(self._tokenizer.chat_template):
                raise Refusal(
                    f"This model's chat template has no setting {name[:80]}.", "chat_template_kwargs"
                )
        try:
            return self._plain.render(
                Chat(messages, shown or None), invite_reply=True, **body.chat_template_kwargs
            )
        except ValueError as error:
            raise Refusal(f"messages: {error}", "messages") from None

    @cached_property
    def _call_format(self) -> CallFormat | None:
        return learn_format(partial(self._plain.render, invite_reply=False))

    def _calling(self, body: schemas.ChatCompletion, forced: bool) -> tuple[CallFormat, str | None]:
        """How calls are read, and their grammar if they are forced or strict. A forced one is always JSON."""
        functions = [tool.function for tool in body.tools]
        if isinstance(body.tool_choice, schemas.Tool):
            functions = [each for each in functions if each.name == body.tool_choice.function.name]
        if not functions:
            raise Refusal("tool_choice asks for a function that is not among tools.", "tool_choice")
        if (form := self._call_format) is None:
            raise Refusal(
                "This model's chat template has no tools, or none that this server can read.", "tools"
            )
        if body.response_format.type != "text":
            raise Refusal(
                'response_format would forbid every call. Give it with tool_choice "none".', "response_format"
            )
        if not (forced or any(each.strict for each in functions)):
            return form, None
        if not (forced or form.key):
            message = 'This model writes no calls as JSON, so strict needs a tool_choice other than "auto".'
            raise Refusal(message, "tools")
        form, start = form if form.key else CallFormat(), '{"name": ' * forced
        calls = [
            (
                f'{start}{json.dumps(each.name)}, "{form.key}": ',
                {"type": "object"} | (each.parameters if forced or each.strict else {}),
                "}",
            )
            for each in functions
        ]
        return form, grammar(calls, "tools", spaced=not forced)

    def _rows(self, given: Any, param: str, copies: int) -> list[list[int]]:
        if len(texts := _listed(given)) * copies > schemas.MOST_TEXTS:
            raise Refusal(f"{param} asks for over {schemas.MOST_TEXTS} texts. Divide the request.", param)
        if self._model.embeds and "" in texts:
            raise Refusal(f"{param} is empty.", param)
        return [self._checked(text, self._encoded, param) for text in texts]

    def _encoded(self, text: str) -> list[int]:
        if self._model.embeds or self._model.has_encoder:
            return self._tokenizer(text, verbose=False).input_ids
        tokens, start = self._plain.encode([text])[0], self._plain.start
        return (tokens if tokens[:1] == start else start + tokens) or self._plain.end

    def _checked(self, given: str | list[int], encode: Callable[[str], list[int]], param: str) -> list[int]:
        context, size = self._model.capacity.context, self._model.vocabulary
        if len(given) > context * self._longest_token:  # Encoding it would take long.
            raise _too_long(f"{param} has more tokens than", context, param)
        tokens = encode(given) if isinstance(given, str) else given
        if len(tokens) > context:
            raise _too_long(f"{param} has {len(tokens)} tokens, more than", context, param)
        if not tokens:
            raise Refusal(f"{param} is empty.", param)
        if min(tokens) < 0 or max(tokens) >= size:
            raise Refusal(f"{param} holds tokens outside the model's {size}. Use its own tokenizer.", param)
        return tokens

    def _jobs(
        self, body: schemas.Generation, tokens: list[int], param: str, usual: int | None, **options: Any
    ) -> list[Job]:
        asked, context = body.max_completion_tokens or body.max_tokens, self._model.capacity.context
        if body.max_tokens not in (None, asked):
            raise Refusal("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        room = context - len(tokens)
        new = max(1, min(usual or room, room)) if asked is None else asked
        if new > room:
            raise _too_long(
                f"The {len(tokens)} tokens of {param} and {new} new ones are more than", context, param
            )
        if body.min_tokens > new:
            raise Refusal(f"min_tokens is more than the {new} tokens that the reply may have.", "min_tokens")
        sampling, seed = self._sampling(body), secrets.randbits(64) if body.seed is None else body.seed
        # Even to score a prompt alone, a replica makes a token.
        return [
            Job(
                next(self._numbers),
                tokens,
                max(1, new),
                replace(sampling, seed=mixed_seed(f"{seed}/{i}".encode())),
                **options,
            )
            for i in range(body.n)
        ]

    def _sampling(self, body: schemas.Generation) -> Sampling:
        size = self._model.vocabulary
        for key in body.logit_bias:
            if not (key.isdecimal() and len(key) < 10 and int(key) < size):
                raise Refusal(
                    f"logit_bias has the key {key[:40]!r}. Use ids of the model's {size} tokens.",
                    "logit_bias",
                )
        # A special token leaves no text in which to find it.
        stops = frozenset(
            token for token, name in self._special.items() if name in body.stops and token < size
        )
        return Sampling(
            **body.model_dump(
                include={"top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
            ),
            temperature=body.temperature * (body.temperature >= _COLDEST),
            top_k=body.top_k if 0 < body.top_k < size else 0,
            logit_bias={int(key): amount for key, amount in body.logit_bias.items()},
            min_new_tokens=body.min_tokens,
            ends=stops if body.ignore_eos else stops | self._model.ends,
        )


def _listed(given: Any) -> list[Any]:
    """A text or its tokens, or a list of either, as such a list."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given


def _too_long(subject: str, context: int, param: str) -> Refusal:
    message = f"{subject} this model's maximum context length of {context} tokens."
    return Refusal(message, param, code="context_length_exceeded")


def _format_grammar(body: schemas.Generation) -> str | None:
    asked = body.response_format
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise Refusal(
            'response_format takes json_schema if, and only if, its type is "json_schema".', "response_format"
        )
    if asked.type == "text":
        return None
    schema = asked.json_schema.schema_ if asked.json_schema else {"type": "object"}
    return grammar([("", schema, "")], "response_format")


def _for_template(message: schemas.Message, path: str) -> dict[str, Any]:
    """Templates take content as one text, and a call's arguments as an object."""
    if message.content is None and message.role != "assistant":
        raise Refusal(f"{path}.content is missing.", f"{path}.content")
    given, content = message.model_dump(exclude_none=True), message.content or ""
    given["content"] = content if isinstance(content, str) else "".join(part.text for part in content)
    given["role"] = "system" if message.role == "developer" else message.role
    if not message.tool_calls:
        given.pop("tool_calls", None)
    for function in (call["function"] for call in given.get("tool_calls", ())):
        if isinstance(function["arguments"], str):
            try:
                function["arguments"] = from_json(function["arguments"] or "{}")
            except ValueError:
                raise Refusal(
                    f"{path}.tool_calls has arguments that are not JSON.", f"{path}.tool_calls"
                ) from None
    return given
