"""A run keeps to the code and side files that it started with, also in its pools' children."""

import os
import py_compile
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from support import cli, free_port, job_file, write

import mapmill as mr

# On its first call it runs `edit.sh`, and then its worker is killed and replaced.
EDITING = """
    import os, signal, subprocess
    import mapmill as mr

    def edit():
        if os.path.exists(script := os.environ["EDIT"]):
            os.rename(script, script + ".done")
            subprocess.run(["sh", "-e", script + ".done"], cwd=os.path.dirname(script), check=True)
            os.kill(os.getpid(), signal.SIGKILL)
"""
JOB = (
    EDITING
    + """
    def mapper(source, line):
        edit()
        import helper
        from package import inner
        with open(mr.file("table")) as table, open(mr.file("tree") + "/a/b") as member:
            yield line, " ".join(["old", helper.NAME, inner.NAME, table.read(), member.read()])
    """
)
ALL_OLD = "old old old old old"
SIDES = ["--file", "table", "--file", "tree"]
REWRITE = """find code -name '*.py' | xargs sed -i.bak s/old/new/; find code -name '*.bak' -delete
printf new | tee table tree/a/b"""


@pytest.fixture(autouse=True)
def edit(monkeypatch):
    monkeypatch.setenv("EDIT", os.path.abspath("edit.sh"))
    return lambda script: write("edit.sh", script)


def project(job=JOB):
    write("code/helper.py", "NAME = 'old'")
    write("code/package/__init__.py", "")
    write("code/package/inner.py", "NAME = 'old'")
    write("table", "old"), write("tree/a/b", "old")
    if not os.path.exists("in"):
        write("in", "x")
    return job_file(job, "code/job.py")


