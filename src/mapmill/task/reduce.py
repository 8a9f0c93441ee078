"""Fetch one partition, put it in key order, and run the step's reducer over it."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from mapmill.columns.pairs import Emit, Pairs
from mapmill.job import builtins
from mapmill.job.builtins import Builtin
from mapmill.job.command import Command
from mapmill.job.model import Step, streams
from mapmill.shuffle.external_sort import ExternalSorter, distinct_values, sorted_values
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.reader import LongGroup, fetch_partition, whole_keys, with_first_key_form
from mapmill.spec.tasks import Reduce
from mapmill.task import aggregates
from mapmill.task.calls import CallSite, FunctionRunner, instantiate
from mapmill.task.context import TaskContext
from mapmill.task.groups import deliver_item
from mapmill.task.streaming import CommandFunction


def _each(key: Any, values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for value in values:
        yield key, value


def _bytes_or_empty(value: bytes | None) -> bytes:
    return value or b""


class ReduceTask:
    def __init__(self, ctx: TaskContext, step: Step, who: str, work: Reduce) -> None:
        self._ctx, self._step, self._who, self._work = ctx, step, who, work
        self._sorter = ExternalSorter(ctx.limits, step.descending)
        self._reducer, self._done_values = step.reducer, 0
        pieces = self._sorter.sort(fetch_partition(ctx.store, work, step.descending, ctx.limits))
        first = deque(islice(pieces, 1))
        # A command or an MRJob expects no run on nothing, unless there is nothing at all.
        self.is_spare = not first and streams(step.reducer) and not work.stands_in
        self._pieces = chain((first.pop() for _ in range(len(first))), pieces)

    def run(self, emit: Emit) -> int:
        """Return how many values were reduced."""
        step, pieces, self._emit = self._step, self._pieces, emit
        command = None
        if isinstance(step.reducer, Command):
            command = CommandFunction(self._ctx, step.reducer, self._who, self._emit)
            self._reducer, self._emit = None, command.add
        if step.builtin:
            self._run_builtin(step.builtin, pieces)
        elif self._reducer is None and not step.sort_values:
            for groups in with_first_key_form(self._counted(pieces)):
                for pairs in groups.to_pairs(self._ctx.limits.batch_bytes):
                    self._emit(pairs)
        else:
            self._run_function(pieces)
        if command:
            command.close()
        self._ctx.metrics.spills = self._sorter.spills
        return self._sorter.total_values

    def _again(self) -> Iterator[Groups]:
        ctx = self._ctx
        for groups in fetch_partition(ctx.store, self._work, self._step.descending, ctx.limits):
            yield from groups.cut(self._ctx.limits.batch_bytes)

    def _counted(self, pieces: Iterable[Groups]) -> Iterator[Groups]:
        """Only a batch of values is Python objects at a time; a longer key's are streamed."""
        for piece in pieces:
            for part in piece.cut(self._ctx.limits.batch_bytes):
                yield part
                self._done_values += len(part.values)
                self._ctx.status.set_fraction(self._done_values / self._sorter.total_values)

    def _caller(self, function: Any, who: str) -> FunctionRunner:
        return FunctionRunner(
            self._ctx, CallSite(self._ctx, who, skippable=False), function, self._emit
        )

    def _run_function(self, pieces: Iterable[Groups]) -> None:
        step, limits = self._step, self._ctx.limits
        function = _each if self._reducer is None else instantiate(self._reducer, self._who)
        caller = self._caller(
            function, f"sort_values or {self._who}" if step.sort_values else self._who
        )
        if not step.sort_values:
            self._deliver(pieces, caller)
            return
        key = None if step.sort_values is True else step.sort_values
        if key is None and isinstance(step.reducer, Command):
            key = _bytes_or_empty
        self._deliver(
            pieces, caller, partial(sorted, key=key), partial(sorted_values, key=key, limits=limits)
        )

    def _deliver(
        self, pieces: Iterable[Groups], caller: FunctionRunner, *arrangements: Any
    ) -> None:
        for item in whole_keys(self._counted(pieces)):
            deliver_item(item, caller.call_each, self._again, *arrangements)
        caller.close()

    def _run_builtin(self, builtin: Builtin, pieces: Iterable[Groups]) -> None:
        limits = self._ctx.limits
        if builtin is builtins.distinct:
            caller = self._caller(_each, repr(builtin))
            self._deliver(
                pieces,
                caller,
                lambda items: list(dict.fromkeys(items)),
                partial(distinct_values, limits=limits),
            )
            return
        caller = self._caller(Builtin(builtin.name, builtin.finish), repr(builtin))
        for item in whole_keys(self._counted(pieces)):
            if not isinstance(item, LongGroup):
                folded = aggregates.finish(builtin, item.values, item.key_numbers(), len(item))
                if folded is not None:
                    caller.flush()
                    self._emit(Pairs(item.keys, folded))
                    continue
            deliver_item(item, caller.call_each, self._again)
        caller.close()
