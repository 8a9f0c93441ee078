import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from coordinators import GATED, Gated, dying_at
from support import MR, cli, job_file, leftovers, tree, write

import mapmill as mr

RUN = ["run", "job.py", "in", "-o", "out", "--workers", 1]
JOURNAL = Path(".out.mapmill/journal")


@pytest.fixture
def stopped(start):
    """Runs the job until a task has begun, and stops it there."""

    def stop(gated, at, *options, how=signal.SIGKILL):
        gated.hold(at)
        run = start(*RUN, *options, env=gated.env)
        gated.reached(at, len(gated.pids(at)) + 1)
        run.send_signal(how)
        run.wait()
        gated.release(at)
        return run.said()

    return stop


def test_ctrl_c_gives_the_command_that_goes_on(stopped):
    gated = Gated()
    errors = stopped(gated, "r1", "--param", "odd=a b;$x", how=signal.SIGINT)
    assert "Kept 5 finished tasks" in errors
    _, *command = shlex.split(errors.splitlines()[-1])
    assert (
        json.loads(cli(*command, "--json", "--workers", 2, env=gated.env).stdout)["resumed_tasks"]
        == 5
    )
    assert tree("out") == gated.undisturbed() and not leftovers()
    assert (gated.calls("m"), gated.calls("r")) == (4, 4)


def test_a_torn_journal_and_lost_files_cost_only_their_tasks(stopped):
    gated = Gated()
    stopped(gated, "m2")
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-9])
    stopped(gated, "r2", "--resume")
    max(Path(".out.mapmill").glob("2/*/part-0"), key=os.path.getsize).unlink()
    cli(*RUN, "--resume", env=gated.env)
    assert tree("out") == gated.undisturbed() and (gated.calls("m"), gated.calls("r")) == (6, 5)


def test_changes_are_refused_by_name_and_the_work_is_still_there(stopped):
    gated = Gated()
    job_file(GATED + "    import helper\n"), write("helper.py", "")
    options = ["--param", "n=1", "--file", write("side.txt", "a")]
    stopped(gated, "r1", *options)

    def refusal(*more):
        return cli(*RUN, *options, *more, "--resume", status=2).stderr

    for path, words in [
        ("job.py", "the code in job.py"),
        ("helper.py", "the code in helper.py"),
        ("side.txt", "--file side.txt"),
    ]:
        before = Path(path).read_text()
        write(path, before + "#")
        assert f"{words} has changed" in refusal()
        write(path, before)
    assert "--param n has changed" in refusal("--param", "n=2")
    assert "--reducers has changed" in refusal("-r", 2)
    write("in/new.txt", "")
    assert "input in/new.txt is new" in refusal()
    os.remove("in/new.txt")
    assert "Resumed from 5" in cli(*RUN, *options, "--resume").stderr


