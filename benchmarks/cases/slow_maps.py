"""How busy 16 workers are with a sleeping mapper, on each form of a small input."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.datasets import Dataset
from benchmarks.engines import BUSY
from benchmarks.model import Case, Contender, Figure, Group, Results

# As in `benchmarks.peers.busy` and `benchmarks.jobs.sleeping`, which import Mapmill.
WORKERS, SLEPT_S = 16, 160 * 0.6
URLS = Dataset("urls")


def busy_figures(case: Case, slept_s: float = SLEPT_S) -> Iterator[Figure]:
    """For a case on the `BUSY` engine whose calls sleep this long in all."""
    label, ideal_s = case.contenders[0].label, slept_s / WORKERS

    def while_calling(results: Results) -> float:
        return ideal_s / median(run.working_s or 0 for run in results[case.name][label].runs)

    yield Figure(f"{case.name}: busy, first call to last", while_calling, at_least=0.8)
    yield Figure(
        f"{case.name}: busy, whole process", lambda found: ideal_s / found[case.name][label].wall_s
    )


def _expected(folder: Path) -> list[bytes]:
    return [url + b"\t1\n" for url in (folder / "urls.txt").read_bytes().split()]


def _case(name: str, *options: str, job: str = "sleeping") -> Case:
    ours = Contender("mapmill", BUSY, job, URLS, options, once=True)
    return Case(f"slow-map-{name}", [ours], expected=_expected)


CASES = [
    _case("lines", "urls.txt"),
    _case("gzip", "urls.txt.gz"),
    *(_case(form, f"urls.{form}") for form in ("csv", "json", "parquet", "zip")),
    _case("frame", "urls.csv", "frame"),
    _case("records", "urls.txt", "records"),
    _case("limit", "many.txt", "limit"),
    _case("stored-pairs", "one.txt", job="sleeping:stored"),
    _case("late-workers", "urls.txt", "late"),
]
GROUP = Group("slow-maps", CASES, [figure for case in CASES for figure in busy_figures(case)])
