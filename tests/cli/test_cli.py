import json
import os
import pty
import re
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from support import MR, ROOT, WORDCOUNT, cli, job_file, leftovers, tree, write

from mapmill.spec.units import MB
from mapmill.worker.resources import divide_memory


@pytest.fixture(autouse=True)
def wordcount(in_an_empty_folder):
    job_file(WORDCOUNT), write("in.txt", "a b a\n")


def test_a_run_to_a_folder_is_quiet_but_for_its_summary():
    done = cli("run", "job.py", "in.txt", "-o", "new/out")
    assert done.stdout == "" and re.fullmatch(
        r"Done in .* 1 record .* 2 pairs .* new/out\n", done.stderr
    )
    files = tree("new/out")
    assert files["part-00000.txt"] == b"a\t2\nb\t1\n"
    assert json.loads(files["_SUCCESS"])["parts"] == [
        {"name": "part-00000.txt", "size": 8, "pairs": 2}
    ]


@pytest.mark.parametrize("alias", ["mr", "mapmill"])
def test_aliases(alias):
    command = [Path(sys.executable).with_name(alias), "run", "job.py", "in.txt"]
    assert subprocess.run(command, capture_output=True).stdout == b"a\t2\nb\t1\n"


def test_json_summaries():
    summary = json.loads(cli("run", "job.py", "in.txt", "-o", "out", "-r", 3, "--json").stdout)
    expected = {"state": "succeeded", "input_records": 1, "output_pairs": 2, "output_parts": 3}
    assert summary.items() >= expected.items()
    piped = cli("run", "job.py", "in.txt", "--json")
    assert piped.stdout == "a\t2\nb\t1\n" and json.loads(piped.stderr)["output"] is None
    job_file("def mapper(source, line): 1 / 0")
    failed = json.loads(cli("run", "job.py", "in.txt", "-o", "other", "--json", status=1).stdout)
    assert (failed["state"], failed["error"]["source"], failed["error"]["line"]) == (
        "failed",
        "in.txt",
        1,
    )


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("run job.py", "INPUT"),
        ("run nojob.py in.txt", "nojob.py does not exist"),
        ("run in.txt job.py", "not a .py file"),
        ("run job.py nothing.txt", "nothing.txt does not exist"),
        ("run job.py in.txt --memory lots", "--memory"),
        ("run job.py in.txt --workers 0", "--workers"),
        ("run job.py in.txt -r -1", "--reducers"),
        ("run job.py in.txt --encoding rot13", "--encoding"),
        ("run job.py in.txt --param x", "NAME=VALUE"),
        ("run job.py in.txt --file nothing", "--file"),
        ("run job.py in.txt --overwite", "--overwrite"),
        ("run job.py in.txt -o out.csv --output-format jsonl", "does not fit"),
        ("run job.py in.txt -o out.txt --compress gzip", "does not fit"),
        ("run job.py in.txt -o in.txt/out", "cannot write"),
        ("results nothing", "does not exist"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_wrong_call_gets_one_line(arguments, words):
    done = cli(*arguments.split(), status=2)
    assert words in done.stderr and done.stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["in.txt", "job.py"]


@pytest.mark.parametrize(
    "code, status, words",
    [
        ("def mapper(k, v): pass\ndef reduce(k, v): pass", 2, "did you mean 'reducer'"),
        ("def maper(k, v): pass\ndef reducer(k, v): pass", 2, "did you mean 'mapper'"),
        ("x = 1", 2, "defines no mapper"),
        ("import mapmill as mr\nmine = mr.Job(mr.Step())", 2, "name it 'job'"),
        ("import mapmill as mr\njob = mr.Job(mr.Step(reducers=0))", 2, "reducers must be"),
        ("def mapper(:", 1, "SyntaxError"),
        ("import no_such_module", 1, "No module named 'no_such_module'"),
        ("from functools import reduce\ndef mapper(k, v): pass", 0, "Done"),
    ],
)
def test_job_files(code, status, words):
    errors = cli("run", job_file(code), "in.txt", "-o", "out", status=status).stderr
    assert words in errors and "src/mapmill" not in errors and not leftovers()


def zipped(name, files):
    with zipfile.ZipFile(name, "w") as archive:
        for path, code in files.items():
            archive.writestr(path, code)
    return name


SHOUT = {
    "job.py": "def mapper(source, line):\n    import helper\n    yield helper.shout(line), 1\n",
    "helper.py": "def shout(text): return text.upper()\n",
}
PROJECT = {
    "pyproject.toml": '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    '[project]\nname = "shout"\nversion = "1"\n[project.entry-points."mapmill.jobs"]\nshout = "shout.main:job"\n',
    "src/shout/__init__.py": SHOUT["helper.py"],
    "src/shout/main.py": "import mapmill as mr\nfrom . import shout\njob = mr.Job(mr.Step(lambda _, line: [(shout(line), 1)]))\n",
}


@pytest.mark.parametrize("form", ["file", "folder", "zip", "zipped folder", "project", "wheel"])
def test_a_job_brings_its_modules(form):
    for name, code in (PROJECT if form in ("project", "wheel") else SHOUT).items():
        write(f"code/{name}", code)
    job = "code/job.py" if form == "file" else "code"
    if "zip" in form:
        job = zipped(
            "job.zip",
            {("in/" if "folder" in form else "") + name: code for name, code in SHOUT.items()},
        )
    if form == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd="code", check=True
        )
        [job] = Path("code/dist").iterdir()
    assert cli("run", job, "in.txt").stdout == "A B A\t1\n"


