"""Dates, times, durations, decimals and UUIDs as columns that decode to exactly those values.

A column holds no `fold`. Its aware datetimes are all in `datetime.UTC` or all in one `ZoneInfo`,
and none is a local time that a change of clocks repeats or skips.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import repeat
from operator import attrgetter, is_
from typing import Any
from uuid import UUID, SafeUUID

import msgspec
import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, objects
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


def _have_zone(zone: object, items: Sequence[Any]) -> bool:
    return all(map(is_, map(attrgetter("tzinfo"), items), repeat(zone)))


def _are_in(zone: object, items: Sequence[Any]) -> bool:
    return _have_zone(zone, items) and not any(map(attrgetter("fold"), items))


def is_named_zone(zone: object) -> bool:
    return "zoneinfo" in sys.modules and type(zone) is sys.modules["zoneinfo"].ZoneInfo


def depends_on_fold(moment: datetime) -> bool:
    """Whether a change of clocks repeats or skips this local time."""
    return moment.utcoffset() != moment.replace(fold=1 - moment.fold).utcoffset()


def near_clock_change(instants: Column) -> Numbers:
    """Which rows may be within a day of a change of their zone's offset, or of Python's limits.

    No zone has changed its offset by more than a day, or twice in one day.
    """
    day_us, limits = _DAY_S * _SECOND_US, (objects.FIRST_DAY + 2, objects.END_DAY - 4)
    days, codes = np.unique(objects.numbers_of(instants) // day_us, return_inverse=True)
    inside = days.clip(*limits)
    midnights, around = np.unique(inside[:, None] + np.arange(-1, 3), return_inverse=True)
    moments = objects.to_objects(arrays.from_numpy(midnights * day_us).view(instants.type))
    offsets = np.array([each.utcoffset().total_seconds() for each in moments])
    changes = np.diff(offsets[around.reshape(-1, 4)]).any(axis=1)
    near: Numbers = (changes | (days != inside))[codes]
    return near


def in_named_zone(items: Sequence[datetime]) -> tuple[Column, Numbers] | None:
    """If all are in one `ZoneInfo`: their instants, and which rows those would not give back."""
    zone: Any = items[0].tzinfo
    # Arrow's "UTC" is decoded as `datetime.UTC`, and another name as the zone in the cache.
    if not (is_named_zone(zone) and zone.key not in (None, "UTC") and _have_zone(zone, items)):
        return None
    try:
        if type(zone)(zone.key) is not zone:
            return None
    except (KeyError, ValueError):  # It is from a file, under a name of the user's.
        return None
    micros = _numbers(items, "microsecond")
    floats = np.fromiter(map(datetime.timestamp, items), float, len(items))
    ticks = np.rint(floats - micros / _SECOND_US).astype(np.int64) * _SECOND_US + micros
    instants = arrays.from_numpy(ticks).view(pa.timestamp("us", zone.key))
    inexact = _numbers(items, "fold") > 0
    for row in np.flatnonzero(near_clock_change(instants) & ~inexact).tolist():
        inexact[row] = items[row].year in (MINYEAR, MAXYEAR) or depends_on_fold(items[row])
    return instants, inexact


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
