"""Hive folders from `partition_by`, as Mapmill and other programs read them back."""

import datetime
import enum
import json
import os
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from support import job_file, pairs_of, peak_mb, run_inline, tree, write

import mapmill as mr
from mapmill.client.output_reader import OutputReader
from mapmill.client.result_table import InMemory, table_of

TEXTS = ["a/b", "a=b", "50%", "%41", " a b ", "é 日本", "US", "us", "..", "a+b", "x\ny", "*?[:]#"]
PARQUET = {"output_format": "parquet"}


def job_of(rows, by=("k",), **settings):
    step = mr.Step(lambda _, line: [(None, rows[int(line)])])
    return mr.Job(step, partition_by=by, **settings)


def run(rows, by=("k",), **options):
    source = write("in.txt", "".join(f"{at}\n" for at in range(len(rows))))
    return run_inline(job_of(rows, by), source, "out", **PARQUET | options)


def numbered(items):
    return [{"n": at, "k": item} for at, item in enumerate(items)]


def in_order(rows):
    return sorted(rows, key=lambda row: int(row["n"]))


def stored(path="out"):
    return in_order(row for _, row in OutputReader.at(path).pairs())


def folders():
    return {os.path.dirname(name) for name in tree("out")} - {""}


def by_polars():
    return pl.scan_parquet("out", hidden_file_prefix="_").collect().sort("n").to_dicts()


def by_duckdb():
    return duckdb.sql("from 'out/**/*.parquet' order by n").pl().to_dicts()


def test_text_is_read_back_by_everyone():
    run(rows := numbered(TEXTS), split_bytes=10)
    assert in_order(pd.read_parquet("out").to_dict("records")) == rows
    assert by_polars() == by_duckdb() == stored() == rows
    assert in_order(row for _, row in pairs_of(mr.Step(), "out")) == rows
    assert pq.read_schema(next(Path("out").rglob("*.parquet"))).names == ["n"]


def test_none_is_read_back_by_everyone():
    run(rows := numbered(["a", None, "null"]))
    assert by_polars() == by_duckdb() == stored() == rows
    # pandas fails on a null among the categories that it makes by default.
    hive = ds.partitioning(pa.schema([("k", pa.string())]), flavor="hive")
    frame = pd.read_parquet("out", partitioning=hive).sort_values("n")
    assert frame["k"].fillna("none").tolist() == ["a", "none", "null"]


def test_dates_numbers_and_bools_make_nested_folders():
    day = datetime.date(2026, 1, 2)
    rows = [{"n": n, "day": day, "code": 200 + n, "ok": not n} for n in range(2)]
    run(rows, ["day", "code", "ok"])
    assert folders() == {"day=2026-01-02/code=200/ok=true", "day=2026-01-02/code=201/ok=false"}
    assert by_polars() == rows
    assert [(row["day"], row["code"]) for row in by_duckdb()] == [(day, 200), (day, 201)]


def test_a_column_keeps_a_space_in_its_name():
    run(rows := [{"n": 0, "é b": "c"}], ["é b"])
    assert by_polars() == by_duckdb() == stored() == rows


def test_named_outputs_have_their_own_partitions():
    steps = mr.Step(lambda *_: [(None, {"n": 0, "k": "a"})], name="x"), mr.Step(name="y")
    job = mr.Job(*steps, outputs=["x", "y"], partition_by={"x": ["k"]})
    run_inline(job, write("in.txt", "x"), "out", **PARQUET)
    assert folders() == {"x", "x/k=a", "y"}
    assert stored("out/x") == stored("out/y") == [{"n": 0, "k": "a"}]


def test_values_that_are_equal_but_differ_in_type_keep_their_own_text():
    class Level(enum.IntEnum):
        HIGH = 7

    at = datetime.datetime(2026, 1, 2, 3, 4)
    items = [1, True, 1.0, np.int32(2), Level.HIGH, Decimal("1.50"), at]
    run(numbered(items), output_format="pairs")
    texts = ["1", "true", "1.0", "2", "7", "1.50", "2026-01-02%2003%3A04%3A00"]
    assert folders() == {f"k={text}" for text in texts}


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "pairs"])
def test_other_formats_keep_the_column_in_the_files(format):
    rows = [{"n": str(n), "k": k} for n, k in enumerate("aba")]
    run(rows, output_format=format)
    assert folders() == {"k=a", "k=b"} and stored() == rows
    if format != "pairs":
        assert duckdb.sql(f"select k from 'out/**/*.{format}' order by n").fetchall() == [
            *zip("aba")
        ]