def test_an_input_rewritten_with_its_old_size_and_time_is_refused(stopped):
    stopped(Gated(), "r1")
    times = os.stat("in/0.txt")
    write("in/0.txt", Path("in/0.txt").read_text().replace("r0", "r1"))
    os.utime("in/0.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "input in/0.txt has changed" in cli(*RUN, "--resume", status=2).stderr


def test_a_journal_of_another_format_is_refused_and_a_fresh_run_replaces_it(stopped):
    gated = Gated()
    stopped(gated, "r1")
    assert json.loads(JOURNAL.read_text().splitlines()[0])["format_version"] == 1
    JOURNAL.write_text(JOURNAL.read_text().replace('"format_version":1', '"format_version":2'))
    assert "format version 2" in cli(*RUN, "--resume", status=2).stderr
    assert "Resumed" not in cli(*RUN).stderr and not leftovers()


def test_resume_with_nothing_to_resume():
    Gated()
    assert "started from the beginning" in cli(*RUN, "--resume").stderr
    assert "exists" in cli(*RUN, "--resume", status=2).stderr and not leftovers()


@pytest.mark.parametrize("moment", [("shutil:copyfileobj", 2), ("os:rename", 2, True)], ids=str)
def test_a_single_file_cut_off_while_it_is_joined(start, moment):
    Gated()
    command = ["run", "job.py", "in", "-o", "out.txt"]
    start(*command, program=dying_at(*moment)).finish(-signal.SIGKILL)
    cli(*command, "--resume")
    assert Path("out.txt").read_text() == cli(*command[:3]).stdout and not leftovers()


def test_a_really_full_disk(hosts):
    """Only for its private mounts: the output is on a small disk, which then grows."""
    job_file("def mapper(source, line): yield line, 'x' * 400_000")
    os.mkdir("disk")
    write("in", "a\nb\nc\n")
    run = f"{shlex.join(MR)} run job.py in -o disk/out --split-size 2 --workers 1"
    script = f"mount -t tmpfs -o size=1m none disk; {run}; mount -o remount,size=9m disk; {run} --resume && cat disk/out/part*"
    done = subprocess.run([*hosts.on(0), "sh", "-c", script], capture_output=True, text=True)
    assert (
        "No space left on device" in done.stderr and "Resumed from 2 finished tasks" in done.stderr
    )
    assert done.stdout == "".join(f"{key}\t{'x' * 400_000}\n" for key in "abc")


def test_from_python_with_a_loop_whose_early_rounds_are_freed(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    write("step_size.py", "N = 1")

    def add(key, number):
        import step_size

        mr.increment("calls")
        yield (
            key,
            int(number)
            + step_size.N
            + (0 if int(number) < 3 or os.path.exists("mended") else None),
        )

    job = mr.Job(mr.Loop(mr.Step(add, reducer=mr.sum), max_rounds=5))
    with pytest.raises(mr.JobFailed) as raised:
        mr.run(job, write("in", "0"), "out")
    assert "resume=True" in raised.value.__notes__[0]
    write("mended", ""), write("step_size.py", "N = 2")
    with pytest.raises(mr.UsageError, match=r"step_size\.py has changed"):
        mr.run(job, "in", "out", resume=True)
    write("step_size.py", "N = 1")
    result = mr.run(job, "in", "out", resume=True)
    assert (list(result.pairs()), result.counters, result.summary.resumed_tasks) == (
        [("in", 5)],
        {"calls": 5},
        6,
    )


def test_random_keys_and_a_map_output_lost_after_a_reducer_has_finished():
    job_file("""
        import glob, os, random

        def mapper(source, line):
            return [(random.randrange(100), f"{line}{at}") for at in range(50)]

        def reducer(key, records):
            if glob.glob(".out.mapmill/2/*/part-0")[1:] and not os.path.exists("lost"):
                os.rename(glob.glob(".out.mapmill/1/*/shuffle-0")[0], "lost")
            return [(None, record) for record in records]
    """)
    assert (
        "Retried"
        in cli(
            "run",
            "job.py",
            write("in", "a\nb\n"),
            "-o",
            "out",
            "--split-size",
            2,
            "-r",
            4,
            "--workers",
            1,
        ).stderr
    )
    found = sorted(line for part in Path("out").glob("part*") for line in part.read_text().split())
    assert found == sorted(f"{line}{at}" for line in "ab" for at in range(50))


def test_task_timeout():
    job_file("import time\ndef mapper(source, line): time.sleep(600)")
    errors = cli(
        "run", "job.py", write("in", "x"), "--task-timeout", 2, "--max-attempts", 2, status=1
    ).stderr
    assert "longer than --task-timeout 2" in errors


@pytest.mark.parametrize("changed", ["side/.hidden", "lib/far.py", "code/settings.json"])
def test_other_things_that_a_job_depends_on_are_watched(changed):
    write("side/.hidden", ""), write("lib/far.py", ""), write("code/settings.json", "")
    job_file(
        "import sys\nsys.path.append('lib')\nimport far\ndef mapper(k, line): yield 1 / int(line), 1",
        "code/job.py",
    )
    command = [
        "run",
        "code",
        write("in", "1\n0\n"),
        "-o",
        "out",
        "--split-size",
        2,
        "--workers",
        1,
        "--file",
        "side",
    ]
    assert "Kept 1 finished task" in cli(*command, status=1).stderr
    write(changed, "# new")
    assert "has changed" in cli(*command, "--resume", status=2).stderr


def test_a_script_with_classes_and_sets_resumes_in_another_process():
    code = """
        import os, mapmill as mr
        STOP = {"the", "of", "and", "to", ("in", "on")}

        class Mapper:
            def __call__(self, source, line):
                assert line in {"a", "c", "d"} or os.path.exists("mended")
                yield line, line in STOP

        print(mr.run(mr.Step(Mapper), "in", "out", split_size=2, workers=1, resume=True).summary.resumed_tasks)
    """
    write("in", "a\nb\n")

    def run(text, seed):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.run(
            [MR[0], job_file(text, "script.py")], capture_output=True, text=True, env=env
        )

    assert "Kept 1" in run(code, "1").stderr
    write("mended", "")
    assert "the job has changed" in run(code.replace('"of"', '"or"'), "2").stderr
    assert run(code, "3").stdout == "1\n"


def test_a_finished_part_that_has_rotted_is_made_again(stopped):
    gated = Gated()
    stopped(gated, "r1")
    part = max(Path(".out.mapmill").glob("2/*/part-0"), key=os.path.getsize)
    part.write_bytes(part.read_bytes().replace(b"m1", b"m7"))
    cli(*RUN, "--resume")
    assert tree("out") == gated.undisturbed()


def test_what_has_vanished_since_publishing_began_is_never_called_done(start):
    gated = Gated()
    start(*RUN, program=dying_at("mapmill.driver.commit.local:_move", 1)).finish(-signal.SIGKILL)
    shutil.rmtree(".out.mapmill/2")
    assert "run the job again" in cli(*RUN, "--resume", status=1).stderr and not leftovers()
    start(*RUN, program=dying_at("mapmill.driver.commit.local:LocalCommitter.close", 1)).finish(
        -signal.SIGKILL
    )
    shutil.rmtree("out")
    cli(*RUN, "--resume")
    assert tree("out") == gated.undisturbed()
