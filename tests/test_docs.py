"""The manual's commands run, and its references are whole."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from services import require
from support import ROOT, cli, write

import mapmill
from mapmill.cli.main import mr

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]


def shell(command):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    options = {"shell": True, "text": True, "stdout": subprocess.PIPE, "check": True}
    return subprocess.run(command, env={**os.environ, "PATH": path}, **options).stdout


def follow(page):
    """Save each file that a page says to, and compare each command's output. Count the commands."""
    commands = 0
    for prose, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", page.read_text(), re.S):
        if saved := re.search(r"as\s+`([\w.]+)`:\s*$", prose):
            write(saved[1], block)
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                assert shell(command) == expected
                commands += 1
    return commands


def test_the_tutorial():
    assert follow(ROOT / "docs/tutorial.md") == 10


@pytest.mark.slow
def test_the_recipes():
    page = ROOT / "docs/recipes.md"
    assert follow(page) == len(re.findall(r"^\$ ", page.read_text(), re.M)) > 0


@pytest.mark.slow
def test_the_recipe_for_a_model():
    require(find_spec("onnxruntime"), "onnxruntime, which `make test-slow` installs")
    recipe = (ROOT / "docs/recipes.md").read_text().partition("## Embed texts")[2].split("\n## ")[0]
    follow(Path(write("recipe.md", recipe)))
    shell(re.search(r"```sh\n(.*)", recipe)[1])
    table = pq.read_table("vectors.parquet")
    assert table["id"].to_pylist() == [1, 2, 3]
    assert table["vector"].type.value_type == "float"
    cat, kitten, rates = np.array(table["vector"].to_pylist())
    assert len(cat) == 384 and cat @ cat == pytest.approx(1, abs=1e-4)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_the_readme():
    os.symlink(ROOT / "examples", "examples")
    assert follow(ROOT / "README.md") == 2
    demo = subprocess.check_output(["make", "-nsC", ROOT, "demo", "VENV=.venv"], text=True)
    for command in re.findall(r"^\.venv/bin/mr (.*)", demo, re.M):
        shown = cli(*shlex.split(command)).stdout
    assert re.match(r"the +\d+ +█+\n", shown)


def test_the_batch_example():
    write("job.py", re.search(r"```python\n(.*?)```", (ROOT / "docs/jobs.md").read_text(), re.S)[1])
    assert cli("run", "job.py", "-", input="a b a").stdout == "a\t2\nb\t1\n"


def test_every_option_and_name_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    options = [
        name for command in mr.commands.values() for each in command.params for name in each.opts
    ]
    names = [f"`{name}" for name in options if name.startswith("-")]
    names += [name for name in mapmill.__all__ if not name.startswith("_")]
    names += inspect.signature(mapmill.run).parameters
    assert [name for name in names if name not in manual] == []


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
