"""Readers of Parquet and of Mapmill's own pairs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from mapmill.columns import values
from mapmill.columns.blocks import BlockReader
from mapmill.columns.pairs import Pairs
from mapmill.formats.records import Reading, Records
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place, show
from mapmill.spec.tasks import Split
from mapmill.spec.units import MB
from mapmill.storage.base import BlobFile

_MAX_ROWS = 4096
_MAX_TABLE_ROWS = 65_536


def _row_place(source: str, first: int, items: Any, row: int) -> Place:
    item = items[row] if isinstance(items, list) else items.slice(row, 1).to_pylist()[0]
    return Place(show(item), source, first + row + 1)


def read_parquet(reading: Reading, split: Split) -> Iterator[Records]:
    if not split.blob.size:
        return
    try:
        yield from _row_groups(reading, split)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        message = f"{split.source} cannot be read as Parquet: {error}"
        raise TaskError(Failure(message, final=True)) from None


def _row_groups(reading: Reading, split: Split) -> Iterator[Records]:
    """Rows are taken as spread evenly over the file; a split owns the groups that begin in it."""
    import pyarrow.parquet as pq

    if split.compression:
        raise ValueError(f"unpack the {split.compression} around it first")
    stored = BlobFile(reading.store, split.blob)
    metadata, done = pq.read_metadata(stored), 0
    # Each column has a buffer of its own.
    buffer_bytes = min(
        reading.store.request_bytes(split.blob), 16 * MB // (metadata.num_columns or 1)
    )
    file = pq.ParquetFile(
        stored, metadata=metadata, buffer_size=max(buffer_bytes, MB // 16), pre_buffer=False
    )
    if len(set(file.schema_arrow.names)) < len(file.schema_arrow):
        raise ValueError("two of its columns have the same name")
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        first, done = done, done + group.num_rows
        if (
            not group.num_rows
            or not split.start <= first * split.blob.size // metadata.num_rows < split.end
        ):
            continue
        for batch in _batches(file, number, reading):
            items = batch if reading.wants_table else batch.to_pylist()
            yield Records(split.source, items, partial(_row_place, split.source, first, items))
            first += len(batch)
            reading.advance(first * split.blob.size // metadata.num_rows - split.start)


def _batches(file: Any, group: int, reading: Reading) -> Iterator[pa.RecordBatch]:
    """Encoding hides how large rows are, so each batch is sized by the one before."""
    most_rows = _MAX_TABLE_ROWS if reading.wants_table else _MAX_ROWS
    for batch in file.iter_batches(1, [group], use_threads=False):
        fitting = len(batch) * reading.batch_bytes // max(_decoded_bytes(batch), 1)
        file.reader.set_batch_size(max(min(fitting, 8 * len(batch), most_rows), 1))
        yield batch


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    columns = (
        each.dictionary_decode() if pa.types.is_dictionary(each.type) else each
        for each in batch.columns
    )
    return sum(column.nbytes for column in columns)


def read_pairs(reading: Reading, split: Split) -> Iterator[Pairs]:
    if not split.blob.size:
        return
    file = BlockReader(reading.store, split.blob)
    entries = file.index[(file.index["offset"] >= split.start) & (file.index["offset"] < split.end)]
    for offset, block in zip(entries["offset"].tolist(), file.read(entries), strict=True):
        reading.advance(offset - split.start)
        yield from Pairs(*block).cut(reading.batch_bytes)


def read_given(reading: Reading, split: Split) -> Iterator[Records]:
    """Records that were handed over in memory, and stored as the values of pairs."""
    first = 0
    for pairs in read_pairs(reading, split):
        items = values.decode(pairs.values)
        yield Records(split.source, items, partial(_row_place, split.source, first, items))
        first += len(items)
