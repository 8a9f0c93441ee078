"""Pairs as named columns, and the layout that all parts of a CSV or Parquet output share.

A layout is an Arrow schema. Each task surveys its own pairs, and the layouts are merged before any
part is written, so that a column or type which turns up late is in every part.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.inference import common_type, fields_of, to_arrow, transpose
from mapmill.columns.pairs import Pairs

Columns = dict[str, Column | list[Any]]
_EMPTY_LAYOUT = pa.schema([("key", pa.null()), ("value", pa.null())])


def bare_row(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    return value if isinstance(value, dict) else {"value": value}


def columns_of(pairs: Pairs, null_keys: bool = False) -> Columns:
    """With `null_keys`, None is a key like any other, and does not mark a bare record."""
    kind = pairs.keys.type
    if null_keys or not (kind in (arrays.NONE, values.PICKLES) or values.is_mixed(pairs.keys)):
        return {"key": pairs.keys, "value": pairs.values}
    rows = [
        bare_row(value) if key is None else {"key": key, "value": value}
        for key, value in zip(values.decode(pairs.keys), values.decode(pairs.values), strict=True)
    ]
    return dict(transpose(rows))


def layout_of(columns: Columns, format: str) -> pa.Schema:
    if format != "parquet":
        return pa.schema([(name, pa.null()) for name in columns])
    return pa.schema([(name, to_arrow(column).type) for name, column in columns.items()])


def merge_layouts(layouts: Iterable[pa.Schema]) -> pa.Schema:
    if not (found := [layout for layout in layouts if len(layout)]):
        return _EMPTY_LAYOUT
    merged = pa.schema(common_type([pa.struct(layout) for layout in found]))
    names = merged.names
    if "key" in names and "value" in names[: names.index("key")]:
        return merged.remove(names.index("key")).insert(0, merged.field("key"))
    return merged
