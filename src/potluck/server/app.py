"""The routes. `prompts.py` makes jobs of a body, `replicas.py` runs them, and `choices.py` words replies."""

import asyncio
import base64
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.inference.serving.messages import Event, Job, Ready
from potluck.models.streamers import token_bytes
from potluck.server import schemas
from potluck.server.choices import ChatChoice, Choice, Json, TextChoice
from potluck.server.guards import Access, Guard
from potluck.server.metrics import Metrics
from potluck.server.prompts import Prompts
from potluck.server.refusal import Refusal
from potluck.server.replicas import Pool


def application(name: str, model: Ready, pool: Pool, access: Access) -> ASGIApp:
    api = Api(name, model, pool)
    routes = [
        Route("/v1/chat/completions", _Endpoint(api, api.chat), methods=["POST"]),
        Route("/v1/completions", _Endpoint(api, api.completion), methods=["POST"]),
        Route("/v1/embeddings", _Endpoint(api, api.embeddings), methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/metrics", api.prometheus),
    ]
    handlers: Any = dict.fromkeys((Refusal, HTTPException, Exception), _failed)
    guarded = Guard(Starlette(routes=routes, exception_handlers=handlers), access)
    if not access.origins:
        return guarded
    return CORSMiddleware(guarded, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _failed(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, /v1/completions or /v1/embeddings, or GET /v1/models"
        error = Refusal(f"{error.detail}. You can {known}.", status=error.status_code)
    if not isinstance(error, Refusal):
        error = Refusal("The server failed. Its standard error has the details.", status=500)
    return error.response()


class _Endpoint:
    """A route that sends its own response, so that its jobs last exactly as long as its call."""

    def __init__(self, api: "Api", answer: Any) -> None:
        self._api, self._answer = api, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "failed"
        try:
            await self._answer(exchange := _Exchange(scope, receive, send))
            outcome = "failed" if exchange.failed else "done"
        except Refusal as refusal:
            outcome = "refused" if refusal.status < 500 else "failed"
            raise
        except asyncio.CancelledError:
            outcome = "disconnected"
            raise
        finally:
            self._api.metrics.requests.labels(outcome).inc()


class _Exchange:
    """A request's body, and the ways to answer: with JSON, or with server-sent events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.body: bytes = scope["state"]["body"]
        self.began, self.failed = time.perf_counter(), False
        self._scope, self._receive, self._send = scope, receive, send

    async def answer(self, content: Json) -> None:
        response = Response(json.dumps(content), media_type="application/json")
        await response(self._scope, self._receive, self._send)

    async def begin_stream(self) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def stream(self, chunks: Sequence[Json], last: bool = False) -> None:
        data = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n" * last
        await self._send({"type": "http.response.body", "body": data.encode(), "more_body": not last})


class Api:
    def __init__(self, name: str, model: Ready, pool: Pool) -> None:
        self._name, self._model, self._pool, self._prompts = name, model, pool, Prompts(model)
        self._created, self.metrics = int(time.time()), Metrics(pool)
        self._spell = cache(partial(token_bytes, model.tokenizer))

    async def health(self, _: Request) -> Response:
        alive, count = len(self._pool.alive), len(self._pool.replicas)
        status = "ok" if alive == count else "degraded" if alive else "lost"
        return JSONResponse({"status": status, "replicas": alive}, 200 if alive else 503)

    async def prometheus(self, _: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._described()]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._described())

    async def chat(self, exchange: _Exchange) -> None:
        body = await self._parsed(schemas.ChatCompletion, exchange)
        order = await asyncio.to_thread(self._prompts.chat, body)
        choices = [ChatChoice(body, order, i, self._model, self._spell) for i in range(len(order.jobs))]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        await self._generate(exchange, body, choices, self._heading("chatcmpl", kind))

    async def completion(self, exchange: _Exchange) -> None:
        body = await self._parsed(schemas.Completion, exchange)
        order = await asyncio.to_thread(self._prompts.completion, body)
        choices = [TextChoice(body, order, i, self._model, self._spell) for i in range(len(order.jobs))]
        await self._generate(exchange, body, choices, self._heading("cmpl", "text_completion"))

    async def embeddings(self, exchange: _Exchange) -> None:
        body = await self._parsed(schemas.Embeddings, exchange)
        jobs, vectors = await asyncio.to_thread(self._prompts.embeddings, body), dict[int, bytes]()
        with self._running(jobs, exchange) as events:
            while len(vectors) < len(jobs):
                vectors |= {event.id: _sound(event).vector for event in await anext(events)}

        def encoded(vector: bytes) -> Any:
            plain = body.encoding_format == "float"
            return np.frombuffer(vector, np.float32).tolist() if plain else base64.b64encode(vector).decode()

        data = [
            {"object": "embedding", "index": i, "embedding": encoded(vectors[job.id])}
            for i, job in enumerate(jobs)
        ]
        self.metrics.prompt_tokens.inc(count := sum(len(job.prompt) for job in jobs))
        usage = {"prompt_tokens": count, "total_tokens": count}
        await exchange.answer({"object": "list", "model": self._name, "data": data, "usage": usage})

    async def _generate(
        self, exchange: _Exchange, body: schemas.Generation, choices: Sequence[Choice], heading: Json
    ) -> None:
        counted = body.stream_options.include_usage
        with self._running([choice.job for choice in choices], exchange) as events:
            changes = self._changes(choices, events, exchange)
            if not body.stream:
                async for _ in changes:
                    pass
                whole = await asyncio.to_thread(lambda: [choice.take(streaming=False) for choice in choices])
                return await exchange.answer(heading | {"choices": whole, "usage": _usage(choices, body.n)})
            await exchange.begin_stream()
            heading |= {"usage": None} if counted else {}
            try:
                async for changed in changes:
                    if pieces := [piece for choice in changed if (piece := choice.take(streaming=True))]:
                        await exchange.stream([heading | {"choices": [piece]} for piece in pieces])
                ending = [heading | {"choices": [], "usage": _usage(choices, body.n)}] * counted
            except Refusal as failure:
                ending, exchange.failed = [failure.body()], True
            await exchange.stream(ending, last=True)

    async def _changes(
        self, choices: Sequence[Choice], events: AsyncIterator[list[Event]], exchange: _Exchange
    ) -> AsyncIterator[list[Choice]]:
        """Gives the choices that have got tokens, until all have ended."""
        unfinished, metrics = {choice.job.id: choice for choice in choices}, self.metrics
        while unfinished:
            changed: dict[Choice, None] = {}
            for event in await anext(events):
                if choice := unfinished.get(event.id):
                    if not choice.tokens:
                        metrics.first_token.observe(time.perf_counter() - exchange.began)
                        metrics.prompt_tokens.inc(len(choice.job.prompt))
                        metrics.cached_tokens.inc(event.found)
                    choice.add(_sound(event))
                    metrics.new_tokens.inc()
                    changed[choice] = None
                    if choice.finish:
                        self._pool.cancel(
                            [unfinished.pop(event.id).job.id]
                        )  # After a stop string it goes on.
            yield list(changed)

    @contextmanager
    def _running(self, jobs: Sequence[Job], exchange: _Exchange) -> Iterator[AsyncIterator[list[Event]]]:
        with self._pool.running(jobs) as events:
            yield events
        self.metrics.duration.observe(time.perf_counter() - exchange.began)

    async def _parsed(self, kind: type[schemas.B], exchange: _Exchange) -> schemas.B:
        self._pool.check_room(1)
        body = schemas.parse(kind, exchange.body)
        self._check_name(body.model)
        if self._model.embeds != (kind is schemas.Embeddings):
            makes = "embeddings, at /v1/embeddings" if self._model.embeds else "text, and no embeddings"
            raise Refusal(f"This model makes {makes}.", "model")
        return body

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self._name, PurePath(self._name).name):
            message = (
                f"This server has the model {self._name!r}, not {name[:200]!r}. --name gives it another name."
            )
            raise Refusal(message, "model", 404, "model_not_found")

    def _described(self) -> Json:
        own = {"id": self._name, "object": "model", "created": self._created, "owned_by": "potluck"}
        return own | {"max_model_len": self._model.capacity.context}

    def _heading(self, prefix: str, kind: str) -> Json:
        return {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self._name,
        }


def _sound(event: Event) -> Event:
    if event.finish == "error":
        raise Refusal(event.error, status=500)
    return event


def _usage(choices: Sequence[Choice], copies: int) -> Json:
    """A prompt counts once, however many replies it has."""
    firsts, new = choices[::copies], sum(choice.tokens for choice in choices)
    prompt = sum(len(choice.job.prompt) for choice in firsts)
    details = {"cached_tokens": sum(choice.found for choice in firsts)}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": details,
    }
