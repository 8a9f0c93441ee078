"""Keeps several calls of a mapper in flight, and passes on what they yield in input order."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from queue import Empty
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from msgspec.structs import replace

from mapmill.columns import values
from mapmill.columns.pairs import Pairs
from mapmill.formats.records import Records
from mapmill.job.model import Function, Step, is_async
from mapmill.spec.errors import TaskError
from mapmill.spec.formats import FUNCTION
from mapmill.spec.units import KB
from mapmill.task.batch_mapper import BatchCall, BatchMapper
from mapmill.task.call_slots import (
    Call,
    CallGroup,
    Freeze,
    LoopSlots,
    ThreadSlots,
    on_loop,
)
from mapmill.task.calls import CallSite, Here, finish_of, instantiate, is_skippable
from mapmill.task.codegen.pair_code import size_of
from mapmill.task.collector import Collector, freeze
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.errors import ENGINE_ERRORS, Recall, UserErrors, failure_of
from mapmill.task.unwritable import CheckedMapper, check_pairs

if TYPE_CHECKING:
    from mapmill.task.map import BatchOrigin

# What an ended call holds beside its pairs. A failed one also has its record and traceback.
_CALL_BYTES, _FAILED_CALL_BYTES = 1 * KB, 64 * KB
# What a pair takes in a list, beyond its key and value.
_PAIR_BYTES = 100
_MIN_SPILL_BYTES = 16 * KB
# How long a failure waits for earlier calls, so that the first bad record is the one named.
_GRACE_S = 1.0


def instance_for(mapper: Function, who: str) -> Function:
    """As `instantiate`, but on the event loop for an async mapper, whose clients may need it."""

    async def made() -> Function:
        return instantiate(mapper, who)

    return on_loop(made) if is_async(mapper) else instantiate(mapper, who)


def _outcome(call: Call) -> Iterator[Any]:
    if call.error is not None:
        raise call.error
    call.counts.keep()
    return call.items()


@dataclass(slots=True)
class _Entry:
    """A call in the window, with what to do if it fails."""

    call: Call
    records: int
    on_failure: Callable[[Call], None] | None
    # Set once the call has ended.
    held_bytes: int | None = None


class CallWindow:
    """The calls of one mapper that have been submitted, and whose output is not yet passed on.

    Later calls go on while an early one is slow, until their output fills a share of the buffer.
    Each failed call is given to its `on_failure`, in input order, which skips it or raises.
    """

    def __init__(
        self,
        ctx: TaskContext,
        site: CallSite,
        step: Step,
        function: Function,
        emit: Callable[[Iterator[Any]], None],
        allowed_failures: float,
    ) -> None:
        self._ctx, self._site, self._emit = ctx, site, emit
        # A crash can be traced to a record only if no other call is running.
        self._count = count = 1 if ctx.task.watch else step.concurrency
        self._limit_bytes = ctx.limits.buffer_bytes // 4
        # A new attempt would repeat every call of the task. But only it can undo what a failed
        # call has done to an object that is made for each attempt.
        retries = ctx.task.can_retry and not site.skips and function is step.mapper
        spill_bytes = max(self._limit_bytes // count, _MIN_SPILL_BYTES)
        self._group = CallGroup(
            function, spill_bytes, ctx.limits.scratch, retries, allowed_failures
        )
        self._slots = LoopSlots(count) if is_async(function) else ThreadSlots(count)
        self._entries: dict[int, _Entry] = {}
        self._order: deque[int] = deque()
        self._submitted = self._unended = self._held_bytes = 0
        ctx.user.cleanups.callback(self._abandon)

    def submit(
        self,
        key: Any,
        value: Any,
        frozen: Freeze,
        on_failure: Callable[[Call], None],
        records: int = 1,
    ) -> None:
        """As many calls again as there are slots wait in line, for when this thread is busy."""
        while self._unended >= 2 * self._count or self._held_bytes > self._limit_bytes:
            self._advance()
        self._submitted += 1
        call = Call(self._group, self._submitted, key, value, frozen)
        self._entries[call.number] = _Entry(call, records, on_failure)
        self._order.append(call.number)
        self._unended += 1
        with self._ctx.metrics.user:
            self._slots.start(call)

    def drain(self) -> None:
        while self._order:
            self._advance()

    def call_now(self, key: Any, value: Any, frozen: Freeze) -> Iterator[Any]:
        """Make one call outside the order, even after a failure, and wait for what it yields."""
        group = self._own_group(self._group.function)
        with self._ctx.metrics.user:
            self._slots.start(call := Call(group, 0, key, value, frozen))
            group.ended.get()
        return _outcome(call)

    def close(self, frozen: Freeze) -> None:
        """Wait for all calls, and then call the object's `finish()`, if it has one."""
        self.drain()
        if not (finish := finish_of(self._group.function)):
            return
        call = Call(self._own_group(lambda *_: finish()), 0, None, None, frozen)
        with UserErrors(f"finish() of {self._site.who}"), self._ctx.metrics.user:
            if is_async(finish) or is_async(self._group.function):
                on_loop(call.run_async)
            else:
                call.context.run(call.run)
            items = _outcome(call)
        self._emit(items)

    def _own_group(self, function: Function) -> CallGroup:
        return CallGroup(function, self._group.spill_bytes, self._group.scratch, False, 0)

    def _advance(self) -> None:
        """Wait for one call to end, and pass on all that are next in order."""
        if self._receive().fails_attempt:
            self._fail()
        while self._order and (entry := self._entries[self._order[0]]).held_bytes is not None:
            # A call may end after an earlier one has failed, and be received before it.
            if entry.call.number >= self._group.last_number:
                break
            del self._entries[self._order.popleft()]
            self._held_bytes -= entry.held_bytes
            if entry.on_failure:
                self._report(entry)
            else:
                self._emit(_outcome(entry.call))

    def _receive(self, timeout_s: float | None = None) -> Call:
        with self._ctx.metrics.user:
            call = self._group.ended.get(timeout=timeout_s)
        entry = self._entries[call.number]
        if call.error is None:
            entry.on_failure, entry.held_bytes = None, call.size + _CALL_BYTES
            self._ctx.progress.active.add(entry.records)
        else:
            call.discard()
            entry.held_bytes = _FAILED_CALL_BYTES
        self._unended -= 1
        self._held_bytes += entry.held_bytes
        return call

    def _report(self, entry: _Entry) -> None:
        assert entry.on_failure
        self._ctx.status.leave()
        if isinstance(entry.call.error, ENGINE_ERRORS):
            raise entry.call.error
        entry.on_failure(entry.call)

    def _fail(self) -> None:
        """Raise the first failure that ends the attempt. Calls that hang are not waited for."""
        deadline_s = time.monotonic() + _GRACE_S
        for number in self._order:
            try:
                while (
                    number <= self._group.last_number and self._entries[number].held_bytes is None
                ):
                    self._receive(max(deadline_s - time.monotonic(), 0))
            except Empty:
                break
        for entry in self._entries.values():
            if entry.call.has_failed:
                self._report(entry)
        raise AssertionError("a call has failed the attempt, but no failure was raised")

    def _abandon(self) -> None:
        self._group.last_number = 0
        self._slots.close()
        for entry in self._entries.values():
            entry.call.discard()


