"""Encode values as compact JSON. What JSON cannot hold is an error, never a null."""

import dataclasses
import datetime
import decimal
import json
import os
import uuid
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from operator import iadd
from typing import Any

import msgspec
import numpy as np

from mapmill.columns.inference import fields_of
from mapmill.columns.nanoseconds import total_ns
from mapmill.spec.errors import BadValue

# Their usual text is exact, so they are written as strings.
TEXTUAL = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
_ADVICE: dict[type, str] = {
    set: "sorted(...)",
    frozenset: "sorted(...)",
    bytes: ".decode() or .hex()",
}
# Separates values that are encoded in one call. It is random, so no data holds it.
_DIVIDER = os.urandom(12).hex()


def _iso_duration(span: datetime.timedelta) -> str:
    """In ISO 8601, such as P1DT30.5S. `timedelta` has no `isoformat`."""
    signed_ns = total_ns(span)
    days, rest_ns = divmod(abs(signed_ns), 86_400 * 10**9)
    seconds = f"{rest_ns // 10**9}.{rest_ns % 10**9:09}".rstrip("0").rstrip(".")
    parts = f"{days}D" * bool(days) + f"T{seconds}S" * bool(rest_ns or not days)
    return f"{'-' * (signed_ns < 0)}P{parts}"


def as_text(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        return _iso_duration(value)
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
_encode_lines = msgspec.json.Encoder().encode_lines
_MATCHING_TYPES = {str, int, bool, type(None)}
_CHECKED_DEPTH = 8


def _msgspec_matches(items: list[Any], depth: int = 0) -> bool:
    """Whether msgspec writes these as Python does. It would write NaN as null, bytes as base64,
    a set as a list, and very large and small floats with other exponents."""
    kinds = set(map(type, items))
    some: list[Any]
    for kind in kinds - _MATCHING_TYPES:
        some = items if len(kinds) == 1 else [item for item in items if type(item) is kind]
        if kind is float:
            sizes = np.abs(np.array(some))
            if not (((sizes >= 1e-4) & (sizes < 1e16)) | (sizes == 0)).all():
                return False
            continue
        if kind not in (list, tuple, dict) or depth == _CHECKED_DEPTH:
            return False
        if kind is dict and set(map(type, chain.from_iterable(some))) - {str}:
            return False
        inner: list[Any] = reduce(iadd, map(dict.values, some) if kind is dict else some, [])
        if not _msgspec_matches(inner, depth + 1):
            return False
    return True


def to_json_lines_quickly(items: list[Any]) -> bytes | None:
    """Several times as fast as `to_json`, for the values that allow it."""
    try:
        return _encode_lines(items) if _msgspec_matches(items) else None
    except (ValueError, OverflowError):  # A lone surrogate, or an integer too long to print.
        return None


def to_json(items: Sequence[Any]) -> list[str]:
    """One call for all, since starting the encoder costs more than a small value does."""
    if not items:
        return []
    divided = [_DIVIDER] * (2 * len(items) - 1)
    divided[::2] = items
    try:
        text = _encode(divided)
    except (TypeError, ValueError, RecursionError) as error:
        problem = "JSON has no NaN or infinity" if "Out of range" in str(error) else str(error)
        raise BadValue(problem) from None
    return _escape_surrogates(text)[1:-1].split(f',"{_DIVIDER}",')


def _escape_surrogates(text: str) -> str:
    """UTF-8 has no lone surrogate. Python's escape for one is JSON's too."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def require_json(items: list[Any]) -> None:
    """Raise BadValue unless JSON can hold these, at less cost than writing them."""
    if not _msgspec_matches(items):
        to_json(items)
