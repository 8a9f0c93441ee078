"""What a benchmark is: groups of cases, whose contenders are timed and whose figures are judged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.answers import digest
from benchmarks.datasets import Dataset
from benchmarks.engines import Engine
from benchmarks.measure import Measurement


@dataclass(frozen=True)
class Contender:
    """One way to get a case's answer."""

    label: str
    engine: Engine
    job: str
    dataset: Dataset
    options: Sequence[str] = ()
    """`{scratch}` stands for the run's own folder."""
    once: bool = False
    """It is too slow, or one of too many, to be run more often."""
    prepare: Callable[[Path, Path], None] | None = None
    """Given the input and the run's folder, before the clock starts."""
    read: Callable[[Path], Iterable[bytes]] | None = None
    """The output as text lines, if it is not that."""


@dataclass(frozen=True)
class Case:
    """Contenders that are timed in turn. The report gives each one's time over the first's."""

    name: str
    contenders: Sequence[Contender]
    answer: Callable[[Iterable[bytes]], object] = digest
    expected: Callable[[Path], Iterable[bytes]] | None = None
    """The right output for an input folder. Without it, contenders must agree with each other."""
    sample_memory: bool = False
    download: Callable[[], None] | None = None
    """Fetches what the case needs, if that is missing, before the network is cut off."""


@dataclass
class Result:
    """The runs of one contender."""

    runs: list[Measurement] = field(default_factory=list)
    verified: bool = False
    failure: str | None = None

    @property
    def wall_s(self) -> float:
        return median(run.wall_s for run in self.runs)

    @property
    def busy_cores(self) -> float:
        return median(run.cpu_s / run.wall_s for run in self.runs)

    @property
    def peak_pss_mb(self) -> float | None:
        peaks = [run.peak_pss_bytes for run in self.runs if run.peak_pss_bytes]
        return max(peaks) / 1e6 if peaks else None


Results = Mapping[str, Mapping[str, Result]]
"""By case name, then by contender label."""


@dataclass(frozen=True)
class Figure:
    """A number drawn from the results, and its target if it has one."""

    title: str
    value: Callable[[Results], float | None]
    """May raise `KeyError`: the report leaves out a figure whose contenders did not all run."""
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Group:
    name: str
    cases: Sequence[Case]
    figures: Sequence[Figure]


def time_ratio(case: str, label: str, baseline: str) -> Callable[[Results], float]:
    return lambda results: results[case][label].wall_s / results[case][baseline].wall_s
