"""Read once a file that cannot be split, and write it as blocks that other tasks can map."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from mapmill.formats.csv_reader import csv_chunks
from mapmill.formats.json_pieces import json_pieces
from mapmill.formats.records import ReadContext
from mapmill.formats.text import SplitText, count_lines
from mapmill.spec.blob import Blob
from mapmill.spec.formats import ARCHIVE_FORMATS, TEXT_FORMATS
from mapmill.spec.tasks import Block, Split
from mapmill.spec.units import KB, MB
from mapmill.storage.attempt_files import AttemptFile, AttemptFiles
from mapmill.storage.base import read_chunks

# Not the worker's own batch size, which would make block boundaries depend on its memory.
_CHUNK_BYTES = 256 * KB
# What a member counts for in a block, apart from its content.
_MEMBER_BYTES = KB
# Below this, what a task costs to start outweighs the wait that a smaller block saves.
_SMALLEST_LAST_BLOCK = 2 * MB

# Bytes that must stay in one block, and how to read a block that begins with them.
Chunk = tuple[Split, Iterable[bytes]]


def _text_chunks(reading: ReadContext, split: Split) -> Iterator[Chunk]:
    plain = replace(split, compression=None)
    if split.format in ("csv", "tsv"):
        for header, index, chunk in csv_chunks(reading, split):
            header = replace(header, checked=chunk.is_row_per_line)
            yield replace(plain, first_line=index + 1, header=header), [chunk.data]
        return
    if split.format == "json":
        for piece in json_pieces(reading, split)[1]:
            yield replace(plain, first_line=piece.line + 1), piece.marked()
        return
    text = SplitText(reading, split)
    for run in text.runs():
        parts = [run] if isinstance(run, bytes) else run
        yield replace(plain, first_line=text.lines_read + 1), parts
        text.lines_read += count_lines(run) if isinstance(run, bytes) else 1


def _archive_chunks(reading: ReadContext, split: Split, block_bytes: int) -> Iterator[Chunk]:
    from mapmill.formats.members import stored_members

    for inner, member in stored_members(reading, split):
        if member.format in TEXT_FORMATS and member.end > block_bytes:
            yield from _text_chunks(inner, member)
        else:
            yield member, read_chunks(inner.store, member.blob, 0, member.end, _CHUNK_BYTES)


def _fill(file: AttemptFile, chunks: Iterable[Chunk], block_bytes: int) -> list[Split]:
    """Write chunks until the block is full, and return a split for each file in it."""
    splits: list[Split] = []
    start = 0
    for split, parts in chunks:
        if splits and splits[-1].source == split.source:
            checked = split.header and split.header.checked
            split = splits.pop()
            if split.header and not checked:
                split = replace(split, header=replace(split.header, checked=False))
        else:
            start = file.size
        file.writelines(parts)
        size = file.size - start
        splits.append(replace(split, blob=Blob(split.source, size), end=size))
        if file.size + (len(splits) - 1) * _MEMBER_BYTES >= block_bytes:
            break
    return splits


def _next_block_bytes(split: Split, written_bytes: int, block_bytes: int) -> int:
    """Blocks shrink through a file's last quarter, so that workers finish at about the same time.

    Where a compressed file or an archive will end is not known.
    """
    if split.compression or split.format in ARCHIVE_FORMATS or written_bytes > split.blob.size:
        return block_bytes
    left_bytes = split.blob.size - written_bytes
    shrunk_bytes = 4 * block_bytes * left_bytes // max(split.blob.size, 1)
    return min(block_bytes, max(shrunk_bytes, block_bytes // 8, _SMALLEST_LAST_BLOCK))


def rechunk(
    reading: ReadContext, split: Split, block_bytes: int, attempt_files: AttemptFiles
) -> Iterator[Block]:
    """Every attempt splits at the same places, so a retry can carry on from an earlier one."""
    read_bytes = reported_bytes = written_bytes = 0

    def advance(done_bytes: int) -> None:
        nonlocal read_bytes
        read_bytes = max(done_bytes, read_bytes)

    batch_bytes = min(_CHUNK_BYTES, block_bytes)
    reading = dataclasses.replace(reading, batch_bytes=batch_bytes, advance=advance)
    is_archive = split.format in ARCHIVE_FORMATS
    chunks = (
        _archive_chunks(reading, split, block_bytes) if is_archive else _text_chunks(reading, split)
    )
    # A file with no records gives one empty block, and so a task, as it would if read directly.
    empty: Chunk = replace(split, format="lines", compression=None, first_line=1), []
    for number, chunk in enumerate(chain([next(chunks, empty)], chunks)):
        file = attempt_files.create("block")
        wanted_bytes = _next_block_bytes(split, written_bytes, block_bytes)
        splits = _fill(file, chain([chunk], chunks), wanted_bytes)
        written_bytes += file.size
        if is_archive:
            from mapmill.formats.members import block_trailer

            file.write(block_trailer(splits))
        share = (read_bytes - reported_bytes) / split.blob.size
        yield Block(number, file.commit(), splits[0].first_line or 1, share, splits[0].header)
        reported_bytes = read_bytes
