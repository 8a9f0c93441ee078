"""The map side of a task: feeds records, or an earlier step's pairs, to a step's mapper."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, Protocol

from mapmill.columns import values
from mapmill.columns.objects import ReusedRecords
from mapmill.columns.pairs import Pairs
from mapmill.formats.readers import files_of, read
from mapmill.formats.records import ReadContext, Records
from mapmill.job.model import Function, Step, is_batch
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import Split
from mapmill.task.batch_mapper import BatchMapper
from mapmill.task.calls import CallSite, FunctionRunner, instantiate
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.input_function import LiveRecords
from mapmill.task.progress import ENGINE, MAPPER
from mapmill.task.projection import WholeRecord
from mapmill.task.streaming import StepAdapter
from mapmill.task.unwritable import CheckedMapper


def ignore_failure(failure: Failure) -> None:
    """For input that is read a second time, whose bad records are listed already."""


class BatchOrigin(NamedTuple):
    """Where in the input a batch of records is, so that it can be read again for `mr debug`."""

    reading: ReadContext
    split: Split
    file_number: int
    # How many records of the file come before the batch.
    first_record: int = 0

    def recall(self, records: Records, row: int) -> tuple[str, Any]:
        """A record with all its columns, as it was before user code could change it."""
        if isinstance(records.items[row], str | bytes):
            return records.source, records.items[row]
        columns = self.reading.columns if records.whole else None
        quiet = dataclasses.replace(
            self.reading,
            reject=ignore_failure,
            reject_unlisted=None,
            count_empty_row=lambda: None,
            columns=columns,
        )
        files = iter(files_of(quiet, self.split))
        for earlier in islice(files, self.file_number):
            if self.split.records:  # Their records count towards the range.
                deque(read(*earlier), 0)
        batches: Iterator[Any] = read(*next(files))
        row += self.first_record
        while row >= len((batch := next(batches)).items):
            row -= len(batch.items)
        record = batch.whole(row) if batch.whole else batch.items[row]
        is_projected = self.reading.columns is not None and type(record) is dict
        return records.source, WholeRecord(record) if is_projected else record


class Mapper(Protocol):
    """Runs one step's mapper on batches, and adds what it yields to a `PairConsumer`."""

    def map_records(self, records: Records, origin: BatchOrigin) -> None: ...

    def map_pairs(self, source: str, pairs: Pairs) -> None: ...

    def close(self) -> None: ...


@dataclasses.dataclass
class NextMapper:
    """Passes one step's pairs to the next step's mapper, within the same task."""

    mapper: Mapper
    source: str

    def add(self, pairs: Pairs) -> None:
        self.mapper.map_pairs(self.source, pairs)


class MeteredMapper:
    """Tells a mapper's `Meter` of each batch that the mapper is given."""

    def __init__(self, ctx: TaskContext, step: Step, who: str, inner: Mapper) -> None:
        self.inner, self._progress = inner, ctx.progress
        self._meter = ctx.progress.meter(who, MAPPER if step.mapper else ENGINE)
        self._meter.holds_items = not isinstance(inner, RecordMapper | _PassThrough)

    def map_records(self, records: Records, origin: BatchOrigin) -> None:
        is_live = isinstance(records.items, LiveRecords)
        count = LiveRecords.MAX_LENGTH if is_live else len(records.items)
        with self._progress.running(self._meter, count):
            self.inner.map_records(records, origin)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        with self._progress.running(self._meter, len(pairs)):
            self.inner.map_pairs(source, pairs)

    def close(self) -> None:
        with self._progress.running(self._meter, 0):
            self.inner.close()
        self._meter.done = self._meter.given


def make_mapper(
    ctx: TaskContext, step: Step, who: str, output: PairConsumer, checked: bool = False
) -> Mapper:
    """With `checked`, a call fails if it yields what the output cannot hold."""
    function = step.mapper
    if function is None and not checked:
        return _PassThrough(output)
    if program := StepAdapter(ctx, step).start_mapper(who, output):
        return program
    if step.is_concurrent:
        from mapmill.task.concurrent import ConcurrentBatchMapper, ConcurrentMapper

        kind = ConcurrentBatchMapper if is_batch(function) else ConcurrentMapper
        return kind(ctx, CallSite(ctx, who, skippable=True), step, output, checked)
    instance = _identity if function is None else instantiate(function, who)
    site = CallSite(ctx, who, skippable=True)
    if is_batch(function):
        return BatchMapper(ctx, site, instance, output, checked)
    return RecordMapper(ctx, site, CheckedMapper(ctx, instance) if checked else instance, output)


def _identity(key: object, value: object) -> list[tuple[object, object]]:
    return [(key, value)]


class _PassThrough:
    def __init__(self, output: PairConsumer) -> None:
        self._output = output

    def map_records(self, records: Records, origin: BatchOrigin) -> None:
        if count := len(records.items):
            self._output.add(
                Pairs(values.constant(records.source, count), values.encode(records.items))
            )

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._output.add(pairs)

    def close(self) -> None:
        pass


class RecordMapper:
    """Runs a mapper that takes one record at a time."""

    def __init__(
        self, ctx: TaskContext, site: CallSite, function: Function, output: PairConsumer
    ) -> None:
        self._runner = FunctionRunner(ctx, site, function, output)
        self._batch_bytes = ctx.limits.batch_bytes

    def map_records(self, records: Records, origin: BatchOrigin) -> None:
        keys: Iterator[str] = repeat(records.source)
        if isinstance(records.items, ReusedRecords):  # Their iterator cannot tell what is left.
            keys = iter([records.source] * len(records.items))
        elif isinstance(records.items, LiveRecords):
            keys = iter([records.source] * LiveRecords.MAX_LENGTH)
        items = iter(records.items)
        self._runner.call_each(keys, items, records.place, partial(origin.recall, records))

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        for chunk in pairs.split(self._batch_bytes):
            keys, items = iter(values.decode(chunk.keys)), values.decode(chunk.values)
            self._runner.call_each(keys, items, partial(chunk.place, source), chunk.pair)

    def close(self) -> None:
        self._runner.close()
