"""What no engine that calls the mapper can beat: drain it on every core and keep nothing."""

import multiprocessing
import sys
from collections import deque
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path

from benchmarks.peers.files import input_files

SPLIT_BYTES = 2**20


def drain(name: str, path: Path, start: int) -> None:
    """Map the lines that begin after `start`, up to and including the end of the split."""
    job = import_module(f"benchmarks.jobs.{name}")
    mapper = partial(job.split_key if name == "sort" else job.mapper, str(path))
    with path.open("rb") as file:
        file.seek(start)
        if start:
            file.readline()
        block = file.read(start + SPLIT_BYTES - file.tell()) + file.readline()
    deque(chain.from_iterable(map(mapper, block.decode().splitlines())), maxlen=0)


def main(name: str, folder: str, _output: str) -> None:
    splits = [
        (name, path, start)
        for path in input_files(Path(folder))
        for start in range(0, path.stat().st_size, SPLIT_BYTES)
    ]
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.starmap(drain, splits, chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
