"""Tables and records from Python as inputs, and results as tables."""

import datetime
import os
import subprocess
import sys
import tracemalloc

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_file, leftovers, pairs_of, run_inline, write

import mapmill as mr

ROWS = mr.Step(lambda _, row: [(None, row)])
SOURCES = mr.Step(lambda source, row: [(source, row)])
DATA = [
    {"name": "a name that is too long to be inline", "n": 1, "day": datetime.date(2026, 1, 2)},
    {"name": None, "n": 2, "day": None},
]


def given(records, job=ROWS):
    return [row for _, row in mr.test(job, records).pairs()]


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({"name": "category"}),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).cast({"name": pl.Categorical}),
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(1),
        lambda rows: duckdb.from_arrow(pa.Table.from_pylist(rows)),
        lambda rows: mr.records(pd.DataFrame(rows)),
    ],
)
def test_a_table_gives_its_rows(make):
    assert given(make(DATA)) == DATA


def test_a_batch_mapper_gets_plain_strings():
    @mr.batch
    def types(_, batch):
        yield None, str(batch.schema.types)

    frame = pl.DataFrame({"a": ["x"], "b": [["y"]]}).cast({"b": pl.List(pl.Categorical)})
    (found,) = given(frame, mr.Step(types))
    assert "string" in found and "view" not in found and "dictionary" not in found


def test_dictionaries_may_differ_between_batches():
    chunks = [pa.array([word]).dictionary_encode() for word in "ab"]
    assert given(pa.table({"k": pa.chunked_array(chunks)})) == [{"k": "a"}, {"k": "b"}]


def test_a_pandas_index_is_kept_unless_it_only_numbers_the_rows():
    frame = pd.DataFrame({"k": ["a", "b", "b"], 7: [1, 2, 3]})
    assert given(frame.iloc[[2, 0]]) == [{"k": "b", "7": 3}, {"k": "a", "7": 1}]
    assert given(frame.groupby("k").sum()) == [{"k": "a", "7": 1}, {"k": "b", "7": 5}]
    assert given(frame[:1].rename_axis("id")) == [{"id": 0, "k": "a", "7": 1}]


@pytest.mark.parametrize("make", [pd.Series, pl.Series, lambda items: pa.chunked_array([items])])
def test_a_column_gives_its_values(make):
    assert given(make(["a", None, "b"])) == ["a", None, "b"]


def test_no_rows():
    for empty in (pd.DataFrame(), pl.DataFrame({"a": []}), pd.Series([]), mr.records([])):
        assert given(empty) == []


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": [1, "x"]}), "in the column 'a'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns are named 'a'"),
        (pd.DataFrame({"a": pd.period_range("2026", periods=2, freq="M")}), "'a' holds periods"),
        (pl.DataFrame({"a": [object()]}), "'a' holds objects"),
    ],
)
def test_a_frame_that_arrow_cannot_hold(frame, message):
    with pytest.raises(mr.UsageError, match=f"records cannot be read.*{message}.*mr.records"):
        given(frame)


def test_a_record_is_frozen_when_it_is_yielded():
    def refilled(row):
        for row["n"] in range(3):
            yield row

    records = mr.records(refilled({}))
    assert given(records) == [{"n": 0}, {"n": 1}, {"n": 2}]
    with pytest.raises(mr.UsageError, match="read already"):
        given(records)


