"""Arrow and Python's `csv` module must read every chunk alike."""

from contextlib import suppress
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support import pairs_of, write

import mapmill as mr
from mapmill.columns import tabular
from mapmill.formats import csv_arrow, csv_reader
from mapmill.formats.records import ReadContext
from mapmill.spec.blob import Blob
from mapmill.spec.errors import TaskError
from mapmill.spec.tasks import CsvHeader, Split
from mapmill.storage.local import LocalStore

PIECES = [
    b",",
    b"\t",
    b'"',
    b"'",
    b"\n",
    b"\r",
    b"\r\n",
    b" ",
    b"\\",
    b"a",
    b"NA",
    b"1",
    b"\xc3\xa9",
]
RARE = [b"\0", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\x0b", b"\xe2\x80\xa8", b"\x1a"]
NOISE = st.lists(st.sampled_from(PIECES * 6 + RARE), max_size=4).map(b"".join)
WORDS = st.sampled_from([b"", b"a", b" ", b"null", b"007", b"a-much-longer-field"])


@st.composite
def files(draw):
    """Mostly well-formed rows, since noise alone would seldom reach Arrow."""
    header = CsvHeader(
        ("x", "", "é")[: draw(st.integers(1, 3))],
        draw(st.sampled_from(",,\t ")),
        draw(st.sampled_from([False] * 9 + [True])),
        1,
        draw(st.sampled_from(['"', '"', '"', "'", ""])),
        draw(st.sampled_from(["", "", "", "\\"])),
        draw(st.sampled_from([False, False, True])),
    )
    quote, width = header.quote.encode(), len(header.names)
    quoted = NOISE.map(lambda text: quote + text.replace(quote, quote * 2) + quote)
    row = st.lists(WORDS | quoted, min_size=width, max_size=width)
    ends = st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"])
    rows = draw(st.lists(st.tuples(row.map(header.separator.encode().join), ends), max_size=6))
    data = b"".join(fields + end for fields, end in rows)
    at = draw(st.integers(0, len(data)))
    return header, draw(st.sampled_from([data, data[:at], data[:at] + draw(NOISE) + data[at:]]))


def everything_read(header, data, smallest_bytes, batch_bytes, errors, wants_table, columns):
    seen = []
    reading = ReadContext(
        LocalStore(),
        "utf-8",
        errors,
        batch_bytes,
        seen.append,
        lambda _: None,
        wants_table=wants_table,
        count_empty_row=lambda: seen.append("empty"),
        columns=columns,
    )
    split = Split("in", Blob(write("in", data), len(data)), "csv", None, 0, len(data), 2, header)
    try:
        with patch.object(csv_arrow, "_SMALLEST_BYTES", smallest_bytes):
            for records in csv_reader.read_csv(reading, split):
                items = records.items
                if wants_table and items:
                    [batch] = tabular.of_records(items) if isinstance(items, list) else [items]
                    assert set(batch.schema.types) == {pa.string()}
                    items = batch.to_pylist()
                for item in items:
                    seen.append([pair for pair in item.items() if pair[0] in (columns or item)])
                # Last, since it runs Python's parser, which may raise what Arrow has missed.
                seen.append([records.place(row) for row in range(len(items))])
    except TaskError as error:
        seen.append(error.failure)
    return seen


TWO = CsvHeader(("x", "y"), ",", False, 1)


@settings(max_examples=60)
@given(
    files(),
    st.sampled_from([5, 20, 1000]),
    st.sampled_from(["strict", "replace", "ignore"]),
    st.booleans(),
    st.sampled_from([None, ("é", "x"), ("absent",)]),
)
@example((TWO, b"\xef\xbb\xbfa,b\n"), 1000, "strict", False, None)
@example((TWO, b"a,b\r\n,\r\n"), 1000, "strict", False, None)
@example((TWO, b'"a"b,c\n'), 1000, "strict", False, None)
@example((TWO, b'a"b,c\nd,e\nf",g\n'), 10, "strict", False, None)
@example((TWO, b"a,\xff\n"), 1000, "strict", False, ("x",))
@example((TWO, b"a,b,c\n"), 1000, "strict", False, ("x",))
@example((replace(TWO, padded=True), b"a, b\n"), 1000, "strict", False, None)
@example((replace(TWO, escape="\\"), b"a\\,b\n"), 1000, "strict", False, None)
@example(
    (CsvHeader(("x", "y"), "\t", False, 1, doubts_quotes=True), b'a\t"b\nc\td"\n'),
    1000,
    "strict",
    False,
    None,
)
def test_both_parsers_give_the_same_records_places_and_failures(
    file, batch_bytes, errors, wants_table, columns
):
    how = batch_bytes, errors, wants_table, columns
    assert everything_read(*file, 0, *how) == everything_read(*file, 1 << 40, *how)


def is_row_per_line(header, data):
    reading = ReadContext(LocalStore(), "utf-8", "strict", 1000, print, lambda _: None)
    split = Split("in", Blob(write("in", data), len(data)), "csv", None, 0, len(data), 2, header)
    with patch.object(csv_arrow, "_SMALLEST_BYTES", 0), suppress(TaskError):
        return all(rows.is_row_per_line for _, _, rows in csv_reader.csv_chunks(reading, split))


@settings(max_examples=60)
@given(files(), st.sampled_from([5, 20, 1000]))
@example((TWO, b"a,b\n\xef\xbb\xbfa,b\n"), 5)
@example((TWO, b'a,b\n"c\nd,e\nf",g\n'), 5)
@example((TWO, b"a,b\r\n,\r\nc,d"), 5)
@example((TWO, b'a,b\r"c",d\r\ne,f,g\nh,i'), 5)
def test_a_checked_block_is_read_like_any_other(file, batch_bytes):
    header, data = file
    checked = replace(header, checked=bool(is_row_per_line(header, data)))
    how = batch_bytes, "strict", False, None
    assert everything_read(checked, data, 0, *how) == everything_read(header, data, 1 << 40, *how)


@pytest.mark.parametrize("split_bytes", [None, 20_000])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_python_parses_no_row_of_a_regular_file(split_bytes, end):
    text = "id,note" + end + "".join(f'{n},"é, ""b""{end}c"{end}' for n in range(3000))
    with (
        patch.object(csv_arrow, "_SMALLEST_BYTES", 0),
        patch.object(csv_reader.CsvChunk, "_parsed", None),
    ):
        found = pairs_of(mr.Step(), write("in.csv", text.encode()), split_bytes=split_bytes)
    assert [row for _, row in found] == [
        {"id": str(n), "note": f'é, "b"{end}c'} for n in range(3000)
    ]
