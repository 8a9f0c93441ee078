"""Run a mapper that takes and gives arrays."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from mapmill.columns import foreign, values
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.records import Records
from mapmill.job.model import Function
from mapmill.keys.check import plain_key
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.worker.blame import Blame, failure_of
from mapmill.worker.calls import Site, finish_of
from mapmill.worker.collector import require_iterable, require_pair
from mapmill.worker.scope import Scope

Places = Callable[[int], Place]
_NOT_ARROW = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def _columns(result: Any) -> Iterator[Pairs]:
    for pair in require_iterable(result):
        keys, items = require_pair(pair)
        count = foreign.length_of((keys, items))
        if count != 0:
            yield Pairs(
                foreign.to_column(keys, count or 1, plain_key),
                foreign.to_column(items, count or 1, values.snapshot),
            )


class BatchMapper:
    """A batch that fails is halved until one record stands alone, to be named or skipped."""

    def __init__(self, scope: Scope, site: Site, function: Function, emit: Emit) -> None:
        self._scope, self._site, self._function, self._emit = scope, site, function, emit
        self._rows = 0

    def map_records(self, records: Records) -> None:
        def table(start: int, end: int) -> pa.RecordBatch:
            items = records.items[start:end]
            if isinstance(items, pa.RecordBatch):
                return items
            return foreign.to_batch(items, "line" if isinstance(items[0], str) else "value")

        self._map(records.source, table, len(records.items), records.place)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        def table(start: int, end: int) -> pa.RecordBatch:
            columns = [foreign.to_array(each[start:end]) for each in (pairs.keys, pairs.values)]
            return pa.RecordBatch.from_arrays(columns, ["key", "value"])

        self._map(source, table, len(pairs), partial(pairs.place, source))

    def _map(
        self, source: str, table: Callable[[int, int], Any], count: int, place: Places
    ) -> None:
        pending = [(0, count)] if count else []
        while pending:
            start, end = pending.pop()
            if not self._call(source, table, start, end, place):
                pending += [((start + end) // 2, end), (start, (start + end) // 2)]
        self._rows += count

    def _call(
        self, source: str, table: Callable[[int, int], Any], start: int, end: int, place: Places
    ) -> bool:
        """Return False if these rows must be tried in two halves."""
        site, here, alone = self._site, partial(place, start), end - start == 1
        try:
            batch = table(start, end)
        except _NOT_ARROW as error:
            if alone:
                message = f"{site.who} takes batches, and Arrow cannot hold this record: {error}"
                self._scope.rejects.add(Failure(message, here(), final=True))
            return alone
        if site.is_fatal(self._rows + start, end - start):
            if alone:
                site.reject_fatal(here)
            return alone
        if self._scope.traced:
            site.enter(self._rows + start, end - start, here)
        outcome = site.all_or_nothing(partial(self._drain, source, batch))
        if isinstance(outcome, list):
            for pairs in outcome:
                self._emit(pairs)
            return True
        # An object may have kept some of the failed batch, and would count it twice.
        if finish_of(self._function) or not site.skips:
            raise self._failure(outcome, source, batch, start, place)
        if alone:
            site.reject(outcome, here)
        return alone

    def _failure(
        self, error: BaseException, source: str, batch: pa.RecordBatch, start: int, place: Places
    ) -> TaskError:
        """The attempt is lost in any case, so calls that only look for the record do no harm."""
        while len(batch) > 1:
            for offset, half in (
                (0, batch[: len(batch) // 2]),
                (len(batch) // 2, batch[len(batch) // 2 :]),
            ):
                found = self._site.all_or_nothing(partial(self._drain, source, half))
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
        return failure

    def _drain(self, source: str, batch: pa.RecordBatch) -> list[Pairs]:
        return list(_columns(self._function(source, batch)))

    def close(self) -> None:
        if finish := finish_of(self._function):
            with Blame(f"finish() of {self._site.who}"):
                results = list(_columns(finish()))
            for pairs in results:
                self._emit(pairs)
