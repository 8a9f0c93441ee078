"""Workers as processes: their forks, their streams, their freezing, and their end."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import MR, cli, free_port, is_running, job_file, wait_until, write

import mapmill as mr
from mapmill.worker import process
from mapmill.worker.process import Lifeline

FORKING = """
    import os, sys
    import mapmill as mr

    def mapper(source, line):
        number = int(line)
        if number % 500 < 5 and (way := number % 500):
            if (child := os.fork()) == 0:
                log = open(f"child-{number}", "w")
                log.write("closed")
                if way == 1:
                    sys.exit(7)
                if way == 2:
                    raise ValueError("in the child")
                if way == 3:
                    return
            else:
                mr.increment(f"way {way} exits {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")
        if number % 500 == 5:
            with open("calls", "a") as calls:
                calls.write(f"{line} ")
        yield number, 1
"""


@pytest.mark.parametrize("skip", [0, 5])
def test_a_forked_child_ends_where_it_leaves_the_mapper(skip):
    lines = write("in", "".join(f"{number}\n" for number in range(3000)))
    result = mr.run(job_file(FORKING), lines, workers=1, skip_bad_records=skip, max_attempts=1)
    assert list(result.pairs()) == [(number, 1) for number in range(3000)]
    statuses = {1: 7, 2: 1, 3: 0, 4: 0}
    assert result.counters == {f"way {way} exits {code}": 6 for way, code in statuses.items()}
    assert Path("calls").read_text() == "5 505 1005 1505 2005 2505 "
    assert {path.read_text() for path in Path().glob("child-*")} == {"closed"}
    assert not result.rejected()


def test_a_child_that_runs_on_does_not_map_the_next_records():
    job = job_file("""
        import os

        log = os.open("calls", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

        def mapper(source, line):
            if line == "2000" and os.fork():
                os.wait()
            os.write(log, b"x")
            yield line, 1
    """)
    assert mr.test(job, list(map(str, range(3000)))).summary.output_pairs == 3000
    # The child finishes the one call.
    assert os.path.getsize("calls") == 3001


def test_a_child_may_exit_from_any_part_of_the_job():
    job = job_file("""
        import os, sys

        def fork():
            if (child := os.fork()) == 0:
                sys.exit(3)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3

        fork()

        class mapper:
            def __init__(self): fork()
            def __call__(self, source, line): return [(line, 1)]
            def finish(self): fork()

        def combiner(key, counts):
            fork()
            yield key, sum(counts)

        reducer = combiner
    """)
    assert list(mr.test(job, ["a", "b", "a"]).pairs()) == [("a", 2), ("b", 1)]


def test_replaced_and_closed_streams_do_not_disturb_a_task():
    job = job_file("""
        import io, sys
        import mapmill as mr

        class Failing:
            def flush(self): raise RuntimeError

        def mapper(source, line):
            if line == "closed":
                sys.__stdout__.close(), sys.__stderr__.close()
            sys.stdout = sys.stderr = eval(line.replace("closed", "sys.__stdout__"))
            yield line, 1

        job = mr.Job(mr.Step(mapper), mr.Step(mr.command("sh -c 'echo said >&2; cat'")))
    """)
    ways = ["None", "object()", "io.StringIO()", "Failing()", "closed"]
    inputs = [write(f"in{at}", way) for at, way in enumerate(ways)]
    options = ["--workers", 1, "--split-size", 1, "--max-attempts", 1]
    assert cli("run", job, *inputs, *options).stdout == "".join(f"{way}\t1\n" for way in ways)


BUSY_IN_C = """
    import os, re, subprocess

    def mapper(source, line):
        for pid in (subprocess.Popen(["sleep", "600"]).pid, os.getpid()):
            open(f"pid-{pid}", "w").close()
        re.match("(a+)+$", "a" * 60 + "b")
"""


def all_end_after(kill):
    wait_until(lambda: len(list(Path().glob("pid-*"))) == 2)
    pids = [int(path.name[4:]) for path in Path().glob("pid-*")]
    kill()
    try:
        wait_until(lambda: not any(map(is_running, pids)), 20)
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGKILL)


def test_a_worker_that_is_busy_in_c_ends_with_its_driver(start):
    all_end_after(start("run", job_file(BUSY_IN_C), write("in", "x"), "--workers", 1).kill)


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["worker", "coordinator"])
def test_a_remote_worker_that_is_busy_in_c_ends_too(start, killed):
    address = f"127.0.0.1:{free_port()}"
    call = [job_file(BUSY_IN_C), write("in", "x"), "-o", "out", "--listen", address]
    commands = {
        "coordinator": start("coordinator", *call),
        "worker": start("worker", f"http://{address}", "--workers", 1, "--wait", 5),
    }
    all_end_after(commands[killed].kill)


def test_a_fork_of_the_driver_does_not_keep_workers_alive(start):
    script = f"""
        import glob, os, sys, threading, time
        import mapmill as mr

        threading.Thread(target=mr.run, args=({job_file(BUSY_IN_C)!r}, "in")).start()
        while len(glob.glob("pid-*")) < 2:
            time.sleep(0.02)
        if os.fork():
            os._exit(0)
        while os.path.exists("in"):
            time.sleep(0.02)
        os._exit(0)
    """
    write("in", "x")
    driver = start(job_file(script, "script.py"), program=[sys.executable])
    try:
        all_end_after(driver.finish)
    finally:
        os.unlink("in")


def test_the_lifeline_works_without_linuxs_signals(monkeypatch):
    monkeypatch.delattr(fcntl, "F_SETSIG", raising=False)
    lifeline = Lifeline()
    with subprocess.Popen(["sleep", "30"], start_new_session=True) as sleeper:
        lifeline.attach(sleeper.pid)
        os.close(lifeline.reading)
        time.sleep(0.1)
        assert sleeper.poll() is None
        lifeline.close()
        assert sleeper.wait() == -signal.SIGKILL


def test_a_frozen_worker_is_replaced_and_a_slow_or_paused_one_is_not(monkeypatch):
    monkeypatch.setattr(process, "FROZEN_S", 0.7)
    job = job_file("""
        import os, signal, subprocess, time

        def mapper(source, line):
            with open(f"calls-{line}", "a") as calls:
                first = not calls.tell()
                calls.write("x")
            if line == "frozen" and first:
                os.kill(os.getpid(), signal.SIGSTOP)
            if line == "paused":
                subprocess.run("kill -STOP $PPID; sleep 0.15; kill -CONT $PPID", shell=True)
                time.sleep(1)
            yield line, 1
    """)
    result = mr.run(job, write("in", "frozen\npaused\n"), workers=1)
    assert list(result.pairs()) == [("frozen", 1), ("paused", 1)]
    assert [Path(f"calls-{line}").read_text() for line in ("frozen", "paused")] == ["xx", "x"]
    assert result.summary.retries == 1


def with_full_tmpdir(*command):
    """In a mount namespace of its own, so that nothing is left to unmount."""
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    os.makedirs("small", exist_ok=True)
    script = 'mount -t tmpfs -o size=64k none small && head -c 60K /dev/zero > small/x && exec "$@"'
    return subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *command],
        env={**os.environ, "TMPDIR": os.path.abspath("small")},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_full_tmpdir_is_not_needed_or_is_named():
    job = job_file("def mapper(source, line): yield line, 1")
    lines = write("in", "".join(f"{number}\n" for number in range(20_000)))
    done = with_full_tmpdir(*MR, "run", job, lines, "-o", "out.txt", "--workers", "2")
    assert done.returncode == 0, done.stderr
    assert len(Path("out.txt").read_text().splitlines()) == 20_000
    without_memfd = "import os; del os.memfd_create; from mapmill.cli.main import main; main()"
    for command in (
        [*MR, "run", job, lines],
        [*MR, "check", job, lines],
        [sys.executable, "-c", without_memfd, "run", job, lines, "-o", "other"],
    ):
        done = with_full_tmpdir(*command)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert "No space left" in done.stdout + done.stderr