def python(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("job", ["code/job.py", "code", "code.zip"])
@pytest.mark.parametrize("change", [REWRITE, "rm -r code code.zip table tree"], ids=["new", "gone"])
def test_a_replaced_worker_has_the_first_version(edit, job, change):
    project()
    shutil.make_archive("code", "zip", "code")
    edit(f"echo > code.zip; {change}")
    assert cli("run", job, "in", *SIDES, "--workers", 1).stdout == f"x\t{ALL_OLD}\n"
    assert os.path.exists("edit.sh.done")


def test_the_cache_holds_what_ran(edit):
    call = ["run", project(), "in", *SIDES, "--workers", 1, "--incremental"]
    edit(REWRITE)
    assert cli(*call).stdout == f"x\t{ALL_OLD}\n"
    assert cli(*call).stdout == "x\tnew new new new new\n"
    project()
    again = cli(*call, "--json")
    assert again.stdout == f"x\t{ALL_OLD}\n" and '"reused_tasks": 1' in again.stderr


def test_modules_from_elsewhere_keep_their_version_and_count_for_the_cache(edit):
    job = """
    import importlib.util, sys
    sys.path.insert(0, os.path.abspath("lib"))
    spec = importlib.util.spec_from_file_location("loose", "loose.py")
    spec.loader.exec_module(loose := importlib.util.module_from_spec(spec))

    def mapper(source, line):
        edit()
        import far
        yield far.NAME, loose.NAME
    """
    write("lib/far.py", "NAME = 'old'"), write("loose.py", "NAME = 'old'")
    call = ["run", project(EDITING + job), "in", "--workers", 1, "--incremental"]
    edit("sed -i.bak s/old/new/ lib/far.py loose.py")
    assert cli(*call).stdout == "old\told\n"
    write("lib/far.py", "NAME = 'old'")
    assert cli(*call).stdout == "old\tnew\n"


def test_resume_knows_the_version_that_ran(edit):
    reducer = (
        "\n    def reducer(key, values):\n        yield key, next(values) * int(os.environ['N'])"
    )
    call = ["run", project(JOB + reducer), "in", *SIDES, "--workers", 1, "-o", "out.txt"]
    edit(REWRITE)
    cli(*call, status=1)
    assert "helper.py has changed" in cli(*call, "--resume", status=2).stderr
    project(JOB + reducer)
    cli(*call, "--resume", env={**os.environ, "N": "1"})
    assert Path("out.txt").read_text() == f"x\t{ALL_OLD}\n"


def test_paths_are_the_users_and_lines_are_those_that_ran(edit):
    job = """
    def mapper(source, line):
        edit()
        import helper
        with open(os.path.join(os.path.dirname(__file__), "beside")) as file:
            helper.fail(file.read())  # old
    """
    project(EDITING + job), write("code/beside", "found")
    write("code/helper.py", "def fail(text):\n    raise KeyError(text, __file__)  # old\n")
    edit(REWRITE)
    said, folder = cli("run", "code/job.py", "in", status=1).stderr, os.path.abspath("code")
    assert f"('found', '{folder}/helper.py')" in said and f'File "{folder}/job.py"' in said
    assert said.count("# old") == 2 and "snapshot" not in said


def test_data_in_a_jobs_folder_that_changes_is_noted_and_not_reused(edit):
    job = """
    def mapper(source, line):
        edit()
        with open(os.path.join(os.path.dirname(__file__), "data")) as file:
            yield line, file.read()
    """
    project(EDITING + job), write("code/data", "old"), edit("printf new > code/data")
    call = ["run", "code", "in", "--workers", 1, "--incremental"]
    assert "code/data changed during the run" in cli(*call).stderr
    write("code/data", "old")
    assert cli(*call).stdout == "x\told\n"


def test_stale_bytecode_is_not_run():
    job = job_file("import helper\ndef mapper(source, line): yield line, helper.NAME")
    py_compile.compile(write("helper.py", "NAME = 'old'"))
    before = os.stat("helper.py")
    os.utime(write("helper.py", "NAME = 'new'"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(mr.test(job, ["x"]).pairs()) == [("x", "new")]


def test_a_scripts_modules_and_lines_keep_their_version(edit):
    main = """
    def failing(key, values):
        raise ValueError(next(values))  # old

    try:
        mr.run(mr.Step(mapper, reducer=failing), "in", files=["table", "tree"], workers=1)
    except mr.JobFailed as error:
        print(error)
    """
    script = project(JOB + main)
    edit(REWRITE)
    said = python(script)
    assert f"ValueError: {ALL_OLD}" in said and "# old" in said


@pytest.mark.parametrize("absolute", [False, True])
def test_a_commands_script_keeps_its_version(edit, absolute):
    script = """
    from pathlib import Path
    if os.path.exists(os.environ["EDIT"]):
        os.getpid = os.getppid
        edit()
    import helper
    print("old", helper.NAME, (Path(__file__).resolve().parent / "beside").read_text())
    """
    path = project(EDITING + script)
    write("code/beside", "found"), edit(REWRITE)
    command = f"{sys.executable} {os.path.abspath(path) if absolute else path}"
    assert cli("run", "--mapper", command, "in", "--workers", 1).stdout == "old old found\n"


def test_a_script_that_is_edited_as_it_runs_in_place_runs_again():
    script = os.path.abspath("say.sh")
    write(script, f"sed -i.bak 's/^echo old/echo new/' {script}\necho old")
    job = mr.Job(mr.Step(mr.command(["sh", "-c", f"sh {script} && sh {script}"])))
    assert list(mr.run(job, write("in", "x"), workers=1).pairs()) == [(b"old", None)] * 2


def test_a_side_script_finds_the_files_around_it():
    write("in.txt", "a\n")
    for name in ("bin/package/words", "bin/data/given", "bin/data/other", "above"):
        write(name, name)
    write("bin/package/__init__.py", "WORDS = open(__path__[0] + '/words').read()")
    script = """
        import os, pathlib, sys, package
        here = pathlib.Path(__file__).resolve().parent
        sys.stdin.read()
        print(package.WORDS, *sorted(os.listdir(here / "data")), open(here / "../above").read())
    """
    write("bin/tool.py", textwrap.dedent(script))
    job = mr.Job(mr.Step(mr.command([sys.executable, "tool.py"])))
    result = mr.run(job, "in.txt", files=["bin/tool.py", "bin/data/given"], workers=1)
    assert [key for key, _ in result.pairs()] == [b"bin/package/words given other above"]


@pytest.mark.parametrize(("given", "inner"), [("side/open.db", ""), ("side", "/open.db")])
def test_a_side_database_that_is_open_has_all_its_commits(given, inner):
    def mapper(source, line):
        with closing(sqlite3.connect(mr.file(os.path.basename(given)) + inner)) as copy:
            yield line, copy.execute("select count(*) from rows").fetchone()[0]

    write("in.txt", "a\n")
    write("side/tool.py", "")
    with closing(sqlite3.connect("side/open.db")) as database:
        database.executescript(
            "pragma journal_mode=wal; create table rows(a); pragma wal_checkpoint(truncate);"
            "insert into rows values (1), (2)"
        )
        files = [given, "side/tool.py"]
        result = mr.run(mr.Job(mr.Step(mapper)), "in.txt", files=files, workers=1)
        assert list(result.pairs()) == [("a", 2)]


def test_a_side_folder_may_hold_the_output():
    def mapper(source, line):
        yield line, sorted(os.listdir(mr.file("all")))

    write("all/a", "")
    result = mr.run(
        mr.Step(mapper), write("in", "x"), "all/out", files="all", output_format="pairs"
    )
    assert list(result.pairs()) == [("x", ["a"])]


def test_an_mrjob_keeps_its_version_in_reducers_that_mrjob_runs(edit):
    job = """
    from mrjob.job import MRJob

    class Job(MRJob):
        FILES, SORT_VALUES = ["listed"], True

        def mapper(self, _, line):
            edit()
            yield line, open("listed").read()

        def reducer(self, key, values):
            yield "old", next(values)
    """
    path = project(EDITING + job)
    write("code/listed", "old"), edit(f"{REWRITE} code/listed")
    assert cli("run", path, "in", "--workers", 1).stdout == '"old"\t"old"\n'


@pytest.mark.slow
def test_a_coordinators_workers_get_the_first_version(start):
    address = f"127.0.0.1:{free_port()}"
    run = start("coordinator", project(), "in", *SIDES, "-o", "out.txt", "--listen", address)
    write("edit.sh", REWRITE)
    start("worker", f"http://{address}", "--workers", 1).finish()
    run.finish()
    assert Path("out.txt").read_text() == f"x\t{ALL_OLD}\n"


POOLS = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    GIVEN = mr.param("given") + open(mr.file("table")).read()

    def name(line):
        import helper
        return " ".join(["old", helper.NAME, GIVEN, mr.param("given")])

    class Child(multiprocessing.get_context("spawn").Process):
        def run(self):
            os._exit(len(GIVEN))

    def mapper(source, line):
        edit()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            yield pool.apply_async(name, [line]).get(60), 1
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            yield pool.submit(name, line).result(), 1
        (child := Child()).start()
        child.join()
        yield "status", child.exitcode
"""
FROM_POOLS = "old old +old +\t1\n" * 2 + "status\t4\n"


@pytest.mark.parametrize(
    "job",
    ["code/job.py", *(pytest.param(each, marks=pytest.mark.slow) for each in ("code", "a.whl"))],
)
def test_spawn_and_forkserver_pools_call_the_jobs_functions(edit, job):
    project(EDITING + POOLS), edit(REWRITE)
    with zipfile.ZipFile("a.whl", "w") as wheel:
        wheel.write("code/job.py", "a/main.py"), wheel.write("code/helper.py", "helper.py")
        wheel.writestr("a-1.dist-info/METADATA", "Name: a\nVersion: 1\n")
        wheel.writestr("a-1.dist-info/entry_points.txt", "[mapmill.jobs]\na = a.main\n")
    done = cli("run", job, "in", *SIDES, "--param", "given=+", "--workers", 1)
    assert done.stdout == FROM_POOLS


@pytest.mark.parametrize(
    "call",
    [
        'mr.run(mr.Step(mapper), "in", params={"given": "+"}, workers=1)',
        pytest.param(
            'mr.test(mr.Step(mapper), ["x"], params={"given": "+"})', marks=pytest.mark.slow
        ),
    ],
)
def test_pools_call_a_scripts_functions(call):
    pools = POOLS.replace('mr.param("given") + open(mr.file("table")).read()', '"+old"')
    main = f"""
    if __name__ == "__main__":
        for pair in {call}.pairs():
            print(*pair, sep="\\t")
    """
    assert python(project(textwrap.dedent(EDITING + pools + main))) == FROM_POOLS
