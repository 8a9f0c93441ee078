"""The reader of Parquet files: which row groups a split owns, and their rows as records."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa

from mapmill.columns import objects
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.nanoseconds import total_ns, with_ns
from mapmill.formats.arrow_batches import (
    MAX_ROWS,
    MAX_TABLE_ROWS,
    READ_ERRORS,
    Convert,
    checked_text,
    read_table_file,
    readable_row,
    records_of,
    to_items,
)
from mapmill.formats.parquet_groups import Batches, Footer, RowGroup, zip_columns
from mapmill.formats.records import ReadContext, Records
from mapmill.spec.blob import Blob
from mapmill.spec.errors import BadValue, StorageError
from mapmill.spec.failure import show
from mapmill.spec.tasks import Split
from mapmill.storage.base import Store

_MAGIC = b"PAR1"


def read_parquet(reading: ReadContext, split: Split) -> Iterator[Records]:
    return read_table_file(reading, split, "Parquet", (_MAGIC,), _row_groups)


def _row_counts(footer: Footer) -> list[int]:
    """Of each row group. Some writers leave the file's own count of rows at 0."""
    metadata = footer.metadata
    return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]


def _owned_groups(
    counts: list[int], blob: Blob, start: int, end: int
) -> list[tuple[int, int, int]]:
    """The number, first row and count of rows of each group that a split owns.

    Rows are taken as spread evenly over the file; a split owns the groups that begin in it.
    """
    *firsts, total = 0, *accumulate(counts)
    return [
        (number, first, count)
        for number, (first, count) in enumerate(zip(firsts, counts, strict=True))
        if count and start <= first * blob.size // total < end
    ]


def count_rows(store: Store, blob: Blob, splits: Sequence[Split]) -> list[int]:
    """The rows in each split of one file, by its footer alone. All are 0 if that is unreadable."""
    try:
        counts = _row_counts(Footer(store, blob))
    except READ_ERRORS:
        return [0] * len(splits)
    owned = (_owned_groups(counts, blob, split.start, split.end) for split in splits)
    return [sum(max(count, 0) for _, _, count in groups) for groups in owned]


