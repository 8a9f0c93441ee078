"""`mr check`, `mr debug` and `--keep`."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from support import WORDCOUNT, cli, job_file, leftovers, tree, write

NUMBERS = "".join(f"k{n % 3} {n * n}\n" for n in range(3000))
PARSE = "def mapper(source, line): yield line.split()[0], int(line.split()[1])\n"
# On a busy machine, `mr check` would settle for a larger example.
WITHOUT_TIME_LIMIT = [
    sys.executable,
    "-c",
    "import mapmill.client.check as check; check._SHRINKING_S = 1000\n"
    "from mapmill.cli.main import main; main()",
]
FAULTY = {
    "mean": (
        PARSE
        + "def reducer(k, v):\n    v = list(v)\n    yield k, sum(v) / len(v)\ncombiner = reducer",
        "combiner",
        3,
    ),
    "count": (
        PARSE + "def reducer(k, v): yield k, sum(1 for _ in v)\ncombiner = reducer",
        "combiner",
        2,
    ),
    "only twice": (
        PARSE
        + "def combiner(k, v): yield k, str(sum(v))\ndef reducer(k, v): yield k, sum(map(int, v))",
        "combiner",
        1,
    ),
    "global state": (
        "seen = []\ndef mapper(k, v):\n    seen.append(v)\n    yield v, len(seen)",
        "boundaries",
        2,
    ),
    "class state": (
        "class mapper:\n    last = None\n    def __call__(self, k, v):\n        yield v, self.last\n        self.last = v",
        "boundaries",
        2,
    ),
    "reducer state": (
        PARSE + "n = iter(range(9))\ndef reducer(k, v): yield k, next(n)",
        "boundaries",
        2,
    ),
    "last line": ("def mapper(k, v): assert v != 'k2 8994001'", "failure", 1),
    "random key": ("import random\ndef mapper(k, v): yield random.random(), 1", "chance", 1),
    "unpicklable": (
        "import threading\ndef mapper(k, v): yield v, threading.Lock() if v == 'k2 25' else 1",
        "failure",
        1,
    ),
    "list as key": ("def mapper(k, v): yield v.split(), 1", "failure", 1),
}


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.slow
def test_check_finds_it_with_the_smallest_example(name):
    code, kind, records = FAULTY[name]
    arguments = ["check", job_file(code), write("a", NUMBERS), "--json"]
    done = subprocess.run([*WITHOUT_TIME_LIMIT, *arguments], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["kind"], len(finding["records"])) == (kind, records), finding


def test_check_looks_across_the_inputs_and_estimates():
    for at in range(40):
        write(f"in/{at:02}", "word other\n" * 30_000)
    job_file(WORDCOUNT + "    print('noise')")
    checked = json.loads(cli("check", "job.py", "in", "--json").stdout)
    cli("run", "job.py", "in", "--report", "r.html")
    assert re.search(r"18\.\d MB in all", Path("r.html").read_text())
    assert 15e6 < checked["shuffle_bytes"] < 25e6
    assert "('word', " in cli("check", "job.py", "in").stdout
    write("in/39", "word\n" * 1000 + "odd\n" * 1000)
    job_file("def mapper(k, v): assert v != 'odd'")
    assert "in/39: 'odd'" in cli("check", "job.py", "in", status=1).stdout


def debugged(said, *typed, env=None):
    """Run the command that a failure has ended with, in a terminal."""
    command = shlex.split(said.strip().splitlines()[-1])
    assert command[:2] == ["mr", "debug"]
    screen = pexpect.spawn(
        sys.executable, ["-m", "mapmill", *command[1:]], encoding="utf-8", timeout=60, env=env
    )
    answers = []
    screen.expect_exact("(Pdb) ")
    for text in typed:
        screen.sendline(text), screen.expect_exact("(Pdb) ")
        answers.append(screen.before.splitlines()[-1])
    screen.sendline("c"), screen.expect(pexpect.EOF), screen.close()
    assert screen.exitstatus == 1
    return answers


def test_debug_stops_at_the_record_as_it_was_and_then_sees_it_mended():
    code = "def mapper(source, row):\n    n = row.pop('n')\n    yield n, 1 / n"
    source = write("a.jsonl", '{"n": 1}\n{"n": 0}\n')
    said = cli("run", job_file(code), source, "-o", "my out", "--workers", 1, status=1).stderr
    os.unlink("a.jsonl")
    assert debugged(said, "p source, n") == ["('a.jsonl', 0)"] and not leftovers()
    job_file(code.replace("/ n", "/ (n or 1)"))
    assert "does not fail now" in cli("debug", "my out").stderr
    assert "no failing record" in cli("debug", "other", status=2).stderr


STEPS = """
    import mapmill as mr

    def spread(source, line):
        return [(line, n) for n in range(int(mr.param("n")))]

    def check(key, values):
        seen = list(values)
        assert key != mr.side("names")["bad"]

    job = mr.Job(mr.Step(lambda k, v: [("bad", "b")] * (v == "a"), name="names"), mr.Step(spread, reducer=check, input="input", side="names"))
