"""Read once a file that cannot be split, and write it as blocks that other tasks can map."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from mapmill.formats.csv_rows import csv_pieces
from mapmill.formats.records import Reading
from mapmill.formats.text import Text, count_lines
from mapmill.spec.tasks import Block, CsvHeader, Split
from mapmill.spec.units import KB
from mapmill.storage.outbox import Outbox

# Not the worker's own batch size, which would make the cuts depend on its memory.
_CHUNK_BYTES = 256 * KB


def _pieces(reading: Reading, split: Split) -> Iterator[tuple[CsvHeader | None, int, bytes]]:
    if split.format in ("csv", "tsv"):
        for header, index, piece in csv_pieces(reading, split):
            yield header, index, piece.data
        return
    text = Text(reading, split)
    for chunk in text.chunks():
        yield None, text.seen, chunk
        text.seen += count_lines(chunk)


def cut(reading: Reading, split: Split, block_bytes: int, outbox: Outbox) -> Iterator[Block]:
    """Every attempt cuts at the same places, so a retry can carry on from an earlier one."""
    read_bytes = shared_bytes = number = 0

    def advance(done_bytes: int) -> None:
        nonlocal read_bytes
        read_bytes = done_bytes

    batch_bytes = min(_CHUNK_BYTES, block_bytes)
    pieces = _pieces(replace(reading, batch_bytes=batch_bytes, advance=advance), split)
    # A file with no records gives one empty block, and so a task, as it would uncut.
    for header, index, data in chain([next(pieces, (None, 0, b""))], pieces):
        file = outbox.create("block")
        file.write(data)
        while file.size < block_bytes and (piece := next(pieces, None)):
            file.write(piece[2])
        share = (read_bytes - shared_bytes) / split.blob.size
        yield Block(number, file.commit(), index + 1, share, header)
        shared_bytes, number = read_bytes, number + 1
