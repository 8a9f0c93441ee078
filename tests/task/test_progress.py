"""An attempt's fraction follows what the user's code has finished. The code itself makes the ticks."""

import gzip
import io
import json
import sys
import tarfile
import zipfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_file, pairs_of, write

import mapmill as mr
from mapmill.client.progress import ProgressDisplay
from mapmill.task import progress
from mapmill.worker.status import SharedTaskStatus

LINES = [f"{number:03}" for number in range(100)]
TEXT = "".join(f"{line}\n" for line in LINES)


class Ticks:
    """In place of the monitor. Each call of `work` takes one second."""

    def __init__(self):
        self.fractions, self.fraction, self.now_s = [], 0, 0

    @contextmanager
    def calling(self, function):
        self._tick = function
        yield

    def work(self):
        self.now_s += 1
        self._tick()
        self.fractions.append(self.fraction)

    def assert_even(self, calls=100, within=0.05):
        assert self.fractions == pytest.approx([at / calls for at in range(calls)], abs=within)
        assert all(before < after < 1 for before, after in pairwise(self.fractions))


TICKS = None


@pytest.fixture
def ticks(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TICKS", ticks := Ticks())
    monkeypatch.setattr(progress, "monitor", ticks)
    monkeypatch.setattr(progress, "perf_counter", lambda: ticks.now_s)
    monkeypatch.setattr(SharedTaskStatus, "fraction", lambda _: ticks.fraction)
    monkeypatch.setattr(
        SharedTaskStatus, "set_fraction", lambda _, to: setattr(ticks, "fraction", to)
    )
    return ticks


def slow(key, value):
    TICKS.work()
    yield "key", 1


def fast(_, line):
    yield line, 1


def one_key(_, line):
    yield "key", line * 300


def slow_values(key, values):
    for _ in values:
        TICKS.work()
    yield key, 1


def slow_keys(key, values):
    TICKS.work()
    yield key, 1


@mr.batch(size=10)
def slow_batches(_, batch):
    TICKS.work()
    yield "key", len(batch)


def _table(path):
    table = pa.table({"line": LINES})
    if path.endswith("parquet"):
        return pq.write_table(table, path)
    with pa.ipc.new_file(path, table.schema) as file:
        file.write(table)


def _zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        for half in (0, 1):
            archive.writestr(f"{half}.txt", TEXT[200 * half :][:200])


def _tar(path):
    with tarfile.open(path, "w:gz") as archive:
        for line in LINES:
            (header := tarfile.TarInfo(f"{line}.txt")).size = 3
            archive.addfile(header, io.BytesIO(line.encode()))


FORMS = {
    "in.txt": lambda path: write(path, TEXT),
    "in.txt.gz": lambda path: Path(path).write_bytes(gzip.compress(TEXT.encode())),
    "in.csv": lambda path: write(path, "line\n" + TEXT),
    "in.jsonl": lambda path: write(path, "".join(f'"{line}"\n' for line in LINES)),
    "in.json": lambda path: write(path, json.dumps(LINES)),
    "in.parquet": _table,
    "in.arrow": _table,
    "in.zip": _zip,
    "in.tar.gz": _tar,
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_that_is_read_in_one_go_counts_call_by_call(ticks, name):
    FORMS[name](name)
    pairs_of(mr.Job(mr.Step(slow)), [name])
    ticks.assert_even(within=0.15)  # In so small a file, a footer has a share too.


def test_a_limit_is_the_whole(ticks):
    pairs_of(mr.Job(mr.Step(slow)), [write("in.txt", TEXT * 9)], limit=100)
    ticks.assert_even()


JOBS = {
    "after a fast mapper": [mr.Step(fast), mr.Step(slow)],
    "after a reducer": [mr.Step(fast, reducer=mr.sum), mr.Step(slow)],
    "a combiner": [mr.Step(fast, reducer=lambda key, values: (), combiner=slow_keys)],
    "a reducer": [mr.Step(fast, reducer=slow_keys)],
    "a hot key": [mr.Step(one_key, reducer=slow_values)],
    "a hot key in order": [mr.Step(one_key, reducer=slow_values, sort_values=True)],
}


@pytest.mark.parametrize("buffer_bytes", [1 << 22, 1 << 16])
@pytest.mark.parametrize("steps", JOBS.values(), ids=list(JOBS))
def test_the_slow_function_of_a_task_sets_its_fraction(ticks, steps, buffer_bytes):
    pairs_of(mr.Job(*steps), [write("in.txt", TEXT)], reducers=1, buffer_bytes=buffer_bytes)
    ticks.assert_even()


def test_batches_count_when_their_call_ends(ticks):
    pairs_of(mr.Job(mr.Step(slow_batches)), [write("in.txt", TEXT)])
    ticks.assert_even(10)


WAITS_HALFWAY = """
while read -r number rest; do
    [ "$number" = 050 ] && until [ -e "$0" ]; do sleep 0.05; done
    echo "$number"
done
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "role", ["function", "async function", "mapper command", "reducer command"]
)
def test_a_worker_reports_how_far_its_code_is(role, monkeypatch):
    """The job stops halfway, until that has been shown."""
    gate = Path("gate").absolute()
    command = f"mr.command({['sh', '-c', WAITS_HALFWAY, str(gate)]})"
    job = {
        "function": f"""
            import os, time
            def mapper(source, line):
                while line == "050" and not os.path.exists({str(gate)!r}):
                    time.sleep(0.05)
            """,
        "async function": f"""
            import asyncio, os
            concurrency = 100
            async def mapper(source, line):
                while line >= "050" and not os.path.exists({str(gate)!r}):
                    await asyncio.sleep(0.05)
            """,
        "mapper command": f"import mapmill as mr; mapper = {command}",
        "reducer command": f"import mapmill as mr; mapper, reducer = mr.command('cat'), {command}",
    }[role]

    def update(_, at):
        if 0.3 < at.share < 0.6 and at.label == ("reduce" if "reducer" in role else "map"):
            gate.touch()

    monkeypatch.setattr(ProgressDisplay, "update", update)
    mr.run(job_file(job), write("in.txt", TEXT), "out", workers=1, task_timeout=15, max_attempts=1)
    assert gate.exists()


@pytest.mark.parametrize("name", ["in.txt", "in.txt.gz"])
def test_a_slow_format_function_counts_the_bytes_that_it_has_read(ticks, name):
    def lines(source, stream):
        for line in stream:
            TICKS.work()
            yield line

    FORMS[name](name)
    pairs_of(mr.Job(mr.Step(fast), input_format=lines), [name])
    # A fifth of the bar is kept for the mapper, which has not run yet.
    ticks.assert_even(within=0.21)
