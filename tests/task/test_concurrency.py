"""`Step(concurrency=N)` and `async def` mappers."""

import asyncio
import gc
import io
import itertools
import json
import pickle
import re
import signal
import threading
import tracemalloc
import xml.etree.ElementTree as ET
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, job_file, pairs_of, run_inline, wait_until, write

import mapmill as mr
from mapmill.client.inline import InlineExecutor
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.job import JobCode
from mapmill.task import concurrent, progress
from mapmill.worker.status import SharedTaskStatus

WAIT_S = 20


def on_threads(function):
    return function


def as_coroutine(function):
    async def mapper(key, value):
        return await asyncio.to_thread(lambda: list(function(key, value)))

    return mapper


def as_async_generator(function):
    async def mapper(key, value):
        pairs = function(key, value)
        while pair := await asyncio.to_thread(next, pairs, None):
            yield pair

    return mapper


@pytest.fixture(params=[on_threads, as_coroutine, as_async_generator])
def form(request):
    return request.param


def numbers(count, path="in.txt"):
    return write(path, "".join(f"{number}\n" for number in range(count)))


def test_exactly_n_calls_are_in_flight_across_small_files(form):
    barrier, running, peaks = threading.Barrier(12, timeout=WAIT_S), set(), []

    def mapper(source, line):
        running.add(line)
        peaks.append(len(running))
        barrier.wait()
        running.remove(line)
        mr.increment("calls")
        yield line, mr.param("tag")

    for number in range(36):
        write(f"in/{number:02}.txt", f"{number}\n")
    step = mr.Step(form(mapper), concurrency=12)
    summary = run_inline(step, "in", "out.txt", params={"tag": "x"})
    assert Path("out.txt").read_text() == "".join(f"{number}\tx\n" for number in range(36))
    assert max(peaks) == 12 and summary.counters == {"calls": 36}


def test_pieces_of_a_small_input_fill_the_slots():
    barrier = threading.Barrier(10, timeout=WAIT_S)

    def mapper(source, line):
        barrier.wait()
        yield line, 1

    executor = InlineExecutor(mr.Job(mr.Step(mapper, concurrency=10)))
    executor.workers = 4
    summary, _ = Run(JobCode(), [numbers(30)], Options("out")).on(executor)
    assert (summary.tasks, summary.output_pairs) == (3, 30)


def test_progress_counts_calls_that_end_behind_a_slow_one(monkeypatch):
    # No monitor runs in this process, so the slow call makes the ticks.
    fractions, ticks = [0], []
    monkeypatch.setattr(progress.monitor, "calling", lambda tick: nullcontext(ticks.append(tick)))
    monkeypatch.setattr(SharedTaskStatus, "fraction", lambda _: fractions[-1])
    monkeypatch.setattr(SharedTaskStatus, "set_fraction", lambda _, to: fractions.append(to))

    def mapper(source, line):
        if line == "0":
            wait_until(lambda: ticks[-1]() or fractions[-1] > 0.5, WAIT_S)
            yield "fraction", fractions[-1]

    [(_, fraction)] = pairs_of(mr.Step(mapper, concurrency=8), numbers(10))
    assert 0.5 < fraction < 0.91


def test_a_slow_call_neither_stops_the_others_nor_loses_its_place(form):
    last = threading.Event()

    def mapper(source, number):
        if number == 299:
            last.set()
        yield number, number or last.wait(WAIT_S)

    result = mr.test(mr.Step(form(mapper), concurrency=2), range(300))
    assert list(result.pairs()) == [(0, True), *((number, number) for number in range(1, 300))]


def test_finished_calls_behind_a_slow_one_are_bounded():
    started, seen = [], []

    def mapper(source, line):
        started.append(line)
        if line == "0":
            threading.Event().wait(0.2)
            seen.append(len(started))
        yield line, "x" * 100_000

    assert len(pairs_of(mr.Step(mapper, concurrency=4), numbers(100))) == 100
    assert seen[0] < 25  # A quarter of the 4 MB buffer, and those that wait in line.