"""


@pytest.mark.parametrize("count", [3, 200_000])
def test_debug_has_the_key_with_all_its_values_and_the_side_steps(count):
    said = cli(
        "run", job_file(STEPS), write("a", "a\nb\nc\n"), "--param", f"n={count}", status=1
    ).stderr
    assert debugged(said, f"p key, seen == list(range({count}))") == ["('b', True)"]


def test_debug_stops_at_a_yield_that_is_not_allowed():
    said = cli(
        "run",
        job_file("def mapper(source, line):\n    words = line.split()\n    yield words, 1"),
        write("a", "x y"),
        status=1,
    ).stderr
    assert debugged(said, "p words") == ["['x', 'y']"]


@pytest.mark.slow
def test_debug_of_a_servers_job(user):
    write("helper.py", "")
    job_file("    import helper" + STEPS)
    said = user.cli(
        "run", "job.py", write("a", "a\nb\n"), "--param", "n=2", "--on", "server", status=1
    ).stderr
    os.unlink("job.py"), os.unlink("helper.py")
    assert debugged(said, "p key, seen", env=user.env) == ["('b', [0, 1])"]


PIPELINE = """
    import mapmill as mr

    def words(source, line):
        open("mapped", "a").write("x")
        mr.increment("lines")
        return [(word, 1) for word in line.split()]

    def total(word, counts):
        yield word, sum(counts) * {scale} / ({divisor} + len(word) - 1)

    job = mr.Job(mr.Step(words, reducer={first}, reducers={reducers}, name="the count"), {more})
"""


def pipeline(scale=1, divisor=1, first="total", reducers=2, more=""):
    job_file(PIPELINE.format_map(locals()))


def offered(said):
    return shlex.split(re.search(r"  mr (.*--keep.*)", said)[1])


def test_keep_goes_on_with_mended_code_and_redoes_every_reducer():
    write("in/a", "aa bb cc dd ee"), write("in/b", "z aa")
    pipeline(divisor=0)
    command = offered(cli("run", "job.py", "in", "-o", "out", "--workers", 1, status=1).stderr)
    assert command[-2:] == ["--keep", "the count"]
    pipeline(scale=2, reducers=3)
    assert "has changed" in cli(*command[:-2], status=2).stderr
    assert "--param" in cli(*command, "--param", "a=b", status=2).stderr
    assert "name or number" in cli(*command[:-1], "nope", status=2).stderr
    assert "changed their shape" in cli(*command, status=2).stderr
    pipeline(scale=2, more="mr.Step(lambda word, n: [(n, word)], total_order=True)")
    cli(*command, "--workers", 2)
    assert Path("mapped").read_text() == "xx" and not leftovers()
    cli("run", "job.py", "in", "-o", "fresh")
    assert tree("out") == tree("fresh")


def test_keep_after_a_failure_in_a_later_step():
    write("in/a", "a b")
    pipeline(divisor=0, first="mr.sum", more="mr.Step(reducer=total)")
    command = offered(cli("run", "job.py", "in", "-o", "out.txt", status=1).stderr)
    pipeline(first="mr.sum", more="mr.Step(reducer=total)")
    assert "try --keep 2" in cli(*command[:-1], "1", status=2).stderr
    cli(*command)
    assert Path("out.txt").read_text() == "a\t1.0\nb\t1.0\n" and Path("mapped").read_text() == "x"


def test_debug_of_an_output_that_is_named_like_a_servers_job():
    job = job_file("def mapper(source, line): yield 1 / 0")
    cli("run", job, write("a", "x"), "-o", "202701020500", status=1)
    assert "ZeroDivisionError" in cli("debug", "202701020500", input="q\n", status=1).stderr
