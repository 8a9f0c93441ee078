import csv
import datetime
import decimal
import gzip
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, leftovers, pairs_of, run_inline, tree, write

import mapmill as mr
from mapmill.client.output_reader import OutputReader


@dataclass
class Row:
    a: int


def emit(pairs, output, folder=None, **options):
    """Each pair comes from a task of its own, unless a split size is given."""
    path = write("in.txt", "".join(f"{at:03}\n" for at in range(len(pairs))))
    job = mr.Job(mr.Step(lambda _, line: [pairs[int(line)]]), output_folder=folder)
    run_inline(job, path, output, **{"split_bytes": 4, "overwrite": True, **options})
    return Path(output)


TEXT = [
    (("a", "b c"), "a\tb c"),
    ((1, 2.5), "1\t2.5"),
    ((("a", 1), {"k": [None, True, "é"]}), '["a",1]\t{"k":[null,true,"é"]}'),
    (("alone", None), "alone"),
    ((None, "bare\tline"), "bare\tline"),
    ((None, {"a": 1}), '{"a":1}'),
    (("a\tb", "c\td"), '"a\\tb"\tc\td'),
    (("a\nb", "c\rd"), '"a\\nb"\t"c\\rd"'),
    ((None, "a\nb"), '"a\\nb"'),
    ((True, 2**70), f"true\t{2**70}"),
    (("k", np.array([1, 2])), "k\t[1,2]"),
    (("k", np.float32(0.5)), "k\t0.5"),
    (("k", datetime.date(2026, 1, 2)), "k\t2026-01-02"),
    (("k", [decimal.Decimal("1.10"), Row(1)]), 'k\t["1.10",{"a":1}]'),
]


@pytest.mark.parametrize("split_bytes", [4, 1000])
def test_text(split_bytes):
    out = emit([pair for pair, _ in TEXT], "out.txt", split_bytes=split_bytes)
    assert out.read_bytes().decode() == "".join(f"{line}\n" for _, line in TEXT)


def test_mr_out():
    files = tree(emit([("a", 1), ("b", "x y")], "out", output_format="mr-out"))
    assert files.pop("_SUCCESS") and files == {"mr-out-0": b"a 1\n", "mr-out-1": b"b x y\n"}


@given(
    st.lists(
        st.tuples(
            st.none() | st.text() | st.integers(), st.none() | st.text() | st.lists(st.integers())
        )
    ),
    st.sampled_from([4, 999]),
)
def test_json_lines(pairs, split_bytes):
    lines = emit(pairs, "out.jsonl", split_bytes=split_bytes).read_bytes().splitlines()
    assert list(map(json.loads, lines)) == [
        v if k is None else {"key": k, "value": v} for k, v in pairs
    ]


@given(st.lists(st.tuples(st.text(min_size=1), st.text())), st.sampled_from([4, 999]))
def test_csv_holds_any_text_exactly(pairs, split_bytes):
    with emit(pairs, "out.csv", split_bytes=split_bytes).open(newline="", encoding="utf-8") as file:
        assert list(map(tuple, csv.reader(file))) == [("key", "value"), *pairs]
    assert [(row["key"], row["value"]) for _, row in pairs_of(mr.Step(), "out.csv")] == pairs


LATE_COLUMNS = [(None, {"a": 1, "b": None}), (None, {"b": "x", "a": 2.5}), (None, {"c": [1]})]


def test_every_csv_part_has_every_column():
    files = tree(emit(LATE_COLUMNS, "out", output_format="csv"))
    assert [files[f"part-0000{at}.csv"] for at in range(3)] == [
        b"a,b,c\n" + row for row in (b"1,,\n", b"2.5,x,\n", b",,[1]\n")
    ]


@pytest.mark.parametrize("output", ["out", "out.parquet"])
def test_every_parquet_part_has_one_schema(output):
    table = pq.read_table(emit(LATE_COLUMNS, output, output_format="parquet", compression="zstd"))
    assert table.to_pydict() == {
        "a": [1.0, 2.5, None],
        "b": [None, "x", None],
        "c": [None, None, [1]],
    }


def test_parquet_holds_pairs_of_tuples_and_nested_values():
    day = datetime.date(2026, 1, 2)
    pairs = [(("a", 1), {"on": day, "raw": b"\xff"}), (("b", 2), {"x": [math.inf]})]
    assert pq.read_table(emit(pairs, "out.parquet")).to_pylist() == [
        {"key": {"0": "a", "1": 1}, "value": {"on": day, "raw": b"\xff", "x": None}},
        {"key": {"0": "b", "1": 2}, "value": {"on": None, "raw": None, "x": [math.inf]}},
    ]


@pytest.mark.parametrize(
    "output, values",
    [
        *[
            (f"out.{kind}", [1, bad])
            for kind in ("txt", "jsonl", "csv")
            for bad in (math.nan, b"x", {1}, [math.inf], object())
        ],
        *[
            ("out.parquet", bad)
            for bad in (
                [2**70],
                [1, "a"],
                [True, 1.5],
                ["a", b"a"],
                [["a"], [b"a"]],
                [2**53 + 1, 0.5],
                [object()],
            )
        ],
    ],
    ids=lambda value: ascii(value)[:16],
)
@pytest.mark.parametrize("split_bytes", [4, 999])
def test_what_a_format_cannot_hold_is_an_error(output, values, split_bytes):
    with pytest.raises(mr.JobFailed, match="format cannot hold"):
        emit([("k", value) for value in values], output, split_bytes=split_bytes)
    assert not os.path.exists(output) and not leftovers()


