import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import pairs_of, write

import mapmill as mr
from mapmill.columns import values


def yielding(keys, items):
    return repr(list(mr.test(mr.Step(mr.batch(lambda *_: [(keys, items)])), ["x"]).pairs()))


@mr.batch
def rows(source, batch):
    yield None, batch


def test_arrays_reach_a_builtin_without_becoming_objects(monkeypatch):
    @mr.batch
    def mapper(source, batch):
        yield pc.list_flatten(pc.split_pattern(batch["line"], " ")), 1

    decoded, decode = [], values.decode
    monkeypatch.setattr(
        values, "decode", lambda column: decoded.append(len(column)) or decode(column)
    )
    found = pairs_of(
        mr.Step(mapper, reducer=mr.sum), write("in", "a b\r\né a\n" * 5000), split_bytes=20_000
    )
    assert found == [("a", 10_000), ("b", 5000), ("é", 5000)] and max(decoded) <= 3


@pytest.mark.parametrize(
    "keys, items, expected",
    [
        (np.array([1, 2], "i2"), np.array([0.5, 1], "f4"), [(1, 0.5), (2, 1.0)]),
        (np.array(["a", "b"]), [[1], {2}], [("a", [1]), ("b", {2})]),
        (pa.array(["a", None]), pa.array([None, 1]), [("a", None), (None, 1)]),
        (
            pa.array(["x", "a", "a"]).dictionary_encode()[1:],
            np.array([True, False]),
            [("a", True), ("a", False)],
        ),
        (pa.chunked_array([[1], [2]]), np.array([2**63, 1], "u8"), [(1, 2**63), (2, 1)]),
        ((pa.array([b"a"]), 7), (np.arange(1), "x"), [((b"a", 7), (0, "x"))]),
        ("all", np.arange(4).reshape(2, 2), [("all", np.array([0, 1])), ("all", np.array([2, 3]))]),
        ("total", pc.sum(pa.array([1, 2])), [("total", 3)]),
        (np.arange(2), np.ma.array([1, 2], mask=[0, 1]), [(0, 1), (1, None)]),
        ([], [], []),
    ],
)
def test_what_a_batch_mapper_may_yield(keys, items, expected):
    assert yielding(keys, items) == repr(expected)


class ArrowArray:
    def __arrow_c_array__(self, requested_schema=None):
        return pa.array([BIG, None]).__arrow_c_array__()


BIG, DAY = 2**60 + 1, datetime.datetime(2026, 1, 2)
TABLE = [{"a": BIG, "b": "x"}, {"a": None, "b": "y"}]
COLUMNS = {"a": [BIG, None], "b": ["x", "y"]}


