"""Ways to run a job from a test, and the in-memory MapReduce that runs are compared with."""

import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

from mapmill.client.inline import InlineExecutor
from mapmill.client.output_reader import OutputReader
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.job.loader import as_job
from mapmill.spec.job import JobCode

ROOT = Path(__file__).resolve().parent.parent
MR = [sys.executable, "-m", "mapmill"]
WORDCOUNT = """
    def mapper(source, line):
        for word in line.split():
            yield word, 1

    def reducer(word, counts):
        yield word, sum(counts)
"""


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def job_file(code, path="job.py"):
    return write(path, textwrap.dedent(code))


def cli(*arguments, status=0, **options):
    options = {"stdin": subprocess.DEVNULL, **options} if "input" not in options else options
    done = subprocess.run(
        [*MR, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == status, done.stderr
    return done


class Command(subprocess.Popen):
    def said(self):
        return Path(self.log).read_text()

    def finish(self, status=0):
        assert self.wait(200) == status, self.said()
        return self.said()


class Processes(ExitStack):
    def __init__(self, folder=None):
        super().__init__()
        self._folder = folder

    def start(self, *arguments, prefix=(), program=MR, **options):
        descriptor, log = tempfile.mkstemp(prefix=".log-", dir=self._folder or os.getcwd())
        with open(descriptor) as sink:
            command = Command(
                [*prefix, *program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                **{"cwd": self._folder, **options},
            )
        command.log = log
        self.callback(command.wait)
        self.callback(command.kill)
        return command


def free_port():
    """Below the range that outgoing connections take ports from, so it stays free for a restart."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(
                ("127.0.0.1", random.SystemRandom().randrange(12_000, 30_000))
            ) as bound,
        ):
            return bound.getsockname()[1]


def run_inline(job, inputs, output, buffer_bytes=1 << 22, **options):
    """The whole runner and task body, without the cost of starting processes."""
    executor = InlineExecutor(as_job(job), buffer_bytes)
    inputs = [inputs] if isinstance(inputs, str) else inputs
    return Run(JobCode(), inputs, Options(str(output), **options)).on(executor)[0]


def pairs_of(job, inputs, **options):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run_inline(job, inputs, f"{folder}/out", output_format="pairs", **options)
        return list(OutputReader.at(f"{folder}/out").pairs())


def tree(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def leftovers(folder="."):
    return [name for name in os.listdir(folder) if name.endswith(".mapmill")]


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.02)
    return found


def _pss_kb(pid):
    """Of a process and all below it. One that has just ended counts nothing."""
    total = 0
    with suppress(OSError):
        figures = Path(f"/proc/{pid}/smaps_rollup").read_text()
        total += sum(map(int, re.findall(r"^Pss: +(\d+)", figures, re.M)))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(_pss_kb, children.read_text().split()))
    return total


def peak_mb(*arguments):
    """Run `mr`, and return the highest summed proportional set size of its processes."""
    peak_kb = 0
    with Processes() as processes:
        command = processes.start(*arguments)
        while command.poll() is None:
            peak_kb = max(peak_kb, _pss_kb(command.pid))
            time.sleep(0.01)
        command.finish()
    assert peak_kb, "no memory was measured"
    return peak_kb // 1024


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state.strip()) and not state.strip().startswith(b"Z")


def key_order(key):
    if key is None:
        return (0,)
    if isinstance(key, int | float):
        return (1, key) if key == key else (2,)
    if isinstance(key, tuple):
        return (5, tuple(map(key_order, key)))
    return (3 if isinstance(key, str) else 4, key)


def reference(pairs, reducer, descending=False):
    groups = {}
    for key, value in pairs:
        groups.setdefault(key_order(key), (key, []))[1].append(value)
    ordered = [groups[order] for order in sorted(groups, reverse=descending)]
    return [pair for key, values in ordered for pair in reducer(key, iter(values))]


def listed(key, values):
    yield key, list(values)


def wheel_of(name, code, folder, requires=()):
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
    members = {
        f"{name}.py": code,
        f"{name}-1.dist-info/METADATA": about
        + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        for member, text in members.items():
            wheel.writestr(member, text)
    return path
