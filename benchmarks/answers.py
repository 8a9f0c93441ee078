"""Reduce an output's lines to something that `==` can compare with another engine's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import RunFailedError

RANK_TOLERANCE = 1e-9


def read_lines(folder: Path, pattern: str) -> Iterator[bytes]:
    for path in sorted(folder.glob(pattern)):
        with path.open("rb") as file:
            yield from file


@dataclass(frozen=True)
class Digest:
    lines: int
    hash_sum: int


def digest(lines: Iterable[bytes]) -> Digest:
    """Summarise lines in any order. Python salts its hash, so compare within one process only."""
    count = total = 0
    for line in lines:
        count += 1
        total += hash(line)
    return Digest(count, total)


def sorted_digest(lines: Iterable[bytes]) -> Digest:
    """Like `digest`, but the keys must ascend."""
    return digest(_ascending(lines))


def _ascending(lines: Iterable[bytes]) -> Iterator[bytes]:
    previous = b""
    for line in lines:
        key = line.partition(b"\t")[0]
        if key < previous:
            raise RunFailedError(f"not sorted: {key!r} follows {previous!r}")
        previous = key
        yield line


class Ranks:
    """A float for each key, equal to another set up to the rounding of sums."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self._pairs = sorted((key, float(rank)) for key, rank in map(bytes.split, lines))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ranks) or len(self._pairs) != len(other._pairs):
            return False
        return all(
            ours[0] == theirs[0] and math.isclose(ours[1], theirs[1], rel_tol=RANK_TOLERANCE)
            for ours, theirs in zip(self._pairs, other._pairs, strict=True)
        )

    def __repr__(self) -> str:
        return f"Ranks(pages={len(self._pairs)}, first={self._pairs[:2]})"
