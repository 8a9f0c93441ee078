import copy
import gzip
import operator
import os
import pickle
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, pairs_of, run_inline, write

import mapmill as mr
from mapmill.columns.nanoseconds import total_ns, with_ns
from mapmill.columns.objects import Map, to_objects

COPY = mr.Step(lambda _, row: [(None, row)])
COPY_BATCHES = mr.Step(mr.batch(lambda _, batch: [(None, batch)]))
BOTH_WAYS = pytest.mark.parametrize("step", [COPY, COPY_BATCHES], ids=["records", "batches"])
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
TAGS = pa.map_(pa.string(), pa.int64())
EPOCH = datetime(1970, 1, 1)


def saved(columns, **options):
    pq.write_table(pa.table(columns), "in.parquet", **options)
    return "in.parquet"


def rows_of(path, step=COPY, **options):
    return [row for _, row in pairs_of(step, path, **options)]


def replace_once(path, old, new):
    data = Path(path).read_bytes()
    assert data.count(old) == 1
    return write(path, data.replace(old, new))


@BOTH_WAYS
def test_ordinary_types_are_what_arrow_makes_of_them(step):
    moment = datetime(1969, 3, 4, 5, 6, 7, 8000)
    samples = [
        *[(7, kind) for kind in (pa.int8(), pa.uint16(), pa.int32(), pa.float32())],
        *[(moment, pa.timestamp("ms", zone)) for zone in (None, "UTC", "Asia/Tokyo", "-03:30")],
        *[(moment.time(), kind) for kind in (pa.time32("ms"), pa.time64("us"), pa.time64("ns"))],
        *[("é", kind) for kind in (pa.large_string(), pa.dictionary(pa.int8(), pa.string()))],
        (2**64 - 1, pa.uint64()),
        (True, None),
        (b"\xff", pa.binary(1)),
        (date(1, 1, 1), None),
        (-timedelta(1, 2), pa.duration("s")),
        (Decimal("1.10"), None),
        (uuid.UUID(int=5).bytes, pa.uuid()),
        ([{"a": [1, None]}, None], None),
        ([1], pa.large_list(pa.int8())),
        ([0.5, 2], pa.list_(pa.float32(), 2)),
        ({"a": {"b": moment}}, None),
    ]
    columns = {
        f"{at}{rows}": pa.array([value if flag == "v" else None for flag in rows], kind)
        for at, (value, kind) in enumerate(samples)
        for rows in ("vvvv", "-v-v")
    }
    expected = pq.read_table(saved(columns)).to_pylist()
    found = rows_of("in.parquet", step)
    assert found == expected
    assert [list(map(str, row.values())) for row in found] == [
        list(map(str, row.values())) for row in expected
    ]


@BOTH_WAYS
def test_int96_times_reach_every_year(step):
    moments = [datetime(2031, 5, 4, 1, 2, 3, 4), datetime(9999, 12, 31), datetime(1, 1, 1), None]
    rows = [{"at": each, "in": [{"at": each}], "by": {"k": each}} for each in moments]
    us = pa.timestamp("us")
    kinds = {"at": us, "in": pa.list_(pa.struct({"at": us})), "by": pa.map_(pa.string(), us)}
    path = saved(pa.Table.from_pylist(rows, pa.schema(kinds)), **INT96)
    assert rows_of(path, step) == rows