def test_a_call_that_yields_much_does_not_hold_it():
    held = []

    def mapper(source, line):
        tracemalloc.start()
        for number in range(200):
            yield number, {"text": str(number % 10) * 100_000}
        held.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    pairs = pairs_of(mr.Step(mapper, concurrency=4), numbers(1))
    assert pairs == [(number, {"text": str(number % 10) * 100_000}) for number in range(200)]
    assert held[0] < 3_000_000


def test_values_are_kept_as_they_were_yielded():
    def plain(source, number):
        items = []
        for _ in range(2):
            items.append(number)
            yield number, items

    async def asynchronous(source, number):
        for pair in plain(source, number):
            yield pair

    for mapper in (plain, asynchronous):
        assert list(mr.test(mr.Step(mapper, concurrency=3), [7]).pairs()) == [(7, [7]), (7, [7, 7])]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_each_call_has_its_own_projected_row(name):
    barrier = threading.Barrier(4, timeout=WAIT_S)

    def mapper(source, row):
        barrier.wait()
        yield row["a"], 1

    write("in.csv", "a,b\n" + "".join(f"k{number},x\n" for number in range(2000)))
    pq.write_table(pa.table({"a": [f"k{n}" for n in range(2000)], "b": ["x"] * 2000}), "in.parquet")
    pairs = pairs_of(mr.Step(mapper, concurrency=4), name, split_bytes=1 << 30)
    assert pairs == [(f"k{number}", 1) for number in range(2000)]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json", "a.parquet"])
def test_a_failure_names_its_record_after_the_reader_has_moved_on(name):
    last = threading.Event()

    def mapper(source, row):
        if source.endswith("z.txt"):
            last.set()
        elif "bad" in (row if name == "a.txt" else row["a"]):
            raise ValueError(last.wait(WAIT_S))
        return []

    rows = [{"a": "good", "b": "1"}, {"a": "bad", "b": "whole"}]
    write("a.txt", "good\nbad whole\n")
    write("a.csv", "a,b\nbad,whole\n")
    write("a.jsonl", "\n".join(map(json.dumps, rows)))
    write("a.json", json.dumps(rows).replace("},", "},\n"))
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    with pytest.raises(JobFailed, match="ValueError: True") as caught:
        pairs_of(mr.Step(mapper, concurrency=3), [name, numbers(1, "z.txt")])
    place = caught.value.failure.place
    assert (place.source, place.line) == (name, 2) and "whole" in place.text


def test_skipping_calls_each_record_once_and_drops_a_bad_ones_counts(form):
    calls = []

    def mapper(source, line):
        calls.append(line)
        mr.increment("seen")
        yield line, object() if line == "5" else 1
        if line in ("3", "20"):
            raise ValueError(line)

    step = mr.Step(form(mapper), concurrency=8)
    summary = run_inline(step, numbers(40), "out.jsonl", skip_bad_records=3)
    assert sorted(calls, key=int) == [str(number) for number in range(40)]
    assert (summary.counters, summary.rejected, summary.output_pairs) == ({"seen": 37}, 3, 37)
    with open(summary.rejected_file) as file:
        assert [json.loads(line)["line"] for line in file] == [4, 6, 21]


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_failure_stops_new_calls_and_does_not_wait_for_one_that_hangs(form, skipped, monkeypatch):
    monkeypatch.setattr(concurrent, "_GRACE_S", 0.05)
    release, calls, ended = threading.Event(), [], []

    def mapper(source, line):
        calls.append(int(line))
        if line == "0":
            ended.append(release.wait(WAIT_S))
        raise ValueError(line)
        yield

    with pytest.raises(JobFailed, match=f"ValueError: {skipped + 1}"):
        step = mr.Step(form(mapper), concurrency=2)
        pairs_of(step, numbers(100), skip_bad_records=skipped, split_bytes=1 << 30)
    assert not ended
    release.set()
    assert sorted(calls) == ([0, 1, 2, 3] if skipped else [0, 1, 1])


