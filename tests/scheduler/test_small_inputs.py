"""A small input is divided among all workers, and gives what one task would have given."""

import gzip
import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import free_port, job_file, leftovers, tree, wait_until, write

import mapmill as mr
from mapmill.client.given import input_of
from mapmill.client.inline import InlineExecutor
from mapmill.client.output_reader import OutputReader
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.executors import local
from mapmill.job.adapters.command import Command
from mapmill.job.loader import as_job
from mapmill.spec.errors import JobFailed
from mapmill.spec.job import JobCode
from mapmill.worker import resources

WORDS = [f"w{at}" for at in range(42)]
TEXT = "".join(f"{word}\n" for word in WORDS)


def run(job, source, output="out", workers=4, **options):
    executor = InlineExecutor(as_job(job))
    executor.workers = workers
    options = Options(output, overwrite=True, **options)
    return Run(JobCode(), [source], options, None, lambda _: "resume").on(executor)[0]


def mapped(source, before=(), workers=4, **options):
    """The records that each task's mapper has got, and the run's summary."""
    tasks = []

    class Mapper:
        def __init__(self):
            tasks.append([])

        def __call__(self, key, record):
            tasks[-1].append(record["word"] if isinstance(record, dict) else record)
            mr.increment("calls")
            yield tasks[-1][-1], 1

    step = mr.Loop(mr.Step(Mapper), max_rounds=1) if before else mr.Step(Mapper)
    summary = run(mr.Job(*before, step), source, workers=workers, **options)
    return [task for task in tasks if task], summary


def parquet(table):
    pq.write_table(table, "in.parquet", compression="none")
    return "in.parquet"


def archive():
    with zipfile.ZipFile("in.zip", "w") as file:
        for at in range(0, len(WORDS), 3):
            file.writestr(f"{at:02}.txt", "\n".join(WORDS[at : at + 3]))
    return "in.zip"


