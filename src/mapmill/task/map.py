"""The map side of a task: feeds records, or an earlier step's pairs, to a step's mapper."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from mapmill.columns import foreign, tabular, values
from mapmill.columns.objects import ReusedRecords
from mapmill.columns.pairs import Pairs
from mapmill.formats import source_types
from mapmill.formats.readers import files_of, read
from mapmill.formats.records import ReadContext, Records
from mapmill.job.model import Function, Step, is_batch
from mapmill.keys.plain import key_column, recognise_keys
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import Split
from mapmill.task.calls import CallSite, FunctionRunner, finish_of, instantiate
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.errors import UserErrors, failure_of
from mapmill.task.input_function import LiveRecords
from mapmill.task.projection import WholeRecord
from mapmill.task.streaming import StepAdapter
from mapmill.task.unwritable import CheckedMapper, check_pairs

Places = Callable[[int], Place]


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


def make_mapper(
    ctx: TaskContext, step: Step, who: str, output: PairConsumer, checked: bool = False
) -> Mapper:
    """With `checked`, a call fails if it yields what the output cannot hold."""
    function = step.mapper
    if function is None and not checked:
        return _PassThrough(output)
    if program := StepAdapter(ctx, step).start_mapper(who, output):
        return program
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


class BatchMapper:
    """Runs an `@mr.batch` mapper, which takes and yields arrays.

    A batch that fails is halved until one record is left, which is then reported or skipped.
    """

    def __init__(
        self,
        ctx: TaskContext,
        site: CallSite,
        function: Function,
        output: PairConsumer,
        checked: bool,
    ) -> None:
        """With `checked`, a call fails if it yields what the output cannot hold."""
        self._checked = checked
        self._ctx, self._site, self._function, self._output = ctx, site, function, output
        self._rows, self._is_inferred = 0, False

    def map_records(self, records: Records, origin: BatchOrigin) -> None:
        self._is_inferred = isinstance(records.items, list)
        if len(items := records.items):
            batches = tabular.of_records(items) if isinstance(items, list) else [items]
            self._map_each(records.source, batches, records.place)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._is_inferred = True
        self._map_each(source, tabular.of_pairs(pairs), partial(pairs.place, source))

    def _map_each(self, source: str, batches: Iterable[tabular.Batch], place: Places) -> None:
        first = 0
        for batch in batches:
            if isinstance(batch, BadValue):
                message = (
                    f"{self._site.who} takes batches, and none can hold this record: "
                    f"{batch}; map records one by one, without @mr.batch"
                )
                self._ctx.skipped.add(Failure(message, place(first), final=True))
                first += 1
            else:
                self._map(source, batch, partial(_place_from, place, first))
                first += len(batch)

    def _map(self, source: str, batch: pa.RecordBatch, place: Places) -> None:
        pending = [(0, len(batch))]
        while pending:
            start, end = pending.pop()
            if not self._call(source, batch[start:end], start, place):
                pending += [((start + end) // 2, end), (start, (start + end) // 2)]
        self._rows += len(batch)

    def _call(self, source: str, batch: pa.RecordBatch, start: int, place: Places) -> bool:
        """Return False if these rows must be tried in two halves."""
        site, here, alone = self._site, partial(place, start), len(batch) <= 1
        if site.is_fatal(self._rows + start, len(batch)):
            if alone:
                site.reject_fatal(here)
            return alone
        if self._ctx.traced:
            site.enter(self._rows + start, len(batch), here)
        outcome = site.all_or_nothing(partial(self._results, source, batch))
        if isinstance(outcome, list):
            for pairs in outcome:
                self._output.add(pairs)
            return True
        # An object may have kept some of the failed batch, and would count it twice.
        if finish_of(self._function) or not site.skips:
            raise self._failure(outcome, source, batch, start, place)
        if alone:
            site.reject(outcome, here)
        del outcome  # Its traceback holds the call's variables, and this frame.
        return alone

    def _failure(
        self, error: BaseException, source: str, batch: pa.RecordBatch, start: int, place: Places
    ) -> TaskError:
        """Bisect to find the bad record. The attempt has failed, so more calls do no harm."""
        while len(batch) > 1:
            for offset, half in (
                (0, batch[: len(batch) // 2]),
                (len(batch) // 2, batch[len(batch) // 2 :]),
            ):
                found = self._site.all_or_nothing(partial(self._results, source, half))
                if type(found) is type(error):
                    error, batch, start = found, half, start + offset
                    break
            else:
                break
        who = (
            self._site.who
            if len(batch) == 1
            else f"{self._site.who}, on {len(batch)} records from this one,"
        )
        failure = TaskError(failure_of(error, who, place(start)))
        failure.__cause__ = error
        return self._site.attach_call(failure, lambda: (source, batch))

    def _results(self, source: str, batch: pa.RecordBatch) -> list[Pairs]:
        with self._ctx.metrics.user:
            results = list(self._columns(self._function(source, batch)))
        if self._checked:
            for pairs in results:
                check_pairs(self._ctx, pairs)
        return results

    def close(self) -> None:
        if finish := finish_of(self._function):
            with UserErrors(f"finish() of {self._site.who}"):
                results = list(self._columns(finish()))
            for pairs in results:
                self._output.add(pairs)

    def _columns(self, result: Any) -> Iterator[Pairs]:
        for pair in require_iterable(result):
            keys, items = require_pair(pair)
            keys, items = recognise_keys(keys), foreign.recognise(items)
            count = foreign.length_of((keys, items))
            if count != 0:
                yield Pairs(
                    key_column(keys, count or 1),
                    foreign.to_column(items, count or 1, values.snapshot),
                )
            if count and self._ctx.keeps_types:
                step, types = self._ctx.roles[self._site.who][0], foreign.types_of(keys, items)
                if found := source_types.of_batch(types, step, self._is_inferred):
                    self._ctx.source_types.add(found)


def _place_from(place: Places, first: int, row: int) -> Place:
    return place(first + row)
