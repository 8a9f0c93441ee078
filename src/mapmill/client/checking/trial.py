"""One run of a job on some records, in this process, with the job loaded anew for each task."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from mapmill.client.checking.sample import Record
from mapmill.client.inline import InlineExecutor, stored_records
from mapmill.client.stored import OutputReader
from mapmill.job.builtins import Builtin
from mapmill.job.command import Command
from mapmill.job.model import Function, Job
from mapmill.runner.options import Options
from mapmill.runner.run import Run
from mapmill.spec.errors import JobFailed
from mapmill.spec.failure import Failure
from mapmill.spec.job import JobCode
from mapmill.spec.summary import Progress
from mapmill.worker.calls import instantiate
from mapmill.worker.collector import require_iterable, require_pair
from mapmill.worker.grouped import Values


@dataclass(frozen=True)
class TrialSettings:
    # How often a combiner is applied.
    combined: int = 0
    # Each file's records are divided unevenly between tasks.
    divided: bool = False

    def __str__(self) -> str:
        tasks = "in several tasks" if self.divided else "in one task for each file"
        return tasks + ("", ", with the combiner", ", with the combiner twice")[self.combined]


@dataclass(frozen=True)
class TrialResult:
    pairs: list[tuple[Any, Any]]
    stages: list[Progress]
    failure: Failure | None = None


class _Twice:
    def __init__(self, combiner: Function) -> None:
        self._combiner = instantiate(combiner, "the combiner")

    def __call__(self, key: Any, values: Iterable[Any]) -> Any:
        once = [require_pair(pair)[1] for pair in require_iterable(self._combiner(key, values))]
        return self._combiner(key, Values(iter(once))) if once else None


def _adapted(way: TrialSettings, job: Job) -> None:
    for step in job.steps:
        if step.combiner is not None and not step.builtin and way.combined == 0:
            step.combiner = None
        elif way.combined == 2 and not isinstance(step.combiner, Builtin | Command | None):
            step.combiner = partial(_Twice, step.combiner)


def _tasks(records: Sequence[Record], divided: bool) -> Iterator[list[Record]]:
    for _, found in groupby(records, lambda record: record.source):
        own = list(found)
        third = max(len(own) // 3, 1)
        yield from filter(None, [own[:1], own[1:third], own[third:]] if divided else [own])


@dataclass(frozen=True)
class Trials:
    code: JobCode
    options: Options

    def run(self, records: Sequence[Record], way: TrialSettings) -> TrialResult:
        with tempfile.TemporaryDirectory(prefix="mapmill-") as folder:
            inputs = [
                stored_records(
                    own[0].source, [each.value for each in own], f"{folder}/{at}", own[0].is_pair
                )
                for at, own in enumerate(_tasks(records, way.divided))
            ]
            options = replace(
                self.options,
                output=f"{folder}/out",
                output_format="pairs",
                max_attempts=1,
                reducers=7 if way.divided else 1,
                split_bytes=1 << 40,
            )
            run = Run(self.code, inputs, options)
            run.copies_ahead = False
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    _, manifest = run.on(InlineExecutor(None, afresh=partial(_adapted, way)))
            except JobFailed as error:
                return TrialResult([], [], error.failure)
            pairs = list(OutputReader.of_folder(f"{folder}/out", manifest).pairs())
        return TrialResult(pairs, [stage.progress for stage in run.history.labelled_stages()])
