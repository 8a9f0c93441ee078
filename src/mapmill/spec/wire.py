"""Messages and journal entries as JSON, checked against their types when they are read.

A server's database stores them, so tags are written out and never change with a class's name.
"""

import json
from typing import Any

import msgspec


def encode(message: object) -> bytes:
    # Python's own JSON carries the lone surrogates that undecodable file names have.
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":")).encode()


def decode(data: bytes | str, kind: Any) -> Any:
    """Raises ValueError unless the data is a message of this kind."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None
