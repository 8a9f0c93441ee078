"""Ordinary Python in a job: StopIteration, threads that count, and the helpers of functools."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import pytest
from support import cli, job_file, listed, pairs_of, run_inline, write

import mapmill as mr
from mapmill.job import context


def stop(*_):
    return next(iter(()))


def stop_at_500(value):
    return stop() if value == 500 else value


def by_line(source, line):
    yield int(line), int(line)


def one_key(source, line):
    yield "hot", int(line)


def giving(kind, mapper=by_line):
    return lambda *call: [(key, kind(value)) for key, value in mapper(*call)]


def returning(key, value):
    return [(stop_at_500(key if type(key) is int else int(value)), 1)]


def generating(key, value):
    yield from returning(key, value)


class Proxy:
    """Passes for a generator function, as some decorators' results do."""

    __class__ = FunctionType

    def __getattr__(self, name):
        return getattr(generating, name)

    def __call__(self, key, value):
        return returning(key, value)


class AtInit:
    __init__ = __call__ = stop


class AtFinish:
    __call__, finish = staticmethod(lambda *_: None), stop


@mr.batch
class BatchAtFinish(AtFinish):
    pass


class Converted(int):
    __int__ = stop


class Value:
    def __init__(self, number):
        self.number = number


class Compared(Value):
    def __lt__(self, other):
        return stop_at_500(self.number) < other.number


class ComparedFromAfar(Value):
    """Values that are in order already meet only their neighbours, until runs are merged."""

    def __lt__(self, other):
        low, high = sorted([self.number, other.number])
        if low == 5 and high > 6:
            stop()
        return self.number < other.number


class Hashed(Value):
    def __hash__(self):
        return stop_at_500(self.number)


class Pickled(Value):
    def __getstate__(self):
        return {"number": stop_at_500(self.number)}


class Unpickled(Value):
    def __setstate__(self, state):
        self.number = stop_at_500(state["number"])


def counting(key, values):
    yield key, sum(1 for _ in values)


FUNCTIONS = {"list": returning, "generator": generating, "proxy": Proxy(), "__init__": AtInit}
STOPPING = {
    f"{role} {name}": mr.Step(**{"mapper": by_line, "reducer": listed, role: function})
    for role in ("mapper", "combiner", "reducer")
    for name, function in FUNCTIONS.items()
}
STOPPING |= {
    "mapper finish": mr.Step(AtFinish),
    "reducer finish": mr.Step(by_line, reducer=AtFinish),
    "sort_values": mr.Step(by_line, reducer=listed, sort_values=stop_at_500),
    "sort_values of one key": mr.Step(one_key, reducer=counting, sort_values=stop_at_500),
    "sort_values alone": mr.Step(by_line, sort_values=stop_at_500),
    "partitioner": mr.Step(by_line, partitioner=lambda key, _: stop_at_500(key) % 2, reducers=2),
    "output_folder": mr.Job(mr.Step(by_line), output_folder=lambda key, _: str(stop_at_500(key))),
    "batch": mr.Step(mr.batch(lambda *_: stop())),
    "batch key": mr.Step(mr.batch(lambda *_: [([1, Converted(2)], [1, 2])])),
    "batch finish": mr.Step(BatchAtFinish),
    "comparison": mr.Step(giving(Compared, one_key), reducer=counting, sort_values=True),
    "comparison in min": mr.Step(giving(Compared, one_key), reducer=mr.min),
    "hash": mr.Step(giving(Hashed), reducer=mr.distinct),
    "hash in one key": mr.Step(giving(Hashed, one_key), reducer=mr.distinct),
    "pickling": mr.Step(giving(Pickled), reducer=counting),
    "unpickling": mr.Step(giving(Unpickled), reducer=counting),
    "unpickling in one key": mr.Step(giving(Unpickled, one_key), reducer=counting),
    "unpickling for a mapper": mr.Job(mr.Step(giving(Unpickled)), mr.Step(lambda k, _: [(k, 1)])),
}


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 22], ids=["spilled", "in memory"])
@pytest.mark.parametrize("name", STOPPING)
def test_stop_iteration_fails_the_job(name, buffer_bytes):
    path = write("in.txt", "".join(f"{number}\n" for number in range(1000)))
    with pytest.raises(mr.JobFailed, match="cannot be pickled" if name == "pickling" else "StopIt"):
        pairs_of(STOPPING[name], path, buffer_bytes=buffer_bytes, max_attempts=1)