SHAPES = {
    "lines": lambda: mapped(write("in.txt", TEXT)),
    "gzip": lambda: mapped(write("in.gz", gzip.compress(TEXT.encode()))),
    "csv": lambda: mapped(write("in.csv", f"word\n{TEXT}")),
    "json": lambda: mapped(write("in.json", json.dumps(WORDS))),
    "jsonl": lambda: mapped(write("in.jsonl", "\n\n".join(map(json.dumps, WORDS)))),
    "parquet": lambda: mapped(parquet(pa.table({"word": WORDS}))),
    "table": lambda: mapped(input_of("input", pa.table({"word": WORDS}))),
    "records": lambda: mapped(input_of("input", mr.records(WORDS))),
    "archive": lambda: mapped(archive()),
    "limit": lambda: mapped(write("in.txt", TEXT * 3), limit=len(WORDS)),
    "stored pairs": lambda: mapped(
        write("in.txt", " ".join(WORDS)),
        [mr.Step(lambda _, line: [(None, word) for word in line.split()])],
    ),
    "stored pieces": lambda: mapped(write("in.txt", TEXT), [mr.Step(lambda *pair: [pair])]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_worker_gets_an_even_share_and_there_is_one_part(shape):
    tasks, summary = SHAPES[shape]()
    assert tasks == [WORDS[:10], WORDS[10:21], WORDS[21:31], WORDS[31:]]
    assert summary.counters == {"calls": 42}
    assert summary.input_records == (1 if shape == "stored pairs" else 42)
    assert summary.output_parts == 1
    assert Path("out/part-00000.txt").read_text() == TEXT.replace("\n", "\t1\n")


def test_there_are_no_more_tasks_than_records():
    assert mapped(write("in.txt", "a\nb\n"))[1].tasks == 2
    assert mapped(write("in.txt", ""))[1].tasks == 1


def test_uneven_files_keep_their_parts():
    for name, count in {"a": 1, "b": 0, "c": 40, "d": 7}.items():
        write(f"in/{name}.txt", "".join(f"{name}{at}\n" for at in range(count)))
    mapped("in", workers=1)
    whole = tree("out")
    tasks, _ = mapped("in")
    assert max(map(len, tasks)) <= 12
    assert tree("out") == whole


@pytest.mark.parametrize("format", ["lines", "files"])
def test_packed_files_are_shared(format):
    for at in range(72):
        write(f"in/{at:02}.txt", str(at))
    tasks, _ = mapped("in", input_format=format)
    assert [word for task in tasks for word in task] == list(map(str, range(72)))
    assert max(map(len, tasks)) <= 18


def test_a_large_row_group_is_divided():
    words = [f"{at:01000}" for at in range(2000)]
    tasks, _ = mapped(parquet(pa.table({"word": words})))
    assert tasks == [words[at : at + 500] for at in range(0, 2000, 500)]


@pytest.mark.parametrize("options", [{"output_format": "parquet"}, {"compression": "gzip"}])
def test_pieces_of_other_formats_are_joined(options):
    source = write("in.txt", TEXT)
    mapped(source, workers=1, **options)
    whole = list(OutputReader.at("out").pairs())
    assert mapped(source, **options)[1].output_parts == 1
    assert list(OutputReader.at("out").pairs()) == whole


def test_bad_records_and_empty_rows_are_reported_once():
    rows = [("x,y,z" if at % 5 == 0 else "," if at % 7 == 0 else f"w{at},1") for at in range(1, 42)]
    source = write("in.csv", "\n".join(["word,n", *rows, ","]))
    _, alone = mapped(source, workers=1, skip_bad_records=8)
    whole = tree("out")
    tasks, shared = mapped(source, skip_bad_records=8)
    assert (len(tasks), shared.rejected, shared.notes) == (4, 8, alone.notes)
    assert "skipped 5 empty rows" in shared.notes
    assert tree("out") == whole


def test_a_damaged_file_fails_as_it_does_in_one_task():
    source, messages = write("in.gz", gzip.compress(TEXT.encode())[:-6]), []
    for workers in (1, 4):
        with pytest.raises(JobFailed) as failed:
            mapped(source, workers=workers)
        messages.append(failed.value.failure.message)
    assert messages[0] == messages[1]
    assert not leftovers()


def test_a_failure_names_its_line_and_finished_pieces_are_resumed():
    calls, bad = [], {"w35"}

    def mapper(source, word):
        calls.append(word)
        assert word not in bad
        yield word, 1

    with pytest.raises(JobFailed) as failed:
        run(mr.Job(mr.Step(mapper)), write("in.txt", TEXT))
    assert failed.value.failure.place.line == 36
    assert "--keep" not in "".join(failed.value.__notes__)
    calls.clear()
    bad.clear()
    assert run(mr.Job(mr.Step(mapper)), "in.txt", workers=7, resume=True).resumed_tasks == 3
    assert calls == WORDS[31:]
    assert Path("out/part-00000.txt").read_text() == TEXT.replace("\n", "\t1\n")


def test_pieces_hold_whole_batches():
    sizes = []

    @mr.batch(size=16)
    def mapper(source, batch):
        sizes.append(len(batch))
        yield batch["line"], 1

    assert run(mr.Job(mr.Step(mapper)), write("in.txt", TEXT)).tasks == 3
    assert sizes == [16, 16, 10]


def same(source, record):
    yield record, 1


class Counting:
    records = 0

    def __call__(self, source, record):
        self.records += 1
        return ()

    def finish(self):
        yield "records", self.records


def test_a_mapper_with_finish_is_divided_before_a_reducer():
    summary = run(mr.Job(mr.Step(Counting, reducer=mr.sum)), write("in.txt", TEXT))
    assert (summary.tasks, Path("out/part-00000.txt").read_text()) == (5, "records\t42\n")


@pytest.mark.parametrize(
    "job, options",
    [
        (mr.Job(mr.Step()), {}),
        (mr.Job(mr.Step(Counting)), {}),
        (mr.Job(mr.Step(Command("wc -l"))), {}),
        (mr.Job(mr.Step(same), input_format=lambda source, stream: map(len, stream)), {}),
        (mr.Job(mr.Step(same)), {"split_bytes": 10_000}),
        (mr.Job(mr.Step(same)), {"incremental": True}),
    ],
    ids=["no mapper", "finish", "command", "format function", "--split-size", "--incremental"],
)
def test_what_stays_in_one_task(job, options):
    assert run(job, write("in.txt", TEXT), **options).tasks == 1


def test_later_stages_are_planned_for_the_workers_that_have_joined():
    def tasks(rounds):
        step = mr.Step(lambda _, word: [(word, word)], reducer=lambda key, _: [(key, key)])
        job = mr.Job(mr.Loop(step, max_rounds=rounds))
        executor = InlineExecutor(job)
        executor.workers, executor.expects_workers = 2, True
        options = Options("out", overwrite=True)
        run = Run(JobCode(), [write("in.txt", TEXT)], options, None, str)
        return run.on(executor)[0].tasks

    assert tasks(1) == 32 + 2 + 1 and tasks(3) - tasks(2) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "step, workers, started",
    [(mr.Step(), None, 1), (mr.Step(), 3, 3), (mr.Step(lambda _, line: [(line, 1)]), None, 3)],
    ids=["no code", "--workers", "a mapper"],
)
def test_workers_start_before_tasks_wait_for_them(step, workers, started, monkeypatch):
    processes, start = [], local.WorkerProcess

    def counted(*arguments):
        processes.append(start(*arguments))
        return processes[-1]

    monkeypatch.setattr(local, "WorkerProcess", counted)
    monkeypatch.setattr(local, "_EAGER_WORKERS", 1)
    monkeypatch.setattr(resources, "cores", lambda: 3)
    mr.run(mr.Job(step), write("in.txt", "one record\n"), "out", workers=workers)
    assert len(processes) == started


@pytest.mark.slow
def test_workers_that_join_a_coordinator_late_all_get_records(start, monkeypatch):
    job_file("""
        import os, time

        def mapper(source, word):
            open(f"{os.environ['MARKS']}/{os.getpid()}", "w").close()
            while len(os.listdir(os.environ["MARKS"])) < 4:
                time.sleep(0.02)
            yield word, 1
    """)
    marks, address = Path("marks").resolve(), f"127.0.0.1:{free_port()}"
    marks.mkdir()
    monkeypatch.setenv("MARKS", str(marks))
    monkeypatch.setenv("MAPMILL_TOKEN", "t" * 32)
    source = write("in.txt", TEXT)
    coordinator = start("coordinator", "job.py", source, "-o", "out", "--listen", address)
    start("worker", address, "--workers", 1)
    wait_until(lambda: any(marks.iterdir()))
    start("worker", address, "--workers", 3)
    coordinator.finish()
    assert Path("out/part-00000.txt").read_text() == TEXT.replace("\n", "\t1\n")