class ConcurrentMapper:
    """Runs a mapper that takes one record at a time, on threads or on the event loop."""

    def __init__(
        self, ctx: TaskContext, site: CallSite, step: Step, output: PairConsumer, checked: bool
    ) -> None:
        """With `checked`, a call fails if it yields what the output cannot hold."""
        assert step.mapper
        self._ctx, self._site, self._output = ctx, site, output
        function = instance_for(step.mapper, site.who)
        self._check = CheckedMapper(ctx, function).check if checked else None
        self._is_serial = ctx.task.watch
        self._collector, self._calls = Collector(ctx.limits.batch_bytes), 0
        allowed = ctx.run.skip_bad_records
        self._window = CallWindow(ctx, site, step, function, self._emit, allowed)
        self._copies_records = step.concurrency > 1

    def _freeze(self, pair: Any) -> tuple[Any, int]:
        if self._check:
            self._check(pair)
        frozen = freeze(pair)
        return frozen, size_of(frozen) + _PAIR_BYTES

    def _emit(self, pairs: Iterator[Any]) -> None:
        self._ctx.status.leave()
        while self._collector.take(pairs):
            self._output.add(self._collector.drain())

    def map_records(self, records: Records, origin: "BatchOrigin") -> None:
        # An `input_format` function may change or close a batch's last record once it resumes.
        must_wait = origin.split.format == FUNCTION and not self._copy_last(records.items)
        for row, record in enumerate(records.items):
            recall = partial(origin.recall, records, row)
            self._call(records.source, record, partial(records.place, row), recall)
        if must_wait:
            self._window.drain()

    def _copy_last(self, items: list[Any]) -> bool:
        try:
            if self._copies_records:
                items[-1:] = copy.deepcopy(items[-1:])
        except Exception:
            return False
        return self._copies_records

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        for chunk in pairs.split(self._ctx.limits.batch_bytes):
            decoded = zip(values.decode(chunk.keys), values.decode(chunk.values), strict=True)
            for row, (key, value) in enumerate(decoded):
                self._call(key, value, partial(chunk.place, source, row), partial(chunk.pair, row))

    def _call(self, key: Any, value: Any, here: Here, recall: Recall) -> None:
        self._calls += 1
        if self._site.is_fatal(self._calls, 1):
            self._site.reject_fatal(here)
            return
        if self._is_serial:
            self._site.enter(self._calls, 1, here)
        self._window.submit(key, value, self._freeze, partial(self._failed, here, recall))
        if self._is_serial:
            self._window.drain()

    def _failed(self, here: Here, recall: Recall, call: Call) -> None:
        assert call.error is not None
        if self._site.skips and is_skippable(call.error):
            self._site.reject(call.error, here)
            self._ctx.progress.active.add(1)
            return
        failure = failure_of(call.error, self._site.who, here())
        error = TaskError(replace(failure, final=failure.final or call.was_retried))
        raise self._site.attach_call(error, recall) from call.error

    def close(self) -> None:
        self._window.close(self._freeze)
        if len(self._collector):
            self._output.add(self._collector.drain())