def test_stop_iteration_while_spilled_values_are_merged_fails_the_job():
    def second_time(value):
        calls.update([value])
        return stop_at_500(value) if calls[value] > 1 else value

    calls = Counter()
    path = write("in.txt", "".join(f"{number}\n" for number in range(1000)))
    step = mr.Step(giving(ComparedFromAfar, one_key), reducer=counting, sort_values=True)
    assert pairs_of(step, path) == [("hot", 1000)]
    with pytest.raises(mr.JobFailed, match="StopIteration"):
        pairs_of(step, path, buffer_bytes=20_000, max_attempts=1)
    step = mr.Step(one_key, reducer=counting, sort_values=second_time)
    with pytest.raises(mr.JobFailed, match="StopIteration"):
        pairs_of(step, path, buffer_bytes=20_000, max_attempts=1)


class ByLastDigit(Value):
    def __lt__(self, other):
        return self.number % 10 < other.number % 10


def test_spilled_values_need_only_less_than_to_sort_stably():
    path = write("in.txt", "".join(f"{number}\n" for number in range(1000)))
    step = mr.Step(giving(ByLastDigit, one_key), sort_values=True)
    found = [value.number for _, value in pairs_of(step, path, buffer_bytes=20_000)]
    assert found == sorted(range(1000), key=lambda number: number % 10)


MRJOB = """
    from mrjob.job import MRJob
    from mrjob.protocol import JSONProtocol

    def stop(*_):
        raise StopIteration

    class Reading(JSONProtocol):
        read = stop

    class Writing(JSONProtocol):
        write = stop

    class Job(MRJob):
        def mapper(self, _, line):
            yield line, 1

        def reducer(self, key, values):
            yield key, sum(values)

        {}
"""
METHODS = [
    f"{role}{when} = stop"
    for role in ("mapper", "combiner", "reducer")
    for when in ("", "_init", "_final")
]
PROTOCOLS = ["INPUT_PROTOCOL = Reading", "OUTPUT_PROTOCOL = Writing"]
PROTOCOLS += ["INTERNAL_PROTOCOL = Reading", "INTERNAL_PROTOCOL = Writing"]


@pytest.mark.parametrize("line", [*METHODS, *PROTOCOLS])
def test_stop_iteration_fails_an_mrjob(line):
    with pytest.raises(mr.JobFailed, match="StopIteration"):
        mr.test(job_file(MRJOB.format(line)), [b"a", b"b"])


@pytest.mark.parametrize("skip_bad_records", [0, 1])
def test_counts_from_threads_are_exact(skip_bad_records):
    def tally(_):
        for number in range(20_000):
            mr.increment("all")
            mr.increment(f"new {number % 1000}", 0.5)

    def mapper(source, line):
        with ThreadPoolExecutor(4) as pool:
            others = pool.map(tally, range(3))
            tally(None), list(others)
        yield int(line), 1

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        path = write("in.txt", "1\n" + "bad\n" * skip_bad_records + "2\n")
        summary = run_inline(mr.Step(mapper), path, "out", skip_bad_records=skip_bad_records)
    finally:
        sys.setswitchinterval(interval_s)
    assert summary.counters == {"all": 160_000} | {f"new {n}": 80.0 for n in range(1000)}


