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

# Dictionary encoding hides how large rows are once decoded, so their count is capped too.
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
    buffer_bytes = max(reading.store.request_bytes(split.blob), MB // 4)
    file = pq.ParquetFile(
        BlobFile(reading.store, split.blob), buffer_size=buffer_bytes, pre_buffer=False
    )
    if len(set(file.schema_arrow.names)) < len(file.schema_arrow):
        raise ValueError("two of its columns have the same name")
    metadata, done = file.metadata, 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        first, done = done, done + group.num_rows
        if (
            not group.num_rows
            or not split.start <= first * split.blob.size // metadata.num_rows < split.end
        ):
            continue
        rows = reading.batch_bytes * group.num_rows // max(group.total_byte_size, 1)
        rows = min(max(rows, 1), _MAX_TABLE_ROWS if reading.wants_table else _MAX_ROWS)
        for batch in file.iter_batches(rows, [number], use_threads=False):
            items = batch if reading.wants_table else batch.to_pylist()
            yield Records(split.source, items, partial(_row_place, split.source, first, items))
            first += len(batch)
            reading.advance(first * split.blob.size // metadata.num_rows - split.start)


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
