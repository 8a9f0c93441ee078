"""Six classic workloads, with the same Python functions on every engine."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean, median

from benchmarks.answers import sorted_digest
from benchmarks.datasets import Dataset
from benchmarks.engines import DASK, FLOOR, MAPMILL, PLAIN, PYSPARK
from benchmarks.model import Case, Contender, Figure, Group, Results, time_ratio


def _case(name: str, job: str, generator: str, *mapmill_options: str) -> Case:
    dataset = Dataset(generator)
    peers = [Contender(peer.name, peer, job, dataset) for peer in (PYSPARK, PLAIN, FLOOR)]
    peers += [Contender("dask", DASK, job, dataset, once=True)] * (job != "sort")
    return Case(name, [Contender("mapmill", MAPMILL, job, dataset, mapmill_options), *peers])


SMALL = _case("small", "wordcount", "books")
LARGE = (
    _case("wordcount", "wordcount", "corpus"),
    _case("index", "index", "documents"),
    replace(_case("sort", "sort", "random-lines"), answer=sorted_digest),
    # The mapper parses the JSON, as it must for the peers.
    _case("sessions", "sessions", "clicks", "--input-format", "lines"),
    _case("join", "join", "shop"),
)


def _speedups(
    peer: str, large: float, small: float | None = None, mean: float | None = None
) -> Iterator[Figure]:
    ratio = f"{peer} / mapmill"
    yield Figure(f"small: {ratio}", time_ratio(SMALL.name, peer, "mapmill"), at_least=small)
    speedups = {case.name: time_ratio(case.name, peer, "mapmill") for case in LARGE}
    for name, speedup in speedups.items():
        yield Figure(f"{name}: {ratio}", speedup, at_least=large)
    yield Figure(
        f"geometric mean of the large five: {ratio}",
        lambda results: geometric_mean([speedup(results) for speedup in speedups.values()]),
        at_least=mean,
    )


def _without_start_up(case: str) -> Figure:
    def ratio(results: Results) -> float:
        spark = median(run.working_s or run.wall_s for run in results[case]["pyspark"].runs)
        return spark / results[case]["mapmill"].wall_s

    return Figure(f"{case}: pyspark without start-up / mapmill", ratio)


GROUP = Group(
    "headline",
    [SMALL, *LARGE],
    [
        *_speedups("pyspark", large=4, small=15, mean=6),
        *_speedups("plain", large=2),
        *(_without_start_up(case.name) for case in (SMALL, *LARGE)),
    ],
)
