"""`potluck serve`."""

import re
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli.output import printable
from potluck.devices.sizes import parse_size
from potluck.errors import Error
from potluck.waiting import waiting_for

_PACKAGES = ("starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance", "transformers")


def register(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    model: flags.Model,
    devices: flags.Devices = None,
    replicas: flags.Replicas = None,
    shares: flags.Shares = None,
    memory: flags.Memory = None,
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    base: flags.Base = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.  [default: --model]")] = None,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs --api-key or --no-api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="POTLUCK_API_KEY", metavar="KEY", help="Clients must send this key.")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve anyone who can reach --host.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help='Let web pages from here call it, or any with "*". It may be repeated.'
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=2, help="The most tokens of a prompt and its reply.  [default: the model's, or the cache's]"
        ),
    ] = None,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens in each replica's cache.  [default: by the memory]")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, max=1024, help="Texts that a replica runs at once.")] = 32,
    chunk: Annotated[
        int | None,
        typer.Option(
            min=16, max=4096, help="Tokens of prompts between two of a reply.  [default: 0.1 s worth]"
        ),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Texts that may wait beyond the batches.")] = 2048,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="Of a request.")] = "16MiB",
    replica_timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="A replica whose step takes longer is ended.")
    ] = 600,
) -> None:
    """Serve a model through OpenAI's API, until SIGTERM or Ctrl-C.

    \b
    Examples:
      potluck serve --model tuned
      potluck serve --model llama.gguf --replicas vulkan:0,cuda:0 --port 8080
      POTLUCK_API_KEY=secret potluck serve --model tuned --host 0.0.0.0
    """
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise Error(f"Serving needs {', '.join(missing)}. Run: pip install 'potluck[serve]'")
    from potluck.server.guards import Access, is_loopback

    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ValueError("--api-key must be ASCII letters, digits and signs, with no spaces.")
    if api_key and no_api_key:
        raise ValueError("Give --api-key (or POTLUCK_API_KEY), or --no-api-key, but not both.")
    if not (is_loopback(host) or api_key or no_api_key):
        raise ValueError(
            f"--host {host} lets other machines in. Give --api-key, or --no-api-key to serve all of them."
        )
    access = Access(api_key, list(map(_origin, allow_origin or ())), is_loopback(host), parse_size(max_body))
    with waiting_for("loading PyTorch"):
        from potluck.inference.pretrained import Setup
        from potluck.inference.serving.messages import Sizes
        from potluck.server import listening

    listening.serve(
        Setup(model, devices, replicas, shares, memory, dtype, quantize, base),
        Sizes(max_batch, context, cache_tokens, chunk),
        name or model,
        (host, port),
        access,
        max_queue,
        replica_timeout,
        lambda line: print(printable(line), file=sys.stderr, flush=True),
    )


def _origin(given: str) -> str:
    """As a browser sends it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError(
            f"--allow-origin takes a scheme and a host, such as http://localhost:3000, not {given}."
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
