"""Runs a job that calls `jobs.sleeping.sleep` on 16 workers, and says how long it worked.

That is the time from the start of the first call to the end of the last. The job is `MODULE` or
`MODULE:NAME`. The options are a file of the input folder, and perhaps one of `WAYS`.
"""

import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import mapmill as mr
from benchmarks.jobs.sleeping import CALLS, CALLS_VARIABLE
from benchmarks.peers import cluster

WORKERS = 16


def _from_file(job: mr.Job, path: Path, output: str) -> None:
    mr.run(job, path, output, workers=WORKERS)


def _from_frame(job: mr.Job, path: Path, output: str) -> None:
    import pandas as pd

    mr.run(job, pd.read_csv(path), output, workers=WORKERS)


def _from_records(job: mr.Job, path: Path, output: str) -> None:
    mr.run(job, mr.records(path.read_text().split()), output, workers=WORKERS)


def _limited(job: mr.Job, path: Path, output: str) -> None:
    mr.run(job, path, output, workers=WORKERS, limit=CALLS)


def _with_late_workers(job: mr.Job, path: Path, output: str) -> None:
    """Each worker joins by itself, so the plan is made before most of them have."""
    address = cluster.new_address()
    source = str(Path(__file__).parents[1] / "jobs" / "sleeping.py")
    command = [*cluster.MR, "coordinator", source, str(path), "-o", output, "--listen", address]
    worker = [*cluster.MR, "worker", address, "--wait", "20", "--workers"]
    with subprocess.Popen(command) as coordinator:
        workers = [subprocess.Popen([*worker, str(slots)]) for slots in (1, WORKERS - 1)]
        statuses = [each.wait() for each in workers]
        coordinator.terminate()
    if any(statuses):
        sys.exit("a worker failed")


WAYS = {
    "file": _from_file,
    "frame": _from_frame,
    "records": _from_records,
    "limit": _limited,
    "late": _with_late_workers,
}


def main(name: str, folder: str, output: str, file: str, way: str = "file") -> None:
    module, _, variable = name.partition(":")
    job = getattr(import_module(f"benchmarks.jobs.{module}"), variable or "job")
    with tempfile.NamedTemporaryFile("r") as calls:
        os.environ[CALLS_VARIABLE] = calls.name
        WAYS[way](job, Path(folder, file), output)
        times_s = list(map(float, calls.read().split()))
    print(f"worked for {max(times_s) - min(times_s):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
