"""An incremental run gives what a fresh one does, whatever has changed in between."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
from coordinators import dying_at
from support import WORDCOUNT, cli, job_file, tree, write

from mapmill.client.inline import InlineExecutor
from mapmill.driver.options import Options, job_at
from mapmill.driver.run import Run

JOB = """
    import importlib, mapmill as mr
    import helper

    def parse(source, line):
        mr.increment("lines")
        hidden = importlib.import_module("".join(["hid", "den"]))
        marks = helper.MARK, hidden.MARK, mr.param("p"), open(mr.file("side")).read(), {mark}
        yield int(line) % 5, (source, marks, {side})

    job = mr.Job({steps})
"""
SHAPES = {
    "shuffle": ("None", "mr.Step(parse, reducer=lambda k, v: [(k, list(v))], reducers=2)"),
    "map only": ("None", "mr.Step(parse)"),
    "side step": (
        "mr.side('most')[0]",
        "mr.Step(lambda k, v: [(0, v)], reducer=mr.max, name='most'), mr.Step(parse, reducer=mr.distinct, input='input', side='most')",
    ),
}


class World:
    def __init__(self, chance, shape):
        self.chance, self.shape, self.param = chance, shape, "0"
        for change in (
            self.edit_job,
            self.edit_helper,
            self.edit_hidden,
            self.edit_side,
            self.add,
            self.add,
        ):
            change()

    def digit(self):
        return str(self.chance.randrange(3))

    def some_file(self):
        return self.chance.choice(sorted(Path("in").iterdir()))

    def add(self):
        write(
            f"in/{self.chance.randrange(20)}",
            "".join(self.chance.choice("0123456789x") + "\n" for _ in range(4)),
        )

    def remove(self):
        if len(os.listdir("in")) > 1:
            self.some_file().unlink()

    def rename(self):
        self.some_file().rename(f"in/{self.chance.randrange(20)}")

    def rewrite_unnoticeably(self):
        status = (path := self.some_file()).stat()
        with path.open("r+") as file:
            file.write(self.digit())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def edit_job(self):
        side, steps = SHAPES[self.shape]
        job_file(JOB.format(mark=self.digit(), side=side, steps=steps))

    def edit_helper(self):
        write("helper.py", f"MARK = {self.digit()}")

    def edit_hidden(self):
        write("hidden.py", f"MARK = {self.digit()}")

    def edit_side(self):
        write("side", self.digit())

    def edit_param(self):
        self.param = self.digit()

    def damage_cache(self):
        for path in self.chance.sample(
            found := [p for p in Path("cache").rglob("*") if p.is_file()], min(len(found), 3)
        ):
            data = bytearray(path.read_bytes() or b"x")
            data[self.chance.randrange(len(data))] ^= 1
            path.unlink()
            if damaged := self.chance.choice([None, data, data[:9]]):
                path.write_bytes(damaged)

    def run(self, output, **options):
        given = {
            "params": {"p": self.param},
            "files": {"side": os.path.abspath("side")},
            "skip_bad_records": 99,
        }
        run = Run(job_at("job.py"), ["in"], Options(output, overwrite=True, **given, **options))
        return run.on(InlineExecutor(None))[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_after_any_changes_it_equals_a_fresh_run(shape, seed, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    world, reused = World(chance := random.Random(seed), shape), 0
    changes = [
        getattr(world, name)
        for name in vars(World)
        if name.startswith(("add", "re", "edit", "damage"))
    ]
    for _ in range(25):
        incremental, fresh = world.run("out", incremental=True, cache="cache"), world.run("fresh")
        assert tree("out") == tree("fresh") and incremental.counters == fresh.counters
        reused += incremental.reused_tasks
        for change in chance.choices([*changes, world.add, world.add], k=chance.randint(1, 2)):
            change()
    assert reused > 10


def reused(*arguments, **options):
    done = cli("run", "job.py", *arguments, "--overwrite", "--incremental", "--json", **options)
    return json.loads(done.stdout)["reused_tasks"]


def test_only_new_files_are_mapped_within_the_caches_limit():
    job_file(WORDCOUNT)
    for at in range(70):
        write(f"in/{at}", f"word {at}")
    call = ["in", "-o", "out"]
    assert reused(*call) == 0
    write("in/new", "word")
    assert reused(*call) == 70 and b"word\t71\n" in tree("out")["part-00000.txt"]
    held = json.loads(cli("cache", "--json").stdout)
    assert held["tasks"] == 71
    reused(*call, "--cache-size", held["bytes"] // 2)
    assert 0 < json.loads(cli("cache", "--json").stdout)["bytes"] <= held["bytes"] // 2
    assert "0 B from 0 map tasks" in cli("cache", "--clear").stdout


def test_a_packages_version_counts_and_a_pipe_is_never_reused():
    job_file(WORDCOUNT), write("a", "x"), os.makedirs("site/thing-1.dist-info")
    env = {**os.environ, "PYTHONPATH": "site"}
    assert [reused("a", "-", "-o", "out.txt", env=env, input=text) for text in "yz"] == [0, 1]
    assert Path("out.txt").read_text() == "x\t1\nz\t1\n"
    os.rename("site/thing-1.dist-info", "site/thing-2.dist-info")
    assert reused("a", "-o", "out.txt", env=env) == 0


def test_a_crash_while_an_entry_is_written_costs_only_that_entry(start):
    job_file(WORDCOUNT), write("in/a", "x"), write("in/b", "x")
    dying = dying_at("mapmill.driver.incremental:MapOutputCache._write_record", 2)
    start("run", "job.py", "in", "-o", "out.txt", "--incremental", program=dying).finish(
        -signal.SIGKILL
    )
    assert reused("in", "-o", "out.txt") == 1 and Path("out.txt").read_text() == "x\t2\n"


@pytest.mark.slow
def test_on_s3(bucket):
    job_file(WORDCOUNT), bucket.put("in/a", "x"), bucket.put("in/b", "y")
    call = [f"{bucket.url}/in", "-o", f"{bucket.url}/out.txt"]
    assert reused(*call) == 0
    bucket.put("in/b", "x")
    assert reused(*call) == 1 and bucket.get("out.txt") == b"x\t2\n"
    assert "3 map tasks" in cli("cache", f"{bucket.url}/.mapmill").stdout
    cli("cache", f"{bucket.url}/.mapmill", "--clear")
    assert bucket.keys() == ["in/a", "in/b", "out.txt"]
