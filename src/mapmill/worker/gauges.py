"""Take an attempt's figures. Each costs a few calls for a batch, and none for a record."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.pairs import Pairs
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import shorten, show
from mapmill.spec.figures import (
    SHOWN_CHARACTERS,
    SHOWN_PAIRS,
    Figures,
    Preview,
    Shuffled,
    merge_previews,
)

_PREVIEWED_BYTES = 1 << 16


class Stopwatch:
    """Adds up the time inside it, by the wall clock and on the CPU."""

    def __init__(self) -> None:
        self.wall_s = self.cpu_s = 0.0

    def __enter__(self) -> None:
        self._since = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        self.wall_s += time.perf_counter() - self._since[0]
        self.cpu_s += time.process_time() - self._since[1]


def _text(value: Any) -> str:
    value = value.decode(errors="backslashreplace") if type(value) is bytes else value
    return shorten(value if type(value) is str else show(value), SHOWN_CHARACTERS)


def _texts(pairs: Pairs) -> tuple[tuple[str, str], ...]:

    columns = [
        ["…"] * len(pairs)
        if column.nbytes > _PREVIEWED_BYTES
        else ["" if item is None else _text(item) for item in values.decode(column)]
        for column in (pairs.keys, pairs.values)
    ]
    return tuple(zip(*columns, strict=True))


@dataclass
class Gauges:
    whole: Stopwatch = field(default_factory=Stopwatch)
    user: Stopwatch = field(default_factory=Stopwatch)
    spills: int = 0
    shuffled: Shuffled | None = None
    preview: Preview | None = None

    def see_output(self, pairs: Pairs) -> None:
        seen = self.preview or Preview((), ())
        first: tuple[tuple[str, str], ...] = ()
        largest: tuple[tuple[str, float], ...] = ()
        if wanted := SHOWN_PAIRS - len(seen.first):
            try:
                first = _texts(pairs.slice(0, wanted))
            except BadValue:
                first = (("…", "…"),)
        if pairs.values.type in (arrays.INT, arrays.FLOAT):
            numbers = arrays.to_numpy(pairs.values)
            floor = seen.largest[-1][1] if len(seen.largest) == SHOWN_PAIRS else -1e300
            rows = np.flatnonzero((numbers > floor) & (numbers < 1e300))
            if len(rows := rows[np.argsort(-1.0 * numbers[rows], kind="stable")[:SHOWN_PAIRS]]):
                labels = (key for key, _ in _texts(pairs.take(rows)))
                largest = tuple(zip(labels, numbers[rows].astype(float).tolist(), strict=True))
        self.preview = merge_previews([seen, Preview(first, largest)])

    def figures(self, cramped: bool) -> Figures:
        own_s = self.whole.wall_s - self.user.wall_s
        engine_s = min(self.whole.cpu_s - self.user.cpu_s, own_s)
        times = (round(max(each, 0), 4) for each in (self.user.wall_s, engine_s, own_s - engine_s))
        user_s, engine_s, waiting_s = times
        return Figures(
            user_s, engine_s, waiting_s, self.spills, cramped, self.shuffled, self.preview
        )
