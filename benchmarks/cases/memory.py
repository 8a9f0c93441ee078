"""Data that is larger than the memory limit, at full size and at a tenth of it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.answers import read_lines
from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

LIMIT_MB = 512
SIZES = {"tenth": 0.1, "full": 1.0}


def _line_count(source: Path) -> Iterable[bytes]:
    return [b"all\t%d\n" % sum(1 for _ in read_lines(source, "*"))]


def _each_once(source: Path) -> Iterable[bytes]:
    return (line[:-1] + b"\t1\n" for line in read_lines(source, "*"))


def _case(name: str, job: str, generator: str, expected: Callable[[Path], Iterable[bytes]]) -> Case:
    contenders = [
        Contender(label, MAPMILL, job, Dataset(generator, scale), ["--memory", f"{LIMIT_MB}MB"])
        for label, scale in SIZES.items()
    ]
    return Case(name, contenders, expected=expected, sample_memory=True)


def _peak(case: str, label: str) -> Figure:
    return Figure(
        f"{case}, {label}: peak PSS of all processes, MB",
        lambda results: results[case][label].peak_pss_mb,
        at_most=LIMIT_MB,
    )


def _figures(case: str) -> Iterator[Figure]:
    yield from (_peak(case, label) for label in SIZES)
    yield Figure(f"{case}: full / tenth", time_ratio(case, "full", "tenth"), at_most=12)


CASES = (
    _case("hot-key", "hot_key", "numbered-lines", _line_count),
    _case("distinct-keys", "wordcount", "distinct-keys", _each_once),
)
GROUP = Group("memory", CASES, [figure for case in CASES for figure in _figures(case.name)])
