"""Cut Arrow batches from outside into slices that are small, checked and of plain types.

Plain types have no dictionaries and no string views. Few of Arrow's functions take those, and a
slice of one still holds the data of every row.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

import pyarrow as pa

from mapmill.columns import arrays, objects
from mapmill.columns.arrays import Column

# A dictionary hides how long its rows are, so a first slice is short.
_FIRST_ROWS = 4096
# What Arrow says of a bad value, which makes one bad record, and not of a damaged array.
_BAD_VALUE = re.compile("UTF8|precision|whole number of days|acceptable range")
_VIEW_TO_PLAIN = {pa.string_view(): arrays.STR, pa.binary_view(): arrays.BYTES}


@lru_cache(1024)
def _plain_type(kind: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    def plain(field: pa.Field) -> pa.Field:
        return field.with_type(_plain_type(field.type, keep_dictionaries))

    types = pa.types
    if types.is_dictionary(kind):
        entries = _plain_type(kind.value_type, keep_dictionaries)
        return pa.dictionary(kind.index_type, entries) if keep_dictionaries else entries
    if types.is_struct(kind):
        return pa.struct(map(plain, kind))
    if types.is_map(kind):
        return pa.map_(plain(kind.key_field), plain(kind.item_field), kind.keys_sorted)
    if types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_field), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return (pa.list_ if types.is_list(kind) else pa.large_list)(plain(kind.value_field))
    return _VIEW_TO_PLAIN.get(kind, kind)


def plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, _plain_type(field.type)) for field in schema])


def _plain(column: Column, name: str, trusted: bool) -> Column:
    kind = _plain_type(column.type)
    if trusted and kind == column.type:
        return column
    if pa.types.is_nested(kind):  # A check or a cast would go through the items of every row.
        column = pa.concat_arrays([column])
    try:
        column.validate(full=not trusted)
    except pa.ArrowInvalid as error:
        if not _BAD_VALUE.search(str(error)):
            raise ValueError(f"the column {name!r} is damaged: {error}") from None
    if kind == column.type:
        return column
    # Arrow cannot take rows from views, so they go first. Nor can it cast a dictionary of structs.
    column = column.cast(_plain_type(column.type, keep_dictionaries=True))
    return objects.without_dictionary(column).cast(kind)


class Slicer:
    """Slices the batches of one table. Each slice is sized by the one before."""

    def __init__(self, limit_bytes: int, max_rows: int, trusted: bool) -> None:
        """Unless `trusted`, a damaged array raises ValueError before its offsets are followed."""
        self._limit_bytes, self._max_rows, self._trusted = limit_bytes, max_rows, trusted
        self._rows = 0

    def _fitting(self, rows: int, size: int) -> int:
        return max(min(rows * self._limit_bytes // max(size, 1), self._max_rows), 1)

    def slices(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        batch.validate()
        if len(batch) and not self._rows:
            self._rows = min(self._fitting(len(batch), batch.get_total_buffer_size()), _FIRST_ROWS)
        start, schema = 0, plain_schema(batch.schema)
        while start < len(batch):
            part = batch.slice(start, self._rows)
            start += len(part)
            if part.num_columns:
                columns = zip(part.columns, schema.names, strict=True)
                plain = [_plain(column, name, self._trusted) for column, name in columns]
                part = pa.RecordBatch.from_arrays(plain, schema=schema)
            self._rows = min(self._fitting(len(part), part.nbytes), 8 * self._rows)
            yield from self._halved(part)

    def _halved(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if (half := len(batch) // 2) and batch.nbytes > 2 * self._limit_bytes:
            yield from self._halved(batch.slice(0, half))
            yield from self._halved(batch.slice(half))
        else:
            yield batch
