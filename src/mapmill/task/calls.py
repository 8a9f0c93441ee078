"""Calls one user function for each record or key, and passes on the pairs that it yields."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, repeat
from operator import length_hint
from types import FunctionType, MethodType
from typing import Any

from mapmill.job.builtins import Builtin
from mapmill.job.model import Function, Wrapper
from mapmill.job.per_worker import raised_by_once
from mapmill.spec.errors import NotGiven, TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.task.codegen.inliner import Calls, Inlined
from mapmill.task.collector import Collector, freeze, require_iterable
from mapmill.task.context import PairConsumer, TaskContext
from mapmill.task.errors import ENGINE_ERRORS, FailedCall, Recall, UserErrors, failure_of

Here = Callable[[], Place]
_UNSKIPPABLE = (*ENGINE_ERRORS, MemoryError, NotGiven)
# In a batch of this many calls, the first few show the shape of the pairs and the rest run inlined.
_MIN_CALLS_TO_INLINE, _FIRST_CALLS = 1024, 128


def is_skippable(error: BaseException) -> bool:
    """False for an error that cannot be the record's fault."""
    return not isinstance(error, _UNSKIPPABLE) and not raised_by_once(error)


def instantiate(function: Function, who: str) -> Function:
    """A fresh object for this attempt, if the function is one that keeps state."""
    with UserErrors(who):
        if isinstance(function.func if isinstance(function, partial) else function, type):
            return function()  # type: ignore[no-any-return]
        return copy.deepcopy(function) if finish_of(function) else function


def finish_of(function: Function) -> Function | None:
    return None if isinstance(function, Builtin) else getattr(function, "finish", None)


def _is_generator(function: Any) -> bool:
    """Whether a call runs none of the user's code. A proxy may only look like a generator."""
    if type(function) is partial:
        return _is_generator(function.func)
    if type(function) is MethodType:
        return _is_generator(function.__func__)
    plain = function if type(function) is FunctionType else type(function).__call__
    return type(plain) is FunctionType and inspect.isgeneratorfunction(plain)


class CallSite:
    """One user function in an attempt: records which call is running, and skips bad records."""

    def __init__(self, ctx: TaskContext, who: str, skippable: bool) -> None:
        self.who, self._ctx = who, ctx
        self.skips = skippable and ctx.run.skip_bad_records > 0
        self._number = next(ctx.site_numbers)
        self._fatal = {
            (call.first, call.count) for call in ctx.task.skip if call.site == self._number
        }

    def enter(self, first: int, count: int, here: Here) -> None:
        if self._ctx.task.watch:
            self._ctx.status.set_place(here())
        self._ctx.status.enter(self._number, first, count, self.skips)

    def attach_call(self, error: TaskError, recall: Recall) -> TaskError:
        """Attach the failed call to the error, so that it can be saved for `mr debug`."""
        role = self._ctx.roles.get(self.who.removeprefix("sort_values or "))
        if role and error.failure.place and not error.failed_call:
            error.failed_call = FailedCall(*role, recall)
        return error

    def is_fatal(self, first: int, count: int) -> bool:
        """Whether this call crashed the interpreter in an earlier attempt."""
        return (first, count) in self._fatal

    def reject_fatal(self, here: Here) -> None:
        self._ctx.skipped.add(Failure(f"{self.who} crashed the interpreter", here()))

    def all_or_nothing(self, results: Callable[[], list[Any]]) -> list[Any] | BaseException:
        """What a call gives, or what it raised, in which case its counts are taken back."""
        earlier, keep = self._ctx.user.begin_counting(), True
        try:
            return results()
        except BaseException as error:
            self.raise_unless_skippable(error)
            keep = False
            return error
        finally:
            self._ctx.user.end_counting(earlier, keep)
            self._ctx.status.leave()

    def raise_unless_skippable(self, error: BaseException) -> None:
        if isinstance(error, _UNSKIPPABLE):
            raise error
        if raised_by_once(error):
            raise TaskError(failure_of(error, self.who, None)) from error

    def reject(self, error: BaseException, here: Here) -> None:
        self._ctx.skipped.add(failure_of(error, self.who, here()))


class _DownstreamError(BaseException):
    """Carries an error from a later part of the task out through an inlined function."""


