"""Sampling and trials for `mr check`. A trial is one in-process run of a job on a sample."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from mapmill.client.inline import InlineExecutor, stored_records
from mapmill.client.output_reader import OutputReader
from mapmill.columns import values
from mapmill.columns.pairs import Pairs
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.formats.readers import files_of, read
from mapmill.formats.records import ReadContext, refuse
from mapmill.job.adapters.command import Command
from mapmill.job.builtins import Builtin
from mapmill.job.model import Function, Job
from mapmill.scheduler.splits import InputSource, Splitting
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.errors import JobFailed, TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.job import JobCode
from mapmill.spec.summary import Progress
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB, MB
from mapmill.storage.routing import RoutingStore
from mapmill.task.calls import instantiate
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.groups import Values

_FILES, _PLACES, _SAMPLE_BYTES, _MOST_RECORDS = 12, 3, 12 * MB, 120_000
_TAIL_BYTES = 30 * KB


@dataclass(frozen=True)
class Record:
    """One sampled input record."""

    source: str
    # A snapshot, so that no trial can change it for the next.
    value: Any
    # True if `value` is a (key, value) pair from an earlier run's output.
    is_pair: bool = False


@dataclass(frozen=True)
class Sample:
    """Stretches of consecutive records from the start, middle and end of the inputs."""

    stretches: list[list[Record]]
    # An estimate for all the inputs.
    total_records: float

    def some(self, count: int) -> list[Record]:
        each = -(-count // (len(self.stretches) or 1))
        head = each - each // 3
        ends = (own[:head] + own[max(len(own) - each // 3, head) :] for own in self.stretches)
        return [record for stretch in ends for record in stretch]


def _stretch(
    split: Split, reading: ReadContext, most_bytes: int, most: int
) -> tuple[list[Record], int]:
    """Return the first records of a split, and how many stored bytes they took."""
    records, sizes = list[Record](), [0]
    reading.advance = sizes.append
    files = files_of(reading, split)
    for source, batch in ((file.source, each) for own, file in files for each in read(own, file)):
        if len(records) >= most or (sizes[-1] >= most_bytes and records):
            return records, sizes[-1]
        is_pair = isinstance(batch, Pairs)
        items = (
            zip(values.decode(batch.keys), values.decode(batch.values), strict=True)
            if isinstance(batch, Pairs)
            else batch.items
        )
        records += (Record(source, values.snapshot(item), is_pair) for item in items)
    return records, split.end - split.start


def _splits(source: InputSource, splitting: Splitting) -> Iterator[Split]:
    size, places = source.blob.size, _PLACES if splitting.is_seekable(source) else 1
    for at in range(places):
        start, end = at * size // places, (at + 1) * size // places
        yield source.split(max(start, size - _TAIL_BYTES) if 0 < at == places - 1 else start, end)


def draw_sample(sources: Sequence[InputSource], options: Options, undecoded: bool) -> Sample:
    step = max((len(sources) - 1) / (_FILES - 1), 1)
    chosen = [sources[round(at * step)] for at in range(min(len(sources), _FILES))]
    splits = [
        each for source in chosen for each in _splits(source, Splitting(None, options.encoding))
    ]
    reject = (lambda _: None) if options.skip_bad_records else refuse
    reading = ReadContext(
        RoutingStore(), options.encoding, options.encoding_errors, 32 * KB, reject, print
    )
    reading.undecoded, reading.csv = undecoded, CsvOptions.parse(options.csv)
    limits = _SAMPLE_BYTES // (len(splits) or 1), _MOST_RECORDS // (len(splits) or 1)
    try:
        drawn = [_stretch(split, reading, *limits) for split in splits]
    except TaskError as error:
        raise JobFailed(error.failure) from None
    per_byte = sum(len(records) for records, _ in drawn) / (sum(size for _, size in drawn) or 1)
    stretches = [records for records, _ in drawn if records]
    return Sample(stretches, per_byte * sum(source.blob.size for source in sources))


@dataclass(frozen=True)
class TrialSettings:
    """How a trial combines and splits its records."""

    # How many times a combiner is applied.
    combined: int = 0
    # Each file's records are divided unevenly between tasks.
    divided: bool = False

    def __str__(self) -> str:
        tasks = "in several tasks" if self.divided else "in one task for each file"
        return tasks + ("", ", with the combiner", ", with the combiner twice")[self.combined]


@dataclass(frozen=True)
class TrialResult:
    """A trial's output, or its failure."""

    pairs: list[tuple[Any, Any]]
    stages: list[Progress]
    failure: Failure | None = None


class _CombineTwice:
    def __init__(self, combiner: Function) -> None:
        self._combiner = instantiate(combiner, "the combiner")

    def __call__(self, key: Any, values: Iterable[Any]) -> Any:
        once = [require_pair(pair)[1] for pair in require_iterable(self._combiner(key, values))]
        return self._combiner(key, Values(iter(once))) if once else None


def _set_combiners(settings: TrialSettings, job: Job) -> None:
    for step in job.steps:
        if step.combiner is not None and not step.builtin and settings.combined == 0:
            step.combiner = None
        elif settings.combined == 2 and not isinstance(step.combiner, Builtin | Command | None):
            step.combiner = partial(_CombineTwice, step.combiner)


def _tasks(records: Sequence[Record], divided: bool) -> Iterator[list[Record]]:
    for _, found in groupby(records, lambda record: record.source):
        own = list(found)
        third = max(len(own) // 3, 1)
        yield from filter(None, [own[:1], own[1:third], own[third:]] if divided else [own])


@dataclass(frozen=True)
class Trials:
    """Runs trials of one job, which is loaded again for each task."""

    code: JobCode
    options: Options

    def run(self, records: Sequence[Record], settings: TrialSettings) -> TrialResult:
        with tempfile.TemporaryDirectory(prefix="mapmill-") as folder:
            inputs = [
                stored_records(
                    own[0].source, [each.value for each in own], f"{folder}/{at}", own[0].is_pair
                )
                for at, own in enumerate(_tasks(records, settings.divided))
            ]
            options = replace(
                self.options,
                output=f"{folder}/out",
                output_format="pairs",
                max_attempts=1,
                reducers=7 if settings.divided else 1,
                split_bytes=1 << 40,
            )
            run = Run(self.code, inputs, options)
            run.copies_ahead = False
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    _, manifest = run.on(
                        InlineExecutor(None, afresh=partial(_set_combiners, settings))
                    )
            except JobFailed as error:
                return TrialResult([], [], error.failure)
            pairs = list(OutputReader.of_folder(f"{folder}/out", manifest).pairs())
        return TrialResult(pairs, [stage.progress for stage in run.history.labelled_stages()])