def test_named_columns_after_a_shuffle_with_part_size():
    def mapper(source, line):
        yield tuple(line.split()), 1

    step = mr.Step(mapper, reducer=mr.sum, reducers=1)
    job = mr.Job(step, output_columns=("day", "page", "n"), partition_by=["day"])
    source = write("in.txt", "mon b\ntue a\nmon a\nmon b\n")
    run_inline(job, source, "out", part_bytes=1, **PARQUET)
    assert {
        name: pq.ParquetFile(f"out/{name}").read().to_pylist()
        for name in tree("out")
        if "=" in name
    } == {
        "day=mon/part-00000.parquet": [{"page": "a", "n": 1}],
        "day=mon/part-00001.parquet": [{"page": "b", "n": 2}],
        "day=tue/part-00000.parquet": [{"page": "a", "n": 1}],
    }
    assert dict(mr.test(job, ["mon b", "tue a"]).pairs()) == {("mon", "b"): 1, ("tue", "a"): 1}


@pytest.mark.parametrize("format", ["parquet", "pairs"])
def test_the_key_as_a_partition_may_be_none(format):
    step = mr.Step(lambda *_: [("a", 1), (None, 2)], reducer=mr.sum)
    run_inline(mr.Job(step, partition_by=["key"]), write("in", "x"), "out", output_format=format)
    assert dict(OutputReader.at("out").pairs()) == {"a": 1, None: 2}


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    "row, cause",
    [
        ({"n": 1, "k": ""}, "'k' is '', and Spark refuses .* `value or None`"),
        ({"n": 1, "k": "__HIVE_DEFAULT_PARTITION__"}, "cannot tell from None"),
        ({"n": 1, "k": "/" * 85}, "a name of 257 bytes"),
        ({"n": 1, "k": ["a"]}, "'k' holds a list"),
        ({"n": 1, "K": "a"}, r"no column 'k', only \['n', 'K'\]"),
    ],
)
def test_a_row_with_no_folder_is_a_bad_record(format, row, cause):
    rows = [{"n": 0, "k": "a"}, row, {"n": 2, "k": None}]
    with pytest.raises(mr.JobFailed, match=cause) as caught:
        run(rows, output_format=format)
    assert "in.txt:2" in str(caught.value) and "--output-format pairs" not in str(caught.value)
    assert not os.path.exists("out")
    assert run(rows, output_format=format, skip_bad_records=1).rejected == 1
    assert stored() == [rows[0], rows[2]]


def test_after_a_shuffle_the_pair_is_named_or_skipped():
    job = mr.Job(mr.Step(lambda *_: [("", 1), ("a", 2)], reducer=mr.sum), partition_by=["key"])
    with pytest.raises(mr.JobFailed, match="'', with 1"):
        run_inline(job, write("in.txt", "x"), "out", **PARQUET)
    run_inline(job, "in.txt", "out", output_format="jsonl", skip_bad_records=1)
    assert list(OutputReader.at("out").pairs()) == [("a", 2)]


def test_a_path_too_long_for_s3_is_refused():
    with pytest.raises(mr.JobFailed, match="over 768 bytes"):
        run([dict.fromkeys("abcde", "x" * 200)], list("abcd"))