@pytest.mark.parametrize(
    "given, expected",
    [
        (COLUMNS, TABLE),
        ({"a": pa.array([BIG, None]), "b": np.array(["x", "y"])}, TABLE),
        ({"in": {"a": np.arange(2)}}, [{"in": {"a": 0}}, {"in": {"a": 1}}]),
        ({"a": 1, "b": "xy"}, [{"a": 1, "b": "xy"}]),
        ([{"a": [1, 2], "n": 3}], [{"a": [1, 2], "n": 3}]),
        (pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
        (pd.Index([BIG, None], dtype="Int64"), [BIG, None]),
        (pd.array([True, None]), [True, None]),
        (pd.Series([0.5, None]), [0.5, None]),
        (pd.Series(["x", None]), ["x", None]),
        (pd.Series([BIG, None], dtype="Int64").astype("category"), [BIG, None]),
        (pd.Categorical(["x", 1, None]), ["x", 1, None]),
        (pd.Series([DAY, pd.NaT]), [DAY, None]),
        (pd.Series([1, 2.5, pd.NA, pd.NaT, {1}], dtype=object), [1, 2.5, None, None, {1}]),
        (pd.period_range("2026-01", periods=1, freq="M"), [pd.Period("2026-01")]),
        (pd.MultiIndex.from_tuples([("a", 1)]), [("a", 1)]),
        (pd.DataFrame(COLUMNS, index=[5, 3], dtype=object), TABLE),
        (pd.DataFrame({**COLUMNS, "a": pd.array(COLUMNS["a"], "Int64")}), TABLE),
        (pd.DataFrame({"k": ["x", "x"], "n": [1, 2]}).groupby("k").sum(), [{"k": "x", "n": 3}]),
        (pd.DataFrame({"n": [1, 2]}).agg(["max"]), [{"index": "max", "n": 2}]),
        (
            pd.DataFrame({"k": ["x"], "n": [2]}).groupby("k").apply(lambda rows: rows.agg(["max"])),
            [{"k": "x", "level_1": "max", "n": 2}],
        ),
        (
            pa.array([(0, 2, 3000), None], pa.month_day_nano_interval()),
            [datetime.timedelta(2, microseconds=3), None],
        ),
        (pl.Series([BIG, None]), [BIG, None]),
        (pl.Series(["x", None], dtype=pl.Categorical), ["x", None]),
        (pl.Series([["x"], None, []]), [["x"], None, []]),
        (pl.Series([{"a": "x"}, None]), [{"a": "x"}, None]),
        (pl.Series([DAY, None]), [DAY, None]),
        (pl.Series([{1}], dtype=pl.Object), [{1}]),
        (pl.DataFrame(COLUMNS), TABLE),
        (np.ma.array([BIG, 0], mask=[0, 1]), [BIG, None]),
        (np.ma.array(np.zeros(2, "M8[D]"), mask=[0, 1]), [np.datetime64("1970-01-01"), None]),
        (ArrowArray(), [BIG, None]),
        (pa.table(COLUMNS).to_reader(), TABLE),
    ],
)
def test_columns_and_tables_keep_their_types_and_nulls(given, expected):
    assert yielding("k", given) == repr([("k", item) for item in expected])


@pytest.mark.parametrize("given", [{"a": np.arange(2), "n": 3}, {"a": [1, 2], "b": [1]}])
def test_a_dict_that_could_mean_two_things_is_refused(given):
    with pytest.raises(mr.JobFailed, match=r"For a table, .* For one value, "):
        yielding(np.arange(2), given)


def test_arrays_of_unequal_length_are_an_error():
    with pytest.raises(mr.JobFailed, match="equally long"):
        yielding([1, 2], [1])


def test_an_array_is_what_it_was_when_yielded():
    @mr.batch
    def mapper(source, batch):
        numbers = np.zeros(1, np.int64)
        for _ in range(2):
            numbers += 1
            yield numbers, pa.array(numbers)

    assert list(mr.test(mr.Step(mapper), ["x"]).pairs()) == [(1, 1), (2, 2)]


def test_the_columns_of_each_format():
    pq.write_table(pa.table({"a": [1]}), "in.parquet")
    paths = [
        write("in.txt", "x"),
        write("in.csv", "a\n1"),
        write("in.jsonl", '{"a":1}\n{"b":"x"}\n'),
        "in.parquet",
    ]
    assert [row for _, row in pairs_of(mr.Step(rows), paths)] == [
        {"line": "x"},
        {"a": "1"},
        {"a": 1, "b": None},
        {"a": None, "b": "x"},
        {"a": 1},
    ]
    after_step = mr.Job(mr.Step(lambda *_: [("k", [1])]), mr.Step(rows))
    assert pairs_of(after_step, "in.txt") == [(None, {"key": "k", "value": [1]})]


@mr.batch
def integers(source, batch):
    mr.increment("rows", len(batch))
    yield pc.cast(batch["line"], pa.int64()), 1


def test_a_failing_batch_is_traced_to_its_record():
    with pytest.raises(mr.JobFailed, match="in:701\n  record: oops"):
        pairs_of(mr.Step(integers), write("in", "1\n" * 700 + "oops\n" + "1\n" * 99))


def test_only_the_bad_records_of_a_batch_are_skipped():
    path = write("in", b"1\noops\n2\n\xff\n3\n")
    result = mr.run(mr.Step(integers), path, skip_bad_records=2)
    assert [key for key, _ in result.pairs()] == [1, 2, 3] and result.counters == {"rows": 3}
    assert sorted(entry["line"] for entry in result.rejected()) == [2, 4]


MIXTURES = [
    [1, 2.5, 3, 4.0, None, 2**53 + 1, 2**63, -1],
    [1.5, True, "1", 1],
    [[1], [], [2.5], [None, 3], "x"],
    [{"n": 1}, {"n": 1.5}, None, {"n": "x"}],
]


@pytest.mark.parametrize("items", MIXTURES)
@pytest.mark.parametrize("split_bytes", [5, 30, 999])
def test_a_json_value_has_the_type_that_it_was_written_with(items, split_bytes):
    path = write("in.jsonl", "".join(json.dumps({"v": item}) + "\n" for item in items))
    found = pairs_of(mr.Step(rows), path, split_bytes=split_bytes)
    assert repr([row["v"] for _, row in found]) == repr(items)


@pytest.mark.parametrize(
    "items", [*MIXTURES, ["x", b"y"], [(1, None), (1.5, 2), (1,), [(1, 2)]], [(1, 2), (1.5, 2)]]
)
def test_a_pair_has_the_type_that_it_was_yielded_with(items):
    passing = mr.batch(lambda _, batch: [(batch["key"], batch["value"])])
    job = mr.Job(mr.Step(lambda *_: enumerate(items)), mr.Step(passing))
    assert repr(list(mr.test(job, [0]).pairs())) == repr(list(enumerate(items)))


def test_records_of_one_type_stay_in_one_batch():
    sizes = mr.Step(mr.batch(lambda _, batch: [("rows", len(batch))]))
    records = [{"v": 1}, {"v": None}, {"w": [0, 0.5]}, {"v": 2, "w": [1.5]}, {"v": 2.5}]
    assert list(mr.test(sizes, records).pairs()) == [("rows", 4), ("rows", 1)]


@pytest.mark.parametrize("bad", [[1, "1"], [2**53 + 1, 0.5], 2**64])
@pytest.mark.parametrize("split_bytes", [5, 999])
def test_a_record_that_arrow_would_alter_is_a_bad_record(bad, split_bytes):
    path = write("in.jsonl", "".join(json.dumps({"v": v}) + "\n" for v in ([1], bad, [2])))
    with pytest.raises(mr.JobFailed, match=r"(?s)in 'v'.*without @mr\.batch.*in.jsonl:2"):
        pairs_of(mr.Step(rows), path, split_bytes=split_bytes)
    found = pairs_of(mr.Step(rows), path, split_bytes=split_bytes, skip_bad_records=1)
    assert found == [(None, {"v": [1]}), (None, {"v": [2]})]


def test_halves_of_a_batch_keep_its_columns():
    step = mr.Step(mr.batch(lambda _, batch: [(batch["k"], pc.divide(batch["v"], batch["d"]))]))
    path = write(
        "in.jsonl", '{"k":1,"v":1,"d":1}\n{"k":2,"d":1}\n{"k":3,"v":1,"d":0}\n{"k":4,"d":1}\n'
    )
    assert pairs_of(step, path, skip_bad_records=1) == [(1, 1), (2, None), (4, None)]


def test_tuples_pass_through_a_batch_mapper():
    passing = mr.batch(lambda _, batch: [(batch["key"], batch["value"])])
    job = mr.Job(mr.Step(lambda *_: [(("a", (1, 2.5)), (1, "x"))]), mr.Step(passing))
    assert list(mr.test(job, [0]).pairs()) == [(("a", (1, 2.5)), (1, "x"))]
