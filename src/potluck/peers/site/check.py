"""Tests a roster, a site's key, and the link to each other site."""

import os
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

from potluck.errors import Error
from potluck.peers.links.tls import IDLE, CannotListen, TlsLink
from potluck.peers.roster import Roster, Site, split_address
from potluck.peers.site.keys import read_key, validity_problem

_PATIENCE = 5


@dataclass(frozen=True)
class Finding:
    """`status` is "ok", "unreachable", "wrong certificate", "expired", "wrong key" or "wrong version"."""

    site: str
    address: str
    role: str  # "this site", "neighbour", or "spare": a site that is dialled only to link around a gap.
    status: str
    detail: str


def check_certificates(roster: Roster) -> list[Finding]:
    """What can be told from the roster alone."""
    problems = [(site, validity_problem(site)) for site in roster.sites]
    return [
        Finding(
            site.name, site.address, "site", "expired" if problem else "ok", problem or "valid certificate"
        )
        for site, problem in problems
    ]


def check_links(
    roster: Roster, name: str, key: str | os.PathLike[str], *, wait: float = 0, listen: str | None = None
) -> list[Finding]:
    """Dial every other site for up to `wait` seconds, answering their checks meanwhile."""
    me = roster.index(name)
    own = roster.sites[me]
    try:
        read_key(key, own)
    except Error as error:
        return [Finding(name, own.address, "this site", "wrong key", str(error))]
    if problem := validity_problem(own):
        return [Finding(name, own.address, "this site", "expired", problem)]
    deadline = time.monotonic() + wait

    def examine(peer: int) -> Finding:
        site = roster.sites[peer]
        role = (
            "this site" if peer == me else "neighbour" if peer in roster.topology.neighbours[me] else "spare"
        )
        if peer == me:
            if not refusal or _presented(site)[0] == site.der:
                return Finding(name, site.address, role, "ok", "the key matches, and the port is open")
            return Finding(name, site.address, role, "unreachable", refusal)
        while (verdict := _dial(link, peer, site))[0] == "unreachable" and time.monotonic() < deadline:
            time.sleep(0.5)
        return Finding(site.name, site.address, role, *verdict)

    with closing(TlsLink(roster, me, key, limit=0, timeout=_PATIENCE)) as link:
        refusal = ""
        try:
            link.listen(listen)
        except CannotListen as error:  # No fault, if this site's own peer holds the port.
            refusal = str(error)
        with ThreadPoolExecutor(min(32, len(roster.sites))) as pool:
            findings = list(pool.map(examine, range(len(roster.sites))))
        with suppress(KeyboardInterrupt):  # Sites that are checking too may not have reached us yet.
            time.sleep(min(wait, 3))
    return findings


def _dial(link: TlsLink, peer: int, site: Site) -> tuple[str, str]:
    if problem := validity_problem(site):
        return "expired", problem
    start = time.perf_counter()
    answer = link.probe(peer)
    if answer.alive or answer.problem == IDLE:
        return "ok", f"each side accepts the other, in {1000 * (time.perf_counter() - start):.0f} ms"
    if isinstance(answer.problem, Exception):
        return "wrong version", f"{answer.problem}."
    certificate, failure = _presented(site)
    if certificate is None:
        return "unreachable", f"{failure}. Is {site.name} training or checking, and is its port open?"
    if certificate != site.der:
        return (
            "wrong certificate",
            "it shows a certificate that is not its own in this roster. Compare rosters.",
        )
    if link.probe(peer).problem in ("", IDLE):  # It has just come up.
        return "ok", "each side accepts the other"
    return "wrong certificate", "it refuses this site's certificate. Send it the current roster."


def _presented(site: Site) -> tuple[bytes | None, str]:
    """The certificate shown at `site`'s address, or why there is none. Nothing is trusted or sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(split_address(site.address), _PATIENCE) as raw,
            context.wrap_socket(raw) as tls,
        ):
            return tls.getpeercert(binary_form=True), ""
    except ssl.SSLError:
        return None, "something that is not a potluck peer answers there"
    except OSError as error:
        return None, error.strerror or "no answer"
