"""Dates, times, durations, decimals and UUIDs as columns that decode to exactly those values.

A column holds no `fold`, and no zone but that of datetimes which are all in `datetime.UTC`.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import repeat
from operator import attrgetter, is_
from typing import Any
from uuid import UUID, SafeUUID

import msgspec
import numpy as np
import pyarrow as pa

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers

DECIMALS = pa.struct([("decimal", arrays.STR)])
UUIDS = pa.struct([("uuid", arrays.BYTES)])
# These may hold a `tzinfo` of the user's, which can change.
ZONED = frozenset({datetime, time})
_EPOCH_DAY = date(1970, 1, 1).toordinal()
_DAY_S, _SECOND_US = 86_400, 10**6
# 64 bits of microseconds reach a little further.
_MAX_DAYS = 10**8
_to_json_lines = msgspec.json.Encoder().encode_lines


def _numbers(items: Sequence[Any], name: str) -> Numbers:
    return np.fromiter(map(attrgetter(name), items), np.int64, len(items))


def _are_in(zone: object, items: Sequence[Any]) -> bool:
    same = all(map(is_, map(attrgetter("tzinfo"), items), repeat(zone)))
    return same and not any(map(attrgetter("fold"), items))


def _dates(items: Sequence[date]) -> Column:
    days = np.fromiter(map(date.toordinal, items), np.int32, len(items))
    return arrays.from_numpy(days - _EPOCH_DAY).view(pa.date32())


def _datetimes(items: Sequence[datetime]) -> Column | None:
    """Writing ISO text and parsing it, both in C, takes half the time of reading the fields."""
    zone = items[0].tzinfo and UTC
    if not _are_in(zone, items):
        return None
    texts = arrays.from_lines(_to_json_lines(items).replace(b'"', b""))
    return texts.cast(pa.timestamp("us", zone and "UTC"))


def _times(items: Sequence[time]) -> Column | None:
    if not _are_in(None, items):
        return None
    minutes = _numbers(items, "hour") * 60 + _numbers(items, "minute")
    ticks = (minutes * 60 + _numbers(items, "second")) * _SECOND_US + _numbers(items, "microsecond")
    return arrays.from_numpy(ticks).view(pa.time64("us"))


def _durations(items: Sequence[timedelta]) -> Column | None:
    if np.abs(days := _numbers(items, "days")).max() > _MAX_DAYS:
        return None
    seconds = days * _DAY_S + _numbers(items, "seconds")
    ticks = seconds * _SECOND_US + _numbers(items, "microseconds")
    return arrays.from_numpy(ticks).view(pa.duration("us"))


def _decimals(items: Sequence[Decimal]) -> Column:
    """As text, since Arrow's decimals have one exponent for all rows."""
    return pa.StructArray.from_arrays([arrays.from_strings(list(map(str, items)))], ["decimal"])


def _uuids(items: Sequence[UUID]) -> Column | None:
    if not all(map(is_, map(attrgetter("is_safe"), items), repeat(SafeUUID.unknown))):
        return None
    data = b"".join(map(int.to_bytes, map(attrgetter("int"), items), repeat(16)))
    return pa.StructArray.from_arrays([arrays.from_rows(np.frombuffer(data, "V16"))], ["uuid"])


# Each takes values of exactly its type, and returns None if no column would give them back.
ENCODERS: dict[type, Callable[[Sequence[Any]], Column | None]] = {
    date: _dates,
    datetime: _datetimes,
    time: _times,
    timedelta: _durations,
    Decimal: _decimals,
    UUID: _uuids,
}
