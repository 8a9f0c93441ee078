"""Convert ordinary Arrow arrays to Python values, a column at a time.

Unlike Arrow's `to_pylist`, this gives the same values whether or not pandas is installed, keeps
nanoseconds, and gives maps as dicts.
"""

import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.nanoseconds import with_ns
from mapmill.spec.errors import BadValue

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY_S = 86_400
# The years 1 to 9999, in days from 1970.
FIRST_DAY, END_DAY = -719_162, 2_932_897
_BAD_YEAR = "Python has no date outside the years 1 to 9999"
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# Measured: for more names than this, a dict display is no faster.
_MAX_DISPLAY_NAMES = 32
_VIEW_TO_PLAIN = {pa.string_view(): arrays.STR, pa.binary_view(): arrays.BYTES}


class Map(dict[Any, Any]):
    """A dict that was read from a map column, and is written to Parquet as one again.

    Pickles in `pairs` files name this class, so it must stay in this module.
    """

    __slots__ = ()


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_numbered(kind: pa.DataType) -> bool:
    """Whether this is the struct that stands for a tuple."""
    names = kind.names if pa.types.is_struct(kind) else []
    return names == list(map(str, range(len(names) or 1)))


def without_dictionary(array: Column) -> Column:
    if not pa.types.is_dictionary(array.type):
        return array
    entries = array.dictionary
    return entries.cast(_VIEW_TO_PLAIN.get(entries.type, entries.type)).take(array.indices)


def numbers_of(array: Column, dtype: Any = None) -> Numbers:
    """A fixed-width array's storage, by default as signed integers. Nulls give any number."""
    dtype = np.dtype(dtype or f"i{array.type.byte_width}")
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


@cache
def _dict_builder(count: int) -> Callable[..., list[dict[Any, Any]]]:
    """A dict display takes half the time of `dict(zip(...))`. No user text is put into it."""
    names, items = ("".join(f"{letter}{at}," for at in range(count)) for letter in "nv")
    display = ",".join(f"n{at}:v{at}" for at in range(count))
    return eval(f"lambda rows, {names}: [{{{display}}} for {items} in rows]")  # type: ignore[no-any-return]


def dicts_of(names: Sequence[Any], columns: Sequence[list[Any]], count: int) -> list[Any]:
    if len(set(names)) < len(names):
        raise BadValue("two columns or fields have the same name")
    if not names:
        return [{} for _ in range(count)]
    rows = zip(*columns, strict=True)
    if len(names) > _MAX_DISPLAY_NAMES:
        return list(map(dict, map(zip, repeat(names), rows)))
    return _dict_builder(len(names))(rows, *names)


def _zone(name: str) -> datetime.tzinfo:
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo or datetime.UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        raise BadValue(f"this machine does not know the time zone {name}") from None


def _require_within(numbers: Numbers, first: int, end: int, problem: str) -> None:
    if int(numbers.min()) < first or int(numbers.max()) >= end:
        raise BadValue(problem)


def _times(array: Column) -> list[Any]:
    """Timestamps, times of day and durations."""
    kind, ticks, extras = array.type, numbers_of(array).astype(np.int64), None
    unit = kind.unit
    if unit == "ns":
        (ticks, extras), unit = np.divmod(ticks, 1000), "us"
    day, items = _DAY_S * _PER_SECOND[unit], list[Any]()
    if pa.types.is_duration(kind):
        longest = datetime.timedelta.max.days * day
        _require_within(ticks, -longest, longest, "Python has no duration of a billion days")
        items = ticks.view(f"m8[{unit}]").tolist()
    elif pa.types.is_time(kind):
        _require_within(ticks, 0, day, "Python has no time of day outside 00:00 to 23:59")
        items = list(map(datetime.datetime.time, ticks.view(f"M8[{unit}]").tolist()))
    else:
        _require_within(ticks, FIRST_DAY * day, END_DAY * day, _BAD_YEAR)
        items = ticks.view(f"{'m' if kind.tz else 'M'}8[{unit}]").tolist()
        if kind.tz == "UTC":
            items = list(map(_EPOCH.__add__, items))
        elif kind.tz:
            zone = _zone(kind.tz)
            items = list(map(zone.fromutc, map(_EPOCH.replace(tzinfo=zone).__add__, items)))
    return items if extras is None or not extras.any() else [*map(with_ns, items, extras.tolist())]


def _interval(months: int, days: int, nanoseconds: int) -> Any:
    """DuckDB gives one for the difference of two times."""
    if months:
        raise BadValue("Python has no duration in months: convert the interval to days or seconds")
    microseconds, extra = divmod(nanoseconds, 1000)
    return with_ns(datetime.timedelta(days, microseconds=microseconds), extra)


