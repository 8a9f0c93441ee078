"""`name=value` folders as columns of Parquet input."""

import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import pairs_of, tree, write

import mapmill as mr
from mapmill.spec.hive import NULL_MARKER, partition_folder, partition_of

COPY = mr.Job(mr.Step())
ROWS = [
    {"n": 1, "year": "2026", "city": "São/Paulo"},
    {"n": 2, "year": "2026", "city": None},
    {"n": 3, "year": "2027", "city": None},
]


def parquet(path, **columns):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    pq.write_table(pa.table(columns), path)


def records(path, job=COPY, **options):
    return [record for _, record in pairs_of(job, path, **options)]


@pytest.fixture
def lake():
    parquet("env=test/lake/year=2026/city=S%C3%A3o%2FPaulo/a.parquet", n=[1])
    parquet(f"env=test/lake/year=2026/city={NULL_MARKER}/a.parquet", n=[2])
    parquet("env=test/lake/year=2027/plain/x=1.parquet", n=[3])
    return "env=test/lake"


@given(st.text(min_size=1), st.none() | st.text() | st.just(NULL_MARKER))
def test_a_folder_gives_back_its_name_and_value(name, value):
    assert partition_of(f"{partition_folder(name, value)}/file") == ((name, value),)


def test_only_folders_below_the_input_count(lake):
    assert records(lake) == records(f"{lake}/") == records(f"{lake}/year=*/**/*.parquet") == ROWS
    assert records(f"{lake}/year=2026/*") == [{"n": r["n"], "city": r["city"]} for r in ROWS[:2]]
    assert records(f"{lake}/year=2027/plain/x=1.parquet") == [{"n": 3}]


def test_other_formats_get_no_columns():
    write("in/day=1/a.jsonl", '{"n": 1}'), write("in/day=2/a.csv", "n\n2\n")
    assert records("in") == [{"n": 1}, {"n": "2"}]


def test_mappers_that_read_some_columns(lake):
    def both(source, row):
        yield None, (row["city"], row["n"])

    def folder_only(source, row):
        yield None, row["year"]

    assert records(lake, mr.Step(both)) == [(row["city"], row["n"]) for row in ROWS]
    assert records(lake, mr.Step(folder_only)) == ["2026", "2026", "2027"]
    named = records(lake, mr.Job(mr.Step(), input_columns=["year", "n"]))
    assert list(named[0].items()) == [("year", "2026"), ("n", 1)]


@pytest.mark.parametrize("columns", [None, ["city"], ["city", "n"]])
def test_batches_have_string_columns(lake, columns):
    @mr.batch
    def mapper(source, batch):
        assert batch["city"].type == pa.string()
        assert batch.schema.names == (columns or list(ROWS[0]))
        yield None, batch["city"]

    job = mr.Job(mr.Step(mapper), input_columns=columns)
    assert records(lake, job) == [row["city"] for row in ROWS]


def test_the_files_own_column_is_kept():
    parquet("in/day=1/a.parquet", day=[1, None])
    assert records("in") == records("in", mr.Step(lambda s, r: [(0, {"day": r["day"]})]))
    assert records("in") == [{"day": 1}, {"day": None}]


@pytest.mark.parametrize(("kind", "split_bytes"), [("zip", None), ("gztar", 500)])
def test_archives(lake, kind, split_bytes):
    os.makedirs("in/src=a")
    shutil.make_archive("in/src=a/lake", kind, lake)
    found = sorted(records("in", split_bytes=split_bytes), key=lambda row: row["n"])
    assert found == [{**row, "src": "a"} for row in ROWS]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_what_other_tools_write(writer):
    rows = [{"n": n, "k": k} for n, k in enumerate(["a b", "a/b=c", "é%20+", None, "10:30"])]
    table, library = pa.Table.from_pylist(rows), pytest.importorskip(writer)
    if writer == "pandas":
        table.to_pandas().to_parquet("in", partition_cols=["k"])
    elif writer == "polars":
        library.from_arrow(table).write_parquet("in", partition_by="k")
    else:
        library.from_arrow(table).write_parquet("in", partition_by=["k"])
    assert sorted(records("in"), key=lambda row: row["n"]) == rows


@pytest.mark.slow
def test_on_s3(lake, bucket):
    for name, data in tree(".").items():
        bucket.put(name, data)
    assert records(f"{bucket.url}/{lake}") == records(f"{bucket.url}/{lake}/year=*") == ROWS
