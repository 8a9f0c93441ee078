"""The names and types of an output's columns: `output_columns`, `output_schema` and kept types."""

import dataclasses
import datetime as dt
import json
import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_file, run_inline, write

import mapmill as mr
from mapmill.columns.casting import plainly_fits, to_field
from mapmill.job.importing import module_of
from mapmill.spec.errors import BadValue, JobFailed, UsageError

NOON = dt.datetime(2024, 5, 6, 12)
POINT = pa.struct([pa.field("x", pa.int8(), False), ("tags", pa.large_list(pa.float32()))])
TYPED = pa.table(
    {
        "id": pa.array([1, 2, 3], pa.int32()),
        "small": pa.array([None, None, 255], pa.uint8()),
        "score": pa.array([0.1, float("inf"), None], pa.float32()),
        "vector": pa.array([[0.1, 2], None, [5, 6]], pa.list_(pa.float32(), 2)),
        "price": pa.array([Decimal("1.50"), None, Decimal("-100")], pa.decimal128(9, 2)),
        "at": pa.array([1, 2, None], pa.timestamp("ms", "Europe/Paris")),
        "fine": pa.array([1, 1000, 2000], pa.timestamp("ns")),
        "clock": pa.array([1, 2, 3], pa.time32("ms")),
        "span": pa.array([1, 2, 3], pa.duration("s")),
        "point": pa.array([{"x": 1, "tags": [0.5]}, None, {"x": 2, "tags": None}], POINT),
        "map": pa.array([[(1, 2)], [], None], pa.map_(pa.int16(), pa.int8())),
        "hash": pa.array([b"ab", b"cd", None], pa.binary(2)),
        "uuid": pa.array([uuid.UUID(int=7).bytes, None, None], pa.uuid()),
        "text": pa.array(["a", None, "é"], pa.large_string()),
        "absent": pa.nulls(3, pa.int16()),
    }
)


@dataclasses.dataclass
class Totals:
    n: int
    total: float


def run(job, inputs, format="parquet", output="out", **options):
    shutil.rmtree(output, ignore_errors=True)
    return run_inline(job, inputs, output, output_format=format, **options)


def table_of(job, inputs, **options):
    """All parts as one table, which fails unless they have one schema."""
    run(job, inputs, **options)
    return pa.concat_tables(map(pq.read_table, sorted(Path("out").glob("part-*"))))


def text_of(job, inputs, format, **options):
    run(job, inputs, format, **options)
    return "".join(path.read_text() for path in sorted(Path("out").glob("part-*")))


def yielding(pairs, **settings):
    """A job and its input, whose line N yields the Nth pair."""
    lines = write("in.txt", "".join(f"{at}\n" for at in range(len(pairs))))
    return mr.Job(mr.Step(lambda _, line: [pairs[int(line)]]), **settings), lines


def files_of(table, rows):
    names = [f"in-{at}.parquet" for at in range(0, len(table), rows)]
    for at, name in enumerate(names):
        pq.write_table(table.slice(at * rows, rows), name)
    return names


def copy(_, row):
    yield None, row


def by_id(_, row):
    yield row["id"], row


def ungroup(_, rows):
    for row in rows:
        yield None, row


@mr.batch
def copy_batch(_, batch):
    yield None, batch


def test_columns_name_the_flattened_key_and_value_in_each_format():
    job, lines = yielding([(("mon", 200), 3), (("t,e", 404), 1)], output_columns=("day", "s", "n"))
    rows = [{"day": "mon", "s": 200, "n": 3}, {"day": "t,e", "s": 404, "n": 1}]
    assert text_of(job, lines, "csv") == 'day,s,n\nmon,200,3\n"t,e",404,1\n'
    assert list(map(json.loads, text_of(job, lines, "jsonl").splitlines())) == rows
    assert json.loads(text_of(job, lines, "json")) == rows
    assert table_of(job, lines).to_pylist() == rows
    assert text_of(job, lines, "text") == '["mon",200]\t3\n["t,e",404]\t1\n'


FORMS = [
    (("a", (1, 0.5)), ("a", 1, 0.5)),
    ((("a", 1), 0.5), ("a", 1, 0.5)),
    ((("a", 1, 0.5), None), ("a", 1, 0.5)),
    ((("a", 1), None), ("a", 1, None)),
    ((None, ("a", 1, 0.5)), ("a", 1, 0.5)),
    ((None, (1, 0.5)), (None, 1, 0.5)),
    (("a", {"total": 0.5, "n": 1}), ("a", 1, 0.5)),
    (("a", Totals(1, 0.5)), ("a", 1, 0.5)),
    ((None, {"n": 1}), (None, 1, None)),
    ((("a", 1), {"total": 0.5}), ("a", 1, 0.5)),
    ((("a", 1), {"other": 0.5}), ("a", 1, {"other": 0.5})),
    ((("a", 1), [1, 2]), ("a", 1, [1, 2])),
]


