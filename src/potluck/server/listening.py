"""The server's life: take the port, start the replicas, serve, and let running requests finish at the end."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import uvicorn

from potluck.errors import Error
from potluck.inference.pretrained import Setup
from potluck.inference.serving.messages import Ready, Sizes
from potluck.server.app import application
from potluck.server.guards import Access
from potluck.server.replicas import Pool, Replica, started
from potluck.waiting import waiting_for


def serve(
    setup: Setup,
    sizes: Sizes,
    name: str,
    address: tuple[str, int],
    access: Access,
    max_queue: int,
    replica_timeout: int,
    say: Callable[[str], None],
) -> None:
    """Until SIGTERM or Ctrl-C. It is an error if every replica is lost."""
    with _bound(*address) as listener, ExitStack() as stack:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # While starting, it too ends the replicas.
        with waiting_for("loading the model"):
            replicas, model = stack.enter_context(started(setup, sizes))

        def on_loss(reason: str) -> None:
            say(reason)
            server.should_exit |= not pool.alive

        pool = Pool(replicas, max_queue, replica_timeout, on_loss)
        app = application(name, model, pool, access)
        options = {"lifespan": "off", "ws": "none", "access_log": False, "log_level": "warning"}
        # Clients reuse a connection for about a minute, and fail if it closes as they do.
        server = uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=120, **options))  # type: ignore[arg-type]
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has ended.
            signal.signal(number, server.handle_exit)
        listener.listen()
        for line in _description(replicas, model):
            say(line)
        host, port = listener.getsockname()[:2]
        say(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")

        async def run() -> None:
            pool.listen()
            await server.serve([listener])

        asyncio.run(run())
        if not pool.alive:
            raise Error("Every replica is lost. Start the server again.")


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused at once while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        # On Windows this would let another program take the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        listener.bind(address)
    except OSError as error:
        raise Error(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --host or --port."
        ) from None
    return listener


def _description(replicas: Sequence[Replica], model: Ready) -> list[str]:
    lines = []
    for replica in replicas:
        own = replica.load.capacity
        cache = f", a cache of {own.cache_tokens} tokens, chunks of {own.chunk}" if own.cache_tokens else ""
        lines.append(f"{replica.name}: a context of {own.context} tokens, a batch of {own.batch}{cache}")
    if not (model.embeds or model.tokenizer.chat_template):
        lines.append('This model has no chat template, so it reads chats after "User:" and "Assistant:".')
    return lines + [model.note] * bool(model.note)
