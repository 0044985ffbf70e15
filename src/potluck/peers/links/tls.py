"""The link between sites: gRPC with mutual TLS, on which a site is known by its certificate in the roster."""

import ipaddress
import os
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from potluck.errors import Error
from potluck.peers.extra import require
from potluck.peers.links.interface import Probed
from potluck.peers.links.threaded import Stream, ThreadedLink
from potluck.peers.protocol.wire import CHUNK, PROTOCOL, other_protocol
from potluck.peers.roster import Roster, Site, split_address
from potluck.peers.site.keys import HOST_NAME, read_key, validity_problem

SERVICE = "potluck.Peer"
IDLE = "not training"
_OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK),
    ("grpc.enable_http_proxy", 0),  # Go where the roster says, whatever the environment holds.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # So that a new probe does not inherit an old one's back-off.
    ("grpc.so_reuseport", 0),  # So that a second peer on the same port fails.
    ("grpc.keepalive_permit_without_calls", 0),
    ("grpc.http2.ping_timeout_ms", 2**31 - 1),  # A ping waits behind data on a slow line; we judge silence.
    ("grpc.http2.settings_timeout", 2**31 - 1),
]


class CannotListen(Error):
    """The site's port could not be opened."""


def check_identity(site: Site, key: str | os.PathLike[str]) -> bytes:
    """`site`'s key, if this machine can use the link as that site."""
    require("grpc")
    if problem := validity_problem(site):
        raise Error(problem)
    return read_key(key, site)


class TlsLink(ThreadedLink):
    """Any site in the roster may probe. Only a wanted one may connect, and of two, the earlier one dials."""

    def __init__(
        self, roster: Roster, me: int, key: str | os.PathLike[str], limit: int, timeout: float
    ) -> None:
        self._grpc = require("grpc")
        self._sites = roster.sites
        self._key = check_identity(roster.sites[me], key)
        self._expired = {peer: validity_problem(site) for peer, site in enumerate(roster.sites)}
        self._by_certificate = {site.der: peer for peer, site in enumerate(roster.sites) if peer != me}
        self._protocols: dict[int, int] = {}  # Of sites that probed in another, and may have left since.
        self._channels: set[Any] = set()
        self._server: Any = None
        self._handlers = ThreadPoolExecutor(2 * len(roster.sites) + 2, "potluck-link")
        super().__init__(me, limit, timeout)

    def listen(self, address: str | None = None) -> None:
        """Serve at `address`. By default the roster's, or for a host name, its port on every interface."""
        grpc = self._grpc
        host, port = split_address(address or self._sites[self.me].address)
        if address is None:
            address = self._sites[self.me].address if _is_literal(host) else f"[::]:{port}"
        methods = {
            "Probe": grpc.unary_unary_rpc_method_handler(self._answer_probe),
            "Exchange": grpc.stream_stream_rpc_method_handler(self._answer_exchange),
        }
        server = grpc.server(
            self._handlers, [grpc.method_handlers_generic_handler(SERVICE, methods)], (), _OPTIONS
        )
        credentials = grpc.ssl_server_credentials(
            [(self._key, self._sites[self.me].certificate.encode())],
            root_certificates="".join(site.certificate for site in self._sites).encode(),
            require_client_auth=True,
        )
        try:
            server.add_secure_port(address, credentials)
        except RuntimeError:
            raise CannotListen(
                f"Cannot listen at {address}: the port is in use, or the address is not this machine's. "
                f'If a router forwards the port, give listen="0.0.0.0:{port}" (or --listen).'
            ) from None
        server.start()
        self._server = server

    def probe(self, peer: int) -> Probed:
        if problem := self._expired[peer]:
            return Probed(peer, alive=False, problem=problem)
        if (version := self._protocols.pop(peer, None)) is not None:
            return Probed(peer, alive=False, problem=other_protocol(version))
        try:
            with self.channel(peer) as channel:
                answer = channel.unary_unary(f"/{SERVICE}/Probe")(
                    bytes([PROTOCOL]), timeout=min(self.timeout, 4)
                )
        except self._grpc.RpcError as error:
            untrusted = any(word in (error.details() or "").lower() for word in ("ssl", "tls", "certificate"))
            return Probed(peer, alive=False, problem="wrong certificate" if untrusted else "unreachable")
        except ValueError:  # This link has closed the channel.
            return Probed(peer, alive=False)
        if len(answer) != 3 or answer[0] != PROTOCOL:
            return Probed(peer, alive=False, problem=other_protocol(answer[0] if answer else 0))
        return Probed(
            peer, alive=bool(answer[1]), wants_us=bool(answer[2]), problem="" if answer[1] else IDLE
        )

    def connect(self, peer: int) -> None:
        if peer < self.me:
            return
        stream = self.open_stream(peer)
        try:
            with self.channel(peer) as channel:
                call = channel.stream_stream(f"/{SERVICE}/Exchange")(stream.outgoing())
                stream.abort = call.cancel
                self._read(stream, call)
        except ValueError:
            stream.end()

    def release(self) -> None:
        for channel in list(self._channels):
            channel.close()
        if self._server:
            self._server.stop(0.5).wait()
        self._handlers.shutdown()

    @contextmanager
    def channel(self, peer: int) -> Iterator[Any]:
        """A channel that trusts no certificate but `peer`'s."""
        site = self._sites[peer]
        credentials = self._grpc.ssl_channel_credentials(
            site.certificate.encode(), self._key, self._sites[self.me].certificate.encode()
        )
        options = [
            *_OPTIONS,
            ("grpc.ssl_target_name_override", HOST_NAME),
            ("grpc.dns_enable_srv_queries", 0),
        ]
        with self._grpc.secure_channel(f"dns:///{site.address}", credentials, options) as channel:
            self._channels.add(channel)
            try:
                yield channel
            finally:
                self._channels.discard(channel)

    def _caller(self, context: Any) -> int:
        for pem in context.auth_context().get("x509_pem_cert", ()):
            if (peer := self._by_certificate.get(ssl.PEM_cert_to_DER_cert(pem.decode().strip()))) is not None:
                return peer
        return context.abort(self._grpc.StatusCode.UNAUTHENTICATED, "Your certificate is not in this roster.")

    def _answer_probe(self, request: bytes, context: Any) -> bytes:
        peer = self._caller(context)
        if self.closed.is_set():
            context.abort(self._grpc.StatusCode.UNAVAILABLE, "This peer is leaving.")
        if (version := request[0] if request else 1) != PROTOCOL:  # Protocol 1 asked with no bytes.
            self._protocols[peer] = version
        if peer in self.wanted:  # It is back, and may be waiting for us to dial.
            self.hurry()
        return bytes([PROTOCOL, bool(self.wanted), peer in self.wanted])

    def _answer_exchange(self, chunks: Iterator[bytes], context: Any) -> Iterator[bytes]:
        peer = self._caller(context)
        if peer not in self.wanted:
            context.abort(self._grpc.StatusCode.PERMISSION_DENIED, "You are not a neighbour of this peer.")
        stream = self.open_stream(peer)
        stream.abort = context.cancel
        self.spawn(self._read, stream, chunks)
        return stream.outgoing()

    def _read(self, stream: Stream, chunks: Iterator[bytes]) -> None:
        try:
            while not stream.ended.is_set():
                stream.feed(next(chunks))
        except StopIteration:
            stream.end()
        except self._grpc.RpcError:
            stream.end("the connection broke")


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
