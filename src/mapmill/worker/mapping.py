"""Feed records, or an earlier step's pairs, to a step's mapper."""

from functools import partial
from itertools import repeat
from typing import Protocol

from mapmill.columns import values
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.records import Records
from mapmill.job.command import Command
from mapmill.job.model import Function, is_batch
from mapmill.worker.batches import BatchMapper
from mapmill.worker.calls import CallSite, FunctionRunner, instantiate
from mapmill.worker.scope import TaskContext
from mapmill.worker.streaming import CommandFunction
from mapmill.worker.unwritable import CheckedMapper, check_pairs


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
