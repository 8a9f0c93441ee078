"""Runs an `@mr.batch` mapper: gives it Arrow batches, and finds the record that fails one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mapmill.columns import foreign, tabular, values
from mapmill.columns.pairs import Pairs
from mapmill.formats import source_types
from mapmill.formats.records import Records
from mapmill.job.model import Function
from mapmill.keys.plain import key_column, recognise_keys
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.task.calls import CallSite, finish_of
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.errors import UserErrors, failure_of
from mapmill.task.unwritable import check_pairs

if TYPE_CHECKING:
    from mapmill.task.map import BatchOrigin

Places = Callable[[int], Place]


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

    def map_records(self, records: Records, origin: "BatchOrigin") -> None:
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
