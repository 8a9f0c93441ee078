"""Normalized keys: bytes that compare exactly as the keys do.

Invariant: two keys normalize to equal bytes if and only if they are one key, and the bytes sort in
key order, whatever kind of column each key came in. Grouping, sorting and hashing rely on this.

    None    01
    number  02, the largest float64 not above it in sortable form, then FF and the rest if any
    str     03, UTF-8 with 00 written as 00 FF, 00
    bytes   04, likewise
    tuple   05, each item, 00
    times   06 to 0B, as `times` describes
    UUID    0C, its 16 bytes, 00

FF sorts after anything that can follow a finished item, so no item runs into the next.
"""

import math
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.scalars import UUIDS
from mapmill.keys import times

_NONE, _NUMBER, _STR, _BYTES, _TUPLE, _END = b"\1", b"\2", b"\3", b"\4", b"\5", b"\0"
_UUID = b"\x0c"
# Sorts before the rest of any integer.
_FRACTION = b"\xff\0\0"
_INVERTED = bytes(reversed(range(256)))
_INT64 = range(-(2**63), 2**63)
_SIGN = np.uint64(1 << 63)


def normalize(keys: Column, descending: bool = False) -> Column:
    encoded = _encode(keys)
    if not descending:
        return encoded
    # With a terminator no key is a prefix of another, so flipping the bits reverses the order.
    ended = arrays.join(encoded, _END)
    return arrays.from_offsets(~arrays.data_of(ended), arrays.offsets_of(ended))


def _encode(keys: Column) -> Column:
    kind = keys.type
    if kind in (arrays.STR, arrays.BYTES):
        return _strings(_STR if kind == arrays.STR else _BYTES, keys)
    if kind in (arrays.INT, arrays.BOOL):
        return _integers(arrays.to_numpy(keys).astype(np.int64, copy=False))
    if kind == arrays.FLOAT:
        return _floats(arrays.to_numpy(keys))
    if kind == arrays.NONE or not len(keys):
        return arrays.repeat(_NONE, len(keys))
    if values.is_tuples(keys):
        return arrays.join(_TUPLE, *map(_encode, values.fields(keys)), _END)
    if values.is_mixed(keys):
        rows, members = zip(*values.unmix(keys), strict=True)
        return values.interleave([_encode(member) for member in members], rows)
    return _encode_rarer(keys)


def _encode_rarer(keys: Column) -> Column:
    if pa.types.is_temporal(keys.type):
        return times.normalize_column(keys)
    if keys.type == UUIDS:
        return arrays.join(_UUID, keys.field(0), _END)
    # The others take Python's time, which is spent once for each distinct text or pickle.
    found, codes = values.distinct_as_stored(keys)
    return arrays.take(_objects(values.decode(found)), codes)


def _objects(keys: Sequence[Any]) -> Column:
    """Keys that no typed column holds: huge integers, times in zones, tuples of many lengths."""
    kinds = values.rows_by_kind(keys)
    return values.interleave([_uniform([keys[row] for row in rows]) for rows in kinds], kinds)


def _uniform(keys: Sequence[Any]) -> Column:
    kind = type(keys[0])
    if kind is str:
        return _strings(
            _STR, arrays.from_bytes([key.encode("utf-8", "surrogatepass") for key in keys])
        )
    if kind is tuple:
        items = [_objects(column) for column in zip(*keys, strict=True)]
        return arrays.join(arrays.repeat(_TUPLE, len(keys)), *items, _END)
    if kind is int:
        small = [row for row, key in enumerate(keys) if key in _INT64]
        huge = [row for row, key in enumerate(keys) if key not in _INT64]
        parts = [
            _integers(np.array([keys[row] for row in small], np.int64)),
            _huge_integers([keys[row] for row in huge]),
        ]
        return values.interleave(parts, [small, huge])
    if kind is Decimal:
        return _decimals(keys)
    if kind is UUID:
        return arrays.join(_UUID, arrays.from_bytes([key.bytes for key in keys]), _END)
    if issubclass(kind, times.TYPES):
        return arrays.from_bytes(list(map(times.normalize_one, keys)))
    return _encode(values.encode_uniform(keys, kind))