def test_the_first_of_several_bad_records_is_named():
    later = threading.Event()

    def mapper(source, number):
        if number == 0:
            later.wait(WAIT_S)
            threading.Event().wait(0.02)
        later.set()
        raise ValueError(number)

    with pytest.raises(JobFailed, match="ValueError: 0"):
        mr.test(mr.Step(mapper, concurrency=2), range(2))


def test_a_call_that_fails_once_is_the_only_one_made_again(form):
    calls = Counter()

    def mapper(source, row):
        number = row.pop("n")
        calls[number] += 1
        mr.increment("calls")
        yield number, calls[number] if number % 10 else 1
        if number % 10 == 0 and calls[number] == 1:
            raise OSError("try again")

    write("in.jsonl", "".join(f'{{"n": {number}}}\n' for number in range(40)))
    summary = run_inline(mr.Step(form(mapper), concurrency=4), "in.jsonl", "out.txt")
    assert (summary.counters, summary.output_pairs, summary.retries) == ({"calls": 40}, 40, 0)
    assert calls == {number: 1 if number % 10 else 2 for number in range(40)}


def test_an_object_with_state_is_retried_afresh():
    failures = ["once"]

    class Distinct:
        def __init__(self):
            self.seen = set()

        def __call__(self, source, line):
            if line not in self.seen:
                self.seen.add(line)
                if line == "2" and failures:
                    raise OSError(failures.pop())
                yield line, 1

    assert pairs_of(mr.Step(Distinct, concurrency=2), numbers(4)) == [(n, 1) for n in "0123"]


def test_an_async_class_lives_on_the_one_loop_even_inside_a_running_one():
    loops = set()

    class Total:
        def __init__(self):
            self.total = 0
            loops.add(asyncio.get_running_loop())

        async def __call__(self, source, number):
            await asyncio.sleep(0)
            self.total += number

        async def finish(self):
            mr.increment("finished")
            loops.add(asyncio.get_running_loop())
            yield "total", self.total

    async def notebook():
        return [mr.test(mr.Step(Total, concurrency=n), range(10)) for n in (1, 5)]

    for result in asyncio.run(notebook()):
        assert (list(result.pairs()), result.counters) == ([("total", 45)], {"finished": 1})
    assert len(loops) == 1


def test_later_steps_sides_and_partials(form):
    def scaled(factor, key, value):
        yield key, value * factor + mr.side("names")[key]

    job = mr.Job(
        mr.Step(lambda source, n: [(n % 3, 1)], reducer=mr.sum, name="names"),
        mr.Step(form(partial(scaled, 10)), concurrency=3, side="names"),
        mr.Step(form(partial(scaled, 2)), concurrency=2, side="names"),
    )
    assert list(mr.test(job, range(6)).pairs()) == [(0, 46), (1, 46), (2, 46)]


def test_a_format_function_may_clear_or_close_its_records():
    barrier = threading.Barrier(3, timeout=WAIT_S)

    def elements(source, stream):
        for _, element in ET.iterparse(stream):
            if element.tag == "b":
                yield element
                element.clear()

    def files(source, stream):
        for text in (b"1", b"2", b"3"):
            with io.BufferedReader(io.BytesIO(text)) as file:
                yield file

    def text_of(source, element):
        barrier.wait()
        yield element.text, 1

    write("in.xml", "<a><b>1</b><b>2</b><b>3</b></a>")
    for read, mapper in ((elements, text_of), (files, lambda _, file: [(file.read().decode(), 1)])):
        job = mr.Job(mr.Step(mapper, concurrency=3), input_format=read)
        assert pairs_of(job, "in.xml", split_bytes=1 << 30) == [(n, 1) for n in "123"]


