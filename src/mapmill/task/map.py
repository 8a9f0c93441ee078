"""Run a mapper that takes and gives arrays.

Feed records, or an earlier step's pairs, to a step's mapper.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, Protocol

import pyarrow as pa

from mapmill.columns import foreign, tabular, values
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.records import Records
from mapmill.job.command import Command
from mapmill.job.model import Function, is_batch
from mapmill.keys.check import plain_key
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.task.calls import CallSite, FunctionRunner, finish_of, instantiate
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.context import TaskContext
from mapmill.task.errors import UserErrors, failure_of
from mapmill.task.streaming import CommandFunction
from mapmill.task.unwritable import CheckedMapper, check_pairs

Places = Callable[[int], Place]


def _columns(result: Any) -> Iterator[Pairs]:
    for pair in require_iterable(result):
        keys, items = map(foreign.recognise, require_pair(pair))
        count = foreign.length_of((keys, items))
        if count != 0:
            yield Pairs(
                foreign.to_column(keys, count or 1, plain_key),
                foreign.to_column(items, count or 1, values.snapshot),
            )


def _place_from(place: Places, first: int, row: int) -> Place:
    return place(first + row)


class BatchMapper:
    """A batch that fails is halved until one record stands alone, to be named or skipped."""

    def __init__(
        self,
        ctx: TaskContext,
        site: CallSite,
        function: Function,
        emit: Emit,
        check: Emit | None = None,
    ) -> None:
        """`check` sees what a call gives, and may fail that call."""
        self._check = check
        self._ctx, self._site, self._function, self._emit = ctx, site, function, emit
        self._rows = 0

    def map_records(self, records: Records) -> None:
        if len(items := records.items):
            batches = tabular.of_records(items) if isinstance(items, list) else [items]
            self._map_each(records.source, batches, records.place)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._map_each(source, tabular.of_pairs(pairs), partial(pairs.place, source))

    def _map_each(self, source: str, batches: Iterable[tabular.Batch], place: Places) -> None:
        first = 0
        for batch in batches:
            if isinstance(batch, BadValue):
                message = (
                    f"{self._site.who} takes batches, and none can hold this record: "
                    f"{batch}; map records one by one, without @mr.batch"
                )
                self._ctx.rejects.add(Failure(message, place(first), final=True))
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
        del outcome  # Its traceback holds the call's variables, and this frame.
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
        return self._site.accuse(failure, lambda: (source, batch))

    def _drain(self, source: str, batch: pa.RecordBatch) -> list[Pairs]:
        with self._ctx.metrics.user:
            results = list(_columns(self._function(source, batch)))
        if self._check:
            for pairs in results:
                self._check(pairs)
        return results

    def close(self) -> None:
        if finish := finish_of(self._function):
            with UserErrors(f"finish() of {self._site.who}"):
                results = list(_columns(finish()))
            for pairs in results:
                self._emit(pairs)


class Mapper(Protocol):
    def map_records(self, records: Records) -> None: ...

    def map_pairs(self, source: str, pairs: Pairs) -> None: ...

    def close(self) -> None: ...


class _RecordMapper:
    def __init__(self, ctx: TaskContext, site: CallSite, function: Function, emit: Emit) -> None:
        self._caller = FunctionRunner(ctx, site, function, emit)
        self._batch_bytes = ctx.limits.batch_bytes

    def map_records(self, records: Records) -> None:
        keys, items = repeat(records.source), iter(records.items)
        self._caller.call_each(keys, items, records.place, records.recall)

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        for piece in pairs.cut(self._batch_bytes):
            keys, items = iter(values.decode(piece.keys)), values.decode(piece.values)
            self._caller.call_each(keys, items, partial(piece.place, source), piece.pair)

    def close(self) -> None:
        self._caller.close()


class _PassThrough:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    def map_records(self, records: Records) -> None:
        if count := len(records.items):
            self._emit(Pairs(values.constant(records.source, count), values.encode(records.items)))

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._emit(pairs)

    def close(self) -> None:
        pass


def make_mapper(
    ctx: TaskContext, function: Function | None, who: str, emit: Emit, checked: bool = False
) -> Mapper:
    """A `checked` one fails the call that yields what the output cannot hold."""
    if function is None and not checked:
        return _PassThrough(emit)
    if isinstance(function, Command):
        return CommandFunction(ctx, function, who, emit)
    instance = _same if function is None else instantiate(function, who)
    site = CallSite(ctx, who, skippable=True)
    if is_batch(function):
        check = partial(check_pairs, ctx) if checked else None
        return BatchMapper(ctx, site, instance, emit, check)
    return _RecordMapper(ctx, site, CheckedMapper(ctx, instance) if checked else instance, emit)


def _same(key: object, value: object) -> list[tuple[object, object]]:
    return [(key, value)]
