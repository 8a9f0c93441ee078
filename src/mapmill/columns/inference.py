"""Python values as ordinary Arrow arrays, refusing any mixture that Arrow would quietly alter."""

import dataclasses
import datetime
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import SURROGATE

_MAX_SPARSE_COLUMNS = 1000


def fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def require_few_names(names: int, widest_row: int) -> None:
    """Dicts keyed by data would give a column for each key, and take memory in every row."""
    if names > max(_MAX_SPARSE_COLUMNS, 4 * widest_row):
        raise BadValue(
            f"dicts with {names:,} different keys would need as many columns "
            "(yield a list of their items)"
        )


def transpose(rows: Sequence[Any]) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(filter(None, rows)))
    require_few_names(len(names), max(map(len, filter(None, rows)), default=0))
    for name in names:
        if not isinstance(name, str) or SURROGATE.search(name):
            raise BadValue(f"a column's name must be valid text, not {name!r}")
    return {name: [row.get(name) if row else None for row in rows] for name in names}


def _family(item: Any) -> str:
    """Arrow would quietly turn some of these into others: True into 1.0, a str into bytes."""
    if isinstance(item, dict | tuple) or dataclasses.is_dataclass(item):
        return "record"
    if isinstance(item, list | np.ndarray):
        return "list"
    if isinstance(item, bool | np.bool_):
        return "bool"
    if isinstance(item, int | float | np.number):
        return "number"
    if isinstance(item, datetime.datetime):
        return "datetime with a zone" if item.tzinfo else "datetime"
    if isinstance(item, datetime.timedelta):
        return "timedelta"
    return "str" if isinstance(item, str) else type(item).__name__


def _as_record(item: Any) -> Any:
    if isinstance(item, tuple):
        return dict(zip(getattr(item, "_fields", map(str, range(len(item)))), item, strict=True))
    return item if item is None or isinstance(item, dict) else fields_of(item)


def _nested(items: list[Any], family: str, kind: pa.DataType | None) -> Column:
    missing = arrays.from_numpy(np.array([item is None for item in items], bool))
    if family == "list":
        lists = [() if item is None else item for item in items]
        offsets = arrays.from_numpy(arrays.starts_from(np.array(list(map(len, lists)), np.int64)))
        flat = _from_objects(list(chain.from_iterable(lists)), kind and kind.value_type)
        return pa.ListArray.from_arrays(offsets.cast(pa.int32()), flat, mask=missing)
    fields = transpose(list(map(_as_record, items)))
    kinds = dict.fromkeys(fields) if kind is None else {field.name: field.type for field in kind}
    if not kinds:
        return pa.array([None if item is None else {} for item in items], pa.struct([]))
    children = [
        to_arrow(fields.get(name, [None] * len(items)), kinds[name], name) for name in kinds
    ]
    return pa.StructArray.from_arrays(children, names=list(kinds), mask=missing)


def _time_type(family: str, items: list[Any]) -> pa.DataType | None:
    """By itself, Arrow drops nanoseconds and a time's zone, and takes the first zone it sees."""
    if family == "time" and any(item and item.tzinfo for item in items):
        raise BadValue("a time of day cannot have a zone")
    if not family.startswith("datetime") and family != "timedelta":
        return None
    fine = any(getattr(item, "nanosecond", 0) or getattr(item, "nanoseconds", 0) for item in items)
    unit = "ns" if fine else "us"
    return (
        pa.duration(unit)
        if family == "timedelta"
        else pa.timestamp(unit, None if family == "datetime" else "UTC")
    )


def _from_objects(items: list[Any], kind: pa.DataType | None) -> Column:
    samples = {type(item): item for item in items if item is not None}
    if not samples:
        return pa.nulls(len(items), kind)
    checked = (
        items if any(issubclass(each, datetime.datetime) for each in samples) else samples.values()
    )
    family, *others = sorted({_family(item) for item in checked if item is not None})
    if others:
        raise BadValue(f"one column cannot hold both {family} and {others[0]}")
    if family in ("record", "list"):
        return _nested(items, family, kind)
    array = pa.array(items, _time_type(family, items))
    return array if kind is None else array.cast(kind)


def to_arrow(column: Column | list[Any], kind: pa.DataType | None = None, name: str = "") -> Column:
    """In the given type, or else its own. Tuples are structs with the fields "0", "1", ..."""
    try:
        if isinstance(column, list):
            return _from_objects(column, kind)
        if kind is None and values.is_tuples(column):
            return values.from_items([to_arrow(field) for field in values.fields(column)])
        if pa.types.is_struct(column.type):
            return _from_objects(values.decode(column), kind)
        narrow = {arrays.STR: pa.string(), arrays.BYTES: pa.binary()}
        return column.cast(narrow.get(column.type, column.type) if kind is None else kind)
    except (BadValue, pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise BadValue(f"in {name!r}, {error}" if name else str(error)) from None
