"""Which values may be keys, and the plain values that stand for them.

A plain key is of exactly one of the types in `_ALLOWED`, or of a class of `columns.nanoseconds`.
"""

import re
import sys
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, foreign, objects, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.nanoseconds import extra_ns, with_ns, without_ns
from mapmill.columns.scalars import depends_on_fold, near_clock_change
from mapmill.keys import times
from mapmill.spec.errors import BadValue

MAX_DEPTH = 16
# A large decimal is normalized as the integer that it spells, and 1E+999999999 would take 400 MB.
# This is Python's own limit for integers as text.
MAX_DECIMAL_DIGITS = 4300
_ALLOWED = "None, bool, int, float, str, bytes, Decimal, date, datetime, time, timedelta, UUID"
_ALWAYS_PLAIN = values.SCALARS | {date, datetime, time, timedelta, UUID}
_KINDS = {type(None): "None", str: "str", bytes: "bytes", tuple: "tuple", UUID: "UUID"}
_ARROW_UNITS = ("s", "ms", "us", "ns")
# Pickles that name neither are not loaded to look for ambiguous times.
_ZONE_MODULES = re.compile(b"zoneinfo|dateutil")


def plain_key(key: Any, depth: int = 0) -> Any:
    """The key in plain types only: subclasses and numpy scalars count as their plain value."""
    if type(key) in _ALWAYS_PLAIN:
        return key
    if isinstance(key, tuple):
        if depth == MAX_DEPTH:
            raise BadValue(f"a key may nest tuples {MAX_DEPTH} deep, and no more")
        return tuple(
            [item if type(item) in _ALWAYS_PLAIN else plain_key(item, depth + 1) for item in key]
        )
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, np.bool_):
        return bool(key)
    if isinstance(key, int | np.integer) and not isinstance(key, np.timedelta64):
        return int(key)
    if isinstance(key, float | np.floating):
        return float(key)
    if isinstance(key, bytes):
        return bytes(key)
    return _plain_library_key(key)


def _plain_library_key(key: Any) -> Any:
    if isinstance(key, Decimal):
        return _plain_decimal(Decimal(key))
    if isinstance(key, times.TYPES):
        return _plain_time(key)
    if isinstance(key, np.datetime64 | np.timedelta64):
        return _plain_numpy_time(key)
    if isinstance(key, UUID):
        return UUID(int=key.int)
    hint = ": use tuple(...)" if isinstance(key, list) else ""
    raise BadValue(f"a key must be {_ALLOWED} or a tuple of these, not {type(key).__name__}{hint}")


def _plain_decimal(key: Decimal) -> Decimal:
    if key.is_snan():
        raise BadValue("a signaling NaN cannot be a key, as in a dict: use Decimal('NaN')")
    if key and key.adjusted() >= MAX_DECIMAL_DIGITS:
        raise BadValue(
            f"a Decimal key must be nearer to zero than 1E+{MAX_DECIMAL_DIGITS}: use str(...)"
        )
    return key


