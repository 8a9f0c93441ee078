"""A job whose tasks a test can watch and hold, and a coordinator with workers to run it."""

import os
import sys
import tempfile
from pathlib import Path

from support import cli, free_port, job_file, tree, wait_until, write

# A call leaves a mark in $MARKS, and waits there for as long as the test holds it.
GATED = """
    import os, time
    import mapmill as mr

    def gate(name):
        if marks := os.environ.get("MARKS"):
            open(f"{marks}/{name}.{os.getpid()}.{time.time_ns()}", "w").close()
            while os.path.exists(f"{marks}/hold-{name}"):
                time.sleep(0.02)

    def mapper(source, line):
        name, *words = line.split()
        gate(name)
        mr.increment("lines")
        for word in words:
            yield word, name

    def reducer(word, names):
        gate(word)
        yield word, list(names)

    def partitioner(word, count):
        return int(word[1]) % count

    reducers = 3
"""
TEXTS = {f"in/{at}.txt": f"m{at} r0 r1 r2 r{at % 3}\n" for at in range(4)}


class Gated:
    """Maps are called m0 to m3, and reducers r0 to r2."""

    def __init__(self, marks=None):
        job_file(GATED)
        for path, text in TEXTS.items():
            write(path, text)
        self.marks = Path(marks or tempfile.mkdtemp(dir=os.getcwd()))
        self.env = {**os.environ, "MARKS": str(self.marks)}

    def undisturbed(self):
        cli("run", "job.py", "in", "-o", "expected", "--overwrite")
        return tree("expected")

    def hold(self, *names):
        for name in names:
            (self.marks / f"hold-{name}").touch()

    def release(self, *names):
        for name in names:
            (self.marks / f"hold-{name}").unlink()

    def pids(self, name):
        return [int(path.name.split(".")[1]) for path in self.marks.glob(f"{name}.*")]

    def calls(self, prefix):
        return len(list(self.marks.glob(f"{prefix}*")))

    def reached(self, name, times=1):
        wait_until(lambda: len(self.pids(name)) >= times, 120)
        return self.pids(name)[0]


class Cluster:
    def __init__(self, start):
        self._start, self.port = start, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def coordinator(self, *arguments, **options):
        return self._start(
            "coordinator",
            *(arguments or ("job.py", "in", "-o", "out")),
            "--listen",
            f"127.0.0.1:{self.port}",
            **options,
        )

    def worker(self, *arguments, url=None, **options):
        return self._start("worker", url or self.url, "--workers", 1, *arguments, **options)


def dying_at(function, call, after=False):
    """`mr`, but killed with SIGKILL at the n-th call of a function, such as "os:rename"."""
    code = f"""
import os, pkgutil, signal, itertools
module, _, path = {function!r}.partition(":")
owner, _, name = path.rpartition(".")
owner = pkgutil.resolve_name(f"{{module}}:{{owner}}")
real, calls = getattr(owner, name), itertools.count(1)
def fatal(*arguments, **options):
    if next(calls) != {call}:
        return real(*arguments, **options)
    if {after}:
        real(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, fatal)
from mapmill.cli.main import main
main()
"""
    return [sys.executable, "-c", code]
