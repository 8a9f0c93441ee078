"""Real worker processes that die, and runs that are stopped."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import MR, cli, is_running, job_file, leftovers, tree, wait_until, write

import mapmill as mr

ONCE = """
    import ctypes, os, signal
    import mapmill as mr

    def once(name):
        try:
            open(name, "x").close()
            return True
        except FileExistsError:
            return False
"""


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)", "1 / 0"])
def test_an_attempt_that_dies_midway_costs_one_retry_and_counts_nothing(fault):
    job = job_file(
        ONCE
        + f"""
    def mapper(source, line):
        mr.increment("records")
        yield from [(line, 1)] * 30_000
        if line == "c" and once("died"):
            {fault}
    """
    )
    summary = json.loads(
        cli("run", job, write("in", "a\nb\nc\nd\ne\n"), "-o", "out", "--json").stdout
    )
    assert (summary["counters"], summary["retries"]) == ({"records": 5}, 1)
    lines = [
        line for part in Path("out").glob("**/[!_]*") for line in part.read_text().splitlines()
    ]
    assert lines == [f"{key}\t1" for key in "abcde" for _ in range(30_000)]


def test_a_reducer_that_dies_does_not_redo_maps():
    job = job_file(
        ONCE
        + """
    def mapper(source, line):
        assert once(line)
        yield line, 1

    def reducer(key, values):
        if key == "b" and once("died"):
            os.abort()
        yield key, sum(values)
    """
    )
    assert cli("run", job, write("in", "a\nb\n")).stdout == "a\t1\nb\t1\n"


@pytest.mark.parametrize(
    "crash, how", [("os._exit(7)", "exited with status 7"), ("ctypes.string_at(0)", "SIGSEGV")]
)
def test_a_record_that_kills_the_interpreter_is_named(crash, how):
    job = job_file(
        ONCE
        + f"""
    def mapper(source, line):
        yield from [(line, 1)] * 10_000
        if line == "poison":
            {crash}
    """
    )
    options = "-o", "out", "--max-attempts", 2, "--workers", 1
    errors = cli("run", job, write("in.txt", "a\npoison\nb\n"), *options, status=1).stderr
    assert how in errors and "in.txt:2" in errors and "record: poison" in errors
    assert not os.path.exists("out") and not leftovers()


def test_a_key_that_kills_the_interpreter_is_named():
    step = mr.Step(
        lambda _, line: [(line, 1)], reducer=lambda key, _: os._exit(3) if key == "b" else None
    )
    with pytest.raises(mr.JobFailed, match=r"status 3(.|\n)*key: +'b'"):
        mr.run(step, write("in", "a\nb\nc\n"), max_attempts=2, skip_bad_records=5)


def test_bad_records_are_skipped_whole_and_listed():
    job = job_file(
        ONCE
        + """
    def mapper(source, record):
        mr.increment("seen")
        yield record, 1
        if record == "crash":
            os._exit(1)
        if record == "raise":
            raise ValueError("no")
        if record == "key":
            yield [], 1
    """
    )
    path = write("in.jsonl", b'"a"\n"crash"\n{oops\n"raise"\n"caf\xe9"\n"key"\n"b"\n')
    assert (
        "Skipped 5 bad records"
        in cli("run", job, path, "-o", "out", "--skip-bad-records", 5).stderr
    )
    files = tree("out")
    assert files["part-00000.txt"] == b"a\t1\nb\t1\n"
    assert json.loads(files["_SUCCESS"])["counters"] == {"seen": 2}
    listed = sorted(
        (e["line"], e["source"], e["record"])
        for e in map(json.loads, files["_rejected.jsonl"].splitlines())
    )
    texts = ['"crash"', "{oops", '"raise"', r'"caf\xe9"', '"key"']
    assert listed == [(line, path, text) for line, text in enumerate(texts, 2)]


@pytest.mark.parametrize("split_size", [2, 100])
def test_the_allowance_is_for_the_whole_job(split_size):
    step, path = mr.Step(lambda _, line: [(int(line), 1)]), write("in", "1\nx\n2\ny\nz\n")
    with pytest.raises(mr.JobFailed, match="more bad records than --skip-bad-records 2"):
        mr.run(step, path, skip_bad_records=2, split_size=split_size)
    result = mr.run(step, path, "out.txt", skip_bad_records=3, split_size=split_size)
    assert [entry["record"] for entry in result.rejected()] == ["x", "y", "z"]


def test_an_unreadable_record_counts_once_though_two_steps_read_it():
    job = mr.Job(mr.Step(name="first"), mr.Step(input=["input", "first"]))
    result = mr.run(job, write("in.jsonl", "1\nx\n"), skip_bad_records=1)
    assert [value for _, value in result.pairs()] == [1, 1] and len(result.rejected()) == 1


def test_a_record_that_kills_a_batch_mapper_is_skipped_alone():
    @mr.batch
    def mapper(source, batch):
        if "crash" in batch["line"].to_pylist():
            os._exit(1)
        yield batch["line"], 1

    result = mr.run(mr.Step(mapper), write("in", "a\nb\ncrash\nc\n"), skip_bad_records=1)
    assert [key for key, _ in result.pairs()] == ["a", "b", "c"]
    assert [entry["line"] for entry in result.rejected()] == [3]


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_stopping_a_run_leaves_no_process_and_no_output(stop):
    job = job_file("""
        import os, subprocess, time

        def mapper(source, line):
            child = subprocess.Popen(["sleep", "600"])
            for pid in (os.getpid(), child.pid):
                open(f"pid-{pid}", "w").close()
            time.sleep(600)
    """)
    command = [*MR, "run", job, write("a", "x"), write("b", "x"), "-o", "out", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 4)
        run.send_signal(stop)
        errors = run.communicate(timeout=30)[1]
    wait_until(lambda: not any(is_running(path.name[4:]) for path in Path().glob("pid-*")))
    assert not os.path.exists("out")
    if stop != signal.SIGKILL:
        assert (run.returncode, errors.strip()) == (130, "mr: interrupted") and not leftovers()
    cli("run", job_file("def mapper(source, line): yield line, 1"), "a", "-o", "out")
    assert not leftovers()


def test_workers_that_cannot_load_their_libraries_end_the_run():
    write("broken/pyarrow.py", "raise ImportError('built for another numpy')")
    call = ["run", job_file("reducer = None"), write("in", "a"), "--workers", 1]
    said = cli(*call, status=1, env={**os.environ, "PYTHONPATH": "broken"}).stderr
    assert "workers do not start" in said and "built for another numpy" in said
