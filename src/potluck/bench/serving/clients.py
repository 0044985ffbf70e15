"""Clients that stream completions from any server of OpenAI's API, and note the times."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from potluck.errors import Error

T = TypeVar("T")
U = TypeVar("U")
ROUTE = "/v1/completions"


@dataclass(frozen=True)
class Streamed:
    text: str
    tokens: int
    sent: float
    first: float
    last: float

    @property
    def wait(self) -> float:
        return self.first - self.sent

    @property
    def speed(self) -> float:
        """Tokens a second, after the first."""
        return (self.tokens - 1) / (self.last - self.first)


async def stream(session: aiohttp.ClientSession, body: Mapping[str, Any]) -> Streamed:
    sent, times, text, tokens = time.perf_counter(), [], "", 0
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(ROUTE, json={**body, **options}) as response:
        if response.status != 200:
            raise Error(f"The server answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if "error" in (chunk := json.loads(line[6:])):
                    raise Error(f"The server failed: {chunk['error']}")
                text += "".join(choice["text"] for choice in chunk["choices"])
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    return Streamed(text, tokens, sent, times[0], times[-1])


def in_clients(
    url: str, clients: int, work: Callable[[aiohttp.ClientSession, T], Awaitable[U]], items: Iterable[T]
) -> list[U]:
    """`work` for each item. A client takes the next one when it has finished its last."""

    async def run() -> list[U]:
        turns, connector = asyncio.Semaphore(clients), aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_read=600)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:

            async def in_turn(item: T) -> U:
                async with turns:
                    return await work(session, item)

            return await asyncio.gather(*map(in_turn, items))

    return asyncio.run(run())