def _lists(array: Column, tuples: bool) -> list[Any]:
    items = to_objects(array.flatten(), tuples)
    ends = arrays.starts_from(numbers_of(array.value_lengths())).tolist()
    return [items[start:end] for start, end in pairwise(ends)]


def _maps(array: Column, tuples: bool) -> list[Any]:
    offsets = numbers_of(array.offsets)
    entries = array.values[int(offsets[0]) : int(offsets[-1])]
    keys, items = (to_objects(field, tuples) for field in entries.flatten())
    pairs = list(zip(keys, items, strict=True))
    rows = [pairs[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
    if pa.types.is_nested(array.type.key_type):  # No dict can have lists or dicts as its keys.
        return rows
    maps = list(map(Map, rows))
    if sum(map(len, maps)) < len(pairs):
        raise BadValue("a map has the same key twice, which a dict cannot hold")
    return maps


def _without_nulls(array: Column, tuples: bool) -> list[Any]:
    kind, types = array.type, pa.types
    items: list[Any]
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        items = numbers_of(array, f"{letter}{kind.byte_width}").tolist()
    elif types.is_timestamp(kind) or types.is_time(kind) or types.is_duration(kind):
        items = _times(array)
    elif types.is_interval(kind):
        items = [_interval(*parts) for parts in array.to_pylist()]
    elif types.is_date32(kind):
        _require_within(days := numbers_of(array), FIRST_DAY, END_DAY, _BAD_YEAR)
        items = days.astype("M8[D]").tolist()
    elif types.is_decimal(kind):
        items = list(map(Decimal, array.cast(pa.string()).to_pylist()))
    elif types.is_struct(kind):
        fields = [to_objects(field, tuples) for field in array.flatten()]
        if tuples and is_numbered(kind):
            return list(zip(*fields, strict=True))
        items = dicts_of(kind.names, fields, len(array))
    elif types.is_map(kind):
        items = _maps(array, tuples)
    else:
        items = _lists(array, tuples) if is_list(kind) else array.to_pylist()
    return items


def _with_nulls(array: Column, tuples: bool) -> list[Any]:
    """The storage of a null row may hold anything, so it is never converted."""
    kind = array.type
    if not (pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind)):
        return list(array.to_pylist())
    valid = arrays.to_numpy(array.is_valid())
    try:
        dense = array.drop_null()
    except pa.ArrowNotImplementedError:  # It holds string views, which Arrow cannot filter.
        edges = np.flatnonzero(np.diff(valid, prepend=False, append=False)).reshape(-1, 2)
        dense = pa.concat_arrays([array[start:end] for start, end in edges.tolist()])
    merged = np.empty(len(array), object)
    merged[valid] = np.fromiter(_without_nulls(dense, tuples), object, len(dense))
    return list(merged.tolist())


def to_objects(array: Column, tuples: bool = False) -> list[Any]:
    """With `tuples`, a struct with the fields "0", "1", ... is a tuple.

    Raises BadValue if Python cannot hold one of the values.
    """
    array = without_dictionary(array)
    if array.null_count == len(array):
        return [None] * len(array)
    try:
        return (_with_nulls if array.null_count else _without_nulls)(array, tuples)
    except UnicodeDecodeError:
        raise BadValue("text is not valid UTF-8") from None
    except OverflowError:
        raise BadValue(_BAD_YEAR) from None


def _columns_of(batch: pa.RecordBatch, tuples: bool) -> list[list[Any]]:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns.append(to_objects(column, tuples))
        except BadValue as error:
            raise BadValue(f"in {name!r}, {error}") from None
    return columns


def to_records(batch: pa.RecordBatch, tuples: bool = False) -> list[dict[str, Any]]:
    return dicts_of(batch.schema.names, _columns_of(batch, tuples), len(batch))


@cache
def _dict_refiller(count: int) -> Callable[..., Iterator[dict[str, Any]]]:
    """No user text is put into it."""
    names = "".join(f"n{at}," for at in range(count))
    targets = "".join(f"record[n{at}]," for at in range(count))
    return eval(f"lambda rows, record, {names}: (record for {targets} in rows)")  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class ReusedRecords:
    """Rows that are iterated as one dict, which is refilled for each. Indexing gives a new dict."""

    names: list[str]
    columns: list[list[Any]]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in zip(self.names, self.columns, strict=True)}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _dict_refiller(len(self.names))(zip(*self.columns, strict=True), {}, *self.names)


def to_reused_records(batch: pa.RecordBatch) -> ReusedRecords | list[dict[str, Any]]:
    """For a consumer that neither changes a record nor holds it once it has asked for the next."""
    names = batch.schema.names
    if not 0 < len(names) == len(set(names)):
        return to_records(batch)
    return ReusedRecords(names, _columns_of(batch, tuples=False))
