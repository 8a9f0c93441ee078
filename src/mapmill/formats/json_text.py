"""Values as compact JSON. What JSON cannot hold is an error, never a null."""

import dataclasses
import datetime
import decimal
import json
import os
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
import numpy as np

from mapmill.columns.inference import fields_of
from mapmill.spec.errors import BadValue

# Their usual text is exact, so they are written as strings.
TEXTUAL = (datetime.date, datetime.time, decimal.Decimal, uuid.UUID)
_ADVICE: dict[type, str] = {
    set: "sorted(...)",
    frozenset: "sorted(...)",
    bytes: ".decode() or .hex()",
}
# Stands between values that are encoded in one call. It is random, so no data holds it.
_DIVIDER = os.urandom(12).hex()


def as_text(value: Any) -> str:
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind not in "mM":
        return value.tolist()
    if isinstance(value, TEXTUAL):
        return as_text(value)
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    advice = f" (use {_ADVICE[type(value)]})" if type(value) in _ADVICE else ""
    raise TypeError(f"JSON has no {type(value).__name__}{advice}")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
).encode


def _refuse_float(text: str) -> NoReturn:
    raise ValueError(text)


_decode_lines = msgspec.json.Decoder(float_hook=_refuse_float).decode_lines
_encode_lines = msgspec.json.Encoder().encode_lines


def to_json_lines_quickly(items: list[Any]) -> bytes | None:
    """Several times as fast, for values that read back equal and hold no float.

    msgspec would write NaN as null and bytes as base64, and spells floats in its own way.
    """
    try:
        data = _encode_lines(items)
        return data if _decode_lines(data) == items else None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        return None


def to_json(items: Sequence[Any]) -> list[str]:
    """One call for all, since starting the encoder costs more than a small value does."""
    if not items:
        return []
    divided = [_DIVIDER] * (2 * len(items) - 1)
    divided[::2] = items
    try:
        return _encode(divided)[1:-1].split(f',"{_DIVIDER}",')
    except (TypeError, ValueError, RecursionError) as error:
        problem = "JSON has no NaN or infinity" if "Out of range" in str(error) else str(error)
        raise BadValue(problem) from None
