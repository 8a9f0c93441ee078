"""How well a job's time left foretells its end."""

from functools import partial

from benchmarks.datasets import Dataset
from benchmarks.engines import TIME_LEFT
from benchmarks.model import Case, Contender, Figure, Group, Results


def _case(name: str, job: str, dataset: str, *file: str) -> Case:
    ours = Contender("mapmill", TIME_LEFT, job, Dataset(dataset), file, once=True)
    return Case(f"time-left-{name}", [ours])


def _worst_error(case: Case, results: Results) -> float | None:
    return results[case.name]["mapmill"].runs[0].off_by


CASES = [
    _case("map", "even_map", "urls", "urls.txt"),
    _case("shuffle", "even_shuffle", "urls", "urls.txt"),
    _case("wordcount", "wordcount", "corpus"),
    _case("sort", "sort", "random-lines"),
]
FIGURES = [
    Figure(f"{case.name}: worst error", partial(_worst_error, case), at_most=0.25) for case in CASES
]
GROUP = Group("slow-progress", CASES, FIGURES)
