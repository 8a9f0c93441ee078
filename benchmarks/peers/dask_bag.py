"""The same functions on a Dask bag, with a process for each core."""

import sys
from functools import partial
from importlib import import_module
from operator import itemgetter
from pathlib import Path

import dask.bag

from benchmarks.peers.files import format_pair, input_files, summed

BLOCK_BYTES = 32 * 2**20


def mapped(name: str, lines: list[str]) -> list:
    mapper = import_module(f"benchmarks.jobs.{name}").mapper
    pairs = (pair for line in lines for pair in mapper(None, line.rstrip("\n")))
    return list(summed(pairs).items() if name == "wordcount" else pairs)


def reduced(name: str, group: tuple) -> list:
    reducer = import_module(f"benchmarks.jobs.{name}").reducer
    return list(reducer(group[0], map(itemgetter(1), group[1])))


def main(name: str, folder: str, output: str) -> None:
    lines = dask.bag.read_text(list(map(str, input_files(Path(folder)))), blocksize=BLOCK_BYTES)
    pairs = lines.map_partitions(partial(mapped, name))
    if name == "wordcount":
        result = pairs.reduction(
            summed,
            lambda parts: summed(p for d in parts for p in d.items()).items(),
            out_type=dask.bag.Bag,
        )
    else:
        result = pairs.groupby(itemgetter(0), shuffle="disk").map(partial(reduced, name)).flatten()
    result.map(format_pair).to_textfiles(f"{output}/part-*.txt", last_endline=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
