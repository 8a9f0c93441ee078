"""Shrink a buffer of pairs on the map side, with a user's combiner or a built-in one."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from types import GeneratorType
from typing import Any

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.pairs import Pairs
from mapmill.job.builtins import Builtin
from mapmill.job.model import Function
from mapmill.keys.check import plain_key, same_key
from mapmill.shuffle.groups import Coded
from mapmill.shuffle.stream import whole_keys
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import shorten, show
from mapmill.worker import folds
from mapmill.worker.calls import Caller, Site, instantiate
from mapmill.worker.collector import require_iterable, require_pair
from mapmill.worker.grouped import deliver_item
from mapmill.worker.scope import Scope


class Combiner:
    def __init__(self, scope: Scope, function: Function, who: str) -> None:
        self._batch_bytes = scope.limits.batch_bytes
        self._builtin = function if isinstance(function, Builtin) else None
        self._function = instantiate(function, who)
        self._numbers = count()
        self._results: list[Pairs] = []
        site = Site(scope, repr(function) if self._builtin else who, skippable=False)
        numbered = self._numbered_builtin if self._builtin else self._numbered
        self._caller = Caller(scope, site, numbered, self._results.append)

    def _numbered_builtin(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        assert self._builtin
        number = next(self._numbers)
        for value in self._builtin.combine(values):
            yield number, value

    def _numbered(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """The combiner's values under the key's number, which is cheaper to carry than the key."""
        number = next(self._numbers)
        result = self._function(key, values)
        for pair in result if type(result) is GeneratorType else require_iterable(result):
            given, value = pair if type(pair) is tuple and len(pair) == 2 else require_pair(pair)
            if given is not key and not same_key(plain_key(given), key):
                raise BadValue(
                    f"a combiner must keep its key, not change it to {shorten(show(given), 80)}"
                )
            yield number, value

    def fold(self, coded: Coded) -> Coded | None:
        keys = coded.keys
        folded = self._builtin and folds.combine(
            self._builtin, coded.values, coded.codes, len(keys)
        )
        return None if folded is None else Coded(keys, np.arange(len(keys)), folded)

    def combine(self, coded: Coded) -> Coded:
        keys = coded.keys
        self._numbers = count()
        pieces = partial(coded.to_groups().cut, self._batch_bytes)
        for item in whole_keys(pieces()):
            deliver_item(item, self._caller.call_each, pieces)
        self._caller.flush()
        if not self._results:
            return Coded(keys[:0], coded.codes[:0], coded.values[:0])
        results = Pairs.concat(self._results)
        self._results.clear()
        kept, codes = np.unique(arrays.to_numpy(results.keys), return_inverse=True)
        return Coded(arrays.take(keys, kept), codes, results.values)