def test_head_ends_the_run_quietly():
    write("in.txt", "\n".join(map(str, range(100_000))))
    with subprocess.Popen(
        [*MR, "run", "job.py", "in.txt"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == b"0\t1\n"
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == (b"", 0)


def test_a_terminal_shows_each_stage_with_rate_and_time_left():
    job_file(
        "import time\ndef mapper(k, v): time.sleep(0.2); yield v, 1\ndef reducer(k, v): time.sleep(0.2)"
    )
    ours, theirs = pty.openpty()
    command = [*MR, "run", "job.py", write("in.txt", "a\n" * 6), "--split-size", "2", "-o", "out"]
    screen = b""
    with (
        subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}),
        suppress(OSError),
    ):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert re.search(r"map +━+·+ +\d+% +\d/6 tasks .*B/s +\d+:\d\d left", screen.decode())
    assert b"reduce" in screen and b"Done in" in screen


@pytest.mark.parametrize("output", ["out", "out.jsonl.gz", "out.csv", "out.parquet"])
def test_results_charts_the_largest(output):
    cli("run", "job.py", write("in.txt", "c \x1b[2J a a a a \x1b[2J\n"), "-o", output)
    lines = cli("results", output, "-n", 2, env={**os.environ, "COLUMNS": "52"}).stdout.splitlines()
    assert lines == ["a        4  " + "█" * 40, r"\x1b[2J  2  " + "█" * 20]


def test_results_lists_what_is_not_numbers_and_unpickles_only_on_request():
    job_file("def mapper(source, line): yield 'k', [line]")
    cli("run", "job.py", "in.txt", "-o", "out", "--output-format", "pairs")
    assert "pickles" in cli("results", "out", status=2).stderr
    assert cli("results", "out", "--input-format", "pairs").stdout == "k  ['a b a']\n"


def test_too_little_memory_means_fewer_workers():
    assert [divide_memory(8, size * MB).workers for size in (1, 256, 512, 4096)] == [1, 2, 4, 8]
    summary = json.loads(
        cli("run", "job.py", "in.txt", "--workers", 8, "--memory", "150MB", "--json").stderr
    )
    assert summary["workers"] == 1 and "1 of 8 workers" in summary["notes"][0]


def test_the_command_and_the_import_load_no_heavy_library():
    code = "import sys, mapmill, mapmill.cli.main; print({'numpy', 'pyarrow', 'rich', 'boto3', 'urllib3', 'jinja2', 'sqlalchemy', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_a_worker_does_not_load_pandas():
    job_file("""
        import sys
        import mapmill as mr

        class Check:
            def __call__(self, key, value): pass
            def finish(self): yield "pandas", "pandas" in sys.modules

        mixed = lambda _, line: [(line, (1, 2.5)), ((1, None), [line]), (2.5, b"")]
        job = mr.Job(mr.Step(mixed, reducer=mr.count, reducers=2), mr.Step(total_order=True, reducers=2), mr.Step(Check))
    """)
    assert cli("run", "job.py", "in.txt", "--workers", 1).stdout == "pandas\tfalse\n" * 2


def test_the_wheel_holds_a_working_typed_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path("dist").iterdir())).extractall("site")
    job_file("import mapmill\ndef mapper(k, v): yield mapmill.__file__, None")
    done = cli("run", "job.py", "in.txt", env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.startswith(str(tmp_path)) and Path("site/mapmill/py.typed").exists()
