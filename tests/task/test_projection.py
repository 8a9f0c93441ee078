import gzip
import json
import random
import sys
from datetime import datetime
from functools import partial, wraps
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, job_file, pairs_of, run_inline, write

import mapmill as mr
from mapmill.client.output_reader import OutputReader
from mapmill.storage.routing import RoutingStore
from mapmill.task.projection import can_reuse_record, columns_of

FORMATS = pytest.mark.parametrize("format", ["parquet", "csv", "jsonl"])


def columns(mapper):
    found = columns_of(mr.Job(mr.Step(mapper)))
    return found if found is None else "".join(sorted(found))


def callers_variables():
    return sys._getframe(1).f_locals


def compiled(body):
    names = {"sys": sys, "peek": locals, "callers_variables": callers_variables}
    names["Helpers"] = type("Helpers", (), {"look": callers_variables})
    names["module"] = sys.modules[__name__]
    exec("def mapper(source, row):\n " + body.replace("\n", "\n "), names)
    return names["mapper"]


BODIES = {
    "yield 1, 2": "",
    "yield row['a'], row['b'][0] + row['a']": "ab",
    "yield source, row['a']": "a",
    "x = source; row['a']": "a",
    "yield row.get('a'), row.get('b', 0)": "ab",
    "yield row.get('a', row['b']), row.get('c', row.get('d', [])).x": "abcd",
    "yield row.get('a', f(source, 1).g()), row.get('b', {}), row.get('c', -source)": "abc",
    "yield [row['a'] for _ in row['b']], sum(row.get('c') for _ in source)": "abc",
    "yield (lambda: lambda: row['a']), (lambda row: row)": "a",
    "yield f'{row[\"a\"]}', (source if source else row)['b']": "ab",
    "".join(f"x{at} = {at}.5\n" for at in range(300)) + "yield row['a'], row.get('b', 1)": "ab",
    **dict.fromkeys(
        [
            "yield source, row",
            "yield row, 'a'",
            "yield f(row, 'a')",
            "yield source[row, 'a']",
            "other = row",
            "row = row['a']",
            "source, row = row['a'], 1",
            "del row",
            "row['a'] = 1",
            "row['a'] += 1",
            "del row['a']",
            "yield row[source]",
            "yield row[0]",
            "yield row['a' if source else 'b']",
            "yield row['a' + source]",
            "yield row.get(source, 'a')",
            "yield row.get('a' + source)",
            "yield row.get('a' + source, 1)",
            "yield row.get('a'.upper())",
            "yield row.get('a'.upper(), 1)",
            "yield row.get('a'.strip(source))",
            "yield row.get('a'[source:], 1)",
            "yield row.get('a' < source < 'c', 1)",
            "yield row.get('a', row)",
            "yield row.get, 'a'",
            "yield row.pop('a')",
            "yield len(row), 1",
            "yield {**row}",
            "if row: pass",
            "yield [row for _ in source]",
            "yield lambda: row",
            "yield lambda row=row: 1",
            "def f():\n nonlocal row\n row = 1",
            "class C:\n x = row",
            "match row:\n case {'a': 1}: pass",
            "yield locals()",
            "yield peek()",
            "yield eval('row')",
            "yield sys._getframe()",
            "yield callers_variables()",
            "yield module.callers_variables()",
            "yield Helpers.look()",
            "yield table.query('x == @row.get(1)')",
        ]
    ),
}


@pytest.mark.parametrize("body, expected", BODIES.items(), ids=[body[-50:] for body in BODIES])
def test_the_columns_that_code_can_reach(body, expected):
    assert columns(compiled(body)) == expected


def test_the_record_is_found_in_every_kind_of_callable():
    def three(first, second, third):
        yield first["x"], second["a"], third["b"]

    def wrapping(*arguments):
        return three(*arguments)

    class Mapper:
        __call__ = method = three

    class Static:
        __call__ = staticmethod(three)

    class Other(Mapper):
        def __new__(cls):
            return wrapping

    assert columns(three) == columns(partial(three, third=1)) == "a"
    for mapper in (partial(three, 1), Mapper, Mapper(), Mapper().method, partial(Mapper, 1)):
        assert columns(mapper) == "b"
    batch = mr.batch(lambda _, batch: batch["a"])
    for mapper in (None, wraps(three)(wrapping), Static, Static(), Other, print, batch):
        assert columns(mapper) is None


def saved(format, rows, **options):
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "in.parquet", **options)
    elif format == "csv":
        write("in.csv", "\n".join(",".join(row) for row in [rows[0], *map(dict.values, rows)]))
    else:
        write("in.jsonl", "\n".join(map(json.dumps, rows)))
    return f"in.{format}"


