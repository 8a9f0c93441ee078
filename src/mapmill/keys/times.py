"""Normalized keys for dates, datetimes, times and durations.

Each is its kind's tag, the days (from 1970, for a date) plus 2**31 in four bytes, the nanoseconds
of that day in eight, and 00. An aware value is counted in UTC.

For a local time that a change of clocks repeats or skips, Python ignores `fold` within one zone,
and finds no equal in any other. Such a key has FF, its wall clock and its zone before the 00.
"""

from bisect import bisect_left
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, objects
from mapmill.columns.arrays import Column
from mapmill.columns.nanoseconds import extra_ns, total_ns, without_ns
from mapmill.columns.scalars import depends_on_fold

TYPES = (date, time, timedelta)
_TAGS = {
    "date": 6,
    "naive datetime": 7,
    "aware datetime": 8,
    "naive time": 9,
    "aware time": 10,
    "timedelta": 11,
}
_DAY_NS, _DAY_BIAS = 86_400 * 10**9, 2**31
_TICK_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH_DAY = date(1970, 1, 1).toordinal()
_MICROSECOND = timedelta(microseconds=1)
_ROW = np.dtype([("tag", "u1"), ("days", ">u4"), ("ns", ">u8"), ("end", "u1")])


def kind_of(key: Any) -> str:
    if isinstance(key, datetime | time):
        name = "time" if isinstance(key, time) else "datetime"
        return f"naive {name}" if key.utcoffset() is None else f"aware {name}"
    return "date" if isinstance(key, date) else "timedelta"


def _wall_ns(key: Any) -> int:
    if isinstance(key, timedelta):
        return total_ns(key)
    count = (key.toordinal() - _EPOCH_DAY) * _DAY_NS if isinstance(key, date) else 0
    if isinstance(key, datetime | time):
        seconds = (key.hour * 60 + key.minute) * 60 + key.second
        count += seconds * 10**9 + key.microsecond * 1000 + extra_ns(key)
    return count


def _offset_ns(key: Any) -> int:
    return total_ns(key.utcoffset() or timedelta()) if isinstance(key, datetime | time) else 0


def _packed(nanoseconds: int) -> bytes:
    days, rest = divmod(nanoseconds, _DAY_NS)
    return (days + _DAY_BIAS).to_bytes(4) + rest.to_bytes(8)


def _at_clock_change(key: datetime) -> bytes:
    """Sorts by the wall clock within its zone, as in Python.

    A repeated time is placed at its first instant, and a skipped one at the last before the gap.
    """
    first = without_ns(key).replace(fold=0)
    instant_ns = _wall_ns(key) - _offset_ns(first)
    if (gap_ns := _offset_ns(first.replace(fold=1)) - _offset_ns(first)) > 0:
        back_us = bisect_left(
            range(gap_ns // 1000),
            True,
            key=lambda count: not depends_on_fold(first - count * _MICROSECOND),
        )
        instant_ns += 999 - extra_ns(key) - 1000 * back_us
    zone = key.tzinfo
    # The default repr holds an address, which differs between processes.
    name = type(zone).__name__ if type(zone).__repr__ is object.__repr__ else repr(zone)
    return _packed(instant_ns) + b"\xff" + _packed(_wall_ns(key)) + ascii(name).encode()


def normalize_one(key: Any) -> bytes:
    if isinstance(key, datetime) and key.tzinfo is not None and depends_on_fold(key):
        position = _at_clock_change(key)
    else:
        position = _packed(_wall_ns(key) - _offset_ns(key))
    return bytes([_TAGS[kind_of(key)]]) + position + b"\0"


def normalize_column(keys: Column) -> Column:
    """As `normalize_one` for each row of a typed column, which is not empty."""
    rows, ticks = np.zeros(len(keys), _ROW), objects.numbers_of(keys).astype(np.int64, copy=False)
    tick_ns = _DAY_NS if keys.type == pa.date32() else _TICK_NS[keys.type.unit]
    days, rests = np.divmod(ticks, _DAY_NS // tick_ns)
    rows["tag"] = _TAGS[kind_of(objects.to_objects(keys[:1])[0])]
    rows["days"], rows["ns"] = days + _DAY_BIAS, rests * tick_ns
    return arrays.from_rows(rows)