@pytest.mark.parametrize("forms", [FORMS, *([form] * 3 for form in FORMS)])
def test_each_form_of_pair_has_the_same_row_alone_and_among_others(forms):
    names = ("k", "n", "total")
    job, lines = yielding([pair for pair, _ in forms], output_columns=names)
    rows = map(json.loads, text_of(job, lines, "jsonl").splitlines())
    assert list(rows) == [dict(zip(names, row, strict=True)) for _, row in forms]


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "pairs"])
def test_a_pair_of_the_wrong_width_fails_at_its_record_or_is_skipped(format):
    job, lines = yielding([("a", 1), ("b", (1, 2)), ("c", 3)], output_columns=["k", "n"])
    with pytest.raises(JobFailed, match=r"make 3 columns, but the job names 2 \(k, n\)") as caught:
        run(job, lines, format)
    assert (caught.value.failure.place.source, caught.value.failure.place.line) == ("in.txt", 2)
    assert not Path("out").exists()
    summary = run(job, lines, format, skip_bad_records=1)
    assert (summary.output_pairs, summary.rejected) == (2, 1)


def test_a_reducer_s_misfit_names_its_key():
    step = mr.Step(lambda _, line: [(line, 100)], reducer=mr.sum)
    job = mr.Job(step, output_schema={"word": pa.string(), "n": pa.int8()})
    with pytest.raises(JobFailed, match="'n' is int8 in output_schema, and cannot hold 200") as bad:
        run(job, write("in.txt", "a\nb\nb\n"))
    assert bad.value.failure.place.text == "'b', with 200"


def test_a_field_that_is_not_named_is_an_error():
    with pytest.raises(JobFailed, match="the field 'c' is not among the columns"):
        run(*yielding([(None, {"a": 1, "c": 2})], output_schema={"a": "int8", "b": "int8"}))
    with pytest.raises(JobFailed, match="the column 'key' is not in output_schema"):
        run(*yielding([("k", 1)], output_schema={"value": "int8"}))


