"""One new log among a hundred."""

import subprocess
from dataclasses import replace
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL
from benchmarks.model import Case, Contender, Figure, Group, time_ratio


def _cache_all_but_the_last(source: Path, scratch: Path) -> None:
    command = MAPMILL.command("log_totals", source, scratch / "earlier")
    at = command.index(str(source))
    command[at : at + 1] = map(str, sorted(source.iterdir())[:-1])
    subprocess.run([*command, "--incremental", "--cache", scratch], check=True, capture_output=True)


FRESH = Contender("fresh", MAPMILL, "log_totals", Dataset("daily-logs"), once=True)
FIRST = replace(FRESH, label="first", options=["--incremental", "--cache", "{scratch}"])
AGAIN = replace(FIRST, label="again", prepare=_cache_all_but_the_last)
FIGURES = [
    Figure("fresh / rerun", time_ratio("one-new-log", "fresh", "again"), at_least=10),
    Figure("first incremental / fresh", time_ratio("one-new-log", "first", "fresh"), at_most=1.15),
]
GROUP = Group("incremental", [Case("one-new-log", [FRESH, FIRST, AGAIN])], FIGURES)
