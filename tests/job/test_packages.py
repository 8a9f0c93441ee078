"""What remote workers install for a job, and that they then give a local run's output."""

import os
from pathlib import Path

import conformance
import pytest
from coordinators import Cluster
from support import job_file, wheel_of, write

USES_IT = "from only_here import ANSWER\ndef mapper(source, line): yield line, ANSWER\n"
BLOCK = '# /// script\n# dependencies = [\n#   "{}", "mapmill", "numpy", "absent; python_version < \'3\'",\n# ]\n# ///\n'


@pytest.fixture
def run(start, tmp_path):
    wheel_of("only_here", "ANSWER = 42", tmp_path), write("in/a", "x")

    def run(*arguments, status=0):
        cluster = Cluster(start)
        cluster.coordinator(*arguments)
        offline = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(tmp_path)}
        return cluster.worker("--workers", 2, env={**os.environ, **offline}).finish(status)

    return run


@pytest.mark.slow
def test_conformance(run):
    conformance.check(lambda job, more, out: run(job, *more, "-o", out), os.getcwd())


def test_a_script_block_is_installed_once(run):
    job_file(BLOCK.format("only-here>=1") + USES_IT)
    run("job.py", "in", "-o", "first.txt")
    os.unlink("only_here-1-py3-none-any.whl")
    run("job.py", "in", "-o", "second.txt")
    assert Path("first.txt").read_text() == Path("second.txt").read_text() == "x\t42\n"


def test_package_metadata_is_installed(run):
    (
        job_file(USES_IT, "folder/job.py"),
        write("folder/pyproject.toml", "[project]\ndependencies = ['only-here']"),
    )
    wheel = wheel_of("job", USES_IT, "folder/..", ["only-here", "absent; extra == 'more'"])
    for at, job in enumerate(["folder", wheel]):
        run(job, "in", "-o", f"{at}.txt")
        assert Path(f"{at}.txt").read_text() == "x\t42\n"


@pytest.mark.parametrize(
    "head, words",
    [
        (BLOCK.format("not-anywhere"), "cannot install not-anywhere"),
        (BLOCK.format("--index-url=x"), "not understood"),
        ("print('loading')\nimport not_named\n", "No module named 'not_named'"),
    ],
    ids=["unknown", "an option", "not named"],
)
def test_a_missing_package_fails_once_by_name(run, head, words):
    job_file(head + USES_IT)
    said = run("job.py", "in", "-o", "out", status=1)
    assert words in said and said.count("loading\n") <= 1