class FunctionRunner:
    """Calls a mapper, combiner or reducer, and adds its pairs to `output` in batches."""

    def __init__(
        self, ctx: TaskContext, site: CallSite, function: Function, output: PairConsumer
    ) -> None:
        self._ctx, self._site, self._function, self._output = ctx, site, function, output
        self._collector = Collector(ctx.limits.batch_bytes)
        self._generates = _is_generator(function)
        self._calls = 0

    def call_each(
        self,
        keys: Iterator[Any],
        values: Iterable[Any],
        place: Callable[[int], Place],
        recall: Callable[[int], tuple[Any, Any]],
        finished: Callable[[int], int] | None = None,
    ) -> None:
        """Call the function with each key and value.

        `keys`, or `values` if one key repeats, must know how many items are left. That tells which
        call has failed, with no counting for each record. If calls differ in size, `finished` tells
        how many items are done while the call of some row runs, and of all for the row after them.
        """
        counted = values if isinstance(keys, repeat) else keys
        count = length_hint(counted)

        def row() -> int:
            return count - length_hint(counted) - 1

        def here() -> Place:
            return place(row())

        user_errors = UserErrors(self._site.who, here)

        def failed_call() -> tuple[Any, Any]:
            return recall(row())

        meter = self._ctx.progress.active
        meter.in_batch = (lambda: finished(max(row(), 0))) if finished else row
        if self._ctx.traced:
            self._collect(
                chain.from_iterable(self._traced(keys, values, here)), user_errors, failed_call
            )
        elif not self._generates:
            self._collect(
                chain.from_iterable(self._checked(keys, values)), user_errors, failed_call
            )
        else:
            self._generate(keys, iter(values), count, user_errors, failed_call)
        meter.in_batch = None
        meter.add(finished(count) if finished else count)

    def _generate(
        self,
        keys: Iterator[Any],
        values: Iterator[Any],
        count: int,
        user_errors: UserErrors,
        recall: Recall,
    ) -> None:
        function, collector = self._function, self._collector

        def collect(some: Iterator[Any]) -> None:
            self._collect(chain.from_iterable(map(function, some, values)), user_errors, recall)

        if count >= _MIN_CALLS_TO_INLINE and not collector.knows_shape:
            collect(islice(keys, _FIRST_CALLS))
        if isinstance(function, Wrapper) and (inlined := collector.inline_wrapped(function)):
            self._feed(inlined, function.calls(keys, values), user_errors, recall, function.convert)
        elif inlined := collector.inline(function):
            self._feed(inlined, zip(keys, values), user_errors, recall)  # noqa: B905
        else:
            collect(keys)

    def _checked(self, keys: Iterator[Any], values: Iterable[Any]) -> Iterator[Iterable[Any]]:
        """Not `map`, which would take a StopIteration from the function for the end of input."""
        function = self._function
        for key, value in zip(keys, values):  # noqa: B905
            result = function(key, value)
            if result is not None:
                yield result if type(result) is list else require_iterable(result)
                del result  # Before the next call.

    def _traced(
        self, keys: Iterator[Any], values: Iterable[Any], here: Here
    ) -> Iterator[Iterable[Any]]:
        site, function = self._site, self._function

        def frozen() -> list[Any]:
            return [freeze(pair) for pair in require_iterable(function(key, value))]

        for key, value in zip(keys, values):  # noqa: B905
            self._calls += 1
            if site.is_fatal(self._calls, 1):
                site.reject_fatal(here)
                continue
            site.enter(self._calls, 1, here)
            if not site.skips:
                yield require_iterable(function(key, value))
            elif isinstance(outcome := site.all_or_nothing(frozen), list):
                yield outcome
            else:
                site.reject(outcome, here)
                del outcome  # Its traceback holds the call's variables.
        self._ctx.status.leave()

    @contextmanager
    def _user_code(self, user_errors: UserErrors, recall: Recall | None) -> Iterator[None]:
        try:
            with user_errors, self._ctx.metrics.user:
                yield
        except TaskError as error:
            if recall:
                self._site.attach_call(error, recall)
            raise

    def _feed(
        self,
        inlined: Inlined,
        calls: Calls,
        user_errors: UserErrors,
        recall: Recall,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        def flush() -> None:
            try:
                with self._ctx.metrics.user.paused():
                    self.flush()
            except BaseException as error:
                raise _DownstreamError(error) from None

        with self._user_code(user_errors, recall):
            try:
                return self._collector.feed(inlined, calls, flush, convert)
            except _DownstreamError as carrier:
                error = carrier.args[0]
        raise error

    def _collect(
        self, pairs: Iterator[Any], user_errors: UserErrors, recall: Recall | None = None
    ) -> None:
        while True:
            with self._user_code(user_errors, recall):
                if not self._collector.take(pairs):
                    return
            # Outside `user_errors`: a failure downstream is not this function's.
            saved = self._ctx.status.suspend() if self._ctx.traced else None
            self.flush()
            if saved:
                self._ctx.status.resume(saved)

    def flush(self) -> None:
        if len(self._collector):
            self._output.add(self._collector.drain())

    def close(self) -> None:
        if finish := finish_of(self._function):
            user_errors = UserErrors(f"finish() of {self._site.who}")
            with user_errors:
                pairs = iter(require_iterable(finish()))
            self._collect(pairs, user_errors)
        self.flush()