@pytest.mark.parametrize("error", [SystemExit, StopIteration, asyncio.CancelledError])
def test_any_exception_fails_its_record(error):
    def plain(source, number):
        raise error

    async def asynchronous(source, number):
        await asyncio.create_task(as_child())

    async def as_child():
        raise error

    for mapper in (plain, asynchronous):
        with pytest.raises(JobFailed, match=f"the mapper raised {error.__name__}"):
            mr.test(mr.Step(mapper, concurrency=2), [1])


def test_ctrl_c_cancels_calls_that_hang(request):
    # A shell's background jobs begin with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    main, started, cancelled = threading.get_ident(), itertools.count(1), []

    async def mapper(source, number):
        if next(started) == 3:
            # Later, since Python is not woken by a signal that comes just as a wait begins.
            asyncio.get_running_loop().call_later(0.5, signal.pthread_kill, main, signal.SIGINT)
        try:
            await asyncio.sleep(WAIT_S)
        except asyncio.CancelledError:
            cancelled.append(number)
            raise

    gc.collect()  # Python drops an interrupt that lands in the finalizer of an earlier result.
    with pytest.raises(KeyboardInterrupt):
        mr.test(mr.Step(mapper, concurrency=3), range(100))
    wait_until(lambda: sorted(cancelled) == [0, 1, 2], WAIT_S)


def test_batches_are_in_flight_together(form):
    barrier = threading.Barrier(4, timeout=WAIT_S)

    def mapper(source, batch):
        barrier.wait()
        mr.increment("rows", len(batch))
        yield batch["line"], len(batch)

    result = mr.test(mr.Step(mr.batch(size=5)(form(mapper)), concurrency=4), map(str, range(40)))
    assert list(result.pairs()) == [(str(number), 5) for number in range(40)]
    assert result.counters == {"rows": 40}


def test_a_bad_record_in_a_batch_is_named_or_skipped(form):
    seen = Counter()

    def mapper(source, batch):
        seen.update(lines := batch["line"].to_pylist())
        mr.increment("rows", len(batch))
        yield batch["line"], 1
        if "13" in lines:
            raise ValueError("unlucky")

    step = mr.Step(mr.batch(size=8)(form(mapper)), concurrency=3)
    summary = run_inline(step, numbers(40), "out.txt", skip_bad_records=1)
    assert Path("out.txt").read_text() == "".join(f"{n}\t1\n" for n in range(40) if n != 13)
    assert summary.counters == {"rows": 39}
    assert {int(line) for line, calls in seen.items() if calls > 1} == set(range(8, 16))
    seen.clear()
    with pytest.raises(JobFailed, match=r"unlucky\n  at: +in.txt:14"):
        pairs_of(step, "in.txt")
    assert seen["0"] == 1


def test_a_client_that_is_made_once_serves_every_task():
    made = []

    @mr.once
    async def client():
        await asyncio.sleep(0)
        made.append(asyncio.get_running_loop())
        return made[-1]

    async def mapper(source, line):
        yield line, await client() is asyncio.get_running_loop()

    pairs = pairs_of(mr.Step(mapper, concurrency=4), numbers(40), split_bytes=20)
    assert pairs == [(str(number), True) for number in range(40)] and len(made) == 1


async def later(key, value):
    yield key, value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reducer": later}, "only a mapper can be async def: make the reducer"),
        ({"combiner": later, "reducer": mr.sum}, "make the combiner a plain function"),
        ({"reducer": mr.sum, "concurrency": 2}, "applies to a mapper that is a Python function"),
        ({"mapper": mr.command("cat"), "concurrency": 2}, "applies to a mapper that is a Python"),
        *(({"mapper": later, "concurrency": n}, "from 1 to 10,000") for n in (0, "5", True, 10**5)),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        mr.Step(**settings)


def test_a_wrapper_that_hides_async_is_explained():
    with pytest.raises(JobFailed, match=r"later\(\) is async def and was not awaited"):
        mr.test(mr.Step(lambda key, value: later(key, value)), [1])