def _strings(tag: bytes, strings: Column) -> Column:
    if not arrays.data_of(strings).all():
        strings = pc.replace_substring(strings.view(arrays.BYTES), b"\0", b"\0\xff")
    return arrays.join(tag, strings, _END)


def _floats(floats: Numbers) -> Column:
    with np.errstate(invalid="ignore"):
        bits = (floats + 0.0).view(np.uint64)  # The sum turns -0.0 into 0.0.
    bits = np.where(bits >= _SIGN, ~bits, bits | _SIGN)
    bits[np.isnan(floats)] = np.iinfo(np.uint64).max
    rows = np.empty(len(floats), [("tag", "u1"), ("bits", ">u8")])
    rows["tag"], rows["bits"] = _NUMBER[0], bits
    return arrays.from_rows(rows)


def _integers(integers: Numbers) -> Column:
    floats = integers.astype(np.float64)
    if np.abs(floats).max(initial=0) < 2**53:
        return _floats(floats)
    too_high = floats >= 2.0**63
    too_high |= np.where(too_high, 0, floats).astype(np.int64) > integers
    floats = np.where(too_high, np.nextafter(floats, -np.inf), floats)
    rests = integers - floats.astype(np.int64)  # Below 1024, the widest gap between such floats.
    inexact = rests > 0
    rows = np.empty(int(inexact.sum()), [("mark", "u1"), ("rest", ">u2")])
    rows["mark"], rows["rest"] = 0xFF, rests[inexact]
    suffixes = arrays.from_offsets(rows.view(np.uint8), arrays.starts_from(inexact * rows.itemsize))
    return arrays.join(_floats(floats), suffixes)


def _huge_integers(integers: Sequence[int]) -> Column:
    """No int64 shares its float with one of these, so their rests need not be comparable."""
    floats, suffixes = [], []
    for integer in integers:
        below = float(max(min(integer, sys.float_info.max), -sys.float_info.max))
        below = math.nextafter(below, -math.inf) if below > integer else below
        size = (integer.bit_length() + 7) // 8
        # A longer number is larger if it is positive and smaller if it is negative.
        length = (2**31 + (size if integer > 0 else -size)).to_bytes(4)
        floats.append(below)
        rest = b"\xff" + length + (integer % 256**size).to_bytes(size)
        suffixes.append(b"" if below == integer else rest)
    return arrays.join(_floats(np.array(floats, np.float64)), arrays.from_bytes(suffixes))


def _decimals(decimals: Sequence[Decimal]) -> Column:
    """Each is the largest float or integer not above it, and then its digits if it is more."""
    floors: list[int | float] = []
    suffixes = []
    for decimal in decimals:
        floor: int | float = float(decimal)
        if decimal.is_finite() and abs(floor) >= 2**53:
            floor = math.floor(decimal)
        elif decimal.is_finite() and Decimal.from_float(floor) > decimal:
            floor = math.nextafter(floor, -math.inf)
        floors.append(floor)
        is_more = decimal.is_finite() and Decimal.from_float(floor) != decimal
        suffixes.append(_FRACTION + _digits(decimal) if is_more else b"")
    return arrays.join(_objects(floors), arrays.from_bytes(suffixes))


def _digits(decimal: Decimal) -> bytes:
    """Bytes that sort as decimals of one sign do. Unlike arithmetic, this never rounds."""
    digits = f"{decimal.copy_abs():e}".partition("e")[0].rstrip("0.")
    size = (decimal.adjusted() + 2**63).to_bytes(8) + digits.encode() + _END
    return size.translate(_INVERTED) if decimal.is_signed() else size