def test_none_is_a_key_like_any_other_in_named_columns():
    step = mr.Step(lambda _, line: [(line or None, 1)], reducer=mr.sum, reducers=1)
    job, lines = mr.Job(step, output_columns=["k", "n"]), write("in.txt", "a\n\n")
    assert text_of(job, lines, "csv") == "k,n\n,1\na,1\n"
    assert "null_keys" not in Path("out/_SUCCESS").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_columns": "day"}, "takes a list of one or more names"),
        ({"output_columns": ["a", "a"]}, "names 'a' twice"),
        ({"output_schema": {"a": int}}, "takes a pyarrow schema"),
        ({"output_schema": {"a": "int8"}, "output_columns": ["b"]}, "must name the same columns"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        mr.Job(mr.Step(copy), **settings)


def test_a_job_file_s_schema_is_the_output_s():
    code = """
        import pyarrow as pa
        output_columns = ["word", "n"]
        output_schema = pa.schema([pa.field("n", pa.int16(), False), ("word", pa.large_string())])
        def mapper(_, line):
            yield line, len(line)
    """
    module = module_of(job_file(code))
    table = table_of(module, write("in.txt", "abc\n"))
    assert (table.schema, table.to_pylist()) == (module.output_schema, [{"n": 3, "word": "abc"}])


def test_a_declared_categorical_holds_any_number_of_categories():
    import polars as pl

    words = [str(number) for number in range(300)]
    for schema in (
        {"a": pa.dictionary(pa.int8(), pa.string())},
        pl.Schema({"a": pl.Categorical()}),
    ):
        run(*yielding([(word, None) for word in words], output_schema=schema), buffer_bytes=4000)
        column = pl.read_parquet("out/*.parquet")["a"]
        assert (column.dtype, column.to_list()) == (pl.Categorical, words)


@pytest.mark.slow
def test_a_result_has_the_columns_of_a_parquet_output():
    result = mr.run(mr.Step(by_id, reducer=ungroup), files_of(TYPED, 2), workers=1)
    assert result.to_arrow().sort_by("id") == TYPED
    job, lines = yielding([(("a", 1), 2)], output_columns=["k", "m", "n"])
    assert mr.run(job, lines, workers=1).to_arrow().to_pylist() == [{"k": "a", "m": 1, "n": 2}]


def test_an_empty_output_has_its_columns():
    lines, nothing = write("in.txt", "a\n"), mr.Step(lambda *_: [])
    assert table_of(mr.Job(nothing, output_schema=TYPED.schema), lines).schema == TYPED.schema
    assert text_of(mr.Job(nothing, output_columns=["a", "b"]), write("empty", ""), "csv") == "a,b\n"
    table = table_of(mr.Job(nothing, output_columns=["id", "b"]), files_of(TYPED, 3))
    assert table.schema == pa.schema({"id": pa.int32(), "b": pa.null()})


@pytest.mark.parametrize(
    ("kind", "value", "stored"),
    [
        (pa.int8(), 3.0, 3),
        (pa.uint64(), 2**64 - 1, 2**64 - 1),
        (pa.float32(), 0.1, float(np.float32(0.1))),
        (pa.float16(), 3, 3.0),
        (pa.decimal128(5, 2), 19.99, Decimal("19.99")),
        (pa.decimal128(5, 2), Decimal("1E+2"), 100),
        (pa.decimal128(38, 0), 10**37, 10**37),
        (pa.decimal128(2, 2), 0, 0),
        (pa.timestamp("s"), NOON, NOON),
        (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
        (pa.list_(pa.int8(), 2), (1, 2), [1, 2]),
        (pa.list_(pa.float32(), 2), np.array([1.0, 2.0]), [1, 2]),
        (pa.map_(pa.string(), pa.int8()), {"a": None}, [("a", None)]),
        (POINT, (1, []), {"x": 1, "tags": []}),
        (POINT, {"x": 1}, {"x": 1, "tags": None}),
    ],
)
def test_a_value_takes_its_declared_type(kind, value, stored):
    array = to_field([None, value], pa.field("c", kind), declared=True)
    array.validate(full=True)
    assert (array.type, array.to_pylist()) == (kind, [None, stored])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.int8(), 128),
        (pa.int8(), -129),
        (pa.uint8(), -1),
        (pa.int64(), 1.5),
        (pa.int64(), float("nan")),
        (pa.int64(), True),
        (pa.int64(), "1"),
        (pa.int64(), None),
        (pa.int64(), Decimal("1.5")),
        (pa.float32(), 1e39),
        (pa.float32(), 2**24 + 1),
        (pa.float64(), 2**53 + 1),
        (pa.string(), 1),
        (pa.string(), b"a"),
        (pa.string(), "\ud800"),
        (pa.binary(2), b"abc"),
        (pa.decimal128(5, 2), Decimal("1.005")),
        (pa.decimal128(5, 2), Decimal(1000)),
        (pa.decimal128(5, 2), Decimal("1E-40")),
        (pa.decimal128(38, 18), Decimal("1E+37")),
        (pa.decimal128(38, 0), 2**256 + 1),
        (pa.decimal128(5, 2), Decimal("NaN")),
        (pa.decimal128(5, 2), 0.1 + 0.2),
        (pa.date32(), NOON),
        (pa.timestamp("ms"), NOON.replace(microsecond=1)),
        (pa.timestamp("ns"), NOON.replace(year=9999)),
        (pa.timestamp("us", "UTC"), NOON),
        (pa.timestamp("us"), NOON.replace(tzinfo=dt.UTC)),
        (pa.time32("s"), dt.time(1, 2, 3, 4)),
        (pa.duration("s"), dt.timedelta(milliseconds=1)),
        (pa.list_(pa.int8(), 2), [1]),
        (pa.list_(pa.string()), "ab"),
        (pa.list_(pa.int8()), {1: 2}),
        (pa.list_(pa.field("item", pa.int8(), False)), [None]),
        (pa.map_(pa.string(), pa.int8()), {None: 1}),
        (POINT, {"x": 1, "y": 2}),
        (POINT, {"tags": []}),
    ],
)
def test_a_value_that_its_declared_type_would_alter_is_refused(kind, value):
    field = pa.field("c", kind, nullable=False)
    assert not plainly_fits(value, field)
    with pytest.raises(BadValue):
        to_field([value], field, declared=True)


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "steps",
    [
        [mr.Step(copy)],
        [mr.Step(copy_batch)],
        [mr.Step(by_id, reducer=ungroup, reducers=2)],
        [mr.Step(by_id, total_order=True), mr.Step(copy)],
    ],
)
def test_a_copy_keeps_the_types_and_needs_no_further_stage(steps, rows):
    inputs = files_of(TYPED, rows)
    summary = run(mr.Job(*steps), inputs, "pairs")
    assert table_of(mr.Job(*steps), inputs).take([0]).schema == TYPED.schema
    assert sorted(pq.read_table("out").to_pylist(), key=lambda row: row["id"]) == TYPED.to_pylist()
    if rows == 1 and not steps[0].shuffles:
        assert run(mr.Job(*steps), inputs).tasks == summary.tasks