def skipped():
    path = Path("out/_rejected.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def outcome(job, path, **options):
    try:
        run_inline(job, path, "out", output_format="pairs", overwrite=True, **options)
    except mr.JobFailed as error:
        return error.failure.message, error.failure.place
    return repr(list(OutputReader.at("out").pairs())), skipped()


def picky(source, row):
    if row.get("c") in (1, "1"):
        raise ValueError(row["a"])
    yield None, (row["a"], row.get("c", "none"))


def assert_same_as_whole(path, skips, **options):
    assert columns(picky) == "ac" and columns(whole := lambda *both: picky(*both)) is None
    options |= {"skip_bad_records": 100 * skips, "max_attempts": 1}
    assert outcome(mr.Step(picky), path, **options) == outcome(mr.Step(whole), path, **options)


NAMES = st.lists(st.sampled_from("abcd"), min_size=1, unique=True)
ARROW = [
    (pa.int64(), st.integers(0, 3)),
    (pa.string(), st.sampled_from(["1", "é", ""])),
    (pa.timestamp("us"), st.datetimes()),
    (pa.list_(pa.int8()), st.lists(st.integers(0, 3), max_size=2)),
    (pa.struct({"a": pa.int8(), "c": pa.int8()}), st.just({"a": 1, "c": 2})),
]


@pytest.mark.slow
@given(st.data(), NAMES, st.integers(1, 8), st.booleans(), st.booleans())
def test_parquet_gives_what_whole_records_give(data, names, count, skips, int96):
    table = {}
    for name in names:
        kind, items = data.draw(st.sampled_from(ARROW))
        rows = st.lists(items | st.none(), min_size=count, max_size=count)
        table[name] = pa.array(data.draw(rows), kind)
    pq.write_table(pa.table(table), "in.parquet", 3, use_deprecated_int96_timestamps=int96)
    assert_same_as_whole("in.parquet", skips)


CELLS = st.sampled_from([b"1", b"2", b"x", b"", b'"a,\nb"', b'"q""', b"\xff", "é".encode()])


@pytest.mark.slow
@given(st.data(), NAMES, st.booleans())
def test_csv_gives_what_whole_records_give(data, names, skips):
    row = st.lists(CELLS, min_size=len(names), max_size=len(names)) | st.lists(CELLS, max_size=5)
    lines = [",".join(names).encode(), *map(b",".join, data.draw(st.lists(row, max_size=5)))]
    assert_same_as_whole(write("in.csv", b"\n".join(lines)), skips)


ODD_JSON = [
    *(b"NaN", b"1e999", b"01", b"1.", b"-", b"1e", b"tru", b"[1,]", b"{1:2}", b'{"a":1,}'),
    *(b'"\xff"', b'"\\ud800"', b'"\\x"', b'"\\u12"', b'"\t"', b"7" * 4301, b"[" * 9999),
]
VALUES = st.sampled_from([b"1", b"2.5", b"null", b'"x"', b'{"a":[1]}', b"9" * 30])
KEYS = st.sampled_from([b'"a"', b'"b"', b'"c"', b'"\\u0061"', b'""', '"é"'.encode()])
OBJECTS = st.lists(st.tuples(KEYS, VALUES).map(b":".join), max_size=4).map(
    lambda fields: b"{%b}" % b",".join(fields)
)


@pytest.mark.slow
@given(st.lists(OBJECTS | OBJECTS | VALUES | st.just(b""), max_size=4), st.booleans())
def test_json_gives_what_whole_records_give(lines, skips):
    assert_same_as_whole(write("in.jsonl", b"\n".join(lines)), skips)


@pytest.mark.slow
@pytest.mark.parametrize("value", ODD_JSON, ids=lambda value: repr(value[:9]))
def test_json_that_is_not_read_is_still_checked(value):
    assert_same_as_whole(write("in.jsonl", b'{"a":1}\n{"a":2,"b":%b}' % value), skips=True)


def test_json_names_beyond_ascii():
    path = write("in.jsonl", '{"\\u00e9":1,"":2}')
    assert pairs_of(mr.Step(lambda _, row: [(row["é"], row.get(""))]), path) == [(1, 2)]


def with_bad_year():
    times = pa.array([0, 2**62, 0], pa.timestamp("us"))
    pq.write_table(pa.table({"a": [1, 2, 3], "at": times}), "in.parquet")
    return "in.parquet"


def test_an_unreadable_value_matters_only_if_some_step_reads_it():
    first = mr.Step(lambda _, row: [(row["a"], 0)], name="first")
    assert pairs_of(first, with_bad_year()) == [(1, 0), (2, 0), (3, 0)]
    second = mr.Step(lambda _, row: [(row["at"].year, 0)], name="second", input="input")
    job = mr.Job(first, second, mr.Step(input=["first", "second"]))
    pairs, (entry,) = outcome(job, "in.parquet", skip_bad_records=1)
    assert pairs == repr([(1, 0), (3, 0), (1970, 0), (1970, 0)])
    assert (entry["line"], entry["record"]) == (2, "{'a': 2, 'at': '<unreadable>'}")


@pytest.mark.parametrize("kinds", ["br", "rb", "brr", "bbr", "rbr"])
def test_a_row_that_any_step_cannot_convert_is_listed_once(kinds):
    times = pa.array([0, 2**62, 0, 2**62], pa.timestamp("us"))
    texts = pa.array([b"a", b"b", b"\xff", b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"at": times, "text": texts}), "in.parquet")
    mappers = {"b": mr.batch(lambda _, rows: [("b", len(rows))]), "r": lambda *_: [("r", 1)]}
    steps = [mr.Step(mappers[kind], name=f"s{at}", input="input") for at, kind in enumerate(kinds)]
    job = mr.Job(*steps, mr.Step(input=[step.name for step in steps], reducer=mr.sum))
    pairs, entries = outcome(job, "in.parquet", skip_bad_records=3, reducers=1)
    assert pairs == repr([("b", 2 * kinds.count("b")), ("r", kinds.count("r"))])
    assert sorted(entry["line"] for entry in entries) == [2, 3, 4]