def test_compression():
    pairs = [("a", 1), ("b", 2)]
    assert gzip.decompress(emit(pairs, "out.txt.gz").read_bytes()) == b"a\t1\nb\t2\n"
    assert pa.input_stream(emit(pairs, "out.csv.zst")).read() == b"key,value\na,1\nb,2\n"
    assert "part-00001.txt.gz" in tree(emit(pairs, "out", compression="gzip"))


@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_an_output_is_a_valid_input(format, compression):
    rows = [{"a": "1", "b;c": "x\ny"}, {"a": "2", "b;c": ""}]
    emit([(None, row) for row in rows], "out", output_format=format, compression=compression)
    assert [row for _, row in pairs_of(mr.Step(), "out")] == rows


@pytest.mark.parametrize("output", ["out", "out.pairs"])
def test_pairs_are_exact_and_read_only_on_request(output):
    pairs = [((1, b"k"), {2, 3}), (None, Row(1))]
    emit(pairs, output, output_format="pairs")
    assert pairs_of(mr.Step(), output, input_format="pairs", split_bytes=50) == pairs
    with pytest.raises(mr.UsageError, match="--input-format pairs"):
        pairs_of(mr.Step(), output)


def test_a_flipped_byte_in_pairs_is_caught():
    path = emit([("key", "value")], "out.pairs")
    write(path, path.read_bytes().replace(b"value", b"vAlue"))
    with pytest.raises(mr.JobFailed, match="checksum"):
        pairs_of(mr.Step(), "out.pairs", input_format="pairs")


@pytest.mark.parametrize("format", ["text", "csv", "parquet"])
def test_no_pairs_give_a_readable_empty_output(format):
    emit([], "out", output_format=format)
    assert pairs_of(mr.Step(), "out") == []


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 22])
def test_output_folder(buffer_bytes):
    pairs = [("a", 1), ("b", 2), ("a", 3), ("", 4)]
    files = tree(
        emit(
            pairs,
            "out",
            lambda key, _: key and f"k={key}/x",
            split_bytes=999,
            buffer_bytes=buffer_bytes,
        )
    )
    listed = [part["name"] for part in json.loads(files.pop("_SUCCESS"))["parts"]]
    assert files == {
        "k=a/x/part-00000.txt": b"a\t1\na\t3\n",
        "k=b/x/part-00000.txt": b"b\t2\n",
        "part-00000.txt": b"\t4\n",
    }
    assert sorted(listed) == sorted(files)


@pytest.mark.parametrize(
    "name",
    ["../up", "/abs", "/", "a/../../b", "_SUCCESS", ".git", "a\0", "part-00000.txt", "x" * 300, 5],
)
def test_output_folder_cannot_leave_or_hide_in_the_output(name):
    with pytest.raises(mr.JobFailed, match="output_folder"):
        emit([("a", 1)], "deep/out", lambda *_: name)
    assert list(tree(".")) == ["in.txt"]


def test_an_output_of_format_version_1_still_opens():
    assert repr(list(OutputReader.at(str(ROOT / "tests/stored/pairs-v1")).pairs())) == repr(
        [("a", 1), ((1, b"k"), [2.5, None]), (2**70, ("x", True)), (None, {"k": "é"})]
    )


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
def test_a_table_read_back_has_every_row(output):
    emit([(None, {"a": "x", "b": "1"}), (None, {"a": None, "b": ""})], output)
    assert [row for _, row in pairs_of(mr.Step(), output)] == [
        {"a": "x", "b": "1"},
        {"a": "", "b": ""},
    ]


@pytest.mark.parametrize("split_bytes", [4, 999])
def test_parquet_keeps_instants_exactly(split_bytes):
    east = datetime.timezone(datetime.timedelta(hours=2))
    instants = [
        pd.Timestamp(1700000000123456789, tz="UTC"),
        datetime.datetime(2026, 1, 1, tzinfo=east),
    ]
    out = emit([("k", each) for each in instants], "out.parquet", split_bytes=split_bytes)
    assert pq.read_table(out)["value"].to_pylist() == instants
    for lossy in ([decimal.Decimal("0.1"), 0.5], [datetime.time(1, tzinfo=east)], [{"\udce9": 1}]):
        with pytest.raises(mr.JobFailed, match="format cannot hold"):
            emit([("k", each) for each in lossy], "out.parquet", split_bytes=split_bytes)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_dicts_keyed_by_data_are_refused_as_columns(output):
    with pytest.raises(mr.JobFailed, match="different keys"):
        emit([(None, {f"w{at}": 1}) for at in range(1200)], output, split_bytes=99_999)


nested = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=4,
)


@given(st.lists(nested, min_size=1, max_size=3))
def test_json_is_spelt_as_python_spells_it_on_every_path(items):
    written = emit([(None, item) for item in items], "out.jsonl", split_bytes=999).read_bytes()
    expected = (
        json.dumps(item, ensure_ascii=False, separators=(",", ":")) + "\n" for item in items
    )
    assert written.decode() == "".join(expected)