def test_records_are_split_and_keep_their_numbers():
    from mapmill.client.given import input_of

    lines = [f"{n:999}" for n in range(1000)]
    inputs = [input_of("lines", mr.records(lines))]
    assert [line for _, line in pairs_of(ROWS, inputs, split_bytes=300_000)] == lines
    with pytest.raises(mr.JobFailed) as caught:
        pairs_of(mr.Step(lambda _, n: [(1 // (int(n) - 900), 1)]), inputs, split_bytes=300_000)
    assert caught.value.failure.place.line == 901


def test_names_and_an_earlier_result():
    job = mr.Job(
        mr.Step(lambda source, row: [(source, row["n"])], input="frame", name="first"),
        mr.Step(input=["first", "list", "earlier"]),
    )
    earlier = mr.test(mr.Step(lambda _, n: [((n, n), {n})]), [3])
    inputs = {"frame": pl.DataFrame({"n": [1]}), "list": [2], "earlier": earlier}
    assert list(mr.test(job, inputs).pairs()) == [("frame", 1), ("list", 2), ((3, 3), {3})]


def test_bare_records_are_refused_with_advice():
    with pytest.raises(mr.UsageError, match=r"not dict.*mr\.records"):
        mr.run(ROWS, DATA)


@pytest.mark.slow
def test_a_source_that_raises_publishes_nothing():
    def broken(item):
        yield item
        raise OSError("the source is gone")

    with pytest.raises(OSError, match="the source is gone"):
        mr.run(ROWS, mr.records(broken(1)), "out", workers=1)
    batch = pa.record_batch({"n": [1]})
    with pytest.raises(mr.UsageError, match="the source is gone"):
        mr.run(
            ROWS, pa.RecordBatchReader.from_batches(batch.schema, broken(batch)), "out", workers=1
        )
    assert not os.path.exists("out") and not leftovers()


@pytest.mark.slow
def test_records_are_not_all_held():
    tracemalloc.start()
    try:
        counting = mr.Step(lambda _, text: [(0, len(text))], reducer=mr.sum)
        result = mr.run(counting, mr.records(f"{n:100000}" for n in range(1000)), workers=1)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert list(result.pairs()) == [(0, 10**8)]


@pytest.mark.slow
def test_resume_and_incremental_go_by_content():
    def reducer(key, values):
        with open(marker):
            yield key, sum(values)

    marker = os.path.abspath("marker")
    job = mr.Step(lambda _, row: [(0, row["n"])], reducer=reducer)

    def run(number, *output, **options):
        inputs = [pa.table({"n": [number]}), mr.records([{"n": 10}])]
        return mr.run(job, inputs, *output, workers=1, max_attempts=1, **options)

    with pytest.raises(mr.JobFailed):
        run(1, "out")
    write(marker, "")
    with pytest.raises(mr.UsageError, match="input records"):
        run(2, "out", resume=True)
    assert list(run(1, "out", resume=True).pairs()) == [("0", 11)]
    for number, reused in ((1, 0), (2, 1)):
        result = run(number, incremental=True)
        assert (list(result.pairs()), result.summary.reused_tasks) == ([(0, number + 10)], reused)


@pytest.mark.slow
def test_records_of_a_class_that_only_the_script_has():
    script = """
        import dataclasses, mapmill as mr

        @dataclasses.dataclass
        class Point:
            x: int

        result = mr.run(mr.Step(lambda _, p: [(p.x, p)]), mr.records([Point(1)]), workers=1)
        assert list(result.pairs()) == [(1, Point(1))]
    """
    subprocess.run([sys.executable, job_file(script, "script.py")], check=True)


@pytest.mark.slow
def test_on_a_server(user, monkeypatch):
    monkeypatch.setenv("MAPMILL_SERVER", user.client.url)
    monkeypatch.setenv("MAPMILL_TOKEN", user.token)
    pl.DataFrame({"n": [3]}).write_ipc("a.arrow")
    inputs = {"a": [pd.DataFrame({"n": [1]}), mr.records([{"n": 2}])], "b": "a.arrow"}
    result = mr.run(SOURCES, inputs, on="server")
    assert list(result.pairs()) == [("a", {"n": 1}), ("a-2", {"n": 2}), ("a.arrow", {"n": 3})]
    named = mr.Job(mr.Step(lambda _, row: [("k", row["n"])]), output_columns=("name", "n"))
    table = pa.table({"name": ["k"], "n": pa.array([1], pa.int8())})
    assert mr.run(named, table, on="server").to_arrow().equals(table)


JOBS = {
    "records": ROWS,
    "pairs": mr.Step(lambda _, row: [((row["name"], row["n"]), [row["day"]])]),
    "late types": mr.Step(
        lambda _, row: [(None, {"a": n / 2 if n > 9000 else n}) for n in range(9002)]
    ),
    "named": mr.Job(
        mr.Step(lambda _, row: [((row["day"], 1), row["n"])], reducer=mr.sum),
        output_columns=("day", "one", "n"),
    ),
    "declared": mr.Job(
        mr.Step(lambda _, row: [(row["n"], 1)]), output_schema={"a": pa.int8(), "b": pa.float32()}
    ),
    "null group": mr.Step(
        lambda _, row: [(row["name"], {"n": row["n"]})], reducer=lambda k, v: [(k, next(v))]
    ),
    "empty": mr.Step(lambda _, row: None),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_result_is_the_table_of_a_parquet_output(name):
    table = pa.Table.from_pylist(DATA)
    table = table.set_column(1, "n", table["n"].cast(pa.int16()))
    pq.write_table(table, "in.parquet")
    run_inline(JOBS[name], "in.parquet", "out.parquet")
    expected, result = pq.read_table("out.parquet"), mr.test(JOBS[name], table)
    assert result.to_arrow().equals(expected) and pa.table(result).equals(expected)


def test_round_trips():
    result = mr.test(ROWS, frame := pd.DataFrame({"a": ["x", None], "b": [1.5, 2.0], "c": [1, 2]}))
    pd.testing.assert_frame_equal(result.to_pandas(), frame)
    assert pl.DataFrame(mr.test(ROWS, pl.DataFrame(DATA))).equals(pl.DataFrame(DATA))
    assert duckdb.from_arrow(result).sum("c").fetchall() == [(3,)]


def test_a_result_that_is_no_table():
    result = mr.test(ROWS, [1, "a"])
    for convert in (mr.Result.to_arrow, pa.table):
        with pytest.raises(mr.UsageError, match=r"pairs\(\).*both number and str"):
            convert(result)


def test_a_table_of_the_job_files_own_dataclass():
    code = "import dataclasses\n@dataclasses.dataclass\nclass Row:\n    n: list\n"
    job = job_file(code + "def mapper(_, n): yield None, Row([n])")
    assert mr.test(job, [1]).to_arrow().to_pylist() == [{"n": [1]}]


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out", "o.csv", "o.jsonl.gz", "o.json", "o.parquet", "o.pairs"])
def test_a_table_from_every_format(output):
    columns = {"day": pa.date32(), "name": pa.string(), "n": pa.int32()}
    job = mr.Job(mr.Step(lambda _, r: [((r["day"], r["name"]), r["n"])]), output_schema=columns)
    rows = [DATA[0], {"name": "12", "n": 2, "day": None}]
    table = mr.run(job, mr.records(rows), output, workers=1).to_arrow()
    assert table.equals(pa.Table.from_pylist(rows, pa.schema(columns)))


def test_a_batch_mappers_flat_table_is_not_pickled():
    result = mr.test(mr.Step(mr.batch(lambda _, batch: [(None, batch)])), pl.DataFrame(DATA))
    assert [row for _, row in result.pairs()] == DATA
    assert b"pickle" not in next(result.path.glob("part-*")).read_bytes()


DAY, NOON = datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 12)
EAST = datetime.timezone(datetime.timedelta(hours=2))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([DAY, NOON], "both date and datetime"),
        ([NOON, 3], "both datetime and number"),
        (["x", None, b"y"], "both bytes and str"),
        ([1.5, True], "both bool and number"),
        ([[{"at": DAY}], [{"at": NOON}]], "both date and datetime"),
        ([NOON, NOON.replace(tzinfo=EAST)], "and no zone"),
        ([NOON.replace(tzinfo=datetime.UTC), NOON.replace(tzinfo=EAST)], "both UTC and UTC.02"),
        ([pd.Timestamp(1)], "lose their nanoseconds"),
        ([datetime.time(1, tzinfo=EAST)], "lose its zone"),
    ],
)
def test_objects_that_arrow_would_change_are_refused(items, message):
    with pytest.raises(mr.UsageError, match=f"column 'a'.*{message}.*mr.records"):
        given(pd.DataFrame({"a": pd.Series(items, dtype=object)}))


def test_missing_objects_are_no_mixture():
    frame = pd.DataFrame({"a": [DAY, float("nan"), pd.NaT], "b": [["x"], None, ("y", None)]})
    rows = [(DAY, ["x"]), (None, None), (None, ["y", None])]
    assert [tuple(row.values()) for row in given(frame)] == rows


def test_categories_of_intervals():
    frame = pd.DataFrame({"bin": pd.cut([1, 9], [0, 2])})
    assert given(frame) == [{"bin": {"left": 0, "right": 2}}, {"bin": None}]


def test_a_lazy_frame_and_a_used_reader_are_refused():
    for call in (mr.run, mr.test):
        with pytest.raises(mr.UsageError, match=r"\.collect\(\)"):
            call(ROWS, pl.LazyFrame(DATA))
    reader = pa.Table.from_pylist(DATA).to_reader()
    assert given(reader) == DATA
    with pytest.raises(mr.UsageError, match="read already"):
        given(reader)


def test_to_pandas_rounds_no_integer_beside_a_null():
    frame = pd.DataFrame({"n": [1, 2], "id": pd.array([2**60 + 1, None], "UInt64"), "x": 0.5})
    pd.testing.assert_frame_equal(mr.test(ROWS, frame).to_pandas(), frame)
    nested = mr.test(ROWS, [{"a": {"id": 2**60 + 1}}, {"a": {"id": None}}]).to_pandas()
    assert nested["a"].tolist() == [{"id": 2**60 + 1}, {"id": None}]


def test_declared_types_are_restored_a_batch_at_a_time(tmp_path):
    from mapmill.client.result_table import _as_declared
    from mapmill.columns.blocks import SpillFile

    texts = [pa.record_batch({"a": [a] * 9000, "b": ["2026-01-02"] * 9000}) for a in "1x"]
    declared, spill = pa.schema({"b": pa.date32(), "a": pa.int8()}), SpillFile(str(tmp_path))
    before = pa.total_allocated_bytes()
    schema, batches = _as_declared((texts[0].schema, texts), declared, spill)
    assert pa.total_allocated_bytes() == before
    assert schema == pa.schema({"b": pa.date32(), "a": pa.string()})
    assert [batch[:1].to_pylist() for batch in batches] == [[{"b": DAY, "a": a}] for a in "1x"]
    spill.close()


def test_an_index_is_not_lost_to_a_column_of_its_name():
    frame = pd.DataFrame({"k": ["a", "a"]})
    assert given(frame.set_index("k", drop=False)) == [{"k": "a"}] * 2
    counts = frame.groupby("k").agg({"k": "count"})
    with pytest.raises(mr.UsageError, match="both named 'k', but differ"):
        given(counts)
    with pytest.raises(mr.JobFailed, match="both named 'k', but differ"):
        given(["x"], mr.Step(mr.batch(lambda *_: [(None, counts)])))
