"""The `given` format: records that were passed in from Python, in a file of blocks.

A block's tag is the number of its first record. Its columns are the records, and the names and
pickles of the classes from `__main__` that they need, which a worker cannot import.
"""

import pickle
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import BlockReader, BlockWriter
from mapmill.columns.pairs import Pairs
from mapmill.formats.records import ReadContext, Records
from mapmill.spec.errors import BadValue, TaskError, UsageError
from mapmill.spec.failure import Failure, Place, show
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB
from mapmill.storage.attempt_files import AttemptFile

_BLOCK_BYTES = 256 * KB
_SCALAR_BYTES = 16


def _size(frozen: Any) -> int:
    if isinstance(frozen, str | bytes):
        return len(frozen) + _SCALAR_BYTES
    return sum(map(_size, frozen), _SCALAR_BYTES) if type(frozen) is tuple else _SCALAR_BYTES


def _frozen_blocks(source: str, records: Iterable[Any]) -> Iterator[list[Any]]:
    """Each record is frozen at once, since a generator may go on to change it."""
    block, size = [], 0
    for number, record in enumerate(records, 1):
        try:
            block.append(frozen := values.snapshot(record))
        except BadValue as error:
            raise UsageError(f"record {number:,} of {source}: {error}") from None
        if (size := size + _size(frozen)) >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def _script_classes(column: Column) -> Iterator[type]:
    """Those whose names occur in the pickles of a column."""
    if values.holds_pickles(column):
        data = b"".join(filter(None, column.buffers()))
        for name, each in vars(sys.modules["__main__"]).items() if b"__main__" in data else ():
            if isinstance(each, type) and each.__module__ == "__main__" and name.encode() in data:
                yield each


def write_given(file: AttemptFile, source: str, records: Iterable[Any]) -> None:
    from mapmill.spec import pickling

    blocks, first, pickled = BlockWriter(file), 0, cache(pickling.dumps)
    for block in _frozen_blocks(source, records):
        column = values.encode(block)
        classes = [(each.__name__, pickled(each)) for each in _script_classes(column)]
        blocks.write([column, values.encode(classes)], tag=first)
        first += len(block)
    blocks.finish()


def row_place(source: str, first: int, items: list[Any], row: int) -> Place:
    return Place(show(items[row]), source, first + row + 1)


def batches_of_block(
    reading: ReadContext, block: Pairs, number: int, count: int
) -> Iterator[Pairs]:
    """Divide one of a split's `count` blocks."""
    rows = 0
    for batch in block.split(reading.batch_bytes):
        rows += len(batch)
        reading.reach((number + rows / (len(block) or 1)) / count)
        yield batch


def read_given(reading: ReadContext, split: Split) -> Iterator[Records]:
    file, script = BlockReader(reading.store, split.blob), sys.modules["__main__"]
    entries = file.entries_in(split.start, split.end)
    blocks = zip(entries.tolist(), file.read(entries), strict=True)
    for number, ((first, offset, *_), (column, classes)) in enumerate(blocks):
        reading.advance(offset - split.start)
        for name, pickled in values.decode(classes):
            if getattr(getattr(script, name, None), "__module__", None) != "__main__":
                setattr(script, name, pickle.loads(pickled))
        block = Pairs(values.constant(None, len(column)), column)
        for part in batches_of_block(reading, block, number, len(entries)):
            try:
                items = values.decode(part.values)
            except BadValue as error:
                raise TaskError(Failure(f"in {split.source}, {error}", final=True)) from None
            yield Records(split.source, items, partial(row_place, split.source, first, items))
            first += len(items)
