"""Choose the reader for a split's input format, and read Mapmill's own `pairs` format."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from mapmill.columns.blocks import BlockReader
from mapmill.columns.pairs import Pairs
from mapmill.formats.csv_reader import read_csv
from mapmill.formats.given import batches_of_block, read_given
from mapmill.formats.json_reader import read_json
from mapmill.formats.lines import read_bytes, read_file, read_jsonl, read_lines, read_path
from mapmill.formats.partitions import with_partition
from mapmill.formats.record_range import LimitedStore, RecordRange
from mapmill.formats.records import ReadContext, Records
from mapmill.spec.formats import ARCHIVE_FORMATS, FUNCTION, PATHS
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB

# Under a limit, this is about how much is read beyond it.
_RANGE_BATCH_BYTES = 64 * KB


def read_pairs(reading: ReadContext, split: Split) -> Iterator[Pairs]:
    if not split.blob.size:
        return
    file = BlockReader(reading.store, split.blob)
    entries = file.entries_in(split.start, split.end)
    blocks = zip(entries["offset"].tolist(), file.read(entries), strict=True)
    for number, (offset, block) in enumerate(blocks):
        reading.advance(offset - split.start)
        yield from batches_of_block(reading, Pairs(*block), number, len(entries))


def _read_parquet(reading: ReadContext, split: Split) -> Iterator[Records]:
    """Imported lazily, so that other jobs do not load Arrow's Parquet library."""
    from mapmill.formats.parquet import read_parquet

    return read_parquet(reading, split)


def _read_with_function(reading: ReadContext, split: Split) -> Iterator[Records]:
    assert reading.read_with_function
    return reading.read_with_function(reading, split)


def _read_arrow(reading: ReadContext, split: Split) -> Iterator[Records]:
    from mapmill.formats.arrow import read_arrow

    return read_arrow(reading, split)


_READERS: dict[str, Callable[[ReadContext, Split], Iterator[Records | Pairs]]] = {
    "lines": read_lines,
    "jsonl": read_jsonl,
    "json": read_json,
    "csv": read_csv,
    "tsv": read_csv,
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "files": read_file,
    "bytes": read_bytes,
    "pairs": read_pairs,
    PATHS: read_path,
    FUNCTION: _read_with_function,
    "given": read_given,
}


def _files_in_range(
    reading: ReadContext, split: Split, first: int, end: int
) -> Iterator[tuple[ReadContext, Split]]:
    record_range = RecordRange(first, end, split.open_ended, reading.reach)
    reading = dataclasses.replace(
        reading,
        store=LimitedStore(reading.store, end),
        batch_bytes=min(reading.batch_bytes, _RANGE_BATCH_BYTES),
        record_range=record_range,
        reach=lambda _: None,
    )
    for file in files_of(reading, replace(split, records=None)):
        yield file
        if record_range.is_done:
            return


def files_of(reading: ReadContext, split: Split) -> Iterable[tuple[ReadContext, Split]]:
    """The split itself, or each member of an archive, with the context that reads it.

    If the split has a range of records, each file must be read before the next is asked for.
    """
    if split.records:
        return _files_in_range(reading, split, *split.records)
    if split.format not in ARCHIVE_FORMATS:
        return [(reading, split)]
    from mapmill.formats.members import members_of

    return members_of(reading, split)


def read(reading: ReadContext, split: Split) -> Iterator[Records | Pairs]:
    """Read one of the results of `files_of`, in batches."""
    if reading.record_range:
        return reading.record_range.select(partial(read, split=split), reading)
    batches: Iterator[Any] = _READERS[split.format](reading, split)
    if split.partition:
        return (with_partition(each, split.partition, reading.columns) for each in batches)
    return batches