@pytest.mark.parametrize(("rows", "buffer_bytes"), [(1, 1 << 22), (3, 1 << 22), (3, 16)])
def test_one_value_that_does_not_fit_widens_its_column_in_every_part(rows, buffer_bytes):
    def change(_, row):
        last = row["id"] == 3
        vector = (row["vector"] or [0, 0]) + [1.0] * last
        yield None, {"id": row["id"] << 40 * last, "vector": vector, "small": row["small"]}

    table = table_of(mr.Step(change), files_of(TYPED, rows), buffer_bytes=buffer_bytes)
    assert table.schema.types == [pa.int64(), pa.list_(pa.float64()), pa.uint8()]
    assert table["id"].to_pylist() == [1, 2, 3 << 40]


def test_a_type_is_not_kept_at_the_cost_of_a_value():
    def change(_, row):
        yield None, {"id": 1.0, "score": 0.1, "at": NOON, "point": {"x": 1}, "text": b"a"}

    table = table_of(mr.Step(change), files_of(TYPED, 3))
    assert table.to_pylist() == [next(change(None, None))[1]] * 3
    assert table["id"].type == pa.float64()


def test_inputs_that_differ_give_one_type():
    pq.write_table(pa.table({"n": pa.array([1], pa.int8())}), "a.parquet")
    pq.write_table(pa.table({"n": pa.array([2], pa.int16())}), "b.parquet")
    table = table_of(mr.Step(copy), ["a.parquet", "b.parquet", write("c.jsonl", '{"n": 300}\n')])
    assert table == pa.table({"n": pa.array([1, 2, 300], pa.int16())})


def test_spark_s_times_stay_in_microseconds():
    pq.write_table(pa.table({"at": [NOON]}), "in.parquet", use_deprecated_int96_timestamps=True)
    assert table_of(mr.Step(copy), "in.parquet")["at"].type == pa.timestamp("us")


def test_a_batch_mapper_s_arrays_keep_their_types():
    @mr.batch
    def arrays(_, batch):
        yield ("k", batch["id"].cast(pa.int8())), np.ones(len(batch), np.float32)

    @mr.batch
    def narrowed(_, batch):
        yield (
            None,
            {"id": batch["id"].cast(pa.int8()), "v": batch["vector"], "small": [1] * len(batch)},
        )

    def types(*steps, **settings):
        return table_of(mr.Job(*steps, **settings), files_of(TYPED, 3)).schema.types

    key, names = pa.struct({"0": pa.string(), "1": pa.int8()}), ["a", "b", "c"]
    assert types(mr.Step(arrays, total_order=True), output_columns=names)[1:] == ["int8", "float"]
    assert types(mr.Step(arrays)) == [key, pa.float32()]
    # A sum may fit on one day and not on the next.
    assert types(mr.Step(arrays, reducer=mr.sum)) == [key, pa.float64()]
    assert types(mr.Step(narrowed), mr.Step(copy)) == ["int8", TYPED["vector"].type, "uint8"]


def test_a_later_batch_mapper_does_not_widen_what_it_passes_on():
    @mr.batch
    def later(_, batch):
        yield None, batch["value"]

    narrow = TYPED.select(["id", "score", "vector", "price", "at"])
    assert table_of(mr.Job(mr.Step(by_id), mr.Step(later)), files_of(narrow, 1)) == narrow


def test_two_days_outputs_are_read_together():
    import duckdb
    import pandas as pd
    import polars as pl

    def total(_, row):
        yield row["id"], (row["price"], row["price"] and row["price"] * Decimal(row["rate"]))

    job = mr.Job(mr.Step(total), output_columns=["id", "price", "total"])
    for day, prices, rates in (("a", [1, None], ["2", "2"]), ("b", [12345, 1], ["0.125", "10"])):
        columns = {"id": pa.array([1, 2], pa.int32()), "rate": rates}
        table = pa.table(columns | {"price": pa.array(prices, pa.decimal128(9, 2))})
        assert run(job, files_of(table, 2 if day == "a" else 1), output=day).tasks <= 2
    totals = [2, None, Decimal("1543.125"), 10]
    frame = pl.read_parquet(["a/*.parquet", "b/*.parquet"])
    assert frame.dtypes == [pl.Int32, pl.Decimal(9, 2), pl.Decimal(38, 18)]
    assert frame["total"].to_list() == totals
    assert duckdb.sql("select total from '[ab]/*.parquet'").fetchall() == [(t,) for t in totals]
    assert pd.read_parquet("b")["total"].tolist() == totals[2:]


