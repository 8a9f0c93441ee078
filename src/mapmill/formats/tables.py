"""Pairs as named columns, and the layout that all parts of a CSV or Parquet output share.

A layout is an Arrow schema. Each task surveys its own pairs, and the layouts are merged before any
part is written, so that a column or type which turns up late is in every part.
"""

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.pairs import Pairs
from mapmill.formats.json_text import fields_of
from mapmill.spec.errors import BadValue

Columns = dict[str, Column | list[Any]]
_EMPTY_LAYOUT = pa.schema([("key", pa.null()), ("value", pa.null())])


def _transpose(rows: Sequence[Any]) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(filter(None, rows)))
    for name in names:
        if not isinstance(name, str):
            raise BadValue(f"a column's name must be a str, not {name!r}")
    return {name: [row.get(name) if row else None for row in rows] for name in names}


def _bare_row(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    return value if isinstance(value, dict) else {"value": value}


def columns_of(pairs: Pairs) -> Columns:
    kind = pairs.keys.type
    if kind != arrays.NONE and kind != values.PICKLES and not values.is_mixed(pairs.keys):
        return {"key": pairs.keys, "value": pairs.values}
    rows = [
        _bare_row(value) if key is None else {"key": key, "value": value}
        for key, value in zip(values.decode(pairs.keys), values.decode(pairs.values), strict=True)
    ]
    return dict(_transpose(rows))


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
    fields = _transpose(list(map(_as_record, items)))
    kinds = dict.fromkeys(fields) if kind is None else {field.name: field.type for field in kind}
    if not kinds:
        return pa.array([None if item is None else {} for item in items], pa.struct([]))
    children = [_from_objects(fields.get(name, [None] * len(items)), kinds[name]) for name in kinds]
    return pa.StructArray.from_arrays(children, names=list(kinds), mask=missing)


def _from_objects(items: list[Any], kind: pa.DataType | None) -> Column:
    samples = {type(item): item for item in items if item is not None}
    if not samples:
        return pa.nulls(len(items), kind)
    checked = items if datetime.datetime in samples else samples.values()
    family, *others = sorted({_family(item) for item in checked if item is not None})
    if others:
        raise BadValue(f"one column cannot hold both {family} and {others[0]}")
    if family in ("record", "list"):
        return _nested(items, family, kind)
    array = pa.array(items)
    return array if kind is None else array.cast(kind)


def to_arrow(column: Column | list[Any], kind: pa.DataType | None = None) -> Column:
    """A column as a Parquet reader should see it, in the given type or else its own."""
    try:
        if isinstance(column, list):
            return _from_objects(column, kind)
        if pa.types.is_struct(column.type):
            return _from_objects(values.decode(column), kind)
        narrow = {arrays.STR: pa.string(), arrays.BYTES: pa.binary()}
        return column.cast(narrow.get(column.type, column.type) if kind is None else kind)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise BadValue(str(error)) from None


def layout_of(pairs: Pairs, format: str) -> pa.Schema:
    columns = columns_of(pairs)
    if format == "csv":
        return pa.schema([(name, pa.null()) for name in columns])
    return pa.schema([(name, to_arrow(column).type) for name, column in columns.items()])


def merge_layouts(layouts: Iterable[pa.Schema]) -> pa.Schema:
    if not (found := [layout for layout in layouts if len(layout)]):
        return _EMPTY_LAYOUT
    try:
        merged = pa.unify_schemas(found, promote_options="permissive")
    except pa.ArrowException as error:
        raise BadValue(f"a column's values differ in type: {error}") from None
    for layout in found:
        for field in layout:
            _refuse_text_as_bytes(field.type, merged.field(field.name).type)
    return merged


def _refuse_text_as_bytes(kind: pa.DataType, merged: pa.DataType) -> None:
    if pa.types.is_string(kind) and not pa.types.is_string(merged):
        raise BadValue("one column cannot hold both bytes and str")
    if pa.types.is_struct(kind):
        for field in kind:
            _refuse_text_as_bytes(field.type, merged.field(field.name).type)
    elif pa.types.is_list(kind):
        _refuse_text_as_bytes(kind.value_type, merged.value_type)
