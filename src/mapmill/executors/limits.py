"""How much a server takes from the workers of one job, which run that job's own code."""

import threading
from collections.abc import Iterable, Iterator
from math import isfinite

from mapmill.spec.formats import JOB_INPUT, MAX_REDUCERS
from mapmill.spec.job import JobSpec
from mapmill.spec.tasks import Block, TaskResult
from mapmill.spec.units import MB, format_size

MAX_COUNTERS, _MAX_FILES, _MAX_STEPS = 10_000, 20_000, 1_000
_NAME_CHARACTERS = 1_000
_LARGEST = 2**53


def is_sound(block: Block) -> bool:
    return 0 <= block.number < _LARGEST and 0 <= block.share <= 2


def _flaws_of_job(job: JobSpec) -> Iterator[str | bool]:
    known, steps = {JOB_INPUT}, job.steps()
    yield not 0 < len(steps) <= _MAX_STEPS and f"a job may have {_MAX_STEPS:,} steps"
    yield any(len(step.name) > _NAME_CHARACTERS for step in steps) and "a step's name is too long"
    for step in steps:
        unknown = not known.issuperset((*step.inputs, *step.sides)) or JOB_INPUT in step.sides
        yield (unknown or not 0 < (step.reducers or 1) <= MAX_REDUCERS) and "a step is not sound"
        known.add(step.name)
    yield not all(item.steps for item in job.loops()) and "a loop is empty"


class JobLimits:
    urls = 1_000_000

    def __init__(self, work_bytes: int) -> None:
        self._work_bytes, self._live_bytes, self._lock = work_bytes, 0, threading.Lock()
        # The sizes of the parts that may be written: by folder, file and number.
        self._parts: dict[str, dict[str, dict[int, int]]] = {}

    def of_part(self, location: str, number: int, size: int) -> str | None:
        """Why it may not be written. Otherwise it counts from now on."""
        folder, _, name = location.rpartition("/")
        with self._lock:
            parts = (files := self._parts.setdefault(folder, {})).setdefault(name, {})
            more_bytes = max(size - parts.get(number, 0), 0)
            if len(files) > _MAX_FILES:
                return f"on this server a task may write {_MAX_FILES:,} files"
            if self._live_bytes + more_bytes > self._work_bytes:
                return f"on this server a job may write {format_size(self._work_bytes)}"
            parts[number] = parts.get(number, 0) + more_bytes
            self._live_bytes += more_bytes
        return None

    def free(self, locations: Iterable[str]) -> None:
        with self._lock:
            for folder, _, name in (location.rpartition("/") for location in locations):
                files = self._parts.get(folder, {})
                for each in [name] if name else list(files):
                    self._live_bytes -= sum(files.pop(each, {}).values())

    def of(self, result: TaskResult) -> str | None:
        """Why the result is not taken."""
        flaw = next(filter(None, self._flaws(result)), None)
        return f"the server refuses what a task reported: {flaw}" if flaw else None

    def _flaws(self, result: TaskResult) -> Iterator[str | bool]:
        counters = result.counters
        yield len(counters) > MAX_COUNTERS and f"a job may have {MAX_COUNTERS:,} counters"
        yield any(len(name) > _NAME_CHARACTERS for name in counters) and (
            f"a counter's name may have {_NAME_CHARACTERS:,} characters"
        )
        yield not all(abs(n) < 1e100 and isfinite(n) for n in counters.values()) and (
            "a counter is too large"
        )
        counts = [result.records, result.rejected.count if result.rejected else 0]
        counts += [result.empty_rows, result.page_bytes, result.escaped_cells]
        counts += (number for file in result.files for number in (file.pairs, file.size))
        yield not all(0 <= count < _LARGEST for count in counts) and "a count is out of range"
        yield any(len(file.subfolder) > _NAME_CHARACTERS for file in result.files) and (
            f"an output folder may have {_NAME_CHARACTERS:,} characters"
        )
        texts = len(result.layout) + len(result.modules) * MB + len(str(result.key_kinds)) * 1000
        yield (texts > MB or len(str(result.rejected)) > MB) and "it is too large"
        if result.job:
            yield from _flaws_of_job(result.job)
