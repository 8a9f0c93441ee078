"""What mappers and reducers may do, and how their mistakes are told."""

import copy
import functools
import threading

import pytest
from support import cli, job_file, listed, pairs_of, write

import mapmill as mr


def failure(records=("x",), **step):
    with pytest.raises(mr.JobFailed) as raised:
        mr.test(mr.Step(**step), records)
    return str(raised.value)


def one(source, record):
    yield record, 1


def test_a_function_may_yield_return_pairs_or_return_nothing():
    results = {"list": [("a", 1)], "tuple": (("b", 2),), "items": {"c": 3}.items(), "none": None}
    found = mr.test(mr.Step(lambda _, name: results[name]), list(results))
    assert list(found.pairs()) == [("a", 1), ("b", 2), ("c", 3)]


@pytest.mark.parametrize("role", ["mapper", "combiner", "reducer"])
@pytest.mark.parametrize(
    "result",
    [
        ["ok"],
        ("US", "GB"),
        "ok",
        {("a", "b"): 1},
        [["k", 1]],
        [("k", 1, 2)],
        [("k",)],
        [b"ok"],
        5,
        ("k", 1),
    ],
    ids=repr,
)
def test_anything_but_pairs_is_an_error(role, result):
    step = {"reducer": listed, role: lambda *_: result}
    assert f"the {role}: expected (key, value) pairs" in failure(**step)


def test_a_wrong_pair_after_many_right_ones_is_caught_at_its_record():
    def mapper(source, number):
        yield ("ok" if number == 15_000 else ("o", "k"))

    assert "records:15001" in failure(range(20_000), mapper=mapper)


def test_a_combiner_must_keep_its_key():
    message = failure(mapper=one, combiner=lambda key, _: [(key.upper(), 1)], reducer=mr.sum)
    assert "must keep its key" in message and "'x'" in message


def test_a_combiner_may_not_take_its_neighbours_key():
    def combiner(key, values):
        yield "a", sum(values)

    assert "must keep its key" in failure(list("ab"), mapper=one, combiner=combiner, reducer=listed)


def test_a_combiner_that_gives_more_pairs_late_in_a_task_counts_each_call_once():
    def combiner(key, values):
        mr.increment("calls")
        yield from [(key, sum(values))] * (2 if key == 49_000 else 1)

    result = mr.test(mr.Step(one, combiner, listed), range(50_000))
    assert dict(result.pairs()) == dict.fromkeys(range(50_000), [1]) | {49_000: [1, 1]}  # noqa: RUF024
    assert result.counters == {"calls": 50_000}


def test_a_combiner_may_drop_a_key():
    step = mr.Step(one, lambda key, values: [(key, sum(values))] if key == "b" else None, listed)
    assert list(mr.test(step, list("abcb")).pairs()) == [("b", [2])]


@pytest.mark.parametrize("count", [1, 300_000])
def test_values_cannot_be_read_twice(count):
    def mean(key, values):
        yield key, sum(values) / len(list(values))

    mapper = lambda *_: [("k", 1)] * count  # noqa: E731
    assert "can be read only once" in failure(mapper=mapper, reducer=mean)
    assert "list(values)" in failure(mapper=mapper, reducer=lambda key, values: [(key, values)])


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 22])
def test_values_may_be_read_in_several_goes_or_not_to_the_end(buffer_bytes):
    def reducer(key, values):
        first = next(values)
        for second in values:  # noqa: B007
            break
        yield key, (first, second, list(values) if key == "b" else None)

    step = mr.Step(lambda _, line: [(line, n) for n in range(4)], reducer=reducer)
    found = pairs_of(step, write("in", "a\nb\nc"), buffer_bytes=buffer_bytes)
    assert found == [("a", (0, 1, None)), ("b", (0, 1, [2, 3])), ("c", (0, 1, None))]


def test_streamed_values_kept_past_their_call_are_an_error_and_not_empty():
    class Hoarder:
        def __call__(self, key, values):
            self.values = values

        def finish(self):
            yield "all", sum(self.values)

    assert "after its call" in failure(mapper=lambda *_: [("k", 1)] * 300_000, reducer=Hoarder)


@pytest.mark.parametrize("error", [StopIteration, SystemExit, GeneratorExit])
def test_no_exception_passes_for_the_end_of_input(error):
    def mapper(source, record):
        raise error

    assert f"the mapper raised {error.__name__}" in failure(mapper=mapper)


def test_a_value_that_cannot_be_pickled():
    assert "cannot be pickled" in failure(mapper=lambda *_: [("k", threading.Lock())])


