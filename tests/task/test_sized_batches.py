"""`@mr.batch(size=N)`, and what a bad record costs a batch mapper."""

import functools
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import pairs_of, write

import mapmill as mr


def calls_of(size, inputs, *earlier, **options):
    calls = []
    mapper = mr.batch(size=size)(lambda source, batch: calls.append(batch.to_pylist()))
    job = mr.Job(*earlier, mr.Step(mapper))
    pairs_of(job, inputs, **options)
    return calls


def write_numbers(path, numbers):
    if path.endswith(".parquet"):
        write(path, b"")
        return pq.write_table(pa.table({"n": [str(n) for n in numbers], "x": numbers}), path)
    line = {"txt": "{}\n", "csv": "{}\n", "jsonl": '{{"n":"{}"}}\n'}[path.rpartition(".")[2]]
    write(path, "n\n" * path.endswith(".csv") + "".join(map(line.format, numbers)))


def small_files(ending):
    for file in range(7):
        write_numbers(f"in/{file}.{ending}", [3 * file + row for row in range(3)])


def refusing(bad, given, size):
    @mr.batch(size=size)
    def mapper(source, batch):
        given.append(len(batch))
        if str(bad) in batch[0].to_pylist():
            raise ValueError("bad")
        yield None, batch[0]

    return mapper


@pytest.mark.parametrize("ending", ["txt", "csv", "jsonl", "parquet"])
def test_batches_have_their_size_across_files(ending):
    small_files(ending)
    calls = calls_of(2, "in")
    assert [len(rows) for rows in calls] == [2] * 10 + [1]
    assert [next(iter(row.values())) for rows in calls for row in rows] == [*map(str, range(21))]


def passing_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


def plain(source, batch):
    yield source, len(batch)


def unused(_, batch):
    for _ in range(1):
        yield None, len(batch)


class Decorated:
    @passing_on
    def __call__(self, source, batch):
        return [(source, len(batch)) for _ in range(1)]


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    "mapper",
    [
        plain,
        passing_on(plain),
        Decorated,
        functools.partial(lambda _, source, batch: [(source, len(batch))], 0),
        lambda *args: [(args[0], len(args[1]))],
        lambda source, batch: [((lambda: source)(), len(batch))],
        lambda source, batch: [(locals()["source"], len(batch))],
    ],
)
def test_a_mapper_that_uses_its_source_gets_one_file_at_a_time(mapper, concurrency):
    write("in/a", "x\n" * 3), write("in/b", "x\n" * 2)
    step = mr.Step(mr.batch(size=2)(mapper), concurrency=concurrency)
    assert pairs_of(step, "in") == [("in/a", 2), ("in/a", 1), ("in/b", 2)]


@pytest.mark.parametrize("mapper", [unused, passing_on(unused)])
def test_a_mapper_that_ignores_its_source_gets_full_batches(mapper):
    write("in/a", "x\n" * 3), write("in/b", "x\n" * 2)
    assert [size for _, size in pairs_of(mr.Step(mr.batch(size=2)(mapper)), "in")] == [2, 2, 1]


@pytest.mark.parametrize("ending, line", [("txt", 2), ("csv", 3), ("jsonl", 2), ("parquet", 2)])
@pytest.mark.parametrize("source", ["in", "in.tar"])
def test_an_error_names_the_records_own_file_and_line(ending, line, source):
    small_files(ending)
    with tarfile.open("in.tar", "w") as archive:
        archive.add("in")
    job = mr.Job(mr.Step(refusing(4, [], 16)), input_columns=None if ending == "txt" else ["n"])
    with pytest.raises(mr.JobFailed, match=rf"in/1.{ending}:{line}\n.*4"):
        pairs_of(job, source)


@pytest.mark.slow
def test_small_files_fill_batches_on_several_workers():
    small_files("txt")
    step = mr.Step(mr.batch(size=4)(lambda _, batch: [(None, len(batch))]))
    assert [size for _, size in mr.run(step, "in", workers=2).pairs()] == [4] * 5 + [1]


def test_pairs_come_in_batches_of_the_size():
    small_files("txt")
    calls = calls_of(8, "in", mr.Step(lambda _, line: [(int(line), line)], name="first"))
    assert [len(rows) for rows in calls] == [8, 8, 5]
    assert [row["key"] for rows in calls for row in rows] == list(range(21))


def test_a_batch_ends_where_files_have_other_columns_or_types():
    write("csv/a.csv", "id,x\n1,a\n"), write("csv/b.csv", "id,y\n2,b\n")
    write("csv/c.csv", "id,y\n\n3,c\n"), write("csv/d.csv", "y,id\nd,4\n")
    assert calls_of(9, "csv") == [
        [{"id": "1", "x": "a"}],
        [{"id": "2", "y": "b"}, {"id": "3", "y": "c"}],
        [{"y": "d", "id": "4"}],
    ]
    for name, value in zip("abcd", (None, 1, 2, 2.5), strict=True):
        pq.write_table(pa.table({"v": [value]}), write(f"typed/{name}.parquet", b""))
    found = [[row["v"] for row in rows] for rows in calls_of(9, "typed")]
    assert repr(found) == "[[None, 1, 2], [2.5]]"


def test_json_files_join_as_the_records_of_one_file_would():
    write("in/a.jsonl", '{"a":1}\n'), write("in/b.jsonl", '{"b":2}\n')
    assert calls_of(9, "in") == [[{"a": 1, "b": None}, {"a": None, "b": 2}]]


def test_a_batch_never_mixes_two_inputs():
    mapper = mr.batch(size=9)(lambda _, batch: [(batch[0][0].as_py(), len(batch))])
    result = mr.test(mr.Step(mapper, input=["a", "b"]), {"a": [1, 2], "b": [3]})
    assert dict(result.pairs()) == {1: 2, 3: 1}


def test_the_last_batch_comes_before_finish():
    @mr.batch(size=4)
    class Sizes(list):
        def __call__(self, source, batch):
            self.append(len(batch))

        def finish(self):
            yield "sizes", list(self)

    assert [size for _, size in pairs_of(mr.Step(Sizes), write("in", "x\n" * 6))] == [
        4,
        2,
    ]


@pytest.mark.parametrize("size", [1, 3, 32, None])
@pytest.mark.parametrize("bad", [0, 64, 199])
def test_a_bad_record_costs_at_most_three_more_batches(size, bad):
    write_numbers("in.txt", range(200))
    given, extra = [], 3 * (size or 200)
    step = mr.Step(refusing(bad, given, size))
    with pytest.raises(mr.JobFailed, match=f"in.txt:{bad + 1}\n"):
        pairs_of(step, "in.txt")
    assert sum(given) <= min(bad + (size or 200), 200) + extra
    given.clear()
    found = pairs_of(step, "in.txt", skip_bad_records=1)
    assert [int(n) for _, n in found] == [n for n in range(200) if n != bad]
    assert sum(given) <= 200 + extra


@pytest.mark.parametrize("failing_calls", [1, 2, 3, 4, 5])
def test_an_outage_is_not_blamed_on_a_record(failing_calls):
    calls = []

    @mr.batch(size=8)
    def mapper(source, batch):
        calls.append(batch)
        if 1 < len(calls) <= 1 + failing_calls:
            raise ConnectionError
        yield None, batch[0]

    write_numbers("in.txt", range(20))
    assert [int(n) for _, n in pairs_of(mr.Step(mapper), "in.txt")] == list(range(20))


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "3"])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(mr.UsageError, match="whole number"):
        mr.batch(size=size)
    with pytest.raises(mr.UsageError, match="by name"):
        mr.batch(size)