@pytest.mark.parametrize(
    ("numbers", "scale"),
    [(["1.5", "1E+19"], 18), (["1.5", Decimal(10) / 3], 28), (["1.5", "1E+30"], 1)],
)
def test_a_computed_decimal_is_never_rounded(numbers, scale):
    numbers = list(map(Decimal, numbers))
    table = table_of(*yielding([("k", [number]) for number in numbers]), buffer_bytes=16)
    assert table["value"].type == pa.list_(pa.decimal128(38, scale))
    assert table["value"].to_pylist() == [[number] for number in numbers]


@pytest.mark.slow
def test_each_output_keeps_the_types_of_its_own_input():
    from pyarrow import feather

    pq.write_table(pa.table({"n": pa.array([1], pa.int8())}), "a.parquet")
    feather.write_feather(pa.table({"n": pa.array([2], pa.uint32())}), "b.arrow")
    steps = mr.Step(copy, input="a", name="x"), mr.Step(copy, input="b", name="y")
    mr.run(
        mr.Job(*steps, outputs=["x", "y"]),
        {"a": "a.parquet", "b": "b.arrow"},
        "out",
        output_format="parquet",
        workers=1,
    )
    assert [pq.read_table(f"out/{name}")["n"].type for name in "xy"] == [pa.int8(), pa.uint32()]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_under_a_key_keeps_the_types_of_its_fields(rows):
    files = files_of(TYPED, rows)
    values = table_of(mr.Job(mr.Step(by_id)), files)["value"].combine_chunks()
    assert pa.Table.from_struct_array(values).equals(pq.read_table(files))

    def change(_, row):
        fields = {"small": row["id"] * 100, "price": row["price"], "half": Decimal("0.5")}
        yield row["id"], None if row["id"] == 2 else fields

    values = table_of(mr.Job(mr.Step(change)), files)["value"]
    assert values.type == pa.struct(
        {"small": pa.int64(), "price": pa.decimal128(9, 2), "half": pa.decimal128(38, 18)}
    )
    assert [row and row["small"] for row in values.to_pylist()] == [100, None, 300]
    assert mr.run(mr.Job(mr.Step(change)), files, workers=1).to_arrow()["value"].type == values.type


@pytest.mark.parametrize("kind", [pa.list_(pa.float32(), 2), pa.large_list(pa.int8())])
def test_a_batch_mapper_s_vectors_reach_a_reducer_as_they_were_yielded(kind):
    @mr.batch
    def embed(_, batch):
        matrix = np.arange(8, dtype="f4").reshape(2, 4).T[1:3]
        lists = pa.array([[9, 9], [1, 2], [3, 4]], kind)[1:]
        yield "k", {"matrix": matrix, "lists": lists, "name": ["a", None]}
        matrix[:] = 0

    def check(_, rows):
        for row in rows:
            assert (type(row["lists"]), row["matrix"].dtype) == (list, np.float32)
            row["matrix"] += 1
            yield None, row

    lines = write("in.txt", "x\n")
    table = table_of(mr.Job(mr.Step(embed, reducer=check)), lines)
    assert table.schema.types == [pa.list_(pa.float32(), 2), kind, pa.string()]
    assert table.to_pydict() == {
        "matrix": [[2, 6], [3, 7]],
        "lists": [[1, 2], [3, 4]],
        "name": ["a", None],
    }
    direct = mr.Job(mr.Step(embed), output_columns=("k", "matrix", "lists", "name"))
    assert table_of(direct, lines).schema.types[1:] == table.schema.types
    assert json.loads(text_of(direct, lines, "json"))[1]["matrix"] == [2, 6]


def test_vectors_of_several_lengths_are_lists_or_a_bad_record():
    @mr.batch
    def embed(_, batch):
        for line in batch["line"].to_pylist():
            yield line, np.ones((1, len(line)), "f4")

    lines = write("in.txt", "a\nbb\n")
    table = table_of(mr.Job(mr.Step(embed)), lines)
    assert table["value"].type == pa.list_(pa.float32())
    assert table["value"].to_pylist() == [[1], [1, 1]]
    schema = {"key": pa.string(), "value": pa.list_(pa.float16(), 1)}
    with pytest.raises(JobFailed, match="its length is 2"):
        run(mr.Job(mr.Step(embed), output_schema=schema), lines)
