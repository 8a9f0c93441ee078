"""Run a case's contenders in turn and check every answer."""

import sys
from functools import cache
from itertools import chain
from pathlib import Path

from benchmarks.answers import read_lines
from benchmarks.datasets import DataCache
from benchmarks.engines import ROOT
from benchmarks.measure import Measurement, RunFailedError, measure
from benchmarks.model import Case, Contender, Result


def run_case(case: Case, data: DataCache, runs: int) -> dict[str, Result]:
    """Alternate the contenders, so that a change in the machine's speed touches them all."""
    sources = {contender.label: data.fetch(contender.dataset) for contender in case.contenders}
    results = {label: Result() for label in sources}
    judge = Judge(case, results)
    for number in range(1, runs + 1):
        for contender in case.contenders:
            label, result = contender.label, results[contender.label]
            if result.failure or (contender.once and result.runs):
                continue
            try:
                with data.scratch() as scratch:
                    output = Path(scratch, "out")
                    run = _run(case, contender, sources[label], output)
                    if contender.engine.writes_output:
                        judge.check(contender, sources[label], output)
                result.runs.append(run)
                outcome = f"{run.wall_s:.2f} s"
            except RunFailedError as error:
                result.failure = outcome = str(error)
            print(f"{case.name}, {label}, run {number} of {runs}: {outcome}", file=sys.stderr)
    return results


def _run(case: Case, contender: Contender, source: Path, output: Path) -> Measurement:
    _load_page_cache(source)
    if contender.prepare:
        contender.prepare(source, output.parent)
    options = [option.format(scratch=output.parent) for option in contender.options]
    command = [*contender.engine.command(contender.job, source, output), *options]
    return measure(command, ROOT, output.with_name("log"), sample_memory=case.sample_memory)


def _load_page_cache(folder: Path) -> None:
    """Spare whichever contender goes first from being the only one to wait for the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(2**20):
                pass


class Judge:
    """Compares each answer with the case's expected one, or else with the first that it saw."""

    def __init__(self, case: Case, results: dict[str, Result]) -> None:
        self._answer = case.answer
        self._results = results
        self._first: dict[float, tuple[str, object]] = {}
        expected = case.expected
        self._expected = cache(lambda source: case.answer(expected(source))) if expected else None

    def check(self, contender: Contender, source: Path, output: Path) -> None:
        label, read = contender.label, contender.read
        lines = iter(read(output) if read else read_lines(output, "part-*"))
        if (first := next(lines, None)) is None:
            raise RunFailedError("no output")
        answer = self._answer(chain([first], lines))
        if self._expected:
            _require_same(answer, self._expected(source), "the expected one")
            self._results[label].verified = True
            return
        first_label, first_answer = self._first.setdefault(contender.dataset.scale, (label, answer))
        _require_same(answer, first_answer, f"that of {first_label}")
        if label != first_label:
            self._results[label].verified = self._results[first_label].verified = True


def _require_same(answer: object, reference: object, whose: str) -> None:
    if answer != reference:
        raise RunFailedError(f"answer differs from {whose}\n{answer}\n{reference}")
