"""Records an attempt's metrics. Each costs a few calls for a batch, and none for a record."""

import io
import pickle
import reprlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.pairs import Pairs
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import escape_surrogates, shorten
from mapmill.spec.summary import (
    SHOWN_CHARACTERS,
    SHOWN_PAIRS,
    Preview,
    ShuffleMetrics,
    TaskMetrics,
    merge_previews,
)
from mapmill.task.sampler import Sampler

_PREVIEWED_BYTES = 1 << 16
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 3


class Stopwatch:
    """A context manager that adds up the wall-clock and CPU time spent inside it."""

    def __init__(self) -> None:
        self.wall_s = self.cpu_s = 0.0

    def __enter__(self) -> None:
        self._since = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        self.wall_s += time.perf_counter() - self._since[0]
        self.cpu_s += time.process_time() - self._since[1]

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class _PlainOnly(pickle.Unpickler):
    """Unpickles built-in types only, since showing a value must run none of the user's code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadValue(name)


def _texts(column: Column) -> list[str]:
    if column.type == values.PICKLES:
        return [_unpickled_text(data) for data in column.field(0).to_pylist()]
    if values.is_mixed(column):
        return [_texts(next(values.unmix(column[at : at + 1]))[1])[0] for at in range(len(column))]
    if values.is_tuples(column):
        rows = zip(*map(_texts, values.fields(column)), strict=True)
        return [shorten(f"({', '.join(row)})", SHOWN_CHARACTERS) for row in rows]
    if (header := values.header_of(column)) and header.module:
        return [f"<{shorten(header.qualname, 40)}>"] * len(column)
    return list(map(_text, values.decode(column)))


def _unpickled_text(data: bytes) -> str:
    try:
        return _text(_PlainOnly(io.BytesIO(data)).load()) if len(data) < _PREVIEWED_BYTES else "…"
    except (BadValue, ValueError) as error:
        return f"<{shorten(str(error), 40)}>"


def _text(value: Any) -> str:
    if type(value) is bytes:
        value = value[:SHOWN_CHARACTERS].decode(errors="backslashreplace")
    text = value if type(value) is str else "" if value is None else _BRIEF.repr(value)
    return escape_surrogates(shorten(text, SHOWN_CHARACTERS))


@dataclass
class MetricsRecorder:
    """An attempt's times, spills and shuffle metrics, and a preview of its output."""

    whole: Stopwatch = field(default_factory=Stopwatch)
    user: Stopwatch = field(default_factory=Stopwatch)
    sampler: Sampler = field(default_factory=Sampler)
    spills: int = 0
    shuffled: ShuffleMetrics | None = None
    preview: Preview | None = None

    def see_output(self, pairs: Pairs) -> None:
        seen = self.preview or Preview((), ())
        head = pairs.slice(0, SHOWN_PAIRS - len(seen.first))
        first = zip(_texts(head.keys), _texts(head.values), strict=True) if len(head) else ()
        parts = [seen, Preview(tuple(first), ())]
        floor = seen.largest[-1][1] if len(seen.largest) == SHOWN_PAIRS else -1e300
        for rows, member in values.unmix(pairs.values):
            if member.type in (arrays.INT, arrays.FLOAT):
                numbers = arrays.to_numpy(member)
                best = np.flatnonzero((numbers > floor) & (numbers < 1e300))
                if len(best := best[np.argsort(-1.0 * numbers[best], kind="stable")[:SHOWN_PAIRS]]):
                    labels, amounts = (
                        _texts(arrays.take(pairs.keys, rows[best])),
                        numbers[best].astype(float),
                    )
                    parts.append(Preview((), tuple(zip(labels, amounts.tolist(), strict=True))))
        self.preview = merge_previews(parts)

    def result(self, low_memory: bool) -> TaskMetrics:
        own_s = self.whole.wall_s - self.user.wall_s
        engine_s = min(self.whole.cpu_s - self.user.cpu_s, own_s)
        times = (round(max(each, 0), 4) for each in (self.user.wall_s, engine_s, own_s - engine_s))
        user_s, engine_s, waiting_s = times
        return TaskMetrics(
            user_s,
            engine_s,
            waiting_s,
            self.spills,
            low_memory,
            self.shuffled,
            self.preview,
            round(self.sampler.sampled_s, 4),
            self.sampler.hot_lines(),
        )
