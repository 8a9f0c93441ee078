"""The metrics of a task, or of all tasks of a stage, which explain where its time went."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Annotated

from msgspec import Meta

# Neighbouring partitions are counted together beyond this, to avoid state of maps times reducers.
PARTITION_BINS = 32
HOT_KEYS, SHOWN_PAIRS, SHOWN_CHARACTERS = 5, 10, 120
# What a worker reports is checked against these bounds.
Amount = Annotated[float, Meta(ge=-1e300, le=1e300)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Text = Annotated[str, Meta(max_length=2 * SHOWN_CHARACTERS)]


@dataclass(frozen=True, slots=True)
class ShuffleMetrics:
    """The size and skew of a shuffle."""

    reducers: Count
    pairs: Count
    # How many pairs a combiner could have left, if there is a reducer and none ran.
    combined_pairs: Count
    # None are known for a total order, whose ranges are chosen afterwards.
    partition_bytes: Annotated[tuple[Count, ...], Meta(max_length=PARTITION_BINS)]
    # With at least how many pairs each has.
    hot_keys: Annotated[tuple[tuple[Text, Count], ...], Meta(max_length=HOT_KEYS)]


@dataclass(frozen=True, slots=True)
class Preview:
    """A few pairs of the output, for display."""

    first: Annotated[tuple[tuple[Text, Text], ...], Meta(max_length=SHOWN_PAIRS)]
    # Of the values that are numbers.
    largest: Annotated[tuple[tuple[Text, Amount], ...], Meta(max_length=SHOWN_PAIRS)]


@dataclass(frozen=True, slots=True)
class TaskMetrics:
    """How a task's time divides, and what it shuffled."""

    user_s: Amount = 0
    # Reading, shuffling and writing: Mapmill's own use of the CPU.
    engine_s: Amount = 0
    # For storage, or for a core.
    waiting_s: Amount = 0
    spills: Count = 0
    # More memory would have made its buffer larger.
    cramped: bool = False
    shuffled: ShuffleMetrics | None = None
    preview: Preview | None = None


def _merge_shuffled(parts: Sequence[ShuffleMetrics]) -> ShuffleMetrics:
    hot = Counter[str]()
    for part in parts:
        hot.update(dict(part.hot_keys))
    return ShuffleMetrics(
        parts[0].reducers,
        sum(part.pairs for part in parts),
        sum(part.combined_pairs for part in parts),
        tuple(map(sum, zip_longest(*(part.partition_bytes for part in parts), fillvalue=0))),
        tuple(hot.most_common(HOT_KEYS)),
    )


def merge_previews(parts: Sequence[Preview]) -> Preview:
    largest = chain.from_iterable(part.largest for part in parts)
    return Preview(
        tuple(islice(chain.from_iterable(part.first for part in parts), SHOWN_PAIRS)),
        tuple(heapq.nlargest(SHOWN_PAIRS, largest, key=lambda pair: pair[1])),
    )


def merge(parts: Sequence[TaskMetrics]) -> TaskMetrics:
    shuffled = [part.shuffled for part in parts if part.shuffled]
    previews = [part.preview for part in parts if part.preview]
    return TaskMetrics(
        sum(part.user_s for part in parts),
        sum(part.engine_s for part in parts),
        sum(part.waiting_s for part in parts),
        sum(part.spills for part in parts),
        any(part.cramped and part.spills for part in parts),
        _merge_shuffled(shuffled) if shuffled else None,
        merge_previews(previews) if previews else None,
    )