class ConcurrentBatchMapper(BatchMapper):
    """Runs an `@mr.batch` mapper on threads or on the event loop.

    The halves of a batch that fails are tried one at a time, while later batches go on.
    """

    def __init__(
        self, ctx: TaskContext, site: CallSite, step: Step, output: PairConsumer, checked: bool
    ) -> None:
        assert step.mapper
        super().__init__(
            ctx, site, function := instance_for(step.mapper, site.who), output, checked
        )
        # An object may have kept some of a failed batch, and would count it twice.
        self._skips = site.skips and not finish_of(function)
        allowed = math.inf if self._skips else 0
        self._window = CallWindow(ctx, site, step, function, self._emit, allowed)

    def _freeze(self, is_inferred: bool, pair: Any) -> tuple[list[Pairs], int]:
        results = list(self._columns([pair], is_inferred))
        for pairs in results if self._checked else ():
            check_pairs(self._ctx, pairs)
        return results, sum(pairs.nbytes + _CALL_BYTES for pairs in results)

    def _emit(self, results: Iterator[list[Pairs]]) -> None:
        for pairs in chain.from_iterable(results):
            self._output.add(pairs)

    def _map(self, whole: BatchCall) -> None:
        if self._ctx.task.watch:
            super()._map(whole)
            return
        frozen = partial(self._freeze, self._is_inferred)
        failed = partial(self._failed, whole, self._is_inferred)
        self._window.submit(whole.source, whole.batch, frozen, failed, len(whole.batch))

    def _failed(self, whole: BatchCall, is_inferred: bool, call: Call) -> None:
        assert call.error is not None
        self._site.raise_unless_skippable(call.error)
        newest, self._is_inferred = self._is_inferred, is_inferred
        if not self._skips:
            error = self._failure(call.error, whole)
            error.failure = replace(error.failure, final=error.failure.final or call.was_retried)
            raise error
        if len(whole.batch) <= 1:
            self._site.reject(call.error, whole.place)
        else:
            for half in whole.halves():
                super()._map(half)
        self._is_inferred = newest

    def _results(self, source: str | None, batch: pa.RecordBatch) -> list[Pairs]:
        frozen = partial(self._freeze, self._is_inferred)
        return list(chain.from_iterable(self._window.call_now(source, batch, frozen)))

    def _finish(self) -> None:
        self._window.close(partial(self._freeze, self._is_inferred))
