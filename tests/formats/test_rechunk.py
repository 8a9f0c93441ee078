"""The blocks of a rechunked file: their sizes, and what they say about their rows."""

import os
from pathlib import Path

import pytest
from support import write

from mapmill.formats.rechunk import rechunk
from mapmill.formats.records import ReadContext, refuse
from mapmill.spec.blob import Blob
from mapmill.spec.tasks import Split
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFiles
from mapmill.storage.local import LocalStore

HEADER, ROW = b"id,note\n", b'1,"a, b' + b"c" * 55 + b'"\n'


def blocks_of(rows, block_bytes):
    path, store = write("in.csv", HEADER + rows), LocalStore()
    size = os.path.getsize(path)
    reading = ReadContext(store, "utf-8", "strict", MB, refuse, lambda _: None)
    split = Split(path, Blob(path, size), "csv", None, 0, size)
    blocks = list(rechunk(reading, split, block_bytes, AttemptFiles(store, "blocks")))
    assert b"".join(Path("blocks", block.file.name).read_bytes() for block in blocks) == rows
    return blocks


def test_the_last_blocks_are_smaller():
    blocks = blocks_of(ROW * (32 * MB // len(ROW)), 4 * MB)
    sizes = [round(block.file.size / MB) for block in blocks]
    assert sizes[:6] == [4] * 6
    assert sizes[-2] == 2


@pytest.mark.parametrize("odd", [b'2,"a\nb"\n', b"\n", b",\n", b'2,a"b\n', b"2,\xff\n", b"2,\0\n"])
@pytest.mark.parametrize("before", [10, 6000, 14_000])
def test_one_odd_row_anywhere_leaves_its_block_unchecked(odd, before):
    blocks = blocks_of(ROW * before + odd + ROW * (24_000 - before), MB)
    assert [block.header.checked for block in blocks] == [False, True]
