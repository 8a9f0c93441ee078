"""Readers of Mapmill's own pairs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mapmill.columns import values
from mapmill.columns.blocks import BlockReader
from mapmill.columns.pairs import Pairs
from mapmill.formats.records import ReadContext, Records
from mapmill.spec.failure import Place, show
from mapmill.spec.tasks import Split


def _row_place(source: str, first: int, items: list[Any], row: int) -> Place:
    return Place(show(items[row]), source, first + row + 1)


def read_pairs(reading: ReadContext, split: Split) -> Iterator[Pairs]:
    if not split.blob.size:
        return
    file = BlockReader(reading.store, split.blob)
    entries = file.index[(file.index["offset"] >= split.start) & (file.index["offset"] < split.end)]
    for offset, block in zip(entries["offset"].tolist(), file.read(entries), strict=True):
        reading.advance(offset - split.start)
        yield from Pairs(*block).cut(reading.batch_bytes)


def read_given(reading: ReadContext, split: Split) -> Iterator[Records]:
    """Records that were handed over in memory, and stored as the values of pairs."""
    first = 0
    for pairs in read_pairs(reading, split):
        items = values.decode(pairs.values)
        yield Records(split.source, items, partial(_row_place, split.source, first, items))
        first += len(items)