def test_skipping_touches_only_the_counters_of_each_call():
    """A copy of the counters, or a new table of them, would refer to the first name once more."""
    first, references, tables = "".join(["first", " name"]), set(), set()

    def mapper(source, line):
        if line == "0":
            mr.increment(first)
        else:
            references.add(sys.getrefcount(first))
        mr.increment(f"line {line}")
        mr.increment("shared")
        tables.add(len(context.current().counters))
        yield 1 // (int(line) % 10 != 5), 1

    path, before = write("in.txt", "".join(f"{n}\n" for n in range(500))), sys.getrefcount(first)
    summary = run_inline(mr.Step(mapper), path, "out", skip_bad_records=50)
    kept = {f"line {n}": 1 for n in range(500) if n % 10 != 5}
    assert summary.counters == {first: 1, "shared": 450, **kept}
    assert references == {before + 1} and tables == {2, 3}


@pytest.mark.parametrize("step", [{}, {"sort_values": True}, {"total_order": True}], ids=str)
@pytest.mark.parametrize("combiner", [mr.sum, listed, mr.command("cat")], ids=["sum", "own", "cat"])
def test_a_combiner_needs_a_reducer(combiner, step):
    with pytest.raises(mr.UsageError, match="reducer="):
        mr.Step(by_line, combiner, **step)


def test_a_job_file_with_a_combiner_needs_a_reducer():
    job = job_file("def combiner(key, values):\n    yield key, sum(values)")
    assert "reducer=" in cli("run", job, write("in.txt", "a"), status=2).stderr


HELPERS = """
    import collections.abc, functools, sys
    import mapmill as mr
    from mapmill.client.pack import pack_job
    from helper import imported

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @functools.lru_cache(7, typed=True)
    def kind(value):
        "Its doc."
        return type(value).__name__

    kind.note = "an attribute"
    wrapping = functools.cache(functools.partial(pow, 2))

    @functools.singledispatch
    def size(value):
        return 1

    @size.register(collections.abc.Set)
    @size.register(list)
    def _(value):
        return sum(map(size, value))

    class Model:
        @functools.cache
        def method(self, n):
            return n and self.method(n - 1) + 2

        @staticmethod
        @functools.lru_cache
        def static():
            return "static"

        @functools.cached_property
        def loaded(self):
            return []

        @functools.singledispatchmethod
        def name(self, value):
            return "other"

        @name.register
        def _(self, value: int):
            return "int"

    def outer():
        @functools.cache
        def nested(n):
            return n and nested(n - 1) + 1

        class Local:
            @functools.cached_property
            def twice(self):
                return 2 * nested(2)

        return nested, Local

    (nested, Local), bound = outer(), Model().method

    @functools.lru_cache(None)
    def mapper(source, line):
        model = Model()
        return [
            ("recursive", (fibonacci(80), nested(3), size([1, [2, {3, 4}]]))),
            ("settings", (kind(1), kind(1.0), kind.cache_parameters())),
            ("attributes", (kind.__name__, kind.__doc__, kind.note)),
            ("methods", (model.method(2), bound(3), Model.static(), model.name(1), model.name(""))),
            ("property", model.loaded is model.loaded),
            ("others", (wrapping(3), imported())),
            ("local", Local()),
        ]

    job = mr.Job(mr.Step(mapper))
    cold = pack_job(job, (), resumable=True)[0]
    expected = mapper("in.txt", "x")
    collections.abc.Set.register(type("Late", (), {}))
    size(item for item in ())
    assert pack_job(job, (), resumable=True)[0].digest == cold.digest
    assert "helper" in dict(cold.modules)
    if sys.argv[1:]:
        *found, (_, local) = mr.run(job, "in.txt", workers=1).pairs()
        assert found == expected[:-1] and local.twice == 4, found
    print(cold.digest)
"""


def test_functools_helpers_work_in_a_script_and_have_a_stable_digest():
    def digest(code, *arguments):
        command = [sys.executable, job_file(code, "script.py"), *arguments]
        return subprocess.check_output(command, text=True)

    write("helper.py", "import functools\n@functools.cache\ndef imported():\n    return 5")
    write("in.txt", "x\n")
    assert digest(HELPERS, "run") == (usual := digest(HELPERS))
    for old, new in [("n < 2", "n < 3"), ("typed=True", "typed=False"), ("sum(map", "max(map")]:
        assert digest(HELPERS.replace(old, new)) != usual