def test_a_step_pickled_without_concurrency():
    step = mr.Step(divmod)
    del step.concurrency
    assert not pickle.loads(pickle.dumps(step)).is_concurrent


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_crash_is_traced_to_its_record(prefix):
    code = f"""
        import os
        concurrency = 8
        {prefix}def mapper(source, line):
            if line == "11":
                os.abort()
            yield None, line
    """
    done = cli("run", job_file(code), numbers(20), "--skip-bad-records", 1, "--workers", 1)
    assert done.stdout.split() == [str(number) for number in range(20) if number != 11]


@pytest.mark.slow
def test_check_and_debug_await_the_mapper():
    code = """
        import asyncio
        concurrency = 8
        async def mapper(source, line):
            await asyncio.sleep(0)
            inverse = 1 / (int(line) - 3)
            yield line, inverse
    """
    job = job_file(code)
    assert "ZeroDivisionError" in cli("check", job, numbers(5), status=1).stdout
    cli("check", job, numbers(3, "good.txt"))
    assert "in.txt:4" in cli("run", job, "in.txt", "-o", "out", status=1).stderr
    assert "'line=3'" in cli("debug", "out", input="p 'line=' + line\nq\n", status=1).stdout


def test_what_a_failed_call_counts_in_the_loop_s_executor_is_dropped():
    failures = ["once"]

    async def mapper(source, line):
        await asyncio.get_running_loop().run_in_executor(None, mr.increment, "calls")
        if failures:
            raise OSError(failures.pop())
        yield line, 1

    assert run_inline(mr.Step(mapper), numbers(3), "out.txt").counters == {"calls": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "def __call__(self, _, line): return work(line)",
        "async def __call__(self, _, line): return await asyncio.to_thread(work, line)",
    ],
)
def test_a_call_that_hangs_does_not_run_on_beside_the_next_attempt(call):
    code = f"""
        import asyncio, os, threading
        import mapmill as mr

        concurrency = 2
        hanging, retrying, counted = (threading.Event() for _ in range(3))

        def count():
            mr.increment("late")
            counted.set()

        def work(line):
            if os.path.exists("failed"):
                retrying.set()
                if hanging.is_set():
                    counted.wait(20)
            elif line == "0":
                hanging.wait(20)
                open("failed", "w").close()
                raise OSError("once")
            else:
                hanging.set()
                retrying.wait()
                threading.Thread(target=count).start()
            return [(None, line)]

        class mapper:
            {call}
    """
    result = mr.run(job_file(code), numbers(2), "out.txt", workers=1)
    assert Path("out.txt").read_text() == "0\n1\n" and Path("failed").exists()
    assert not result.counters


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    "first, again", [([], ["--resume"]), (["--incremental"], ["--incremental", "--overwrite"])]
)
def test_finished_tasks_calls_are_not_made_again(prefix, first, again):
    code = f"""
        import os
        import mapmill as mr

        concurrency = 4
        {prefix}def mapper(source, line):
            assert line != "last" or os.path.exists("mended")
            with open("calls", "a") as calls:
                calls.write(line + " ")
            mr.increment("lines")
            yield None, line
    """
    numbers(9, "in/a.txt"), write("in/b.txt", "last\n")
    run = "run", job_file(code), "in", "-o", "out", "--workers", 1, "--split-size", 20
    if first:
        write("mended", "")
    cli(*run, *first, status=0 if first else 1)
    write("mended", "")
    if first:
        write("in/b.txt", "changed\n")
    done = cli(*run, *again)
    lines = [*map(str, range(9)), "changed" if first else "last"]
    assert [
        word for part in sorted(Path("out").glob("part*")) for word in part.read_text().split()
    ] == lines
    assert sorted(Path("calls").read_text().split()) == sorted({*lines, "last"})
    assert re.search(r"lines\W+10\b", done.stderr)
