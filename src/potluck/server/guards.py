"""What a request must pass before a route sees it: its host, origin, key and size."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.devices.sizes import format_size
from potluck.server.refusal import Refusal

_BODY_SECONDS = 60


@dataclass(frozen=True)
class Access:
    api_key: str | None
    origins: Collection[str]  # Of the web pages that may call it. "*" is any.
    loopback: bool  # Whether it listens only there.
    max_body: int


def is_loopback(host: str) -> bool:
    """By the name alone. Looking one up would trust whoever controls its DNS.

    >>> [is_loopback(host) for host in ("127.0.0.1", "::1", "localhost", "localhost.example", "0.0.0.0")]
    [True, True, True, False, False]
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """It leaves the body in `request.state.body`, and cancels the route if the client disconnects."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_caller(request)
            request.state.body = await self._body(request)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return
        answering = asyncio.ensure_future(self._app(scope, asyncio.Queue().get, send))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnection can come.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    def _check_caller(self, request: Request) -> None:
        access, headers = self._access, request.headers
        # A browser names the page's origin, or for an image or a script at least says that it is another.
        origin = headers.get("origin")
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if (origin is not None or foreign) and not ({origin, "*"} & {*access.origins}):
            message = (
                "Web pages may not call this server. Start it with --allow-origin and the page's origin."
            )
            raise Refusal(message, status=403, code="origin_not_allowed")
        # A page can also point its own name at this machine, and is then of the same origin.
        host = headers.get("host", "localhost")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if access.loopback and access.api_key is None and not is_loopback(name):
            message = "Without --api-key, this server answers only to the names localhost and 127.0.0.1."
            raise Refusal(message, status=403, code="host_not_allowed")
        if access.api_key is not None and request.scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.strip().encode("latin-1"), access.api_key.encode())
            if not (right and scheme.lower() == "bearer"):
                message = 'The API key is missing or wrong. Send it as "Authorization: Bearer KEY".'
                raise Refusal(message, status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        most, body = self._access.max_body, bytearray()
        too_large = Refusal(
            f"The body is over this server's --max-body of {format_size(most)}.", None, 413, "body_too_large"
        )
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise Refusal(f"The body did not arrive within {_BODY_SECONDS} s.", status=408) from None
        return bytes(body)