def _plain_time(key: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and key is pandas.NaT:
        return None
    if not isinstance(key, datetime | time | timedelta):
        return date(key.year, key.month, key.day)
    try:
        plain = with_ns(without_ns(key), extra_ns(key))
    except (ValueError, OverflowError) as error:
        raise BadValue(f"Python's datetime module cannot hold this key: {error}") from None
    return _as_instant(plain) if pandas and isinstance(key, pandas.Timestamp) else plain


def _as_instant(key: Any) -> Any:
    """pandas and Arrow tell the two passes of a repeated hour apart. Python does so by offset."""
    if isinstance(key, datetime) and key.tzinfo is not None and depends_on_fold(key):
        return key.replace(tzinfo=timezone(key.utcoffset() or timedelta()), fold=0)
    return key


def _plain_numpy_time(key: np.datetime64 | np.timedelta64) -> Any:
    if np.isnat(key):
        return None
    extra, whole = 0, key
    if np.datetime_data(key.dtype) == ("ns", 1):
        ticks, extra = divmod(int(key.astype(np.int64)), 1000)
        whole = type(key)(ticks, "us")
    # numpy gives a bare number for what Python cannot hold.
    if not isinstance(plain := whole.item(), times.TYPES):
        raise BadValue(f"Python's datetime module cannot hold the key {key!r}")
    return with_ns(plain, extra)


def same_key(left: Any, right: Any) -> bool:
    """Equality of plain keys: as in a dict, except that all NaNs are one key."""
    if type(left) is tuple and type(right) is tuple:
        return len(left) == len(right) and all(map(same_key, left, right))
    if isinstance(left, times.TYPES) and isinstance(right, times.TYPES):
        # `==` can depend on the identity of a zone, which unpickling does not keep.
        return times.normalize_one(left) == times.normalize_one(right)
    return bool(left == right or (left != left and right != right))


def kind_of(key: Any) -> str:
    """The name of a plain key's kind. Keys of different kinds are never equal."""
    return times.kind_of(key) if isinstance(key, times.TYPES) else _KINDS.get(type(key), "number")


def kinds_of(keys: Column) -> set[str]:
    found: set[str] = set()
    for _, member in values.unmix(keys):
        pickled = member.type == values.PICKLES
        sample = values.decode(values.distinct_as_stored(member)[0] if pickled else member[:1])
        by_type = dict(zip(map(type, sample), sample, strict=True))
        zoned = any(issubclass(kind, datetime | time) for kind in by_type)
        found.update(map(kind_of, sample if zoned else by_type.values()))
    return found


def has_ambiguous_time(keys: Column) -> bool:
    """Whether a key holds a local time that a change of clocks repeats or skips."""
    if values.is_mixed(keys):
        return any(has_ambiguous_time(member) for _, member in values.unmix(keys))
    if values.is_tuples(keys):
        return any(map(has_ambiguous_time, values.fields(keys)))
    if keys.type != values.PICKLES or not _ZONE_MODULES.search(arrays.data_of(keys.field(0)).data):
        return False
    return any(map(_is_ambiguous, values.decode(values.distinct_as_stored(keys)[0])))


def _is_ambiguous(key: Any) -> bool:
    if type(key) is tuple:
        return any(map(_is_ambiguous, key))
    return isinstance(key, datetime) and depends_on_fold(key)


def recognise_keys(given: Any) -> Any:
    """As `foreign.recognise`. As keys, numpy's times lose their type, so Arrow can hold them."""
    if type(given) is tuple:
        return tuple(map(recognise_keys, given))
    if type(given) is np.ndarray and given.ndim == 1 and given.dtype.kind in "mM":
        (unit, step), is_span = np.datetime_data(given.dtype), given.dtype.kind == "m"
        ticks = arrays.from_numpy(given.astype(np.int64), valid=~np.isnat(given))
        if step == 1 and unit in _ARROW_UNITS:
            return ticks.view(pa.duration(unit) if is_span else pa.timestamp(unit))
        if (unit, step, is_span) == ("D", 1, False):
            # Days beyond 32 bits are refused one by one, below.
            days = given.astype(np.int64)
            if ((days == days.astype(np.int32)) | np.isnat(given)).all():
                return ticks.cast(pa.int32(), safe=False).view(pa.date32())
    return foreign.recognise(given)


def _typed_times(array: Column) -> Column | None:
    """The column that `values.encode` would make of these times, if it is a typed one."""
    if array.null_count or pa.types.is_interval(array.type):
        return None
    ends = pc.min_max(arrays.from_numpy(objects.numbers_of(array).astype(np.int64)))
    numbers = np.array([ends["min"].as_py(), ends["max"].as_py()], f"i{array.type.byte_width}")
    # If the least and the greatest fit Python and the column, all do.
    kind = values.encode(objects.to_objects(arrays.from_numpy(numbers).view(array.type))).type
    try:
        column = array.cast(kind) if pa.types.is_temporal(kind) else None
    except pa.ArrowInvalid:  # Some have nanoseconds.
        return None
    # The array may be a view of a numpy array that the mapper goes on to change.
    column = column and arrays.from_numpy(objects.numbers_of(column).copy()).view(kind)
    if column and getattr(kind, "tz", None) not in (None, "UTC"):
        near = near_clock_change(column)
        return values.with_rows_replaced(column, near, lambda rows: _one_by_one(array, rows))
    return column


def _one_by_one(array: Column, rows: Numbers | None = None) -> Column:
    """Convert each distinct key, of all rows or of some, in Python."""
    array = array if rows is None else arrays.take(array, rows)
    coded = array.dictionary_encode(null_encoding="encode")
    keys = [_as_instant(plain_key(key)) for key in objects.to_objects(coded.dictionary)]
    return arrays.take(values.encode(keys), arrays.to_numpy(coded.indices))


def key_column(given: Any, count: int) -> Column:
    """Encode the keys that a batch mapper yielded, as `recognise_keys` gave them."""
    if type(given) is tuple and 0 < len(given) <= values.MAX_TUPLE_ITEMS:
        return values.from_items([key_column(item, count) for item in given])
    if isinstance(given, pa.Array):
        given = objects.without_dictionary(given)
        is_time = pa.types.is_temporal(given.type)
        if is_time and (column := _typed_times(given)) is not None:
            return column
        if is_time or pa.types.is_decimal128(given.type):
            return _one_by_one(given)
    return foreign.to_column(given, count, plain_key)
