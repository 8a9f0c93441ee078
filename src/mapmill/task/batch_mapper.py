"""Runs an `@mr.batch` mapper: gives it Arrow batches, and finds the record that fails one."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from mapmill.columns import foreign, tabular, values
from mapmill.columns.pairs import Pairs
from mapmill.formats import source_types
from mapmill.formats.records import Records
from mapmill.job.model import Function, batch_size
from mapmill.keys.plain import key_column, recognise_keys
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import splits_of
from mapmill.task.calls import CallSite, finish_of
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.errors import UserErrors, failure_of
from mapmill.task.projection import reads_source
from mapmill.task.sized_batches import Origins, Regrouper, Rows
from mapmill.task.unwritable import check_pairs

if TYPE_CHECKING:
    from mapmill.task.map import BatchOrigin

_FORMATS_WITH_COLUMNS = ("csv", "tsv", "lines")


class BatchCall(NamedTuple):
    """The rows of one call of the mapper, and where they came from."""

    batch: pa.RecordBatch
    origins: Origins
    # The number by which `origins` knows the first row.
    first: int

    @property
    def source(self) -> str | None:
        return self.origins.source(self.first, self.first + len(self.batch))

    def place(self) -> Place:
        return self.origins.place(self.first)

    def halves(self) -> tuple["BatchCall", "BatchCall"]:
        middle = len(self.batch) // 2
        return (
            self._replace(batch=self.batch[:middle]),
            self._replace(batch=self.batch[middle:], first=self.first + middle),
        )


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
        size = batch_size(function)
        self._regrouper = Regrouper(size, by_source=reads_source(function)) if size else None
        self._input_names = {each.source: each.input_name for each in splits_of(ctx.task.work)}
        # The source and the rows of the last call that succeeded.
        self._last_good: tuple[str | None, pa.RecordBatch] | None = None

    def map_records(self, records: Records, origin: "BatchOrigin") -> None:
        if not len(items := records.items):
            return
        rows = Rows(items, records.source, records.place, isinstance(items, list))
        if not self._regrouper or origin.split.format not in _FORMATS_WITH_COLUMNS:
            return self._add(rows, origin.split.input_name)
        # As Arrow, these join other files' rows only if their columns are the same.
        for first, batch in self._batches(items, Origins([rows])):
            self._add(rows._replace(items=batch, first=first), origin.split.input_name)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        rows = Rows(pairs, source, partial(pairs.place, source), is_inferred=True)
        self._add(rows, self._input_names.get(source) or source)

    def _add(self, rows: Rows, input_name: str) -> None:
        whole = [(rows.items, [rows])]
        self._map_each(self._regrouper.add(rows, input_name) if self._regrouper else whole)

    def _map_each(self, groups: Iterable[tuple[Any, list[Rows]]]) -> None:
        for items, parts in groups:
            self._is_inferred, origins = all(part.is_inferred for part in parts), Origins(parts)
            for first, batch in self._batches(items, origins):
                self._map(BatchCall(batch, origins, first))

    def _batches(self, items: Any, origins: Origins) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The rows as Arrow batches, each with the number of its first row."""
        batches: Iterable[tabular.Batch] = [items]
        if isinstance(items, list):
            batches = tabular.of_records(items)
        elif isinstance(items, Pairs):
            batches = tabular.of_pairs(items)
        first = 0
        for batch in batches:
            if isinstance(batch, BadValue):
                message = (
                    f"{self._site.who} takes batches, and none can hold this record: "
                    f"{batch}; map records one by one, without @mr.batch"
                )
                self._ctx.skipped.add(Failure(message, origins.place(first), final=True))
                first += 1
            else:
                yield first, batch
                first += len(batch)

    def _map(self, whole: BatchCall) -> None:
        pending = [whole]
        while pending:
            if self._run(call := pending.pop()):
                self._rows += len(call.batch)
            else:
                pending += reversed(call.halves())

    def _run(self, call: BatchCall) -> bool:
        """Return False if these rows must be tried in two halves."""
        site, alone = self._site, len(call.batch) <= 1
        if site.is_fatal(self._rows, len(call.batch)):
            if alone:
                site.reject_fatal(call.place)
            return alone
        if self._ctx.traced:
            site.enter(self._rows, len(call.batch), call.place)
        outcome = self._try(call.source, call.batch)
        if isinstance(outcome, list):
            self._ctx.progress.active.add(len(call.batch))
            for pairs in outcome:
                self._output.add(pairs)
            return True
        # An object may have kept some of the failed batch, and would count it twice.
        if finish_of(self._function) or not site.skips:
            raise self._failure(outcome, call)
        if alone:
            site.reject(outcome, call.place)
        del outcome  # Its traceback holds the call's variables, and this frame.
        return alone

    def _try(self, source: str | None, batch: pa.RecordBatch) -> list[Pairs] | BaseException:
        def results() -> list[Pairs]:
            found = self._results(source, batch)
            # A reader's own batch may be very large, and is seldom a single record.
            if self._regrouper:
                self._last_good = source, batch
            return found

        # An error that is kept in a variable here would form a cycle with its traceback.
        return self._site.all_or_nothing(results)

    def _failure(self, error: BaseException, failed: BatchCall) -> TaskError:
        """Find the bad record, at the cost of about one more batch.

        Of two halves only the first is tried, since the record is in the second if that passes.
        A record that fails twice alone, after others have passed, is to blame, and the task is not
        retried: that would repeat every call before it. Any other failure may be temporary.
        """
        suspect, is_healthy = failed, False
        other = self._last_good
        while len(suspect.batch) > 1:
            first, second = suspect.halves()
            found = self._try(first.source, first.batch)
            is_healthy |= isinstance(found, list)
            if isinstance(found, BaseException) and type(found) is type(error):
                error, failed, suspect, other = found, first, first, (second.source, second.batch)
            else:
                suspect = second
        if other and not is_healthy:
            is_healthy = isinstance(self._try(other[0], other[1][:1]), list)
        is_final = is_healthy
        for _ in range(2 if is_healthy else suspect is not failed):
            found = self._try(suspect.source, suspect.batch)
            if isinstance(found, list) or type(found) is not type(error):
                is_final = False
                break
            error, failed = found, suspect
        who, count = self._site.who, len(failed.batch)
        who = who if count == 1 else f"{who}, on {count} records from this one,"
        described = failure_of(error, who, failed.place())
        failure = TaskError(replace(described, final=described.final or is_final))
        failure.__cause__ = error
        return self._site.attach_call(failure, lambda: (failed.source, failed.batch))

    def _results(self, source: str | None, batch: pa.RecordBatch) -> list[Pairs]:
        with self._ctx.metrics.user:
            results = list(self._columns(self._function(source, batch), self._is_inferred))
        if self._checked:
            for pairs in results:
                check_pairs(self._ctx, pairs)
        return results

    def close(self) -> None:
        if self._regrouper:
            self._map_each(self._regrouper.flush())
        self._finish()

    def _finish(self) -> None:
        if finish := finish_of(self._function):
            with UserErrors(f"finish() of {self._site.who}"):
                results = list(self._columns(finish(), self._is_inferred))
            for pairs in results:
                self._output.add(pairs)

    def _columns(self, result: Any, is_inferred: bool) -> Iterator[Pairs]:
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
                if found := source_types.of_batch(types, step, is_inferred):
                    self._ctx.source_types.add(found)
