"""A site's identity: a private key that stays at the site, and a self-signed certificate for the roster."""

import os
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from potluck.errors import Error
from potluck.peers.extra import require
from potluck.peers.roster import Site, check_name, split_address

# Sites are told apart by their whole certificate, so all carry this one host name and may change address.
HOST_NAME = "peer.potluck.invalid"


def keygen(name: str, address: str, key: str | os.PathLike[str], *, days: int = 365) -> Site:
    """Write a new private key to the file `key`, and return the site's public roster entry.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     site = keygen("lab-a", "a.example.org:7400", f"{folder}/lab-a.key")
    >>> site.entry().splitlines()[:3]
    ['[[sites]]', 'name = "lab-a"', 'address = "a.example.org:7400"']
    """
    check_name(name)
    split_address(address)
    if not 1 <= days <= 36_500:
        raise ValueError(f"A certificate lasts from 1 to 36,500 days, not {days}.")
    now = datetime.now(UTC)
    # A day's grace lets a site whose clock is behind accept it.
    private, certificate = issue(name, now - timedelta(days=1), now + timedelta(days=days))
    try:
        descriptor = os.open(key, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Error(f"{key} exists, and a key is never overwritten. Move it, or name another file.") from None
    with open(descriptor, "w") as file:
        file.write(private + certificate)
        file.flush()
        os.fsync(descriptor)
    return Site(name, address, certificate)


def issue(name: str, start: datetime, end: datetime) -> tuple[str, str]:
    """A new P-256 key and its certificate, both as PEM."""
    x509, pem = require("cryptography.x509"), require("cryptography.hazmat.primitives.serialization")
    curves = require("cryptography.hazmat.primitives.asymmetric.ec")
    key = curves.generate_private_key(curves.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, require("cryptography.hazmat.primitives.hashes").SHA256())
    )
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    return private.decode(), certificate.public_bytes(pem.Encoding.PEM).decode()


def read_key(path: str | os.PathLike[str], site: Site) -> bytes:
    """The PEM key in `path`, once it is known to be private and to be `site`'s."""
    pem = require("cryptography.hazmat.primitives.serialization")
    try:
        text, mode = Path(path).read_bytes(), os.stat(path).st_mode
    except OSError as error:
        raise Error(
            f'Cannot read the key {path}: {error.strerror}. Give the file that "potluck peers keygen" wrote.'
        ) from None
    try:
        key = pem.load_pem_private_key(text, password=None)
    except (ValueError, TypeError):
        raise Error(
            f'{path} is not a private key. Give the file that "potluck peers keygen" wrote.'
        ) from None
    if key.public_key() != _parsed(site).public_key():
        raise Error(
            f"{path} is not the key of {site.name}'s certificate in the roster. "
            "Check the name and the key, or update the roster."
        )
    if os.name == "posix" and mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise Error(f"Other users can open the key {path}. Run: chmod 600 {path}")
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())


def validity_problem(site: Site) -> str | None:
    """Why `site`'s certificate cannot be used now, if it cannot."""
    certificate, now = _parsed(site), datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return (
            f"{site.name}'s certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
            f'Run "potluck peers keygen" there, and put the new entry in every roster.'
        )
    if now < certificate.not_valid_before_utc:
        return (
            f"{site.name}'s certificate is not valid before {certificate.not_valid_before_utc:%Y-%m-%d}. "
            "Check both sites' clocks."
        )
    return None


def _parsed(site: Site) -> Any:
    try:
        return require("cryptography.x509").load_pem_x509_certificate(site.certificate.encode())
    except ValueError:
        raise Error(f"{site.name}'s certificate in the roster is damaged. Paste its entry again.") from None
