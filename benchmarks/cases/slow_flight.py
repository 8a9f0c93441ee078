"""2,000 calls of 100 ms to an HTTP server, with 50 in flight on each of two workers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import SLOW_API
from benchmarks.model import Case, Contender, Figure, Group, Results

FORMS = ("threads", "async")
IDEAL_S = 2000 * 0.1 / (2 * 50)


def _expected(count: int, folder: Path) -> Iterator[bytes]:
    names = (folder / "names.txt").read_bytes().split()[:count]
    return (b"%s\t/%s\n" % (name, name) for name in names)


def _case(name: str, calls: int, *options: str) -> Case:
    options += ("--workers", "2")
    names = Dataset("names")
    contenders = [Contender(form, SLOW_API, f"api_{form}", names, options) for form in FORMS]
    return Case(name, contenders, expected=partial(_expected, calls))


def _over_ideal(form: str, results: Results) -> float:
    return results["api-calls"][form].wall_s / (IDEAL_S + results["api-start-up"][form].wall_s)


# Start-up is the same job on two records, with answers that come at once.
CASES = [_case("api-calls", 2000, "0.1"), _case("api-start-up", 2, "0", "--limit", "2")]
FIGURES = [
    Figure(f"2,000 calls, {form}: time / (2 s + start-up)", partial(_over_ideal, form), at_most=1.3)
    for form in FORMS
]
GROUP = Group("slow-flight", CASES, FIGURES)
