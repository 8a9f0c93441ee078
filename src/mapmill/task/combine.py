"""Runs a step's combiner, the user's or a built-in one, on a buffer of pairs on the map side."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from types import GeneratorType
from typing import Any

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.pairs import Pairs
from mapmill.job.builtins import Builtin
from mapmill.job.model import Function
from mapmill.keys.plain import plain_key, same_key
from mapmill.shuffle.groups import DictEncoded, Groups, group
from mapmill.shuffle.reader import LongGroup, whole_keys
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import shorten, show
from mapmill.task import aggregates
from mapmill.task.calls import CallSite, FunctionRunner, instantiate
from mapmill.task.collector import require_iterable, require_pair
from mapmill.task.context import PairBuffer, TaskContext
from mapmill.task.groups import GroupSource, call_for_groups
from mapmill.task.progress import COMBINER, ENGINE


class _NumberedCalls:
    """Yields a combiner's values under the key's number, which is cheaper to carry than the key.

    As part of `Combiner` it would make a cycle, and the user's instance would outlive its attempt.
    """

    def __init__(self, function: Any) -> None:
        self._function, self.numbers = function, count()

    def call_builtin(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        number = next(self.numbers)
        for value in self._function.combine(values):
            yield number, value

    def call(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        number = next(self.numbers)
        result = self._function(key, values)
        for pair in result if type(result) is GeneratorType else require_iterable(result):
            given, value = pair if type(pair) is tuple and len(pair) == 2 else require_pair(pair)
            if given is not key and not same_key(plain_key(given), key):
                raise BadValue(
                    f"a combiner must keep its key, not change it to {shorten(show(given), 80)}"
                )
            yield number, value


@dataclass
class _BufferedGroups:
    groups: Groups
    batch_bytes: int

    def read_groups(self) -> Iterable[Groups]:
        return self.groups.split(self.batch_bytes)


class Combiner:
    """Calls a Python combiner for the `ShuffleWriter`, and checks that it keeps its keys."""

    def __init__(self, ctx: TaskContext, function: Function, who: str) -> None:
        self._batch_bytes = ctx.limits.batch_bytes
        self._builtin = function if isinstance(function, Builtin) else None
        instance = instantiate(function, who)
        self._numbered = _NumberedCalls(instance)
        self._results = PairBuffer()
        site = CallSite(ctx, repr(function) if self._builtin else who, skippable=False)
        numbered = self._numbered.call_builtin if self._builtin else self._numbered.call
        self._runner = FunctionRunner(ctx, site, numbered, self._results)
        self._context, self._progress = ctx.user, ctx.progress
        self._meter = ctx.progress.meter(who, ENGINE if self._builtin else COMBINER)
        # The faster way, used for as long as the combiner yields one pair for each key.
        self._direct = None if self._builtin else FunctionRunner(ctx, site, instance, self._results)

    def fold(self, encoded: DictEncoded) -> DictEncoded | None:
        keys = encoded.keys
        folded = self._builtin and aggregates.combine(
            self._builtin, encoded.values, encoded.codes, len(keys)
        )
        return None if folded is None else DictEncoded(keys, np.arange(len(keys)), folded)

    def _call(
        self, runner: FunctionRunner, item: Groups | LongGroup, source: GroupSource
    ) -> list[Pairs]:
        call_for_groups(item, runner, source)
        runner.flush()
        results = self._results.copy()
        self._results.clear()
        return results

    def _combined(self, item: Groups | LongGroup, first: int, source: GroupSource) -> list[Pairs]:
        """Combined values under their keys' numbers. Where possible, keys are checked in one go."""
        if self._direct and isinstance(item, Groups):
            earlier, done = self._context.begin_counting(), self._meter.done
            results = self._call(self._direct, item, source)
            same_keys = bool(results) and (whole := Pairs.concat(results)).keys.equals(item.keys)
            self._context.end_counting(earlier, keep=same_keys)
            if same_keys:
                return [Pairs(arrays.from_numpy(np.arange(first, first + len(item))), whole.values)]
            self._direct, self._meter.done = None, done
        self._numbered.numbers = count(first)
        return self._call(self._runner, item, source)

    def combine(self, parts: Sequence[DictEncoded]) -> DictEncoded:
        if not self._builtin:
            return self._call_on_each(group(parts))
        encoded = DictEncoded.merge(parts)
        return self.fold(encoded) or self._call_on_each(encoded.to_groups())

    def _call_on_each(self, groups: Groups) -> DictEncoded:
        keys, first, parts = groups.keys, 0, []
        source = _BufferedGroups(groups, self._batch_bytes)
        with self._progress.running(self._meter, len(groups.values)):
            for item in whole_keys(source.read_groups()):
                parts += self._combined(item, first, source)
                first += len(item) if isinstance(item, Groups) else 1
        if not parts:
            return DictEncoded(keys[:0], groups.offsets[:0], groups.values[:0])
        results = Pairs.concat(parts)
        numbers = arrays.to_numpy(results.keys)
        begins = np.diff(numbers, prepend=-1) > 0
        return DictEncoded(
            arrays.take(keys, numbers[begins]), np.cumsum(begins) - 1, results.values
        )
