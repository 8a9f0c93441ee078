"""Addresses and tokens as people give them."""

import ipaddress
import os
import re
from contextlib import suppress

from mapmill.spec.errors import UsageError

ID = "[0-9a-f]{12}"
TOKEN_VARIABLE = "MAPMILL_TOKEN"
DEFAULT_SERVER = "127.0.0.1:8470"


def checked_token(token: str, what: str) -> str | None:
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise UsageError(f"{what} may hold only printable ASCII, with no spaces")
    return token or None


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    return checked_token(os.environ.get(variable, ""), variable)


def address(text: str, option: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):(\d{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise UsageError(f"{option} takes HOST:PORT, not {text!r}")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def id_in(text: str, *prefixes: str) -> str | None:
    """The ID of a job or file on a server, if the text is one after any of these prefixes."""
    found = re.fullmatch(f"(?:{'|'.join(prefixes)})({ID})", text)
    return found[1] if found else None


def output_in(text: str, *prefixes: str) -> tuple[str | None, str | None]:
    """The job's ID in `ID` or `ID/NAME` after any of these prefixes, and the output's name."""
    job, _, name = text.partition("/")
    id = id_in(job, *prefixes)
    return id, (name.rstrip("/") or None) if id else None