def test_parquet_needs_a_column_that_is_no_partition():
    with pytest.raises(mr.JobFailed, match="names every column"):
        run([{"k": "a"}])
    with pytest.raises(mr.UsageError, match="names every column"):
        run_inline(job_of([], output_columns=["k"]), "in.txt", "out", **PARQUET)
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"output_columns": ["day", "n"]}, r"'k', which is not among the columns \(day, n\)"),
        ({"output_folder": lambda *_: "a"}, "output_folder or partition_by"),
        ({"by": ["_k"]}, "begins with"),
        ({"by": ["a/b"]}, "would give as 'a%2Fb'"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(mr.UsageError, match=cause):
        job_of([], **settings)


def test_a_single_file_is_refused():
    with pytest.raises(mr.UsageError, match="partition_by, so -o must name a folder"):
        run_inline(job_of([]), write("in.txt", ""), "out.parquet")


def test_overwrite_leaves_no_old_partition():
    run(numbered(["old", "both"]))
    run(rows := numbered(["both", "new"]), overwrite=True)
    assert folders() == {"k=both", "k=new"} and stored() == rows
    manifest = json.loads(Path("out/_SUCCESS").read_text())
    assert (manifest["format_version"], manifest["partition_by"]) == (2, ["k"])


def test_a_disk_that_ignores_case_loses_no_rows(monkeypatch):
    def makedirs(path, *rest, real=os.makedirs, **options):
        real(path, *rest, **options)
        if str(path).endswith("k=US") and not os.path.exists(twin := f"{str(path)[:-2]}us"):
            os.symlink(path, twin)

    monkeypatch.setattr(os, "makedirs", makedirs)
    with pytest.raises(mr.JobFailed, match="k=US and k=us"):
        run(numbered(["US", "us"]))
    assert not os.path.exists("out")


PARTITIONED = """
    partition_by = ["k"]

    def mapper(source, line):
        yield None, {"n": len(line), "k": None if line == "-" else line}
"""
LINES, ROWS = (
    "a/b c\n-\né%41\n",
    [{"n": 1, "k": None}, {"n": 4, "k": "é%41"}, {"n": 5, "k": "a/b c"}],
)


@pytest.mark.slow
def test_on_s3(bucket):
    job, out = job_file(PARTITIONED), f"{bucket.url}/out"
    mr.run(job, write("old.txt", "old"), out, **PARQUET)
    result = mr.run(job, write("in.txt", LINES), out, overwrite=True, **PARQUET)
    assert in_order(row for _, row in result.pairs()) == ROWS
    for source in (out, result):
        assert in_order(row for _, row in mr.run(mr.Step(), source).pairs()) == ROWS


@pytest.mark.slow
def test_on_a_server(user):
    job, source = job_file(PARTITIONED), write("in.txt", LINES)
    id = user.finished(job, source, "--output-format", "parquet", "--part-size", "1KB").id
    user.cli("results", id, "-o", "out")
    assert stored() == by_duckdb() == ROWS
    copy = job_file("def mapper(source, row): yield None, row", "again.py")
    user.cli("run", copy, f"job:{id}", "--on", "server", "-o", "copy.json")
    assert in_order(json.loads(Path("copy.json").read_text())) == ROWS


@pytest.mark.slow
def test_thousands_of_partitions_stay_within_memory():
    job = job_file("""
        partition_by = ["k"]

        def mapper(source, line):
            for n in range(100_000):
                yield None, {"k": n % 2000, "text": f"{n:02000}"}
    """)
    call = ["run", job, write("in.txt", "x"), "-o", "out", "--output-format", "parquet"]
    assert peak_mb(*call, "--workers", 1, "--memory", "256MB") < 256
    parts = json.loads(Path("out/_SUCCESS").read_text())["parts"]
    assert [part["pairs"] for part in parts] == [50] * 2000


@pytest.mark.parametrize(
    "kind, given, folder",
    [
        (pa.int8(), [1, 1.0], "k=1"),
        (pa.decimal128(12, 8), [0, 0.0, Decimal("0.0")], "k=0.00000000"),
        (None, [None, pd.NaT, pd.NA], "k=__HIVE_DEFAULT_PARTITION__"),
    ],
)
def test_values_that_are_one_in_their_column_share_a_folder(kind, given, folder):
    rows = [(None, {"k": each, "n": 1}) for each in given]
    schema = kind and {"k": kind, "n": pa.int8()}
    job = mr.Job(mr.Step(lambda _, line: rows), partition_by=["k"], output_schema=schema)
    run_inline(job, write("in.txt", "x"), "out", **PARQUET)
    assert list(tree("out")) == ["_SUCCESS", f"{folder}/part-00000.parquet"]
    assert len(list(OutputReader.at("out").pairs())) == len(given)


@pytest.mark.parametrize("count", [0, 2])
def test_a_result_has_its_partition_columns_as_the_job_declares_them(count):
    schema = pa.schema({"day": pa.date32(), "n": pa.int8(), "status": pa.int16()})
    rows = [(datetime.date(2026, 1, 2), 1, 200), (None, 2, 404)][:count]
    step = mr.Step(lambda _, line: [(None, row) for row in rows])

    def table(**settings):
        job = mr.Job(step, partition_by=["status", "day"], **settings)
        run_inline(job, write("in.txt", "x"), "out", output_format="parquet", overwrite=True)
        found, batches = table_of(OutputReader.at("out"), InMemory())
        return pa.Table.from_batches(batches, found)

    assert table(output_columns=schema.names).schema.names == schema.names
    assert (typed := table(output_schema=schema)).schema == schema
    assert [tuple(row.values()) for row in typed.to_pylist()] == rows
