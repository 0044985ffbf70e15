"""The roster: one TOML file that names every site, its address and certificate, and the topology."""

import os
import re
import ssl
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.data.files import read_whole
from potluck.errors import Error
from potluck.peers.algorithm.topologies import Topology, topology

VERSION = 1


@dataclass(frozen=True)
class Site:
    __module__ = "potluck"  # See pickles.py.
    name: str
    address: str
    certificate: str  # PEM

    @property
    def der(self) -> bytes:
        return ssl.PEM_cert_to_DER_cert(self.certificate.strip())

    def entry(self) -> str:
        """This site's lines of a roster."""
        return (
            f'[[sites]]\nname = "{self.name}"\naddress = "{self.address}"\n'
            f'certificate = """\n{self.certificate.strip()}\n"""\n'
        )


@dataclass(frozen=True)
class Roster:
    """Sites, numbered by their order in the file."""

    sites: tuple[Site, ...]
    topology: Topology

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"The roster has no site named {name!r}. It has {', '.join(self.names)}.")
        return self.names.index(name)


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 64:
        raise ValueError(f"{name!r} cannot name a site. Use up to 64 letters, digits, dots and dashes.")


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([A-Za-z0-9_.-]+)|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"{address!r} is not an address. Give HOST:PORT, such as a.example.org:7400.")
    return match[1] or match[2], int(match[3])


def read_roster(path: str | os.PathLike[str] | Roster, encoding: str | None = None) -> Roster:
    """The roster in a file, or one that was read already."""
    if isinstance(path, Roster):
        return path
    try:
        return _roster(tomllib.loads(read_whole(Path(path), encoding)))
    except OSError as error:
        raise Error(f"Cannot read the roster {path}: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise Error(f"The roster {path} is not valid: {error}") from None


def _roster(table: dict[str, Any]) -> Roster:
    if table.get("version", VERSION) != VERSION:
        raise ValueError(
            f"It has version {table['version']!r}, and this potluck reads {VERSION}. Upgrade it."
        )
    for key in sorted(table.keys() - {"version", "topology", "seed", "sites"}):
        raise ValueError(f"{key!r} is not a roster key. They are version, topology, seed and [[sites]].")
    entries = table.get("sites")
    if not isinstance(entries, list) or not entries:
        raise ValueError(
            'It has no [[sites]]. Add the entry that "potluck peers keygen" prints at each site.'
        )
    sites = tuple(_site(entry, place) for place, entry in enumerate(entries, 1))
    for what, attribute in (("name", "name"), ("address", "address"), ("certificate", "der")):
        values = [getattr(site, attribute) for site in sites]
        for site, value in zip(sites, values, strict=True):
            if values.count(value) > 1:
                raise ValueError(f"{site.name} has the same {what} as another site. Each needs its own.")
    kind = table.get("topology", "ring")
    if isinstance(kind, list) and all(isinstance(row, list) for row in kind):
        numbered = Roster(sites, topology("ring", len(sites)))
        kind = [[numbered.index(end) if isinstance(end, str) else end for end in row] for row in kind]
    if type(table.get("seed", 0)) is not int:
        raise ValueError("seed must be a whole number.")
    return Roster(sites, topology(kind, len(sites), seed=table.get("seed", 0)))


def _site(entry: Any, place: int) -> Site:
    keys = ("name", "address", "certificate")
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in keys):
        raise ValueError(f"Site {place} needs a name, an address and a certificate, each in quotes.")
    for key in sorted(entry.keys() - set(keys)):
        raise ValueError(f"Site {place} has the key {key!r}. Put the roster's own keys above the first site.")
    if "PRIVATE KEY" in entry["certificate"]:
        raise ValueError(f"Site {place} holds a private key. Make a new key, and share only its entry.")
    lines = [line.strip() for line in entry["certificate"].strip().splitlines()]
    site = Site(entry["name"], entry["address"], "\n".join(lines) + "\n")
    check_name(site.name)
    split_address(site.address)
    try:
        _ = site.der
    except ValueError:
        raise ValueError(f"{site.name}'s certificate is not PEM text. Paste its entry again.") from None
    return site