def int96_with_nanoseconds(moments):
    """Arrow writes no such file, so the first time gets its 789 nanoseconds afterwards."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    path = saved({"at": [[each] for each in moments]}, **options, **INT96)
    return replace_once(path, (123456000).to_bytes(8, "little"), (123456789).to_bytes(8, "little"))


@pytest.mark.parametrize("years", [(2020, 2021), (2020, 9999), (9999, 2020)])
def test_int96_times_keep_their_nanoseconds(years):
    path = int96_with_nanoseconds(
        [datetime(years[0], 1, 1, 0, 0, 0, 123456), datetime(years[1], 1, 1)]
    )
    expected = [f"{years[0]}-01-01 00:00:00.123456789", f"{years[1]}-01-01 00:00:00"]
    assert [str(row["at"][0]) for row in rows_of(path)] == expected
    if 9999 in years:
        with pytest.raises(mr.JobFailed, match=r"(?s)without @mr\.batch.*in.parquet:1"):
            rows_of(path, COPY_BATCHES)
    else:
        assert [str(row["at"][0]) for row in rows_of(path, COPY_BATCHES)] == expected


NANOSECONDS = {
    "at": pa.array([1_800_000_000_000_000_250, -1, 1000, None], pa.timestamp("ns")),
    "utc": pa.array([[5], [], None, [2000]], pa.list_(pa.timestamp("ns", "UTC"))),
    "clock": pa.array([1, 86_399_999_999_999, 1000, None], pa.time64("ns")),
    "took": pa.array([1, -1, 1000, None], pa.duration("ns")),
}


@BOTH_WAYS
def test_nanoseconds_are_written_back_exactly(step):
    run_inline(step, saved(NANOSECONDS), "out.parquet")
    assert pq.read_table("out.parquet").equals(pa.table(NANOSECONDS))
    path = saved(pa.table(NANOSECONDS).drop_columns("took")[:1])
    run_inline(step, path, "out.jsonl")
    assert Path("out.jsonl").read_text() == (
        '{"at":"2027-01-15T08:00:00.000000250","utc":["1970-01-01T00:00:00.000000005+00:00"],'
        '"clock":"00:00:00.000000001"}\n'
    )
    run_inline(step, path, "out.csv")
    assert "\n2027-01-15T08:00:00.000000250," in Path("out.csv").read_text()


def test_whole_microseconds_have_the_plain_types():
    row = rows_of(saved(NANOSECONDS))[2]
    assert [type(row[name]) for name in ("at", "clock", "took")] == [datetime, time, timedelta]


def test_pandas_is_not_imported():
    write("in.jsonl", '{"a":1,"b":["x",null],"c":{}}\n{"a":1.5}\n')
    code = f"""if True:
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        import mapmill as mr
        from support import run_inline
        run_inline(mr.Step(lambda _, row: [(None, row)]), "in.parquet", "a.parquet")
        copy = mr.Step(mr.batch(lambda _, batch: [(None, batch)]))
        run_inline(copy, ["in.parquet", "in.jsonl"], "b.parquet")
        assert "pandas" not in sys.modules
    """
    saved(NANOSECONDS)
    subprocess.run([sys.executable, "-c", code], check=True)


TICKS = st.integers(-3000, 3000) | st.integers(-(2**61), 2**61)


@given(TICKS, TICKS)
def test_nanosecond_values_behave_as_their_numbers_do(a, b):
    x, y = to_objects(pa.array([a, b], pa.timestamp("ns")))
    p, q = to_objects(pa.array([a, b], pa.duration("ns")))
    for compare in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert compare(x, y) == compare(p, q) == compare(a, b)
    assert total_ns(x - y) == total_ns(p - q) == a - b
    assert total_ns(p + q) == total_ns(q + x - EPOCH) == a + b
    assert (total_ns(-p), total_ns(abs(p)), total_ns(3 * p)) == (-a, abs(a), 3 * a)
    assert not b or (p // q, total_ns(p % q)) == divmod(a, b)
    for value in (x, p, x.time(), x.replace(tzinfo=UTC).astimezone()):
        assert len({value, pickle.loads(pickle.dumps(value)), copy.deepcopy(value)}) == 1


def test_replacing_the_microseconds_replaces_the_whole_fraction():
    moment = with_ns(EPOCH, 5)
    assert moment.replace(microsecond=0) == EPOCH
    assert str(moment.replace(year=2000)) == "2000-01-01 00:00:00.000000005"


@BOTH_WAYS
@pytest.mark.parametrize("split_bytes", [100, 10**6])
def test_maps_are_dicts_and_are_copied_as_maps(step, split_bytes):
    rows = [
        {"tags": {}, "deep": [{"by": {}}]},
        {"tags": {"size": 3, "age": None}, "deep": [{"by": {7: {"x": 1}}}]},
        {"tags": None, "deep": None},
        {"tags": {"other": 1}, "deep": [{"by": None}]},
    ]
    schema = pa.schema(
        {"tags": TAGS, "deep": pa.list_(pa.struct({"by": pa.map_(pa.int64(), TAGS)}))}
    )
    path = saved(pa.Table.from_pylist(rows, schema), row_group_size=1)
    assert rows_of(path, step) == rows
    run_inline(step, path, "out.parquet", split_bytes=split_bytes)
    assert pq.read_table("out.parquet").to_pylist(maps_as_pydicts="strict") == rows


@pytest.mark.parametrize(
    "column, problem",
    [
        (pa.array([[("a", 1)], [("a", 1), ("a", 2)], []], TAGS), "same key twice"),
        (pa.array([0, 253_402_300_800_000, None], pa.timestamp("ms")), "years 1 to 9999"),
        (pa.array([[0], [-800_000], []], pa.list_(pa.date32())), "years 1 to 9999"),
        (pa.array([0, 253_402_300_799_000, 0], pa.timestamp("ms", "+02:00")), "years 1 to 9999"),
        (pa.array([0, 2**62, 0], pa.duration("s")), "duration"),
        (pa.array([b"a", b"\xff", None]).view(pa.string()), "UTF-8"),
    ],
)
def test_a_value_that_python_cannot_hold_is_one_bad_record(column, problem):
    path = saved({"id": [1, 2, 3], "odd": column})
    assert rows_of(path, mr.Step(lambda _, row: [(None, row["id"])])) == [1, 2, 3]
    ids = mr.Step(lambda _, row: [(None, row["id"] or row["odd"])])
    with pytest.raises(mr.JobFailed, match=f"(?s)in 'odd'.*{problem}.*in.parquet:2.*'id': 2"):
        rows_of(path, ids)
    assert rows_of(path, ids, skip_bad_records=1) == [1, 3]


@pytest.mark.parametrize("encode", [lambda texts: texts, pc.dictionary_encode])
def test_invalid_text_is_one_bad_record_of_a_batch(encode):
    path = saved({"text": encode(pa.array([b"a", b"\xff", b"c"]).view(pa.string()))})
    assert rows_of(path, COPY_BATCHES, skip_bad_records=1) == [{"text": "a"}, {"text": "c"}]


@pytest.mark.parametrize("claimed", [0, 2, 60])
@pytest.mark.parametrize("split_bytes", [50, 10**6])
def test_a_wrong_row_count_in_the_footer_loses_no_row(claimed, split_bytes):
    path = saved({"id": range(6)}, row_group_size=2)
    # The file's num_rows, and the start of its list of three row groups.
    replace_once(path, b"\x16\x0c\x19\x3c", bytes([0x16, 2 * claimed, 0x19, 0x3C]))
    assert pq.read_metadata(path).num_rows == claimed
    assert rows_of(path, split_bytes=split_bytes) == [{"id": at} for at in range(6)]


@pytest.mark.parametrize("pack", [gzip.compress, bytes], ids=["outside", "inside"])
@pytest.mark.parametrize("split_bytes", [500, 10**6])
def test_a_file_named_parquet_gz(pack, split_bytes):
    data = Path(saved({"id": range(99)}, compression="gzip", row_group_size=10)).read_bytes()
    path = write("in.parquet.gz", pack(data))
    assert rows_of(path, split_bytes=split_bytes) == [{"id": at} for at in range(99)]


def written(rows, split_bytes):
    path = write("in.txt", "".join(f"{at}\n" for at in range(len(rows))))
    step = mr.Step(lambda _, line: [(None, rows[int(line)])])
    run_inline(step, path, "out.parquet", split_bytes=split_bytes)
    return pq.read_table("out.parquet").to_pylist(maps_as_pydicts="strict")


@pytest.mark.parametrize("split_bytes", [2, 999])
class TestWriting:
    def test_uint64(self, split_bytes):
        rows = [{"n": n, "deep": [{"n": n}]} for n in (7, None, 2**63, 2**64 - 1)]
        assert written(rows, split_bytes) == rows

    @pytest.mark.parametrize("wrap", [lambda n: n, lambda n: {"n": [n]}])
    def test_negative_beside_huge(self, split_bytes, wrap):
        with pytest.raises(mr.JobFailed, match=r"both negative numbers and those of 2\*\*63"):
            written([wrap(-1), wrap(2**63)], split_bytes)

    def test_dicts_that_are_always_empty(self, split_bytes):
        rows = [{"a": {}, "b": [{}], "c": {"d": {}}}, {"a": None, "b": [], "c": {"d": None}}]
        assert written(rows, split_bytes) == rows

    def test_what_pandas_counts_as_missing_is_null(self, split_bytes):
        found = written([{"at": at} for at in (EPOCH, pd.NaT, pd.NA)], split_bytes)
        assert found == [{"at": EPOCH}, {"at": None}, {"at": None}]

    def test_maps_beside_plain_dicts(self, split_bytes):
        rows = [{"m": {"a": 1}, "n": Map(a=None)}, {"m": Map(b=2), "n": {}}, {"m": {}, "n": Map()}]
        assert written(rows, split_bytes) == rows

    def test_dicts_that_are_empty_at_first(self, split_bytes):
        found = written([{"a": {}}, {"a": {"b": 1}}], split_bytes)
        assert found == [{"a": {"b": None}}, {"a": {"b": 1}}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "none", "use_dictionary": False},
        {"compression": "zstd", "data_page_version": "2.0", "use_dictionary": False},
        {"compression": "gzip", "write_page_checksum": True, "write_batch_size": 70},
        {"compression": "lz4"},
    ],
)
def test_pages_that_do_not_fit_give_the_same_records(options):
    texts = [None if at % 9 == 0 else os.urandom(at % 5 * 20_000).hex() for at in range(100)]
    table = pa.table(
        {
            "id": range(100),
            "text": texts,
            "turns": [
                [{"n": 1, "said": text and text.encode()}] if text else None for text in texts
            ],
            "kind": pc.dictionary_encode(pa.array(["a", "b"] * 50)),
        }
    )
    assert rows_of(saved(table, **options), buffer_bytes=1 << 19) == table.to_pylist()


def test_damage_to_the_header_of_a_large_page_is_called_that():
    texts = [f"{at}{'x' * 30_000}" for at in range(200)]
    options = {"compression": "zstd", "data_page_version": "2.0", "write_statistics": False}
    data = Path(saved({"text": texts}, use_dictionary=False, **options)).read_bytes()
    for at in range(4, 32):
        write("in.parquet", data[:at] + bytes([data[at] ^ 0x19]) + data[at + 1 :])
        try:
            assert rows_of("in.parquet", buffer_bytes=1 << 18) == [{"text": each} for each in texts]
        except mr.JobFailed as error:
            assert "in.parquet cannot be read as Parquet" in error.failure.message


def test_the_summary_tells_of_a_page_that_is_larger_than_a_workers_share():
    path = saved({"text": [str(at) * 10**6 for at in range(5)]})
    (note,) = run_inline(COPY, path, "out", buffer_bytes=1 << 19).notes
    assert note.startswith("a Parquet page of 4.8 MB") and "--memory" in note
    assert not run_inline(COPY, path, "roomy", buffer_bytes=1 << 22).notes


@given(
    st.lists(st.none() | st.integers(-(10**9) + 1, 10**9 - 1)),
    st.sampled_from([pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256]),
    st.integers(-3, 9),
)
def test_decimals_keep_the_digits_that_arrow_gives(numbers, kind, scale):
    column = pa.array([at and Decimal(at) for at in numbers], kind(9, 0)).view(kind(9, scale))
    assert repr(to_objects(column)) == repr(column.to_pylist())


@pytest.mark.parametrize("zone", ["America/New_York", "-03:30", "+00:00"])
def test_times_in_a_zone_through_a_year_of_clock_changes(zone):
    column = pa.array(range(0, 366 * 86_400, 3600), pa.timestamp("s", zone))
    expected = [(at.isoformat(), at.fold) for at in column.to_pylist()]
    assert [(at.isoformat(), at.fold) for at in to_objects(column)] == expected