@pytest.mark.slow
def test_check_accepts_an_unreadable_value_that_is_not_read():
    cli("check", job_file("def mapper(_, row): yield row['a'], 1"), with_bad_year())


def test_int96_times_that_need_both_units():
    times = [datetime(1, 1, 1), datetime(2000, 1, 1)]
    fine = pa.array([1, 2], pa.timestamp("ns"))
    table = pa.table({"fine": fine, "b": [1, 2], "old": times, "a": [3, 4]})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    step = mr.Step(lambda _, row: [(row["a"], (row["old"], row["fine"].nanosecond))])
    assert pairs_of(step, "in.parquet") == [(3, (times[0], 1)), (4, (times[1], 2))]


def test_a_damaged_column_that_is_not_read_does_not_hide_a_failure():
    path = saved("parquet", [{"b": "x" * 99, "a": 1, "c": 1}])
    data = Path(path).read_bytes()
    write(path, data[:4] + b"\xff" * 20 + data[24:])
    message, place = outcome(mr.Step(picky), path)
    assert "ValueError" in message and place.text == "{'c': 1, 'a': 1}"


def rows_failing_at(bad, count=9000):
    return [{"b": f"b{at}", "a": str(at), "c": str(int(at in bad))} for at in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "parquet.gz", "csv", "jsonl"])
def test_the_snapshot_for_debugging_has_the_whole_record(format):
    rows = rows_failing_at([8000])
    path = saved(format.removesuffix(".gz"), rows)
    if format.endswith(".gz"):
        path = write(f"{path}.gz", gzip.compress(Path(path).read_bytes()))
    code = "def mapper(_, row): yield 1 / (int(row['c']) - 1), 1"
    said = cli("run", job_file(code), path, "--max-attempts", 1, status=1).stderr
    assert "b8000" in said and repr(rows[8000]) in cli("debug", status=1).stderr


@pytest.mark.slow
def test_debug_shows_the_whole_record_and_passes_the_named_columns():
    code = "input_columns = ['a']\ndef mapper(_, row): yield row['b'], 1"
    cli("run", job_file(code), saved("parquet", [{"a": 1, "b": 2}]), status=1)
    said = cli("debug", status=1).stderr
    assert "{'a': 1, 'b': 2}" in said and "KeyError" in said


@pytest.mark.slow
def test_a_crash_names_the_whole_record():
    code = "import os\ndef mapper(_, row): row['c'] == '1' and os._exit(1) or None"
    path = saved("parquet", rows_failing_at([70], 99))
    assert "'b': 'b70'" in cli("run", job_file(code), path, status=1).stderr


