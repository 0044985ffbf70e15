"""The packages that only the encrypted link needs."""

import os
from importlib import import_module
from typing import Any

from potluck.errors import Error


def require(module: str) -> Any:
    # gRPC would log every refused handshake, in C, over our own account of it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"Links between sites need grpcio and cryptography ({error}). Run: pip install 'potluck[peers]'"
        ) from None