def _row_groups(
    reading: ReadContext, source: str, blob: Blob, start: int, end: int
) -> Iterator[Records]:
    footer = Footer(reading.store, blob)
    # INT96 times have no unit of their own.
    columns = zip(footer.fields, footer.columns, strict=True)
    int96 = {name for name, column in columns if column.physical_type == "INT96"}
    reading.note_types(field for field in footer.schema if field.name not in int96)
    counts = _row_counts(footer)
    owned, total = _owned_groups(counts, blob, start, end), sum(counts)
    owned_rows = sum(count for _, _, count in owned)
    for number, first, count in owned:
        done = first + count
        group = RowGroup(reading, blob, footer, number)
        batches, convert = _batches(reading, footer, group)
        with closing(_WholeRows(reading, footer, group, first)) as rows:
            whole = None if reading.columns is None else rows
            for batch in batches:
                reading.reach((first + len(batch) - owned[0][1]) / owned_rows)
                yield from records_of(reading, source, first, batch, convert, whole)
                first += len(batch)
                reading.advance(first * blob.size // total - start)
        if first != done:
            raise ValueError(f"a row group of {count} rows holds {count - done + first}")


def _batches(reading: ReadContext, footer: Footer, group: RowGroup) -> tuple[Batches, Convert]:
    """The batches of the columns that the job reads, and how to make its records from one."""
    if reading.columns is None:
        return _field_batches(reading, footer, group, set(footer.fields))
    names = [name for name in reading.columns if name in footer.fields]
    # With none of them, one column is still read: the footer's count of rows may be wrong.
    batches, convert = _field_batches(reading, footer, group, set(names or footer.fields[:1]))
    if not names:
        batches = (batch.select([]) for batch in batches)
        return batches, partial(to_items, False)
    return (_in_order(batch, names) for batch in batches), convert


def _in_order(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Any further columns repeat INT96 times, and stay at the end."""
    order = map(batch.schema.names.index, names)
    return batch.select([*order, *range(len(names), batch.num_columns)])


def _field_batches(
    reading: ReadContext, footer: Footer, group: RowGroup, wanted: set[str]
) -> tuple[Batches, Convert]:
    """Read INT96 times in the unit that holds them, or in both if neither alone does."""
    leaves = [leaf for leaf, field in enumerate(footer.fields) if field in wanted]
    rows = MAX_TABLE_ROWS if reading.wants_table else MAX_ROWS
    int96 = [leaf for leaf in leaves if footer.columns[leaf].physical_type == "INT96"]
    needs_ns = overflows_ns = False
    # Spark has only microseconds.
    if int96 and b"org.apache.spark.version" not in (footer.metadata.metadata or {}):
        for micros, nanos in _int96_ticks(group, int96):
            needs_ns |= bool((nanos - micros * 1000).any())
            overflows_ns |= bool((nanos // 1000 != micros).any())
    if not (needs_ns and overflows_ns):
        batches = group.batches(leaves, rows, "ns" if needs_ns else "us")
        return batches, partial(to_items, reading.reuses_record)
    fields = {footer.fields[leaf] for leaf in int96}
    in_ns = [leaf for leaf in leaves if footer.fields[leaf] in fields]
    both = zip_columns([group.batches(leaves, rows, "us"), group.batches(in_ns, rows, "ns")])
    return both, partial(_from_both_units, len(wanted))


def _leaf_ticks(array: Column) -> Iterator[Numbers]:
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaf_ticks(field)
    elif pa.types.is_map(array.type):
        offsets = objects.numbers_of(array.offsets)
        yield from _leaf_ticks(array.values[int(offsets[0]) : int(offsets[-1])])
    elif objects.is_list(array.type):
        yield from _leaf_ticks(array.flatten())
    elif pa.types.is_timestamp(array.type) and array.null_count < len(array):
        yield objects.numbers_of(array.drop_null())


def _int96_ticks(group: RowGroup, leaves: list[int]) -> Iterator[tuple[Numbers, Numbers]]:
    """The same times in microseconds and in nanoseconds, which wrap round at 64 bits."""
    streams = [group.batches(leaves, MAX_TABLE_ROWS, unit) for unit in ("us", "ns")]
    for batch in zip_columns(streams):
        ticks = [found for column in batch.columns for found in _leaf_ticks(column)]
        yield from zip(ticks[: len(ticks) // 2], ticks[len(ticks) // 2 :], strict=True)


def _with_ns_digits(coarse: Any, wrapped: Any) -> Any:
    """A value read in microseconds, with the extra digits from its nanosecond copy."""
    if isinstance(coarse, datetime):
        return coarse if coarse == wrapped else with_ns(coarse, total_ns(wrapped - coarse) % 2**64)
    if isinstance(coarse, dict):
        return type(coarse)(map(_with_ns_digits, coarse.items(), wrapped.items()))
    if isinstance(coarse, list | tuple):
        return type(coarse)(map(_with_ns_digits, coarse, wrapped))
    return coarse


def _from_both_units(width: int, wants_table: bool, batch: pa.RecordBatch) -> Any:
    """The columns after the first `width` repeat those with INT96 times, in nanoseconds."""
    coarse, in_ns = batch.select(range(width)), batch.select(range(width, batch.num_columns))
    records = objects.to_records(coarse)
    for record, ns_record in zip(records, objects.to_records(in_ns), strict=True):
        for name, wrapped in ns_record.items():
            exact = _with_ns_digits(record[name], wrapped)
            if wants_table and show(exact) != show(record[name]):
                raise BadValue(
                    f"in {name!r}, no Arrow column holds both nanoseconds and years outside 1678 "
                    "to 2261; map the records one by one, without @mr.batch"
                )
            record[name] = exact
    return checked_text(coarse) if wants_table else records


class _WholeRows:
    """Reads all columns of a row group when a row must be shown, though the job reads only some.

    Rows are asked for in order, so the row group is read once however many of them are bad.
    """

    def __init__(self, reading: ReadContext, footer: Footer, group: RowGroup, first: int) -> None:
        self._reading, self._footer, self._group, self._first = reading, footer, group, first
        self._is_closed = False
        self._rewind()

    def close(self) -> None:
        self._is_closed = True
        self._rewind()

    def _rewind(self) -> None:
        self._batches: Batches | None = None
        # The rows of the file that the current batch holds.
        self._start = self._end = self._first
        self._is_damaged = False

    def _seek(self, row: int) -> None:
        if self._batches is None or row < self._start:
            self._rewind()
            reading = dataclasses.replace(self._reading, columns=None, wants_table=False)
            self._batches, self._convert = _batches(reading, self._footer, self._group)
        while row >= self._end:
            self._batch = next(self._batches)
            self._start, self._end = self._end, self._end + len(self._batch)

    def _read(self, first: int, batch: pa.RecordBatch, row: int) -> pa.RecordBatch:
        """All of one row of a batch. If another column is damaged, only what the batch has."""
        try:
            if not self._is_damaged:
                self._seek(first + row)
                return self._batch.slice(first + row - self._start, 1)
        except (*READ_ERRORS, StopIteration):
            self._is_damaged = True
        except StorageError:
            # A sized batch may outlast the temporary copy of an archive's member.
            if not self._is_closed:
                raise
        return batch.slice(row, 1)

    def shown(self, first: int, batch: pa.RecordBatch, row: int) -> dict[str, Any]:
        return readable_row(self._read(first, batch, row), 0)

    def record(self, first: int, batch: pa.RecordBatch, row: int) -> Any:
        alone = self._read(first, batch, row)
        with suppress(BadValue):
            if not self._is_damaged:
                return self._convert(False, alone)[0]
        return readable_row(alone, 0)