def counting_bytes(monkeypatch, kind):
    sizes, read = [], kind.read

    def counted(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(kind, "read", counted)
    return sizes


def test_many_bad_records_cost_one_more_reading(monkeypatch):
    path = saved("parquet", rows_failing_at(range(0, 9000, 30)))
    sizes = counting_bytes(monkeypatch, RoutingStore)
    _, entries = outcome(mr.Step(picky), path, skip_bad_records=300)
    assert [entry["record"][:12] for entry in entries[-2:]] == ["{'b': 'b8940", "{'b': 'b8970"]
    assert len(entries) == 300 and len(sizes) < 20


@pytest.mark.slow
def test_other_columns_are_not_downloaded(bucket, monkeypatch):
    rows = [
        {"b": random.randbytes(2000), "a": at, "d": random.randbytes(2000)} for at in range(999)
    ]
    url = bucket.put("in.parquet", data := Path(saved("parquet", rows)).read_bytes())
    sizes = counting_bytes(monkeypatch, RoutingStore)
    assert pairs_of(mr.Step(picky), url) == [(None, (at, "none")) for at in range(999)]
    assert 0 < sum(sizes) < len(data) / 10


@FORMATS
@pytest.mark.parametrize("batch", [False, True])
def test_input_columns_are_all_that_a_mapper_gets(format, batch):
    rows = [{"a": "x", "b": "y", "c": "z"}] * 2
    path = saved(format, rows)

    def mapper(_, given):
        yield None, repr(given.to_pylist()[0] if batch else given)

    for names, expected in [(["c", "lacking", "a"], "{'c': 'z', 'a': 'x'}"), (["lacking"], "{}")]:
        job = mr.Job(mr.Step(mr.batch(mapper) if batch else mapper), input_columns=names)
        assert set(pairs_of(job, path)) == set(mr.test(job, rows).pairs()) == {(None, expected)}


@FORMATS
def test_a_mapper_that_reads_no_column_is_called_for_each_row(format):
    step = mr.Step(lambda _, row: [("rows", 1)], reducer=mr.sum)
    assert pairs_of(step, saved(format, rows_failing_at([]))) == [("rows", 9000)]


@FORMATS
def test_a_command_gets_whole_records(format):
    path = saved(format, [{"a": "x", "b": "y"}])
    found = pairs_of(mr.Step(mr.command("cat")), path, input_format=format)
    assert found == [(b'{"a":"x","b":"y"}', None)]


@pytest.mark.parametrize("names", ["a", [], [1], {"a"}])
def test_input_columns_must_be_a_list_of_names(names):
    with pytest.raises(mr.UsageError, match="input_columns takes a list"):
        mr.Job(mr.Step(), input_columns=names)


def numbered_file(format, count=3000):
    """Large enough for Arrow to parse the CSV, and for the mapper to be inlined."""
    rows = [{"a": str(n), "b": f"b{n}", "c": "unused"} for n in range(count)]
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
        return "in.parquet"
    return write(
        "in.csv", ("a,b,c\n" + "".join(",".join(r.values()) + "\n" for r in rows)).encode()
    )


def yields_twice(source, row):
    yield row["a"], row.get("b")
    yield row["b"], row.get("absent", row["a"])


def returns_a_list(source, row):
    return [(row["a"], row["b"]), (row["b"], row["a"])]


class ReadsLater:
    def __init__(self):
        self.later = []

    def __call__(self, source, row):
        self.later.append(lambda: [(row["a"], row["b"]), (row["b"], row["a"])])

    def finish(self):
        for pairs in self.later:
            yield from pairs()


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("mapper", [yields_twice, returns_a_list, ReadsLater])
def test_a_mapper_cannot_tell_that_its_record_is_reused(mapper, skip, format):
    step = mr.Step(mapper)
    assert can_reuse_record(mr.Job(step), step) == (mapper is not ReadsLater)
    expected = [pair for n in range(3000) for pair in [(str(n), f"b{n}"), (f"b{n}", str(n))]]
    assert pairs_of(step, numbered_file(format), skip_bad_records=skip) == expected


class KeepsErrors:
    def __init__(self):
        self.errors = []

    def __call__(self, source, row):
        try:
            int(row["b"])
        except ValueError as error:
            self.errors.append(error)

    def finish(self):
        for error in self.errors:
            yield None, error.__traceback__.tb_frame.f_locals["row"]["b"]


class KeepsErrorsAndYields(KeepsErrors):
    def __call__(self, source, row):
        try:
            int(row["b"])
        except ValueError as error:
            self.errors.append(error)
        yield None, "seen"


@pytest.mark.parametrize("mapper", [KeepsErrors, KeepsErrorsAndYields])
def test_a_kept_exception_shows_its_own_record(mapper):
    found = [value for _, value in pairs_of(mr.Step(mapper), numbered_file("csv"))]
    assert found[-3000:] == [f"b{n}" for n in range(3000)]


def test_a_record_with_named_columns_is_not_reused():
    step = mr.Step(yields_twice)
    assert not can_reuse_record(mr.Job(step, input_columns=["a", "b"]), step)


@pytest.mark.parametrize(("format", "first"), [("parquet", 1), ("csv", 2)])
@pytest.mark.parametrize("bad", [0, 1700, 2999])
def test_a_failure_on_a_reused_record_names_its_row(bad, format, first):
    def mapper(source, row):
        yield row["b"], 1 // (int(row["a"]) - bad)

    with pytest.raises(mr.JobFailed, match="ZeroDivisionError") as failed:
        pairs_of(mr.Step(mapper), numbered_file(format))
    place = failed.value.failure.place
    assert place.line == first + bad
    assert f"b{bad}" in place.text and "unused" in place.text
