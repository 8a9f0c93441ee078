"""Run one command and measure its whole process tree: wall time, CPU time and memory.

The harness runs one command at a time, so that tree is all of the harness's descendants.
"""

import ctypes
import os
import re
import resource
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SAMPLE_INTERVAL_S = 0.05
LINGER_LIMIT_S = 30
LOG_TAIL_LINES = 30
PR_SET_CHILD_SUBREAPER = 36
ON_LINUX = sys.platform == "linux"


class RunFailedError(Exception):
    """A command failed, or its answer is wrong."""


@dataclass(frozen=True)
class Measurement:
    wall_s: float
    cpu_s: float
    peak_pss_bytes: int | None
    working_s: float | None
    """By the command's own word, without its start-up."""
    off_by: float | None = None
    """By the command's own word, the relative error of what it has foretold."""


def measure(command: list[str], cwd: Path, log: Path, *, sample_memory: bool) -> Measurement:
    """Time `command` from start to exit. Sampling memory costs CPU, so it is on request."""
    _adopt_orphans()
    cpu_before_s = _children_cpu_s()
    done = threading.Event()
    with log.open("wb") as sink, ThreadPoolExecutor(1) as sampler:
        peak = sampler.submit(_peak_pss_bytes, done) if sample_memory and ON_LINUX else None
        started_s = time.perf_counter()
        try:
            status = subprocess.call(
                command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink
            )
            wall_s = time.perf_counter() - started_s
        finally:
            done.set()
    _wait_for_orphans()
    if status:
        tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        raise RunFailedError("\n".join([f"exit status {status}", " ".join(command), *tail]))
    said = re.search(rb"^worked for ([\d.]+) s$", log.read_bytes(), re.M)
    off = re.search(rb"^was off by ([\d.]+)$", log.read_bytes(), re.M)
    cpu_s = _children_cpu_s() - cpu_before_s
    peak_bytes = peak.result() if peak else None
    return Measurement(wall_s, cpu_s, peak_bytes, said and float(said[1]), off and float(off[1]))


def _adopt_orphans() -> None:
    """Keep a process that outlives its parent in our tree, so that it is counted and awaited."""
    if ON_LINUX:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait_for_orphans() -> None:
    """Let stragglers, such as Spark's JVM, end before the next run needs the cores."""
    deadline_s = time.monotonic() + LINGER_LIMIT_S
    with suppress(ChildProcessError):
        while time.monotonic() < deadline_s:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
        raise RunFailedError(f"left processes running: {list(_descendants())}")


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_pss_bytes(done: threading.Event) -> int:
    peak = 0
    while not done.wait(SAMPLE_INTERVAL_S):
        peak = max(peak, sum(map(_pss_bytes, _descendants())))
    return peak


def _descendants() -> Iterator[int]:
    """Follow parent ids, since workers leave their parent's process group."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        # The name before ")" may hold spaces. After it come the state and the parent's id.
        if fields := _read_proc(pid, "stat").rpartition(b")")[2].split():
            children[int(fields[1])].append(pid)
    pending = children[os.getpid()]
    while pending:
        pid = pending.pop()
        pending += children[pid]
        yield pid


def _pss_bytes(pid: int) -> int:
    lines = _read_proc(pid, "smaps_rollup").splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(b"Pss:"))


def _read_proc(pid: int, name: str) -> bytes:
    """Return nothing for a process that has just ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""
