"""A long line is read in parts, and gives the record that a short one would."""

import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import pairs_of, run_inline, write
from test_reading_lines import failure, records

import mapmill as mr
from mapmill.formats import text

SMALL = {"buffer_bytes": 48}


@pytest.fixture(autouse=True, scope="module")
def five_bytes_are_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "LONG_LINE_BYTES", 4)
        yield


@given(
    st.lists(st.sampled_from(["\n", "\r", "\r\n", "a", "bcdefghijk", "é€😀é"]), max_size=12),
    st.sampled_from([None, 3, 11]),
    st.booleans(),
    st.booleans(),
)
def test_lines_are_those_that_python_reads(parts, size, is_packed, in_batches):
    content = "".join(parts).encode()
    path = write("in.gz", gzip.compress(content)) if is_packed else write("in", content)
    step = mr.Step(mr.batch(lambda _, batch: [(1, batch["line"])]) if in_batches else None)
    expected = [line.removesuffix("\n") for line in io.StringIO("".join(parts), newline=None)]
    assert [line for _, line in pairs_of(step, path, split_bytes=size, **SMALL)] == expected


@pytest.mark.parametrize("size", [None, 5])
def test_json_csv_and_line_numbers(size):
    options = {"split_bytes": size, **SMALL}
    items = [{"text": "a\nb" * 9}, 1, [2**70, "é" * 20]]
    content = "\r\n".join(map(json.dumps, items)) + "\n" + " " * 20 + "\n"
    assert records(write("in.jsonl", content), **options) == items
    path = write("in.jsonl.gz", gzip.compress(content.encode() + b"{" * 20))
    assert failure(path, **options).place.line == 5
    rows = records(write("in.csv", "a,b\n" + "x" * 30 + ",y\n1,2\n"), **options)
    assert rows == [{"a": "x" * 30, "b": "y"}, {"a": "1", "b": "2"}]


def test_bytes_that_do_not_decode():
    path = write("in", b"a\n" + b"b" * 20 + b"\xff\nc\n")
    batches = mr.Step(mr.batch(lambda _, batch: [(1, batch["line"])]))
    assert failure(path, **SMALL).place.line == failure(path, batches, **SMALL).place.line == 2
    assert records(path, encoding_errors="replace", **SMALL) == ["a", "b" * 20 + "\ufffd", "c"]


def test_a_command_gets_the_line_whole():
    path = write("in", b"a" * 20 + b"\xff\r\nb\n" + b"c" * 20)
    run_inline(mr.Step(mr.command("cat")), path, "out.pairs", **SMALL)
    keys = [key for key, _ in pairs_of(mr.Step(), "out.pairs", input_format="pairs")]
    assert keys == Path(path).read_bytes().split()
