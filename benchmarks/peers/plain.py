"""The script that one would write without a framework: one process, everything in memory."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.peers.files import Pair, input_files, summed, write_pairs

Mapper = Callable[[str, str], Iterable[Pair]]


def mapped(mapper: Mapper, folder: Path) -> Iterator[Pair]:
    for path in input_files(folder):
        source = str(path)
        with path.open(encoding="utf-8") as lines:
            for line in lines:
                yield from mapper(source, line.rstrip("\n"))


def grouped(pairs: Iterable[Pair]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def map_reduce(job: ModuleType, folder: Path) -> Iterable[Pair]:
    for key, values in grouped(mapped(job.mapper, folder)).items():
        yield from job.reducer(key, values)


def wordcount(job: ModuleType, folder: Path) -> Iterable[Pair]:
    return summed(mapped(job.mapper, folder)).items()


def sort(job: ModuleType, folder: Path) -> Iterable[Pair]:
    return sorted(mapped(job.split_key, folder), key=itemgetter(0))


def pagerank(job: ModuleType, folder: Path) -> Iterable[Pair]:
    links = grouped(mapped(job.edge, folder))
    ranks = dict.fromkeys(links, job.FIRST_RANK)
    for _ in range(job.ROUNDS):
        totals = summed(share for page in links for share in job.shares(links[page], ranks[page]))
        ranks = {page: job.damped(total) for page, total in totals.items()}
    return ranks.items()


PLANS = {"wordcount": wordcount, "sort": sort, "pagerank": pagerank}


def main(name: str, folder: str, output: str) -> None:
    job = import_module(f"benchmarks.jobs.{name}")
    write_pairs(PLANS.get(name, map_reduce)(job, Path(folder)), Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
