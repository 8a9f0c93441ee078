"""Finds the Hive folder of each row for `partition_by`, a column at a time.

A value is refused unless its folder's name means that value to pandas, Polars, DuckDB and Spark.
"""

import datetime
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.inference import without_pandas_nulls
from mapmill.columns.pairs import Pairs
from mapmill.formats.rows import Mismatch, named_columns, row_of
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import SURROGATE, show
from mapmill.spec.hive import NULL_MARKER, partition_folder
from mapmill.spec.table import OutputTable

_NAME_BYTES = 255
# A key on S3 has 1,024 bytes, which the output's own path and the part's name must share.
_PATH_BYTES = 768


class BadPartition(Mismatch):
    """A row has no folder, whatever the output's format."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"partition_by cannot name a folder: {problem}")


def _text_of(name: str, value: Any) -> str | None:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, bool):
        return "true" if value else "false"
    # The base type's own text, since a subclass such as an enum may have another.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, Decimal) and abs(value.adjusted()) < _NAME_BYTES:
        return f"{value:f}"
    if isinstance(value, float | Decimal | UUID | datetime.date | datetime.time):
        return str(value)
    if value is None:
        return None
    raise BadPartition(
        f"{name!r} holds a {type(value).__name__}, not text, a number, a bool, a date or None"
    )


@lru_cache(16384)
def _folder(name: str, text: str | None) -> str:
    if text == "":
        raise BadPartition(
            f"{name!r} is '', and Spark refuses an output with a folder {name}= "
            "(yield `value or None` in its place, or other text)"
        )
    if text == NULL_MARKER:
        raise BadPartition(
            f"{name!r} is {text!r}, which Hive folders cannot tell from None "
            "(yield None, or other text)"
        )
    folder = partition_folder(name, text)
    if SURROGATE.search(folder):
        raise BadPartition(f"{name!r} is {show(text)}, which is not valid text")
    if (size := len(folder.encode())) > _NAME_BYTES:
        raise BadPartition(
            f"{name!r} would need a name of {size:,} bytes, and may have {_NAME_BYTES} "
            "(partition by a shorter value)"
        )
    return folder


def _folders(name: str, column: Column, decode: Callable[[Column], list[Any]]) -> Column:
    def each(some: Column) -> Column:
        items = decode(some)
        texts = (_text_of(name, item) for item in without_pandas_nulls(items, {*map(type, items)}))
        return arrays.from_strings([_folder(name, text) for text in texts])

    if values.is_mixed(column):
        rows, members = zip(*values.unmix(column), strict=True)
        return values.interleave([_folders(name, member, decode) for member in members], rows)
    if column.type == arrays.NONE:
        return values.constant(_folder(name, None), len(column))
    if pa.types.is_struct(column.type):
        return each(column)
    coded = column.dictionary_encode()
    return each(coded.dictionary).take(coded.indices)


def _require_column(name: str, found: Sequence[object]) -> None:
    # A key of None has no column of its own where it may mark a bare record.
    if name not in found and name != "key":
        raise BadPartition(
            f"this row has no column {name!r}, only {show(list(found))} "
            "(give it one, which may be None, or name the columns with output_columns)"
        )


def plainly_has_folder(key: Any, value: Any, table: OutputTable) -> bool:
    """A quick test of one pair. What does not pass it may still pass `partition_folders`."""
    try:
        row = row_of(key, value, table.columns)
        levels = [_folder(name, _text_of(name, row[name])) for name in table.partition_by]
    except (BadValue, KeyError):
        return False
    return len("/".join(levels).encode()) <= _PATH_BYTES


def partition_folders(
    pairs: Pairs, table: OutputTable, null_keys: bool, decode: Callable[[str, Column], list[Any]]
) -> Column:
    """The folder of each pair, such as `day=2026-01-02/status=200`. Raises BadValue.

    `decode` gives the values of the column of a name.
    """
    if not len(pairs):
        return arrays.from_bytes([], arrays.STR)
    columns, levels = named_columns(pairs, table, null_keys), list[Column | bytes]()
    for name in table.partition_by:
        _require_column(name, list(columns))
        column = columns.get(name, pa.nulls(len(pairs)))
        if isinstance(column, list):
            # Here None also stands for a field that only other rows of the batch have.
            if not table.columns and (gaps := [at for at, v in enumerate(column) if v is None]):
                some = pairs.take(np.array(gaps))
                for row in map(row_of, values.decode(some.keys), values.decode(some.values)):
                    _require_column(name, list(row))
            column = values.encode(column)
        levels += (b"/", _folders(name, column, partial(decode, name)))
    folders = arrays.join(*levels[1:]).view(arrays.STR)
    if np.diff(arrays.offsets_of(folders)).max() > _PATH_BYTES:
        raise BadPartition(
            f"the names together would have over {_PATH_BYTES} bytes (partition by shorter values)"
        )
    return folders