def test_a_builtin_on_the_wrong_values_names_the_key():
    message = failure(mapper=lambda *_: [("k", "1")], reducer=mr.sum)
    assert "mr.sum raised TypeError" in message and "'k'" in message and "Traceback" not in message


def test_a_reducer_failure_names_its_key():
    message = failure(list("abc"), mapper=one, reducer=lambda key, _: [(key, 1 / (key != "b"))])
    assert "the reducer raised ZeroDivisionError" in message and "key:    'b'" in message


class Total:
    def __init__(self, start=0):
        self.total = start

    def __call__(self, source, line):
        self.total += int(line)

    def finish(self):
        yield "total", self.total


@pytest.mark.parametrize("mapper", [Total, Total(), functools.partial(Total, 0)])
def test_a_class_has_one_instance_for_each_attempt(mapper):
    paths = [write("a", "1\n2\n"), write("b", "4\n")]
    assert pairs_of(mr.Step(mapper), paths) == [("total", 3), ("total", 4)]


def test_a_reducer_class_finishes_after_its_keys():
    class Keys:
        seen = 0

        def __call__(self, key, values):
            self.seen += 1
            yield key, None

        def finish(self):
            return [("keys", self.seen)]

    assert list(mr.test(mr.Step(one, reducer=Keys), list("bab")).pairs()) == [
        ("a", None),
        ("b", None),
        ("keys", 2),
    ]


def test_params_files_and_counters():
    def mapper(source, record):
        mr.increment("seen")
        mr.increment("half", 0.5)
        with open(mr.file("stop.txt")) as file:
            yield mr.param("n"), (mr.param("missing", None), file.read())

    result = mr.test(mr.Step(mapper), [1, 2], params={"n": 3}, files=[write("dir/stop.txt", "the")])
    assert list(result.pairs()) == [("3", (None, "the"))] * 2
    assert result.counters == {"seen": 2, "half": 1.0}
    assert "--param n=VALUE" in failure(mapper=lambda *_: mr.param("n"))
    assert "--file" in failure(mapper=lambda *_: mr.file("n"))
    assert "finite number" in failure(mapper=lambda *_: mr.increment("n", "1"))


def test_a_failure_shows_the_users_frames_the_record_and_none_of_ours():
    job = job_file("""
        import mapmill as mr

        def parse(line):
            return int(line)

        def mapper(source, line):
            try:
                yield parse(line), 1
            except ValueError:
                mr.param("fallback", None).strip()
    """)
    done = cli("run", job, write("in.txt", "1\n\x1b[2Jx\n"), "-o", "out", status=1)
    assert "in.txt:2" in done.stderr and r"record: \x1b[2Jx" in done.stderr
    assert "return int(line)" in done.stderr and "AttributeError" in done.stderr
    frames = [line for line in done.stderr.splitlines() if line.lstrip().startswith("File ")]
    assert len(frames) == 3 and all("job.py" in frame for frame in frames)


def test_what_a_mapper_prints_stays_out_of_the_output():
    job = job_file("""
        import os, sys, warnings

        def mapper(source, line):
            print("printed", end="")
            warnings.warn("warned")
            os.write(1, b"written")
            yield line, sys.stdin.read()
    """)
    done = cli("run", job, write("in.txt", "a\n"))
    assert done.stdout == "a\t\n"
    assert all(word in done.stderr for word in ("printed", "warned", "written"))


def test_every_worker_hashes_alike():
    step = mr.Step(lambda *_: [(hash("text"), 1)], reducer=mr.sum)
    path = write("in", "x\n" * 20)
    assert len({pair for _ in range(2) for pair in mr.run(step, path, split_size=2).pairs()}) == 1


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_odd_values_keys_and_names_are_the_users_errors_not_ours():
    assert "cannot be unpickled" in failure(
        mapper=lambda *_: [(1, TwoPartError(1, 2))], reducer=listed
    )
    deep = functools.reduce(lambda inner, _: (inner,), range(70), 1)
    assert "nest tuples 16 deep" in failure(mapper=lambda *_: [(deep, 1)], reducer=listed)
    assert mr.test(mr.Step(lambda *_: mr.increment("\udce9")), [1]).counters == {r"\xe9": 1}


def test_a_missing_parameter_is_no_bad_record():
    with pytest.raises(mr.JobFailed, match="--param n="):
        pairs_of(mr.Step(lambda *_: mr.param("n")), write("in", "x"), skip_bad_records=9)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_keys_values_cannot_be_copied(duplicate):
    def reducer(key, values):
        yield key, list(duplicate(values))

    assert "one-pass iterator" in failure(mapper=one, reducer=reducer)
