"""Add the columns that a file's partition folders name to its records.

A column that a record has already is kept, since it may have a type and a folder's has none.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import pyarrow as pa

from mapmill.columns import arrays
from mapmill.columns.objects import ReusedRecords
from mapmill.formats.records import Records
from mapmill.spec.hive import Partition


def _column(value: str | None, count: int) -> pa.Array:
    if value is None:
        return pa.nulls(count, pa.string())
    # A folder's name may hold bytes that are not UTF-8.
    text = arrays.from_bytes([value.encode(errors="replace")], arrays.STR).cast(pa.string())
    return pa.repeat(text[0], count)


def _extended(items: Any, partition: Partition) -> Any:
    if isinstance(items, list):
        dicts = [item for item in items if type(item) is dict]
        for name, value in partition:
            deque(map(dict.setdefault, dicts, repeat(name), repeat(value)), 0)
        return items
    for name, value in partition:
        if isinstance(items, ReusedRecords):
            if name not in items.names:
                items = ReusedRecords([*items.names, name], [*items.columns, [value] * len(items)])
        elif name not in items.schema.names:
            items = items.append_column(name, _column(value, len(items)))
    return items


def _whole_row(whole: Callable[[int], Any], partition: Partition, row: int) -> Any:
    return _extended([whole(row)], partition)[0]


def with_partition(
    records: Records, partition: Partition, columns: tuple[str, ...] | None
) -> Records:
    """`columns` are the only ones that the job reads, or None for all."""
    wanted = tuple(each for each in partition if columns is None or each[0] in columns)
    records.items = _extended(records.items, wanted)
    if records.whole:
        records.whole = partial(_whole_row, records.whole, partition)
    return records
